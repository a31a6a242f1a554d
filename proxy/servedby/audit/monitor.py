"""One target's verdicts, as a pure step from a state and a round to a new state and events.

There is no clock, I/O or randomness here but the time and seed passed in, so stored rounds replay to the
same verdicts. Three detectors can page: `tracking` (the attribution), `claim` (identity) and `yardstick`
(drift). `signals` only raises tickets, and `alarms` turns all four into what stands.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from servedby.audit import tracking
from servedby.audit.alarms import reference_left, renaming_alarm, standing_alarms
from servedby.audit.claim import Claim, Pardon, rescore_claim, restart_claim, update_claim
from servedby.audit.departure import Judge
from servedby.audit.monitor_state import FULL_CREDIT, ROUND_COST
from servedby.audit.monitor_state import MonitorState as MonitorState
from servedby.audit.readings import reading_of
from servedby.audit.signals import Answer as Answer
from servedby.audit.signals import Signals, update_signals
from servedby.audit.tracking import Round, answers_of
from servedby.audit.transitions import events_between
from servedby.audit.verdicts import UNKNOWN, Alarm, AlarmKind, Event, EventKind, Verdict
from servedby.audit.yardstick import Yardstick, accept_yardstick, new_yardstick, update_yardstick
from servedby.fingerprint.drift import SHORTEST, DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.packing import pack, unpack
from servedby.fingerprint.scoring import POOL_SIZE, Analysis, Scorer
from servedby.fingerprint.sifting import sift

PAGING_KINDS = (AlarmKind.ATTRIBUTION_CHANGED, AlarmKind.IDENTITY_MISMATCH, AlarmKind.DRIFT)


class Policy(Struct, frozen=True):
    expect: str | None
    false_alarm_rate: float  # Per round, for everything that pages.
    setup: str = ""  # A digest of the request settings and the challenge pool.
    has_reference: bool = False

    @property
    def share(self) -> float:
        """Each paging detector's part of the rate."""
        return min(self.false_alarm_rate, 1.0) / len(PAGING_KINDS)


class Step(Struct, frozen=True):
    state: MonitorState
    analysis: Analysis | None = None
    events: tuple[Event, ...] = ()
    wants_round: bool = False  # Something awaits confirmation: run another round at once.


def observe(
    state: MonitorState,
    answers: Sequence[Answer],
    *,
    at: float,
    seed: int,
    policy: Policy,
    scorer: Scorer | None,
    reference: Sequence[Answer] = (),
) -> Step:
    """Take one round's accepted answers, and the trusted target's answers to the same challenges."""
    old = state
    state, events = _follow_policy(state, at, policy, scorer)

    own = sift([answer.numbers for answer in answers], state.seen)
    trusted = sift([answer.numbers for answer in reference], own.seen)
    usable = [answers[index] for index in own.usable]
    analysis = scorer.analyse([answer.numbers for answer in answers]) if scorer else None

    state = replace(
        state,
        seen=trusted.seen,
        signals=update_signals(state.signals, answers, own),
        yardstick=update_yardstick(
            state.yardstick, usable, [reference[index] for index in trusted.usable], policy.share, seed
        ),
    )

    numbers = [answer.numbers for answer in usable]
    judge = Judge(scorer, policy.share, seed) if scorer else None
    if usable and judge:
        scored = analysis if analysis and len(usable) == len(answers) else judge.scorer.analyse(numbers)
        latest = Round(tuple(map(pack, numbers)), reading_of(scored, judge.scorer).label)
        state = replace(
            state,
            has_had_bank=True,
            track=tracking.update_track(state.track, latest, judge),
            claim=update_claim(state.claim, numbers, judge.scorer, policy.share),
        )
        state, restarts = _follow_change(old, state, at, policy, judge.scorer)
        events += restarts
    elif usable and not state.track.settled:
        # Kept for the first bank to read when it comes.
        state = replace(state, track=tracking.remember(state.track, Round(tuple(map(pack, numbers)))))

    credit = min(state.credit + 1, FULL_CREDIT)
    asks = bool(usable) and credit >= ROUND_COST and _is_in_doubt(old, state, judge)
    state = _conclude(replace(state, credit=credit - ROUND_COST * asks), at, policy, scorer)
    return Step(state, analysis, events + events_between(old, state, at), asks)


