"""Do the apps' own requests get the model that the probes get?

A follow-up is an app's request with the challenge added, which leaves a relay two choices. If it treats the
follow-up as traffic, the fingerprint names the apps' model. If it spots the challenge and sends it to the
honest model, the recount is off: the input should be the original's plus a constant, and two tokenizers
differ by far more.
"""

from msgspec import Struct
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
    Grade,
    NewSettings,
    Observation,
    Topic,
)
from servedby.detectors.traffic.follow_ups import doubt
from servedby.detectors.traffic.follow_ups.alarm import OTHER_TOKENIZER as OTHER_TOKENIZER
from servedby.detectors.traffic.follow_ups.checked_share import Coverage
from servedby.detectors.traffic.follow_ups.checks import Check
from servedby.detectors.traffic.follow_ups.kinds import Setback, patience, tested_for
from servedby.detectors.traffic.follow_ups.memory import FollowUpMemory
from servedby.detectors.traffic.follow_ups.reading import FollowUp as FollowUp
from servedby.detectors.traffic.follow_ups.reading import take_answer, take_control
from servedby.detectors.traffic.follow_ups.recount import Recount
from servedby.detectors.verdict import TrafficState
from servedby.detectors.window import Window
from servedby.fingerprint.identity import IdentityState

TESTS_TO_VERIFY = 2

_KEY_IS_UNTESTED = "Follow-ups carry the probes' key, so they would not show a relay that routes by key."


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

    kinds = memory.kinds.after_traffic(seen if isinstance(seen, Window) else Window(), context.at, interval)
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
            own = () if seen.is_control else ((seen.kind, seen.original.usage.input_tokens or 0),)
            memory = replace(memory, kinds=memory.kinds.after_requests((*own, *seen.waiting), context.at))
            return _after_follow_up(memory, seen, context, interval)

    # A doubt about a kind that no longer comes can't be settled, and says nothing of today's traffic.
    if memory.suspect and not (standing or memory.accepted or memory.kinds.last_seen(memory.suspect)):
        memory = doubt.cleared(memory)
    return _finding(memory, standing, context, interval)


def _after_follow_up(
    memory: FollowUpMemory, seen: FollowUp, context: Context, interval: float
) -> Finding[FollowUpMemory]:
    if seen.is_control:
        was_awaited = memory.control is not None
        memory = take_control(memory, seen, context.at)
        if not was_awaited:
            return _finding(memory, context.standing, context, interval)
    else:
        memory, check = take_answer(memory, seen, context)
        if check.shows_nothing:  # It is still one of those that a doubt may ask for.
            memory = _noted(doubt.asking_again(memory) if memory.is_urgent else memory, check, interval)
            return _finding(memory, context.standing, context, interval)

    memory, alert = doubt.judge(memory, context, interval)
    check, grade = memory.latest[-1], None
    if check.off_by is not None:  # Or else it waits for a control.
        memory = _noted(memory, check, interval)
        if check.setback is not Setback.FAILED:
            grade = Grade(check.is_clean, memory.suspect is None, check.at, scope=str(check.kind))
    return _finding(memory, alert, context, interval, grade)


def _noted(memory: FollowUpMemory, check: Check, interval: float) -> FollowUpMemory:
    tokens = check.original_tokens or 0
    return replace(
        memory, kinds=memory.kinds.after_follow_up(check.kind, tokens, check.at, check.setback, interval)
    )


def _finding(
    memory: FollowUpMemory, alert: Alert | None, context: Context, interval: float, grade: Grade | None = None
) -> Finding[FollowUpMemory]:
    coverage = Coverage(memory.kinds, context.at, interval)
    traffic, reservation = _traffic(memory, coverage, context, interval)
    if alert or memory.accepted:
        traffic, reservation = TrafficState.DIVERGES, ""

    pages = bool(alert) and any(each and each.severity is Severity.PAGE for each in (alert, context.standing))
    checked = doubt.aimed(coverage.checked(), memory, interval, has_alarm=bool(alert), pages=pages)
    return Finding(
        memory,
        alert,
        traffic=traffic,
        guards=pages,
        limit=_KEY_IS_UNTESTED if context.policy.follows_up_with_probe_key else "",
        detail=FollowUpDetail(memory.latest, memory.suspect is not None, memory.recount.surplus),
        part={"checked": replace(checked, control=memory.control, reservation=reservation)},
        grade=grade,
    )


def _traffic(
    memory: FollowUpMemory, coverage: Coverage, context: Context, interval: float
) -> tuple[TrafficState, str]:
    """The state while no alarm stands, and why it is not verified, unless the share is the reason."""
    recent = [each for each in memory.latest if abs(context.at - each.at) <= tested_for(interval)]

    # A doubt about a rare kind may stay open for days. After a while, it only leaves that kind untested.
    if any(each.kind == memory.suspect and context.at - each.at <= patience(interval) for each in recent):
        reservation = f"a doubt about {memory.suspect} has to be settled first"
        return TrafficState.UNCHECKED, reservation if coverage.is_enough else ""
    if not recent:
        return TrafficState.UNCHECKED, ""
    if not coverage.is_enough:
        return TrafficState.CONSISTENT, ""

    if context.verdict.identity is not IdentityState.MATCH:
        return TrafficState.CONSISTENT, "they are held to the probes, which show no match"
    if sum(each.setback is None for each in recent) < TESTS_TO_VERIFY:
        return TrafficState.CONSISTENT, "only one of them has passed so far"
    reservation = coverage.reservation()
    return TrafficState.CONSISTENT if reservation else TrafficState.VERIFIED, reservation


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
