"""A window of one target's traffic: counts, names and shapes, and never any text. It is journaled."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from servedby.detectors.observation import Observation
from servedby.dialects.shape import Shape

MOST_SAMPLES = 1000
LONGEST_LABEL = 100


class Labels(Struct, frozen=True, omit_defaults=True):
    """What many exchanges have in common. An empty string was not given."""

    shape: Shape
    model: str = ""  # As the reply reports it.
    system_fingerprint: int = 0  # Its checksum, since only a change matters.
    tier: str = ""

    is_fallback: bool = False  # The request named the reported model as one that it allows.
    asked_tier: str = ""
    effort: str = ""  # A level, or a budget of tokens.
    has_tools: bool = False


class Billed(Struct, frozen=True, array_like=True):
    """The tokens that were reported for some text, and the bounds that the text puts on them."""

    tokens: int
    least: int  # No known tokenizer makes fewer of it,
    most: int  # and none makes more. For English, that is about twice the usual count.
    extra: int  # The most that a provider adds for turns, tools and earlier reasoning.
    kind: str  # Of text. Texts of one kind take about the same share of `most`.


class Measured(Struct, frozen=True, array_like=True):
    """One exchange. None is what could not be measured."""

    request_bytes: int
    input: Billed | None = None
    output: Billed | None = None  # Without the reasoning.
    reasoning: int | None = None  # None also if the reply does not say whether there was any.


class Window(Observation, frozen=True, omit_defaults=True):
    """Windows add up: detectors make the same of two in a row as of one that holds the samples of both."""

    requests: int = 0  # All that succeeded, whether or not they were sampled.
    labels: tuple[Labels, ...] = ()
    measured: tuple[tuple[int, Measured], ...] = ()  # In their order, each with the index of its labels.

    @classmethod
    def of(cls, requests: int, samples: Sequence[tuple[Labels, Measured]]) -> "Window":
        indices: dict[Labels, int] = {}
        measured = [
            (indices.setdefault(labels, len(indices)), each) for labels, each in samples[-MOST_SAMPLES:]
        ]
        return cls(requests, tuple(indices), tuple(measured))

    def samples(self) -> Iterator[tuple[Labels, Measured]]:
        return ((self.labels[index], each) for index, each in self.measured)

    def __add__(self, later: "Window") -> "Window":
        return Window.of(self.requests + later.requests, [*self.samples(), *later.samples()])