def accept(state: MonitorState, *, at: float, reason: str) -> Step:
    """Take the model now answering as legitimate. No other model is covered."""
    track, claim = replace(state.track, departure=None), state.claim
    alarmed = claim.is_mismatch or any(state.alarm(kind) for kind in PAGING_KINDS)

    # Identity or drift can be ahead of the attribution, which must not then report the same swap.
    if alarmed and track.dissent:
        track = replace(track, settled=(), recent=track.dissent)

    accepted = replace(
        state,
        credit=FULL_CREDIT,
        track=track,
        claim=replace(claim, pardon=Pardon.ACCEPTED) if alarmed else claim,
        yardstick=accept_yardstick(state.yardstick, alarmed=alarmed),
        signals=Signals(),
        baseline_is_strangers=False,
        alarms=(),
    )
    label = track.attribution.label if track.attribution and track.settled else ""
    events = (
        Event(EventKind.ACCEPTED, at, after=label, summary=f"Accepted: {reason}"),
        _new_baseline(at, "the change was accepted"),
    )
    return Step(accepted, events=events)


def change_bank(state: MonitorState, *, at: float, policy: Policy, scorer: Scorer) -> Step:
    """Read the remembered rounds with a new bank. What only the bank changed is a ticket."""
    old = state
    track = tracking.rescore(state.track, scorer)
    latest = track.answers[-POOL_SIZE:]
    analysis = scorer.analyse([unpack(answer) for answer in latest]) if latest else None

    if state.has_had_bank:
        claim = rescore_claim(state.claim, track, policy.expect, scorer, policy.share)
        if state.alarm(AlarmKind.IDENTITY_MISMATCH):
            claim = replace(claim, pardon=None)
    else:
        claim = restart_claim(Claim(policy.expect), answers_of(old.track.recent), scorer, policy.share)
    state = replace(state, has_had_bank=True, track=track, claim=claim)

    before, after = old.track.attribution, track.attribution
    if before and after and before.label != after.label:
        earlier = state.alarm(AlarmKind.BANK_CHANGED_VERDICT)
        state = replace(state, alarms=_without(state, AlarmKind.BANK_CHANGED_VERDICT))
        if earlier is None or earlier.before != after.label:
            state = replace(state, alarms=(*state.alarms, renaming_alarm(before.label, after.label, at)))

    # A later bank has no say in the alarms that can page until it has judged a round.
    state = _conclude(state, at, policy, scorer)
    if old.has_had_bank:
        kept = (alarm for alarm in old.alarms if alarm.kind in PAGING_KINDS)
        state = replace(
            state, alarms=(*kept, *(each for each in state.alarms if each.kind not in PAGING_KINDS))
        )
    return Step(state, analysis, events_between(old, state, at), bool(track.recent) and not track.settled)


def verdict(state: MonitorState) -> Verdict:
    claim, identity, drift = state.claim, state.claim.identity, state.yardstick.drift
    attribution, share = state.track.attribution, identity.foreign_share

    return Verdict(
        attribution=attribution.label if attribution else None,
        family=attribution.family if attribution else None,
        probability=attribution.probability if attribution else None,
        attribution_changes=state.track.changes,
        identity=identity.state,
        expected=claim.expect,
        suspected=identity.suspect,
        foreign_share=share.estimate if share else None,
        foreign_interval=(share.low, share.high) if share else None,
        enforceable=claim.is_broken and not state.vouched_for and _names_the_stranger(state),
        accepted=claim.pardon is Pardon.ACCEPTED,
        drift=drift.state,
        drift_score=drift.score,
        baseline_size=len(drift.baseline),
        baseline_needed=drift.needed,
        alarms=state.alarms,
    )


