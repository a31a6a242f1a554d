"""Is this the model that the operator pays for? `fingerprint.identity` has the test."""

import dataclasses
from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from servedby.bank.names import are_releases
from servedby.detectors import attribution
from servedby.detectors.alert import Alert
from servedby.detectors.base import (
    SCORER,
    Accepted,
    Answer,
    Context,
    Detector,
    Finding,
    Grade,
    Observation,
    OtherModel,
    Reread,
    Topic,
    Want,
)
from servedby.detectors.verdict import Suppression, Verdict
from servedby.fingerprint.identity import Identity, IdentityState, identity_of, update_identity
from servedby.fingerprint.packing import Packed, pack, unpack
from servedby.fingerprint.reading import UNKNOWN, are_alike, in_words, named, read
from servedby.fingerprint.scoring import POOL_SIZE, Scorer


class IdentityMemory(Struct, frozen=True, omit_defaults=True):
    expect: str | None = None
    identity: Identity = field(default_factory=Identity)
    # The mismatch rests on more than one round, since one round may have met one stray backend.
    confirmed: bool = False
    is_named: bool = False  # At some time in this mismatch, the bank has named the substitute.
    # A new target can page before it has an attribution. Until then, these answers name the substitute.
    foreign: tuple[Packed, ...] = ()
    suppressed_by: Suppression | None = None

    @property
    def is_mismatch(self) -> bool:
        return self.identity.state is IdentityState.MISMATCH

    @property
    def raises_alert(self) -> bool:
        return self.confirmed and self.suppressed_by is None


def step(memory: IdentityMemory, seen: Observation, context: Context) -> Finding[IdentityMemory] | None:
    if (finding := _find(memory, seen, context)) is None:
        return None

    # Once the guard may act, it may until the mismatch ends, however the substitute changes meanwhile.
    memory = finding.memory
    is_named = memory.confirmed and (memory.is_named or _names_substitute(memory, context))
    memory = replace(memory, is_named=is_named)
    return dataclasses.replace(finding, memory=memory, part=_part(memory, context.verdict))


def is_shifted(context: Context, model: str | None) -> bool:
    """Whether the probes are asked at a reasoning effort at which the bank does not know this model."""
    policy, entry = context.policy, context.entries.get(model or "")
    return policy.sets_reasoning or (entry is not None and not entry.has_effort(policy.reasoning_effort))


def _find(memory: IdentityMemory, seen: Observation, context: Context) -> Finding[IdentityMemory] | None:
    scorer, expect, standing = context.scorer, context.policy.expect, context.standing
    match seen:
        case Answer(is_evidence=True) if scorer:
            if expect != memory.expect:
                memory, standing = IdentityMemory(expect), None
            before, shifted = memory.identity, is_shifted(context, expect)
            after = update_identity(before, seen.numbers, scorer, expect, context.rate, is_shifted=shifted)
            if seen.stopped_early and (after.score > before.score or after.fits[-1:] == (False,)):
                # The list may have been a draft. It raises a doubt, which only whole replies can settle.
                return Finding(memory, standing, Want.NOTHING if memory.confirmed else Want.PROBE)
            memory = _with_identity(memory, after)
            memory = replace(memory, foreign=_foreign_answers(memory, seen, context.verdict))

            # A bank that drops the expected model has not cleared the endpoint.
            if memory.identity.state is IdentityState.UNLISTED:
                return Finding(memory, standing, _wants(memory))
            return Finding(memory, _alert(memory, context), _wants(memory), grade=_grade(memory, context))

        case Reread(is_first_bank=True) if scorer:
            memory = _with_identity(IdentityMemory(expect), _judge(seen.recent, scorer, context))
            return Finding(memory, _alert(memory, context), _wants(memory))

        case Reread() if scorer:
            memory = _carry_over(memory, seen, scorer, context)
            return Finding(replace(memory, suppressed_by=None) if standing else memory, standing)

        case OtherModel() if scorer and memory.suppressed_by:
            memory = _with_identity(IdentityMemory(expect), _judge(seen.latest, scorer, context))
            return Finding(memory, _alert(memory, context), _wants(memory))

        case OtherModel(is_attributed=True) if memory.identity.state is IdentityState.UNLISTED:
            return Finding(memory)

        case Accepted():
            return Finding(
                replace(memory, suppressed_by=Suppression.ACCEPTED) if seen.in_question else memory
            )
    return None


def _names_substitute(memory: IdentityMemory, context: Context) -> bool:
    """Traffic is never refused over `unknown`, since that may be the expected model after an update."""
    label, suspect, scorer = context.verdict.attribution, memory.identity.suspect, context.scorer
    if label is None and scorer and memory.foreign:
        return suspect is not None and are_alike(read(memory.foreign, scorer).label, suspect, scorer)
    return label not in (None, UNKNOWN) and (suspect is not None or label != memory.expect)


