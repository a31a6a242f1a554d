"""Is this the model that the operator pays for? `fingerprint.identity` has the test."""

from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from servedby.detectors.alert import Alert
from servedby.detectors.base import (
    Accepted,
    Answer,
    Context,
    Detector,
    Finding,
    NewBank,
    Observation,
    OtherModel,
    Topic,
    Want,
)
from servedby.detectors.verdict import Suppression
from servedby.fingerprint.identity import Identity, IdentityState, identity_of, update_identity
from servedby.fingerprint.packing import Packed, unpack
from servedby.fingerprint.reading import UNKNOWN, in_words
from servedby.fingerprint.scoring import POOL_SIZE, Scorer


class IdentityMemory(Struct, frozen=True, omit_defaults=True):
    expect: str | None = None
    identity: Identity = field(default_factory=Identity)
    # The mismatch rests on more answers than are ever sent together, and may have met one stray backend.
    confirmed: bool = False
    suppressed_by: Suppression | None = None

    @property
    def is_mismatch(self) -> bool:
        return self.identity.state is IdentityState.MISMATCH

    @property
    def counts(self) -> bool:
        return self.confirmed and self.suppressed_by is None


def step(memory: IdentityMemory, seen: Observation, context: Context) -> Finding[IdentityMemory] | None:
    scorer, expect, standing = context.scorer, context.policy.expect, context.standing
    match seen:
        case Answer(is_evidence=True) if scorer:
            if expect != memory.expect:
                memory, standing = IdentityMemory(expect), None
            memory = _with(
                memory, update_identity(memory.identity, seen.numbers, scorer, expect, context.rate)
            )

            # A bank that drops the expected model has not cleared the endpoint.
            is_unlisted = memory.identity.state is IdentityState.UNLISTED
            return Finding(memory, standing if is_unlisted else _alert(memory, context), _wants(memory))

        case NewBank(is_first=True) if scorer:
            memory = _with(IdentityMemory(expect), _judge(seen.recent, scorer, context))
            return Finding(memory, _alert(memory, context), _wants(memory))

        case NewBank() if scorer:
            memory = _carry_over(memory, seen, scorer, context)
            return Finding(replace(memory, suppressed_by=None) if standing else memory, standing)

        case OtherModel() if scorer and memory.suppressed_by:
            memory = _with(IdentityMemory(expect), _judge(seen.latest, scorer, context))
            return Finding(memory, _alert(memory, context), _wants(memory))

        case OtherModel(is_attributed=True) if memory.identity.state is IdentityState.UNLISTED:
            return Finding(memory)

        case Accepted():
            return Finding(
                replace(memory, suppressed_by=Suppression.ACCEPTED) if seen.in_question else memory
            )
    return None


def _alert(memory: IdentityMemory, context: Context) -> Alert | None:
    if not memory.counts:
        return None

    identity, verdict = memory.identity, context.verdict
    other = (verdict.attribution if verdict.family is None else None) or identity.suspect or UNKNOWN
    summary = f"The answers are not those of {memory.expect}: they point to {in_words(other)}."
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
    return identity_of([unpack(answer) for answer in answers], scorer, context.policy.expect, context.rate)


def _carry_over(memory: IdentityMemory, bank: NewBank, scorer: Scorer, context: Context) -> IdentityMemory:
    """To a later bank, which may neither raise a page nor hide one."""
    was, expect = memory.identity.state, context.policy.expect
    is_same_question = expect == memory.expect
    memory = replace(memory, expect=expect)
    if memory.is_mismatch:
        return replace(memory, identity=replace(memory.identity, expected=expect))

    settled = _judge(bank.settled or bank.recent, scorer, context)
    was_quiet = was in (IdentityState.MATCH, IdentityState.UNLISTED)
    if settled.state is IdentityState.MISMATCH or (was_quiet and settled.state is IdentityState.UNDECIDED):
        return _with(replace(memory, suppressed_by=memory.suppressed_by or Suppression.NEW_BANK), settled)

    if is_same_question and IdentityState.UNLISTED not in (was, settled.state):
        return memory
    return _with(memory, settled)


def _with(memory: IdentityMemory, identity: Identity) -> IdentityMemory:
    is_borne_out = identity.tally.answers > POOL_SIZE and identity.tally.clean_run == 0
    return replace(
        memory,
        identity=identity,
        confirmed=identity.state is IdentityState.MISMATCH and (memory.confirmed or is_borne_out),
        suppressed_by=None if identity.state is IdentityState.MATCH else memory.suppressed_by,
    )


DETECTOR = Detector(
    kind="identity_mismatch",
    version=1,
    topic=Topic.MODEL,
    memory=IdentityMemory,
    step=step,
    advice="Save the evidence, and ask the provider what served those requests.",
    share=0.5,
)