def _follow_policy(
    state: MonitorState, at: float, policy: Policy, scorer: Scorer | None
) -> tuple[MonitorState, tuple[Event, ...]]:
    """Forget whatever was learned under other settings, so that the operator's own change raises nothing."""
    if scorer and policy.expect != state.claim.expect:
        state = replace(
            state, claim=Claim(policy.expect), alarms=_without(state, AlarmKind.IDENTITY_MISMATCH)
        )

    yardstick = new_yardstick(has_reference=policy.has_reference)
    if policy.setup != state.setup:
        why = (
            "this is the first round" if state.setup is None else "the request settings or challenges changed"
        )
        track = replace(state.track, settled=(), recent=())
        state = replace(state, setup=policy.setup, track=track, signals=Signals(), credit=FULL_CREDIT)
    elif policy.has_reference != (state.yardstick.paired is not None):
        why = "a reference was set" if policy.has_reference else "the reference was removed"
    else:
        return state, ()

    state = replace(state, yardstick=yardstick, baseline_is_strangers=state.track.departure is not None)
    return state, (_new_baseline(at, why),)


def _follow_change(
    old: MonitorState, state: MonitorState, at: float, policy: Policy, scorer: Scorer
) -> tuple[MonitorState, tuple[Event, ...]]:
    """When another model starts to answer, a pardon lapses, and a half-learned baseline is spoiled."""
    track, yardstick = state.track, state.yardstick
    changed = track.changes > old.track.changes
    drifted = yardstick.drift.clear and not old.yardstick.drift.clear

    if state.claim.pardon and (changed or drifted):
        latest = track.answers[-SHORTEST:]
        state = replace(state, claim=restart_claim(state.claim, latest, scorer, policy.share))

    if not changed or yardstick.follows_reference:
        return state, ()

    if state.claim.identity.state is IdentityState.UNLISTED:
        state = replace(state, alarms=_without(state, AlarmKind.IDENTITY_MISMATCH))

    left_with_stranger = state.baseline_is_strangers and track.departure is None
    if left_with_stranger or old.yardstick.drift.state is DriftState.LEARNING:
        restarted = Yardstick(paired=yardstick.paired, apart=yardstick.apart)
        state = replace(state, yardstick=restarted, baseline_is_strangers=track.departure is not None)
        return state, (_new_baseline(at, "another model answers than the one it was learned from"),)
    return state, ()


def _conclude(state: MonitorState, at: float, policy: Policy, scorer: Scorer | None) -> MonitorState:
    if scorer:
        vouched = state.claim.is_mismatch and reference_left(state, state.claim.expect, scorer, policy.share)
        state = replace(state, vouched_for=vouched)
    return replace(state, alarms=standing_alarms(state, at, scorer, policy.share))


def _is_in_doubt(old: MonitorState, state: MonitorState, judge: Judge | None) -> bool:
    claim = state.claim
    return (
        state.yardstick.drift.state is DriftState.SUSPECT
        or (claim.is_mismatch and not claim.confirmed and not old.claim.is_mismatch)
        or (judge is not None and tracking.wants_confirmation(state.track, judge))
    )


def _names_the_stranger(state: MonitorState) -> bool:
    """Traffic is never refused over `unknown`: that may be the expected model after a vendor's update."""
    track = state.track
    if track.attribution is None or track.attribution.label == UNKNOWN:
        return False
    return state.claim.identity.suspect is not None or track.attribution.label != state.claim.expect


def _without(state: MonitorState, kind: AlarmKind) -> tuple[Alarm, ...]:
    return tuple(alarm for alarm in state.alarms if alarm.kind is not kind)


def _new_baseline(at: float, why: str) -> Event:
    return Event(EventKind.BASELINE_STARTED, at, summary=f"A new baseline started, because {why}.")
