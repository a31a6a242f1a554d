"""Do the apps' own requests get the model that the probes get?

A follow-up is an app's request with the challenge added, which leaves a relay two choices. If it treats the
follow-up as traffic, the fingerprint names the apps' model. If it spots the challenge and sends it to the
honest model, the recount is off: the input should be the original's plus a constant, and two tokenizers
differ by far more.

A relay may cheat on one kind of request alone. So each kind is judged by itself as well as with the others,
and only follow-ups of the kind that raised an alert can end it.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from servedby.bank.names import are_releases
from servedby.conversations.kind import RequestKind
from servedby.detectors import attribution, identity
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import (
    SCORER,
    Accepted,
    Answer,
    Context,
    Detector,
    Finding,
    Grade,
    NewSettings,
    Observation,
    Topic,
)
from servedby.detectors.traffic.follow_ups.checked_share import (
    FIRST_WIDE_SIZE,
    REACH,
    Checked,
    Coverage,
    Kinds,
    Setback,
    patience,
    tested_for,
)
from servedby.detectors.traffic.follow_ups.checks import Charts, Check, proof_of, with_leanings
from servedby.detectors.traffic.follow_ups.recount import Recount, surplus_of
from servedby.detectors.verdict import TrafficState
from servedby.detectors.window import Window
from servedby.dialects.follow_ups.app_request import ReplyFacts
from servedby.fingerprint.identity import IdentityState, weigh_answer
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Evidence
from servedby.fingerprint.sifting import DIGEST_SIZE, sift

CHECKS_KEPT = 32  # It can take many answers to tell near relatives apart.
CLEAN_TO_RESOLVE = 6
TESTS_TO_VERIFY = 2
MOST_AT_ONCE = 12  # Follow-ups in a row that one doubt may ask for.

# The fingerprint leaves a relative much room for another effort, so its case can grow slowly. Half of a case
# that has lasted this many follow-ups is a ticket. It is too weak for a page.
TICKET_SCORE = 0.5
FEWEST_FOR_TICKET = 6

OTHER_TOKENIZER = "another tokenizer"  # Stands for the model that apps get, where only the recount shows it.
_KEY_IS_UNTESTED = "Follow-ups carry the probes' key, so they would not show a relay that routes by key."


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


class FollowUpMemory(Struct, frozen=True, omit_defaults=True):
    latest: tuple[Check, ...] = ()
    seen: bytes = b""  # Digests of their answers.
    recount: Recount = Recount()
    kinds: Kinds = Kinds()

    suspect: RequestKind | None = None  # The kind that a doubt, the alert or an acceptance is about.
    is_urgent: bool = False  # More follow-ups of it would raise an alert, make it a page, or end it.
    in_a_row: int = 0  # Follow-ups that the present doubt has asked for.
    accepted: str | None = None  # What an operator has accepted that the apps get.


class FollowUpDetail(Struct, frozen=True):
    checks: tuple[Check, ...] = ()  # What each of the latest follow-ups showed.
    is_in_doubt: bool = False
    surplus: int | None = None  # That of an honest recount at this upstream, once it is known.


def step(memory: FollowUpMemory, seen: Observation, context: Context) -> Finding[FollowUpMemory] | None:
    interval, standing = context.policy.follow_up_interval, context.standing
    if not isinstance(seen, Answer | Window | FollowUp | NewSettings | Accepted):
        return None
    if interval is None:
        return Finding(FollowUpMemory(), part={"checked": None})

    window, longest = seen if isinstance(seen, Window) else Window(), dict[RequestKind, int]()
    for labels, sample in window.samples():
        longest[labels.kind] = max(longest.get(labels.kind, 0), sample.usage.input_tokens or 0)
    kinds = memory.kinds.after_traffic(window.inputs, longest, context.at, interval)
    doubted = {kind for each in context.verdict.doubts.values() for kind in each}
    memory = replace(memory, kinds=kinds.after_doubts(doubted))

    match seen:
        case Answer():
            memory = replace(memory, recount=memory.recount.after_probe(seen))
        case NewSettings():  # The probes' counts now differ for a reason, which is no mix of hosts.
            memory = replace(memory, recount=Recount())
        case Accepted() if standing:
            memory, standing = replace(memory, accepted=standing.after, is_urgent=False), None
        case FollowUp():
            return _after_follow_up(memory, seen, context, interval)

    # A doubt about a kind that no longer comes can't be settled, and says nothing of today's traffic.
    if memory.suspect and not (standing or memory.accepted or memory.kinds.last_seen(memory.suspect)):
        memory = _cleared(memory)
    return _finding(memory, standing, context, interval)


def _after_follow_up(
    memory: FollowUpMemory, seen: FollowUp, context: Context, interval: float
) -> Finding[FollowUpMemory]:
    if seen.is_control and all(each.off_by is not None for each in memory.latest):
        return _finding(_take_control(memory, seen, context.at), context.standing, context, interval)

    if seen.is_control:
        memory = _take_control(memory, seen, context.at)
    else:
        memory, check = _take(memory, seen, context)
        if check.evidence is None and check.surplus is None:
            return _finding(_after_nothing(memory, check, interval), context.standing, context, interval)
        memory = _recounted(replace(memory, latest=(*memory.latest, check)[-CHECKS_KEPT:]), context.at)

    memory, alert = _judge(_leaning(memory, context.standing), context, interval)
    memory = _leaning(memory, alert)
    check, grade = memory.latest[-1], None
    if check.off_by is not None:
        memory = _noted(memory, check, interval)
        if check.setback is not Setback.FAILED:
            grade = Grade(check.is_clean, memory.suspect is None, check.at, scope=str(check.kind))
    return _finding(memory, alert, context, interval, grade)


def _leaning(memory: FollowUpMemory, alert: Alert | None) -> FollowUpMemory:
    return replace(memory, latest=with_leanings(memory.latest, alert.after if alert else memory.accepted))


def _noted(memory: FollowUpMemory, check: Check, interval: float) -> FollowUpMemory:
    tokens = check.original_tokens or 0
    return replace(
        memory, kinds=memory.kinds.after_follow_up(check.kind, tokens, check.at, check.setback, interval)
    )


def _after_nothing(memory: FollowUpMemory, check: Check, interval: float) -> FollowUpMemory:
    """A follow-up that showed nothing is still one of those that a doubt may ask for."""
    memory = _noted(memory, check, interval)
    return _one_more(memory) if memory.is_urgent else memory


# Reading a follow-up


def _take(memory: FollowUpMemory, seen: FollowUp, context: Context) -> tuple[FollowUpMemory, Check]:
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

    return memory, Check(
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


def _weigh(numbers: Numbers, context: Context) -> tuple[Evidence | None, Setback | None]:
    """Against the probes' model. An app's request has another effort and context than the bank's answers."""
    scorer, model = context.scorer, _probes_model(context)
    if scorer is None or all(each.id != model for each in scorer.models):
        return None, Setback.NO_MODEL
    evidence = weigh_answer(numbers, scorer, model, is_shifted=True)
    return evidence, None if evidence else Setback.UNCLEAR