def _foreign_answers(memory: IdentityMemory, answer: Answer, verdict: Verdict) -> tuple[Packed, ...]:
    tally = memory.identity.tally
    if verdict.attribution or not tally.foreign:
        return ()
    return memory.foreign if tally.clean_run else (*memory.foreign, pack(answer.numbers))[-2 * POOL_SIZE :]


def _part(memory: IdentityMemory, verdict: Verdict) -> dict[str, object]:
    identity, share = memory.identity, memory.identity.foreign_share
    return {
        "identity": identity.state,
        "expected": memory.expect,
        "suspected": identity.suspect,
        "foreign_share": share and share.estimate,
        "foreign_interval": share and (share.low, share.high),
        "clear_mismatch": identity.is_clear,
        "unusual": identity.is_unusual,
        "enforceable": memory.raises_alert and memory.is_named and not verdict.reference_changed_too,
        "accepted": memory.suppressed_by is Suppression.ACCEPTED,
        "suppressed_by": memory.suppressed_by,
    }


def _grade(memory: IdentityMemory, context: Context) -> Grade | None:
    """The last time that the chart stood at zero is Page's estimate of when a change began."""
    if memory.suppressed_by:  # No answer fits the expected model, and that is known.
        return None

    identity = memory.identity
    # Honest answers are odd now and then, and must not lengthen an incident. So an answer that does not fit
    # is bad only if it is foreign, or directly follows one that was.
    is_good = all(identity.fits[-1:])
    if not (is_good or (identity.tally.foreign and identity.tally.clean_run <= 1)):
        return None
    return Grade(is_good, identity.foreign_share is None and not identity.charts, context.at)


def _alert(memory: IdentityMemory, context: Context) -> Alert | None:
    if not memory.raises_alert:
        return None

    identity, verdict = memory.identity, context.verdict
    other = (verdict.attribution if verdict.family is None else None) or identity.suspect or UNKNOWN
    name = named(other, context.scorer) if context.scorer else in_words(other)
    summary = f"The answers are not those of {memory.expect}: they point to {name}."
    if share := identity.foreign_share:
        summary += f" Between {share.low:.0%} and {share.high:.0%} of them are foreign."
    return context.alert(summary, memory.expect or "", other, pages=identity.is_clear)


def _wants(memory: IdentityMemory) -> Want:
    if memory.suppressed_by:
        return Want.NOTHING
    if memory.identity.is_in_doubt or (memory.is_mismatch and not memory.confirmed):
        return Want.PROBE
    return Want.MORE_OFTEN if memory.identity.is_watchful else Want.NOTHING


def _judge(answers: Sequence[Packed], scorer: Scorer, context: Context) -> Identity:
    expect = context.policy.expect
    return identity_of(
        map(unpack, answers), scorer, expect, context.rate, is_shifted=is_shifted(context, expect)
    )


def _carry_over(memory: IdentityMemory, bank: Reread, scorer: Scorer, context: Context) -> IdentityMemory:
    """Carry the verdict over to a new bank. A new bank alone must neither raise a page nor end one."""
    was, expect = memory.identity.state, context.policy.expect
    is_same_question = expect == memory.expect
    memory = replace(memory, expect=expect)
    if memory.is_mismatch:
        return replace(memory, identity=replace(memory.identity, expected=expect))

    settled = _judge(bank.settled or bank.recent, scorer, context)
    was_quiet = was in (IdentityState.MATCH, IdentityState.UNLISTED)
    if settled.state is IdentityState.MISMATCH or (was_quiet and settled.state is IdentityState.UNDECIDED):
        return _with_identity(
            replace(memory, suppressed_by=memory.suppressed_by or Suppression.NEW_BANK), settled
        )

    if is_same_question and IdentityState.UNLISTED not in (was, settled.state):
        return memory
    return _with_identity(memory, settled)


def _with_identity(memory: IdentityMemory, identity: Identity) -> IdentityMemory:
    is_confirmed = identity.tally.answers > POOL_SIZE and identity.tally.clean_run == 0
    is_mismatch = identity.state is IdentityState.MISMATCH

    # Vendors move a name on to its next dated release, so that alone is not worth a page.
    is_release = identity.suspect is not None and are_releases(identity.suspect, identity.expected or "")
    is_clear = is_mismatch and (memory.identity.is_clear or (identity.score >= 1 and not is_release))
    return replace(
        memory,
        identity=replace(identity, is_clear=is_clear),
        confirmed=is_mismatch and (memory.confirmed or is_confirmed),
        suppressed_by=None if identity.state is IdentityState.MATCH else memory.suppressed_by,
    )


DETECTOR = Detector(
    kind="identity_mismatch",
    version=3,
    topic=Topic.MODEL,
    memory=IdentityMemory,
    step=step,
    advice="Save the evidence, and ask the provider what served those requests.",
    share=0.5,
    reads=(SCORER, attribution.DETECTOR.kind, "drift"),  # Drift says whether the reference changed too.
)
