"""Does the target still answer as it did, or as its reference does? `fingerprint.drift` has the test."""

from msgspec import Struct, field
from msgspec.structs import replace

from servedby.detectors.alert import Alert
from servedby.detectors.base import (
    Accepted,
    Answer,
    Context,
    Detector,
    Finding,
    NewBaseline,
    NewSettings,
    Observation,
    Topic,
    Want,
)
from servedby.fingerprint.drift import Drift, DriftState, update_drift, update_paired_drift
from servedby.fingerprint.identity import IdentityState


class DriftMemory(Struct, frozen=True, omit_defaults=True):
    own: Drift = field(default_factory=Drift)
    paired: Drift | None = None  # None without a reference.
    # An operator has accepted that the target differs from its reference. Until the two agree again, it
    # is held to a baseline of its own, so that a third model does not pass under the same acceptance.
    apart: bool = False
    # The baseline was learned from a substitute model, and is reset when the original model returns.
    of_substitute: bool = False

    @property
    def follows_reference(self) -> bool:
        return self.paired is not None and not self.apart

    @property
    def drift(self) -> Drift:
        return self.paired if self.paired is not None and not self.apart else self.own


def step(memory: DriftMemory, seen: Observation, context: Context) -> Finding[DriftMemory] | None:
    match seen:
        case Answer(is_evidence=True):
            memory = _update(memory, seen, context)
        case NewSettings():
            memory = DriftMemory(paired=Drift() if context.policy.has_reference else None)
        case NewBaseline():
            memory = replace(memory, own=Drift(), of_substitute=seen.of_substitute)
        case Accepted() if memory.paired is not None and (seen.in_question or memory.apart):
            # A difference can be accepted before this test has proved it. If there is none, it will say so.
            memory = DriftMemory(paired=replace(memory.paired, state=DriftState.CHANGED), apart=True)
        case Accepted():
            memory = DriftMemory(paired=None if memory.paired is None else Drift())
        case _:
            return None
    return Finding(memory, _alert(memory, context), _wants(memory, context))


def _update(memory: DriftMemory, answer: Answer, context: Context) -> DriftMemory:
    if (paired := memory.paired) is not None:
        if trusted := answer.reference:
            paired = update_paired_drift(paired, answer.numbers, trusted.numbers, context.rate, context.seed)
        if not memory.apart or paired.state is not DriftState.CHANGED:
            return DriftMemory(paired=paired)

    own = update_drift(memory.own, answer.numbers, context.rate, context.seed)
    return replace(memory, own=own, paired=paired)


def _alert(memory: DriftMemory, context: Context) -> Alert | None:
    if memory.drift.state is not DriftState.CHANGED:
        return None

    before = "reference" if memory.follows_reference else "baseline"
    after = "clearly different" if memory.drift.clear else "slightly different"
    summary = f"The answers are {after} from those of the target's {before}."
    return context.alert(summary, before, after, pages=memory.drift.clear)


def _wants(memory: DriftMemory, context: Context) -> Want:
    drift = memory.drift
    is_learning = drift.state is DriftState.LEARNING
    # While identity holds, it is the better judge of one odd answer, and asks for more itself.
    is_left_to_identity = drift.state is DriftState.STABLE and context.verdict.identity is IdentityState.MATCH
    if not is_learning and (is_left_to_identity or not drift.is_in_doubt):
        return Want.NOTHING
    if memory.follows_reference:
        return Want.PAIR
    return Want.BASELINE if is_learning else Want.PROBE


DETECTOR = Detector(
    kind="drift",
    version=1,
    topic=Topic.MODEL,
    memory=DriftMemory,
    step=step,
    advice="Save the evidence, and ask the provider what served those requests.",
    share=0.3,
)