def _probes_model(context: Context) -> str:
    verdict = context.verdict
    return (verdict.attribution if verdict.identity is IdentityState.MISMATCH else verdict.expected) or ""


def _take_control(memory: FollowUpMemory, seen: FollowUp, at: float) -> FollowUpMemory:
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
        if check.off_by == 0 or (offset is not None and abs(offset) <= tolerance):
            return replace(check, off_by=0)
        is_open = check.off_by is None and recount.is_controlled(check.adds_turn, at)
        return replace(check, off_by=offset) if is_open else check

    return replace(memory, latest=tuple(map(decided, memory.latest, offsets)))


# Judging them


def _judge(memory: FollowUpMemory, context: Context, interval: float) -> tuple[FollowUpMemory, Alert | None]:
    """The newest follow-up goes on its kind's charts and on those of all kinds. Each gets half the rate."""
    newest, rate = memory.latest[-1], context.rate / 2
    own = Charts.of([each for each in memory.latest if each.kind == newest.kind], rate)
    if context.standing or memory.accepted:
        return _judge_again(memory, own, context, interval)

    together = Charts.of(memory.latest, rate)
    alert = _alert(max(own, together, key=lambda each: each.score), context)
    if own.is_in_doubt or together.is_in_doubt or newest.off_by is None:
        suspect = memory.suspect if newest.is_clean and memory.suspect else newest.kind
        return _asking(replace(memory, suspect=suspect), alert), alert
    if memory.suspect in (None, newest.kind):
        return replace(memory, suspect=None, is_urgent=False, in_a_row=0), None
    return memory, None


