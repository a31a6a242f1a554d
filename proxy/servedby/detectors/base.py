"""What a detector is, what it is given, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Flag, StrEnum, auto
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from servedby.bank.catalogue import BankEntry
from servedby.config.schema import Price
from servedby.detectors.alert import Alert, Proof, Severity
from servedby.detectors.observation import Observation as Observation
from servedby.detectors.verdict import Event, TrafficState, Verdict
from servedby.dialects.shape import Shape
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.packing import Packed
from servedby.fingerprint.scoring import Scorer
from servedby.replies.result import ReplyCheck

M = TypeVar("M")

SCORER = "scorer"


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
    stopped_early: bool = False  # We hung up once the list was long enough, so it may have been a draft.

    # The monitor fills these in.
    is_repeated: bool = False
    is_skewed: bool = False
    reference: "Answer | None" = None  # The reference's answer to the same challenge, if it is evidence.

    @property
    def is_evidence(self) -> bool:
        return not (self.is_repeated or self.is_skewed)


class ProbeReply(Struct, frozen=True):
    request_id: str
    reported_model: str
    check: ReplyCheck


class ProbeReplies(Observation, frozen=True):
    """The checks of a round's or a follow-up's replies, whether or not they brought an answer."""

    replies: tuple[ProbeReply, ...]
    are_follow_ups: bool = False


class NewSettings(Observation, frozen=True):
    """The operator changed how probes are asked, so earlier answers are no standard for later ones."""

    is_first: bool = False  # There are no earlier answers.


class NewBank(Observation, frozen=True):
    is_first: bool


class Accepted(Observation, frozen=True):
    """An operator takes what this detector now sees as legitimate. Other detectors don't hear of it."""

    in_question: bool  # A mismatch, or an alert about the model, stood at the time.


class Reread(Observation, frozen=True):
    """The attribution has read its answers with a new bank, and hands them on to be judged again."""

    is_first_bank: bool
    settled: tuple[Packed, ...]  # From before any swap that may be under way.
    recent: tuple[Packed, ...]


class OtherModel(Observation, frozen=True):
    """The attribution has changed, or drift has found a clear difference."""

    latest: tuple[Packed, ...]
    is_attributed: bool
    is_back: bool = False  # The model that had left answers again.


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
    follows_up_with_probe_key: bool = False
    price: Price | None = None
    currency: str | None = None
    highest_line: float | None = None  # A short test raises a finding after fewer odd requests than `serve`.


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


class Grade(Struct, frozen=True):
    """Whether an observation showed the right model. Incidents take their dates from this."""

    is_good: bool
    clears: bool  # No suspicion is left from earlier observations.
    at: float  # The latest time for which it speaks.
    scope: str = ""  # The kind of request for which it speaks, unless that is all of them.
    counts: tuple[int, int] | None = None  # Of good and of bad replies, if there were several.

    @property
    def good_and_bad(self) -> tuple[int, int]:
        return self.counts or (int(self.is_good), int(not self.is_good))

    def then(self, later: "Grade") -> "Grade":
        """A round is good only if all its answers are."""
        (good, bad), (more_good, more_bad) = self.good_and_bad, later.good_and_bad
        return replace(
            later, is_good=self.is_good and later.is_good, counts=(good + more_good, bad + more_bad)
        )


class FailedStep(Struct, frozen=True):
    """An exception in a detector. It may not happen again, as when memory ran out, so it is journaled."""

    kind: str
    observation: int  # Which one of its step's observations the detector failed on, from 1.
    error: str  # The name of the exception's class.


class Disputed(Struct, frozen=True, omit_defaults=True):
    """Tokens that an observation has shown to be billed wrongly, and that no earlier finding counted."""

    input_tokens: int = 0  # Billed, and never sent.
    output_tokens: int = 0  # Billed, and never written.
    uncached_tokens: int = 0  # Billed as plain input, and not as cache reads.
    rewritten_tokens: int = 0  # Billed as cache writes, and not as cache reads.


# These two are not frozen, which would make them slow to build. Each detector gets its own at every step.
@dataclass(slots=True)
class Finding(Generic[M]):
    """What a detector makes of an observation. Others may read all of it except the memory."""

    memory: M

    # These stand until the detector's next finding.
    alert: Alert | None = None  # The monitor keeps a standing alert's start, and never softens a page.
    wants: Want = Want.NOTHING
    traffic: TrafficState = TrafficState.UNCHECKED
    guards: bool = False  # The guard may act on the alert.
    doubts: tuple[str, ...] = ()  # Kinds of request that follow-ups should try first.
    limit: str = ""  # What the detector can't check at this target, and why, as a sentence.
    suspicion: str = ""  # What looks wrong and is not proved yet, as a sentence.
    detail: Struct | None = None  # What it has measured, in a type that its own file defines.

    # New values for the fields of the verdict that are this detector's own.
    part: Mapping[str, object] = field(default_factory=dict)

    # These speak of this observation alone.
    grade: Grade | None = None
    disputed: Disputed | None = None
    events: tuple[Event, ...] = ()  # For the history, besides those that follow from the verdict.
    tells: tuple[Observation, ...] = ()  # Every detector gets these next.
    explains: tuple[str, ...] = ()  # Kinds of alert that have an innocent cause, and so must not page.


@dataclass(slots=True)
class Context:
    """All that a step may use besides its memory and the observation. There is no other clock or chance."""

    at: float
    seed: int
    policy: Policy
    scorer: Scorer | None
    entries: Mapping[str, BankEntry] = field(default_factory=dict)  # The bank's, by model.

    # For a replay: the detectors to run, where not all of them can be, and the faults that were recorded.
    only: frozenset[str] | None = None
    faults: tuple[FailedStep, ...] = ()

    # The monitor fills these in for each detector.
    kind: str = ""
    rate: float = 0.0  # The chance of a false page that this detector may take on this answer.
    verdict: Verdict = field(default_factory=Verdict)  # As those above it in the table have left it.

    def for_detector(self, kind: str, rate: float, verdict: Verdict) -> "Context":
        return Context(
            self.at, self.seed, self.policy, self.scorer, self.entries, None, (), kind, rate, verdict
        )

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
        proof: Proof | None = None,
    ) -> Alert:
        severity = Severity.PAGE if pages else Severity.TICKET
        return Alert(self.kind, severity, self.at, str(before), str(after), confidence, summary, proof)


@dataclass(frozen=True)
class Detector(Generic[M]):
    """``step`` returns None for an observation that does not concern it. Its last finding then stands."""

    kind: str  # Of its alert, and the name under which its memory is stored.
    version: int  # Raise it whenever the step would make something else of the same journal.
    topic: Topic
    memory: type[M]  # A frozen struct of bounded size, all of whose fields have defaults.
    step: Callable[[M, Observation, Context], Finding[M] | None]
    advice: str  # What to do about its alert.
    share: float = 0.0  # Of the target's false-alarm rate. Only a detector that can page needs one.
    follows_model: bool = False  # Another model sets it off too, so a ticket about the model covers it.
    # The detectors whose findings it uses, and `SCORER` if it uses the bank's fit.
    reads: tuple[str, ...] = ()

    def starts_over_at(self, seen: Observation) -> bool:
        """Whether it loses its memory and its alert, if its step ignores this observation."""
        return isinstance(seen, Accepted) or (isinstance(seen, NewSettings) and self.topic is Topic.PROBES)
