"""A window of one target's traffic: counts, names and shapes, and never any text. It is journaled."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, field

from servedby.conversations.counts import Counts
from servedby.conversations.kind import RequestKind
from servedby.detectors.observation import Observation
from servedby.dialects.shape import Shape
from servedby.dialects.usage import Usage
from servedby.replies.result import ReplyCheck

MOST_SAMPLES = 1000
LONGEST_LABEL = 100


class Labels(Struct, frozen=True, omit_defaults=True):
    """What many exchanges have in common. An empty string was not given."""

    shape: Shape
    model: str = ""  # As the reply reports it.
    system_fingerprint: int = 0  # Its checksum, since only a change matters.
    host: int = 0  # The checksum of the name that a router gives it.
    tier: str = ""
    hides_tier: bool = False  # The reply's tier says nothing about how the request was served.

    kind: RequestKind = RequestKind()
    is_fallback: bool = False  # The request allowed the reported model in place of the one that it asked for.
    asked_tier: str = ""
    effort: str = ""  # A level, or a budget of tokens.


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """One exchange. Add any new field at the end, since it is stored as a list."""

    request_id: str = ""  # By which the provider can look it up.
    request: int = 0  # The same for a request that comes again. It says nothing of the text.
    usage: Usage = Usage()
    output_limit: int | None = None  # The request's own.
    counts: Counts = Counts()
    reply: ReplyCheck = ReplyCheck()
    weight: int = 1  # How many requests it stands for, where only some are journaled.


class KindInput(Struct, frozen=True, omit_defaults=True):
    """The input of one kind of request. Its tokens are estimated where a reply had no usage."""

    kind: RequestKind
    bar: str = ""  # Why such a request can't be followed up, if it can't.
    requests: int = 0
    tokens: int = 0


class CallRate(Struct, frozen=True, omit_defaults=True):
    """How often a model has made one kind of mistake in its tool calls."""

    calls: int
    mistakes: int
    upstream: str = ""  # If it is another one's.

    @property
    def share(self) -> float:
        return self.mistakes / self.calls


class Window(Observation, frozen=True, omit_defaults=True):
    """Windows add up: detectors make the same of two in a row as of one that holds the samples of both."""

    requests: int = 0  # All that succeeded, whether or not they were sampled.
    labels: tuple[Labels, ...] = ()
    sampled: tuple[tuple[int, Sample], ...] = ()  # In their order, each with the index of its labels.
    inputs: tuple[KindInput, ...] = ()  # Of all the requests.
    peers: dict[str, tuple[CallRate, ...]] = field(default_factory=dict)  # See `peer_rates`.

    @classmethod
    def of(
        cls, requests: int, samples: Sequence[tuple[Labels, Sample]], inputs: Iterable[KindInput] = ()
    ) -> "Window":
        indices: dict[Labels, int] = {}
        sampled = [
            (indices.setdefault(labels, len(indices)), each) for labels, each in samples[-MOST_SAMPLES:]
        ]
        return cls(requests, tuple(indices), tuple(sampled), tuple(inputs))

    def samples(self) -> Iterator[tuple[Labels, Sample]]:
        return ((self.labels[index], each) for index, each in self.sampled)


def as_label(name: str) -> str:
    """A name from an upstream, fit for metrics and the journal. A path names its model at its end."""
    label = name[-LONGEST_LABEL:] if "/" in name[-LONGEST_LABEL:] else name[:LONGEST_LABEL]
    return label if label.isprintable() else "".join(filter(str.isprintable, label))