def _judge_again(
    memory: FollowUpMemory, own: Charts, context: Context, interval: float
) -> tuple[FollowUpMemory, Alert | None]:
    """While an alert stands, or what it found is accepted."""
    newest, standing = memory.latest[-1], context.standing
    memory = replace(memory, suspect=memory.suspect or newest.kind)  # An alert from 0.2 names no kind.
    witnesses = [each for each in memory.latest if _speaks_for_suspect(each.kind, memory, interval)]
    if _is_over(witnesses, standing.after if standing else memory.accepted, context.rate / 2):
        return _cleared(memory), None

    found = None if newest.is_clean else _alert(own, context)
    if found and found.after == memory.accepted:  # What was accepted must not outweigh a later change.
        memory, found = replace(memory, latest=memory.latest[-CLEAN_TO_RESOLVE:]), None
    elif found and memory.accepted:
        memory = replace(memory, accepted=None, suspect=newest.kind)

    alert = found or standing
    return _asking(memory, alert) if newest in witnesses else memory, alert


def _asking(memory: FollowUpMemory, alert: Alert | None) -> FollowUpMemory:
    """Ask for another follow-up at once, unless the newest bears out what stands."""
    newest = memory.latest[-1]
    reading = newest.reads_as or OTHER_TOKENIZER
    if memory.accepted:
        is_borne_out = newest.is_clean or reading == memory.accepted
    elif alert is None or newest.is_clean or newest.off_by is None:
        is_borne_out = False
    else:
        never_pages = alert.after == OTHER_TOKENIZER or are_releases(alert.after, alert.before)
        is_the_same = reading == alert.after and not newest.has_two_signs
        is_borne_out = alert.severity is Severity.PAGE or (never_pages and is_the_same)

    if is_borne_out:
        return replace(memory, is_urgent=False, in_a_row=0)
    return _one_more(memory)


def _one_more(memory: FollowUpMemory) -> FollowUpMemory:
    return replace(memory, is_urgent=memory.in_a_row < MOST_AT_ONCE, in_a_row=memory.in_a_row + 1)


def _speaks_for_suspect(kind: RequestKind, memory: FollowUpMemory, interval: float) -> bool:
    """Conversations grow. So longer requests stand in for the suspect kind once that has stopped coming."""
    suspect = memory.suspect
    if suspect is None or kind == suspect:
        return True
    is_longer = kind.size > suspect.size and replace(kind, size=suspect.size) == suspect
    return is_longer and memory.kinds.last_seen(kind) - memory.kinds.last_seen(suspect) > interval


def _is_over(checks: Sequence[Check], found: str | None, rate: float) -> bool:
    """Whether the latest follow-ups are clean and have weakened the case.

    One that could not have shown what was ``found`` does not count, or a relay could end the alert by
    withholding its lists, its counts or its answers to controls.
    """

    def could_show(check: Check) -> bool:
        if found == OTHER_TOKENIZER:
            return check.surplus is not None
        has_lost_count = check.original_tokens and not check.usage.input_tokens
        is_void = has_lost_count or check.lacks in (Setback.FAILED, Setback.OTHER_HOST)
        return check.evidence is not None and not is_void

    checks = [each for each in checks if could_show(each) or not each.is_clean]
    latest = checks[-CLEAN_TO_RESOLVE:]
    if len(latest) < CLEAN_TO_RESOLVE or not all(each.is_clean for each in latest):
        return False
    before = Charts.of(checks[:-CLEAN_TO_RESOLVE], rate)
    has_fallen = Charts.of(checks, rate).score < before.score
    return has_fallen or (before.score == 0 and not Charts.of(latest, rate).is_in_doubt)


def _cleared(memory: FollowUpMemory) -> FollowUpMemory:
    """What is over must not add to a later doubt."""
    latest = tuple(each for each in memory.latest[-CLEAN_TO_RESOLVE:] if each.is_clean)
    return replace(memory, latest=latest, suspect=None, is_urgent=False, in_a_row=0, accepted=None)


