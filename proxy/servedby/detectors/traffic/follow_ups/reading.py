"""Reads one follow-up into a check: whose list it brought, and whether its input count adds up."""

from msgspec.structs import replace

from servedby.conversations.kind import RequestKind
from servedby.detectors.base import Context, Observation
from servedby.detectors.traffic.follow_ups.checks import Check
from servedby.detectors.traffic.follow_ups.kinds import Setback
from servedby.detectors.traffic.follow_ups.memory import CHECKS_KEPT, FollowUpMemory
from servedby.detectors.traffic.follow_ups.recount import surplus_of
from servedby.dialects.follow_ups.app_request import ReplyFacts
from servedby.fingerprint.identity import IdentityState, weigh_answer
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Evidence
from servedby.fingerprint.sifting import DIGEST_SIZE, sift


class FollowUp(Observation, frozen=True):
    numbers: Numbers  # Empty if the reply held no list. Its count is of use all the same.
    reply: ReplyFacts
    original: ReplyFacts
    raw_input_tokens: int | None  # Of the challenge alone. None if the follow-up can't keep the count.
    kind: RequestKind = RequestKind()
    place: str = ""  # Of the challenge.
    adds_turn: bool = True
    is_control: bool = False
    request_id: str | None = None
    waiting: tuple[tuple[RequestKind, int], ...] = ()  # The kind and input of the requests that are held.


def take_answer(memory: FollowUpMemory, seen: FollowUp, context: Context) -> tuple[FollowUpMemory, Check]:
    """The check joins the latest ones, unless it shows nothing."""
    evidence = None
    lacks: Setback | None = Setback.NO_LIST if seen.reply.shape else Setback.FAILED
    if seen.numbers:
        sifted = sift([seen.numbers], memory.seen)
        memory = replace(memory, seen=sifted.seen[-CHECKS_KEPT * DIGEST_SIZE :])
        evidence, lacks = _weigh(seen.numbers, context) if sifted.usable else (None, Setback.UNCLEAR)

    recount, surplus = memory.recount, surplus_of(seen.reply, seen.original, seen.raw_input_tokens)
    if surplus is None:
        lacks = lacks or (Setback.NO_RECOUNT if seen.original.usage.input_tokens else Setback.NO_COUNTS)
    elif not recount.can_compare(seen.reply, seen.original):
        surplus, lacks = None, lacks or Setback.OTHER_HOST
    else:
        memory = replace(memory, recount=recount.after_follow_up(surplus, seen.adds_turn))

    check = Check(
        at=context.at,
        kind=seen.kind,
        place=seen.place,
        adds_turn=seen.adds_turn,
        request_id=seen.request_id,
        original_tokens=seen.original.usage.input_tokens,
        usage=seen.reply.usage,
        evidence=evidence,
        surplus=surplus,
        off_by=0 if surplus is None else None,
        second_sign=recount.second_sign(seen.reply, seen.original),
        lacks=lacks,
    )
    if not check.shows_nothing:
        memory = _recounted(replace(memory, latest=(*memory.latest, check)[-CHECKS_KEPT:]), context.at)
    return memory, check


def _weigh(numbers: Numbers, context: Context) -> tuple[Evidence | None, Setback | None]:
    """Against the probes' model. An app's request has another effort and context than the bank's answers."""
    scorer, model = context.scorer, probes_model(context)
    if scorer is None or all(each.id != model for each in scorer.models):
        return None, Setback.NO_MODEL
    evidence = weigh_answer(numbers, scorer, model, is_shifted=True)
    return evidence, None if evidence else Setback.UNCLEAR


def probes_model(context: Context) -> str:
    verdict = context.verdict
    return (verdict.attribution if verdict.identity is IdentityState.MISMATCH else verdict.expected) or ""


def take_control(memory: FollowUpMemory, seen: FollowUp, at: float) -> FollowUpMemory:
    """A control that brought no count voids the recounts that waited for it."""
    if (usual := surplus_of(seen.reply, seen.original, seen.raw_input_tokens)) is not None:
        return _recounted(
            replace(memory, recount=memory.recount.after_control(usual, seen.adds_turn, at)), at
        )

    voided = (
        replace(each, surplus=None, off_by=0, lacks=Setback.FAILED) if each.off_by is None else each
        for each in memory.latest
    )
    return replace(memory, latest=tuple(voided))


def _recounted(memory: FollowUpMemory, at: float) -> FollowUpMemory:
    """Decide the recounts that are open. Those that were off may turn out to come from a router's hosts."""
    recount = memory.recount
    offsets = [
        None if each.surplus is None else recount.offset(each.surplus, each.adds_turn)
        for each in memory.latest
    ]
    tolerance = recount.tolerance(
        [
            offset
            for each, offset in zip(memory.latest, offsets, strict=True)
            if offset is not None and not each.is_foreign
        ]
    )

    def decided(check: Check, offset: int | None) -> Check:
        if check.off_by == 0 or (
            offset is not None and abs(offset) <= max(tolerance, check.template_tolerance)
        ):
            return replace(check, off_by=0)
        is_open = check.off_by is None and recount.is_controlled(check.adds_turn, at)
        return replace(check, off_by=offset) if is_open else check

    return replace(memory, latest=tuple(map(decided, memory.latest, offsets)))
