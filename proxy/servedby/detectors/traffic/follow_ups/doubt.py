"""A doubt, from the follow-up that raises it until it is refuted, or its alarm has ended.

A relay may cheat on one kind of request alone. So each kind is judged by itself as well as with the others,
and only follow-ups of the kind that raised an alarm can end it.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from servedby.bank.names import are_releases
from servedby.conversations.kind import RequestKind
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Context
from servedby.detectors.traffic.follow_ups.alarm import OTHER_TOKENIZER, alarm_of
from servedby.detectors.traffic.follow_ups.checked_share import Checked
from servedby.detectors.traffic.follow_ups.checks import Charts, Check, with_leanings
from servedby.detectors.traffic.follow_ups.kinds import SHORTEST_TIME, Setback, includes, shortest_to_reach
from servedby.detectors.traffic.follow_ups.memory import FollowUpMemory

CLEAN_TO_RESOLVE = 6
MOST_AT_ONCE = 12  # Follow-ups in a row that one doubt may ask for.

Judged = tuple[FollowUpMemory, Alert | None]


def judge(memory: FollowUpMemory, context: Context, interval: float) -> Judged:
    """The newest follow-up goes on its kind's charts and on those of all kinds. Each gets half the rate."""
    memory = _with_leanings(memory, context.standing)
    own, together = _charts(memory, context, memory.latest[-1].kind), _charts(memory, context)
    # What was accepted for one kind must not count against the others.
    strongest = own if memory.accepted or own.score >= together.score else together
    if context.standing or memory.accepted:
        memory, alert = _judge_again(memory, strongest, context, interval)
    else:
        memory, alert = _judge_afresh(memory, strongest, context)
    return _with_leanings(memory, alert), alert


def _charts(memory: FollowUpMemory, context: Context, kind: RequestKind | None = None) -> Charts:
    return Charts.of([each for each in memory.latest if kind in (None, each.kind)], context.rate / 2)


def _judge_afresh(memory: FollowUpMemory, charts: Charts, context: Context) -> Judged:
    newest = memory.latest[-1]
    if charts.is_in_doubt or not newest.is_clean:
        alert = alarm_of(charts, context)
        suspect = memory.suspect if newest.is_clean and memory.suspect else newest.kind
        signs = [each.at for each in memory.latest if each.kind == suspect and not each.is_clean]
        if alert and signs and any(each.kind == suspect and each.is_clean for each in memory.latest):
            memory = replace(memory, kinds=memory.kinds.after_change(signs[0]))
        return _asking(replace(memory, suspect=suspect), alert), alert

    # A weak sign is also refuted by a kind that includes its own, which may not come again.
    suspect = memory.suspect or newest.kind
    is_refuted = includes(newest.kind, suspect) and not _charts(memory, context, suspect).is_in_doubt
    return replace(_calm(memory), suspect=None) if is_refuted else memory, None


def _judge_again(memory: FollowUpMemory, charts: Charts, context: Context, interval: float) -> Judged:
    """While an alarm stands, or what it found is accepted."""
    newest, standing = memory.latest[-1], context.standing
    memory = replace(memory, suspect=memory.suspect or newest.kind)  # An alarm from 0.2 names no kind.
    witnesses = [each for each in memory.latest if _is_witness(each.kind, memory, interval)]
    if _is_over(witnesses, standing.after if standing else memory.accepted, context.rate / 2):
        return cleared(memory), None

    found = None if newest.is_clean else alarm_of(charts, context)
    if found and found.after == memory.accepted:  # What was accepted must not outweigh a later change.
        memory, found = replace(memory, latest=memory.latest[-CLEAN_TO_RESOLVE:]), None
    elif found and memory.accepted:
        memory = replace(memory, accepted=None, suspect=newest.kind)

    alert = found or standing
    is_asked_for = newest in witnesses or (memory.is_urgent and not newest.is_clean)
    return _asking(memory, alert) if is_asked_for else memory, alert


def _with_leanings(memory: FollowUpMemory, alert: Alert | None) -> FollowUpMemory:
    return replace(memory, latest=with_leanings(memory.latest, alert.after if alert else memory.accepted))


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
    return _calm(memory) if is_borne_out else asking_again(memory)


def asking_again(memory: FollowUpMemory) -> FollowUpMemory:
    return replace(memory, is_urgent=memory.in_a_row < MOST_AT_ONCE, in_a_row=memory.in_a_row + 1)


def _calm(memory: FollowUpMemory) -> FollowUpMemory:
    return replace(memory, is_urgent=False, in_a_row=0)


def cleared(memory: FollowUpMemory) -> FollowUpMemory:
    """What is over must not add to a later doubt."""
    latest = tuple(each for each in memory.latest[-CLEAN_TO_RESOLVE:] if each.is_clean)
    return replace(_calm(memory), latest=latest, suspect=None, accepted=None)


def _is_witness(kind: RequestKind, memory: FollowUpMemory, interval: float) -> bool:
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


def aimed(
    checked: Checked, memory: FollowUpMemory, interval: float, *, has_alarm: bool, pages: bool
) -> Checked:
    """Put the doubt ahead of the share. While a page stands, only what could end it is worth a follow-up."""
    if (suspect := memory.suspect) is None:
        return checked

    if pages:
        others = [each for each in checked.next_up if _is_witness(each, memory, interval)]
    else:  # The suspect kind may be rare. Those that include it can prove the doubt too, until one is clean.
        is_spreading = not all(each.is_clean for each in memory.latest[-1:])
        others = [each for each in checked.next_up if is_spreading and includes(each, suspect)]
    kinds = tuple(dict.fromkeys((suspect, *others)))
    urgent = kinds if memory.is_urgent else ()

    # A much shorter request than those that raised the doubt may be on the honest side of a relay's line.
    signs = [each for each in memory.latest if each.kind == suspect and not each.is_clean]
    least = shortest_to_reach(min((each.original_tokens or 0 for each in signs), default=0))
    least_tokens = dict(checked.least_tokens) | dict.fromkeys(kinds if pages else urgent, least)
    checked = replace(checked, urgent=urgent, least_tokens=tuple(least_tokens.items()))
    if pages:
        return replace(checked, wanted=urgent, next_up=kinds, is_exclusive=True)

    # Kinds that have borne out a ticket are left to the schedule, since retries would use up the day's.
    settled = {suspect, *urgent, *(each.kind for each in memory.latest if has_alarm and not each.is_clean)}
    return replace(
        checked,
        urgent_until=signs[-1].at + SHORTEST_TIME if urgent and signs else 0.0,
        wanted=urgent + tuple(each for each in checked.wanted if each not in settled),
        next_up=tuple(dict.fromkeys((suspect, *checked.next_up))),
    )
