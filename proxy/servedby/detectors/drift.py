"""Does the target still answer as it did, or as its reference does? `fingerprint.drift` has the test."""

import dataclasses

from msgspec import Struct, field
from msgspec.structs import replace

from servedby.detectors import attribution, identity
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import (
    SCORER,
    Accepted,
    Answer,
    Context,
    Detector,
    Finding,
    NewSettings,
    Observation,
    OtherModel,
    Topic,
    Want,
)
from servedby.detectors.verdict import Event, EventKind
from servedby.fingerprint.drift import LONGEST, SHORTEST, Drift, DriftState, update_drift, update_paired_drift
from servedby.fingerprint.identity import IdentityState, identity_of
from servedby.fingerprint.packing import unpack
from servedby.fingerprint.reading import Reading, are_alike, family_of, read
from servedby.fingerprint.scoring import POOL_SIZE

_ATTRIBUTION, _IDENTITY = attribution.DETECTOR.kind, identity.DETECTOR.kind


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
        return self.paired if self.paired and self.follows_reference else self.own


def step(memory: DriftMemory, seen: Observation, context: Context) -> Finding[DriftMemory] | None:
    match seen:
        case Answer(is_evidence=True):
            updated = _update(memory, seen, context)
            if seen.stopped_early and not _is_ordinary(updated.drift):
                # The list may have been a draft. It raises a doubt, which only whole replies can settle.
                wants = Want.NOTHING if memory.drift.state is DriftState.CHANGED else Want.PROBE
                return dataclasses.replace(_conclude(memory, context, was_clear=True), wants=wants)
            return _conclude(updated, context, was_clear=memory.drift.clear)

        case NewSettings():
            memory = DriftMemory(paired=Drift() if context.policy.has_reference else None)
            reason = "this is the first answer" if seen.is_first else "the probes' settings changed"
        case OtherModel(is_attributed=True) if _needs_new_baseline(memory, seen, context):
            reason = "another model answers than the one it was learned from"
        case Accepted():
            memory, reason = _accepted(memory, seen), "the change was accepted"
        case _:
            return None

    memory = replace(memory, own=Drift(), of_substitute=context.verdict.alert(_ATTRIBUTION) is not None)
    started = Event(
        EventKind.BASELINE_STARTED, context.at, summary=f"A new baseline started, because {reason}."
    )
    return Finding(
        memory, _alert(memory, context), _wants(memory, context), part=_part(memory.drift), events=(started,)
    )


def _is_ordinary(drift: Drift) -> bool:
    return drift.state is DriftState.STABLE and not drift.odd_run


def _accepted(memory: DriftMemory, seen: Accepted) -> DriftMemory:
    if memory.paired is not None and (seen.in_question or memory.apart):
        # A difference can be accepted before this test has proved it. If there is none, the test will say so.
        return DriftMemory(paired=replace(memory.paired, state=DriftState.CHANGED), apart=True)
    return DriftMemory(paired=None if memory.paired is None else Drift())


def _needs_new_baseline(memory: DriftMemory, seen: OtherModel, context: Context) -> bool:
    """Whether the baseline was learned from a substitute that has left, or the change came in its middle."""
    substitute_left = memory.of_substitute and context.verdict.alert(_ATTRIBUTION) is None
    was_learning = not memory.own.recent and not seen.is_back
    return not memory.follows_reference and (substitute_left or was_learning)


def _conclude(memory: DriftMemory, context: Context, *, was_clear: bool) -> Finding[DriftMemory]:
    drift, verdict = memory.drift, context.verdict
    is_mismatch = verdict.identity is IdentityState.MISMATCH
    changed_too = is_mismatch and _reference_left(memory, verdict.expected, context)

    part = _part(drift)
    if context.scorer:
        part |= {"reference_changed_too": changed_too, "enforceable": verdict.enforceable and not changed_too}

    # A change that the reference made too is only a ticket.
    pages = (each for each in verdict.alerts if each.severity is Severity.PAGE)
    about_model = (each for each in pages if each.kind in (_ATTRIBUTION, _IDENTITY))
    explains = tuple(each.kind for each in about_model if _reference_left(memory, each.before, context))

    is_news = drift.clear and not was_clear
    tells = (OtherModel(drift.recent[-SHORTEST:], is_attributed=False),) if is_news else ()
    return Finding(
        memory, _alert(memory, context), _wants(memory, context), part=part, tells=tells, explains=explains
    )


def _part(drift: Drift) -> dict[str, object]:
    return {
        "drift": drift.state,
        "drift_score": drift.score,
        "baseline_size": len(drift.baseline),
        "baseline_needed": drift.needed,
    }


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
    pages = memory.drift.clear and not _is_explained(memory, context)
    return context.alert(summary, before, after, pages=pages)


def _is_explained(memory: DriftMemory, context: Context) -> bool:
    """Whether the bank shows the drift to be inside a family, or towards the expected model.

    Another reasoning effort drifts like that too. If it is a relative instead, identity will page.
    """
    scorer, verdict = context.scorer, context.verdict
    if scorer is None:
        # A bank that is briefly missing must not turn the ticket that it explained into a page.
        return context.standing is not None and verdict.judged_at is not None

    # A ticket may stand for a month, and one misreading must not make it a page. So the confirmed attribution
    # counts too.
    readings = [read(memory.drift.recent[-SHORTEST:], scorer)]
    if verdict.attribution and (verdict.alert(_ATTRIBUTION) or memory.follows_reference):
        readings.append(Reading(verdict.attribution, verdict.family))

    before = read(memory.drift.baseline[-LONGEST:], scorer)
    was_wrong = not memory.follows_reference and not are_alike(verdict.expected, before.label, scorer)
    return any(
        now.shares_family(before) or (was_wrong and are_alike(verdict.expected, now.label, scorer))
        for now in readings
    )


def _reference_left(memory: DriftMemory, model: str | None, context: Context) -> bool:
    """Whether the reference no longer serves this model either, and the target answers as it does."""
    paired, scorer = memory.drift, context.scorer
    if not (scorer and memory.follows_reference and paired.baseline) or paired.state is DriftState.CHANGED:
        return False

    # One round can't tell near relatives apart, so its reading counts only if it leaves the family.
    trusted = paired.baseline[-LONGEST:]
    latest = read(trusted[-POOL_SIZE:], scorer)
    family = family_of(model, scorer)
    if family is None:
        return latest.label != model
    if latest.family not in (None, family):
        return True

    rate = context.policy.false_alarm_rate * identity.DETECTOR.share
    is_shifted = identity.is_shifted(context, model)
    judged = identity_of(map(unpack, trusted), scorer, model, rate, is_shifted=is_shifted)
    return judged.state is not IdentityState.MATCH


def _wants(memory: DriftMemory, context: Context) -> Want:
    drift = memory.drift
    is_learning = drift.state is DriftState.LEARNING
    # While identity is a match, it judges one odd answer better than drift does, and asks for more itself.
    is_left_to_identity = drift.state is DriftState.STABLE and context.verdict.identity is IdentityState.MATCH
    if not is_learning and (is_left_to_identity or not drift.is_in_doubt):
        return Want.NOTHING
    if memory.follows_reference:
        return Want.PAIR
    return Want.BASELINE if is_learning else Want.PROBE


DETECTOR = Detector(
    kind="drift",
    version=3,
    topic=Topic.MODEL,
    memory=DriftMemory,
    step=step,
    advice="Save the evidence, and ask the provider what served those requests.",
    share=0.3,
    reads=(SCORER, _ATTRIBUTION, _IDENTITY),
)
