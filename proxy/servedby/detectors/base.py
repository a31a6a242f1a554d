"""What a detector is, what it is given, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Flag, StrEnum, auto
from typing import Generic, TypeVar, cast

from msgspec import Struct

from servedby.bank.catalogue import BankEntry
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.observation import Observation as Observation
from servedby.detectors.verdict import TrafficState, Verdict
from servedby.dialects.shape import Shape
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.packing import Packed
from servedby.fingerprint.scoring import Scorer

M = TypeVar("M")


class Answer(Observation, frozen=True):
    """An accepted probe. A missing count or name is no evidence either way."""

    numbers: Numbers
    wording: str = ""
    expected_count: int = 0
    input_tokens: int | None = None
    reasoning_tokens: int | None = None
    reported_model: str | None = None
    output_tokens: int | None = None  # Reasoning is included.
    shape: Shape | None = None

    # The monitor fills these in.
    is_repeated: bool = False
    is_skewed: bool = False
    reference: "Answer | None" = None  # The reference's answer to the same challenge, if it is evidence.

    @property
    def is_evidence(self) -> bool:
        return not (self.is_repeated or self.is_skewed)


class NewSettings(Observation, frozen=True):
    """The operator changed how probes are asked, so earlier answers are no standard for later ones."""


class NewBank(Observation, frozen=True):
    """It brings the answers that the attribution holds, so that they can be judged again."""

    is_first: bool
    settled: tuple[Packed, ...]  # From before any swap that may be under way.
    recent: tuple[Packed, ...]


class Accepted(Observation, frozen=True):
    """An operator takes the model now answering as legitimate."""

    in_question: bool  # A mismatch, or an alert about the model, stood at the time.


class OtherModel(Observation, frozen=True):
    """The attribution has changed, or drift has found a clear difference."""

    latest: tuple[Packed, ...]
    is_attributed: bool


class NewBaseline(Observation, frozen=True):
    reason: str
    of_substitute: bool  # It begins while a substitute model answers.


class Policy(Struct, frozen=True):
    """The target's settings as far as they bear on a verdict. Journal entries record it."""

    expect: str | None  # The bank's id for the model that should answer.
    false_alarm_rate: float  # For one answer, and for everything that pages.
    setup: str = ""  # A digest of the request settings and the challenges.
    has_reference: bool = False
    model: str = ""
    api: str = ""
    aliases: tuple[str, ...] = ()
    reasoning_effort: str | None = None
    adds_input: bool = False  # By a system prompt or by fields in its body, so the bank's counts don't apply.
    sets_reasoning: bool = False  # By its name or its body, and not only by `reasoning_effort`.
    is_asked_like_reference: bool = False  # So the two should report the same token counts.
    checks_context: bool = False
    follow_up_interval: float | None = None


class Want(Flag):
    """What would help a detector to decide."""

    NOTHING = 0
    PROBE = auto()  # More answers at once, to settle a doubt.
    PAIR = auto()  # More answers, which are of use only if the reference answers the same challenges.
    BASELINE = auto()  # More answers, as far as the budget has room.
    MORE_OFTEN = auto()  # A shorter interval for now.
    FOLLOW_UP = auto()  # Another one at once.


class Topic(StrEnum):
    MODEL = "model"  # Which model answers the probes.
    PROBES = "probes"  # Anything else about the probes' replies.
    TRAFFIC = "traffic"


@dataclass(frozen=True)
class Finding(Generic[M]):
    memory: M
    alert: Alert | None = None  # The monitor keeps a standing alert's start, and never softens a page.
    wants: Want = Want.NOTHING
    traffic: TrafficState = TrafficState.UNCHECKED


@dataclass(frozen=True)
class Context:
    """All that a step may use besides its memory and the observation. There is no other clock or chance."""

    at: float
    seed: int
    policy: Policy
    scorer: Scorer | None
    entries: Mapping[str, BankEntry] = field(default_factory=dict)  # The bank's, by model.

    # The monitor fills these in for each detector.
    kind: str = ""
    rate: float = 0.0  # The chance of a false page that this detector may take on this answer.
    verdict: Verdict = field(default_factory=Verdict)  # As those above it in the table have left it.

    @property
    def standing(self) -> Alert | None:
        return self.verdict.alert(self.kind)

    def alert(
        self,
        summary: str,
        before: object = "",
        after: object = "",
        *,
        pages: bool = False,
        confidence: float | None = None,
    ) -> Alert:
        severity = Severity.PAGE if pages else Severity.TICKET
        return Alert(self.kind, severity, self.at, str(before), str(after), confidence, summary)


@dataclass(frozen=True)
class Detector(Generic[M]):
    """``step`` returns None for an observation that does not concern it, and its last finding then stands.

    There are two exceptions. A detector that ignores `Accepted` starts over, and so does one about the
    probes that ignores `NewSettings`.
    """

    kind: str  # Of its alert, and the name under which its memory is stored.
    version: int  # Raise it whenever the step would make something else of the same journal.
    topic: Topic
    memory: type[M]  # A frozen struct of bounded size, all of whose fields have defaults.
    step: Callable[[M, Observation, Context], Finding[M] | None]
    advice: str  # What to do about its alert.
    share: float = 0.0  # Of the target's false-alarm rate. Only a detector that can page needs one.
    follows_model: bool = False  # Another model sets it off too, so a ticket about the model covers it.

    def memory_in(self, memories: object) -> M:
        """Its own part of the monitor's state."""
        return cast(M, getattr(memories, self.kind))