def _alert(charts: Charts, context: Context) -> Alert | None:
    checks = with_leanings(charts.checks, charts.fingerprint.rival)
    model = _probes_model(context) or context.policy.model
    kinds = dict.fromkeys(str(each.kind) for each in reversed(checks) if not each.is_clean)
    of_all = f"of the last {len(checks)} follow-ups"
    which = f" They were of {', and of '.join(kinds)}." if kinds else ""
    proof = proof_of(checks, model)

    rival, score = charts.fingerprint.rival, charts.fingerprint.score
    has_lasted = (
        score >= TICKET_SCORE and sum(each.evidence is not None for each in checks) >= FEWEST_FOR_TICKET
    )
    if rival and (score >= 1 or (has_lasted and charts.score < 1)):
        count, verb = sum(each.reads_as == rival for each in checks), "get" if score >= 1 else "may get"
        summary = f"Apps {verb} another model than the probes: {count} {of_all} read as {rival}, not {model}."
        pages = score >= 1 and not are_releases(rival, model)
        return context.alert(summary + which, model, rival, pages=pages, proof=proof)
    if charts.score < 1:
        return None

    off = [each for each in checks if each.off_by]
    summary = (
        f"The input counts of {len(off)} {of_all} don't add up, as if another tokenizer had counted a part"
    )
    if pages := charts.two_signs >= 1:
        sign = next(each for each in reversed(off) if each.has_two_signs)
        summary += f", and {sign.second_sign or 'they read as another model'}"
    summary += f".{which} The upstream may give apps another model than the probes."
    return context.alert(summary, model, OTHER_TOKENIZER, pages=pages, proof=proof)


# The finding


def _finding(
    memory: FollowUpMemory, alert: Alert | None, context: Context, interval: float, grade: Grade | None = None
) -> Finding[FollowUpMemory]:
    coverage = Coverage(memory.kinds, context.at, interval)
    pages = alert is not None and any(
        each and each.severity is Severity.PAGE for each in (alert, context.standing)
    )

    recent = [each for each in memory.latest if abs(context.at - each.at) <= tested_for(interval)]
    is_tested = sum(each.setback is None for each in recent) >= TESTS_TO_VERIFY

    # A doubt about a rare kind may stay open for days. After a while, it only leaves that kind untested.
    is_in_doubt = any(
        each.kind == memory.suspect and context.at - each.at <= patience(interval) for each in recent
    )
    if alert or memory.accepted:
        traffic = TrafficState.DIVERGES
    elif is_in_doubt or not recent:
        traffic = TrafficState.UNCHECKED
    elif is_tested and coverage.is_enough and context.verdict.identity is IdentityState.MATCH:
        traffic = TrafficState.VERIFIED
    else:
        traffic = TrafficState.CONSISTENT

    part = {"checked": _aimed(coverage.checked(), memory, interval, pages=pages)}
    detail = FollowUpDetail(memory.latest, memory.suspect is not None, memory.recount.surplus)
    limit = _KEY_IS_UNTESTED if context.policy.follows_up_with_probe_key else ""
    return Finding(
        memory, alert, traffic=traffic, guards=pages, limit=limit, detail=detail, part=part, grade=grade
    )


def _aimed(checked: Checked, memory: FollowUpMemory, interval: float, *, pages: bool) -> Checked:
    """A doubt comes before the share. While a page stands, only what could end it is worth a follow-up."""
    control = next((each.place for each in memory.latest if each.off_by is None), None)
    if memory.suspect is None:
        return replace(checked, control=control)

    longer = (each for each in checked.next_up if _speaks_for_suspect(each, memory, interval))
    witnesses = tuple(dict.fromkeys((memory.suspect, *longer)))
    urgent = witnesses if memory.is_urgent else ()

    # A much shorter request than those that raised the doubt may be on the honest side of a relay's line.
    signs = [
        each.original_tokens or 0
        for each in memory.latest
        if each.kind == memory.suspect and not each.is_clean
    ]
    if signs and memory.suspect.size >= FIRST_WIDE_SIZE:
        checked = replace(
            checked, least_tokens=(*checked.least_tokens, (memory.suspect, round(min(signs) / REACH)))
        )
    if pages:
        return replace(checked, wanted=urgent, next_up=witnesses, is_exclusive=True, control=control)

    # The suspect kind may be rare, so the others don't wait for it.
    others = tuple(each for each in checked.wanted if each not in witnesses)
    next_up = tuple(dict.fromkeys((*witnesses, *checked.next_up)))
    return replace(checked, wanted=urgent + others, next_up=next_up, control=control)


DETECTOR = Detector(
    kind="follow_up",
    version=2,
    topic=Topic.TRAFFIC,
    memory=FollowUpMemory,
    step=step,
    advice="Move the apps to another upstream, save the evidence, and ask the provider what served them.",
    share=0.1,
    reads=(SCORER, attribution.DETECTOR.kind, identity.DETECTOR.kind),
)
