"""When a target's next round is due, and how many probes it has. A quiet target gets one an interval."""

import random
from enum import StrEnum
from typing import Self

import msgspec
from msgspec.structs import replace

from servedby.backoff import backoff
from servedby.detectors.base import Want
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.scoring import POOL_SIZE

CONFIRMING_PROBES = 2  # Most doubts are an honest model's one odd answer, and two more end those.
JITTER = 0.15  # A round is up to this much of an interval early or late, so that a relay can't expect it.
WATCH_SHARE = 0.25  # Of an interval: the gap between probes after a lone foreign answer.
REFERENCE_PATIENCE = 0.5  # Of an interval: how long a target waits for its reference's next round.

# The wait after a failed round doubles each time, up to the least of the three limits below.
FIRST_RETRY = 60.0
LONGEST_RETRY_INTERVALS = 16
LONGEST_RETRY_UNANSWERED = 900.0  # Whoever is setting a target up should not wait long to see it work.
LONGEST_PAUSE = 4 * 3600.0  # It also limits what a Retry-After header can ask for.

BUDGET_RECHECK_SECONDS = 60.0
CLOCK_TOLERANCE = 60.0  # Replicas' clocks may differ this much before we conclude that one was set back.


class Trigger(StrEnum):
    """Why a job is run, the most urgent first."""

    OPERATOR = "operator"
    CONFIGURATION = "configuration"
    CONFIRMATION = "confirmation"
    TRAFFIC = "claim"  # Something in the forwarded replies changed.
    RETRY = "retry"
    SCHEDULE = "schedule"
    WATCH = "watch"
    LEARNING = "learning"
    INTERVAL = "interval"  # Any job that is not a round. It is as urgent as a scheduled round.

    @property
    def rank(self) -> int:
        return list(Trigger).index(Trigger.SCHEDULE if self is Trigger.INTERVAL else self)

    @property
    def probes(self) -> int:
        if self is Trigger.CONFIRMATION:
            return CONFIRMING_PROBES
        return POOL_SIZE if self in (Trigger.OPERATOR, Trigger.TRAFFIC, Trigger.LEARNING) else 1


class NextRun(msgspec.Struct, frozen=True):
    """A run to come."""

    trigger: Trigger
    at: float
    awaits_reference: bool = False  # It is of use only once the reference has answered something new.


class Schedule(msgspec.Struct, frozen=True):
    """The facts that the next round's time follows from, so that a changed interval applies at once."""

    anchor: float = 0.0  # When the last scheduled round started.
    stretch: float = 0.0  # The next gap, in intervals. A new target has none.
    paused_at: float = 0.0
    pause: float = 0.0
    # The part of the pause that the upstream asked for. It holds for every target with the same key.
    key_pause: float = msgspec.field(default=0.0, name="upstream_pause")
    request: NextRun | None = None  # A round ahead of the schedule.

    @property
    def operator_waits(self) -> bool:
        return self.request is not None and self.request.trigger is Trigger.OPERATOR

    def next_turn(self, interval: float, now: float, *, reference_is_behind: bool = False) -> NextRun:
        request = self.request
        if request is not None and self.operator_waits:
            return replace(request, at=min(request.at, now))
        if max(self.anchor, self.paused_at) > now + CLOCK_TOLERANCE:
            return NextRun(Trigger.SCHEDULE, now)

        resumes_at = self.paused_at + self.pause
        gap = (self.stretch + (REFERENCE_PATIENCE if reference_is_behind else 0)) * interval
        if not self.stretch:  # A reference that is down must not keep a new target from its first verdict.
            gap = min(gap, FIRST_RETRY)
        scheduled = NextRun(Trigger.SCHEDULE, max(self.anchor + gap, resumes_at))
        if request is None or (request.awaits_reference and reference_is_behind):
            return scheduled

        # A round that only learns gives way to the schedule, which would be sent all the same.
        extra = replace(request, at=max(request.at, resumes_at))
        return min(extra, scheduled, key=lambda turn: (max(turn.at, now), turn.trigger.rank))

    def asking(self, turn: NextRun | None) -> Self:
        """The more urgent request stands."""
        held = self.request
        if turn is None or (held and not held.awaits_reference and held.trigger.rank < turn.trigger.rank):
            return self
        return replace(self, request=turn)

    def refused(self, turn: NextRun, interval: float, now: float) -> Self:
        """After the budget said no: a request is dropped, and the schedule asks again shortly."""
        if turn.trigger is not Trigger.SCHEDULE:
            return replace(self, request=None)

        anchor = min(self.anchor, now - self.stretch * interval)  # It stays due if the clock was set back.
        pause = min(interval, BUDGET_RECHECK_SECONDS)
        return replace(self, anchor=anchor, paused_at=now, pause=pause, key_pause=0.0)

    def after(self, trigger: Trigger, started_at: float, now: float, rng: random.Random) -> Self:
        """An urgent request that came during another kind of round is kept, as that may predate its cause."""
        request = self.request
        is_urgent = (
            request and request.trigger is not trigger and request.trigger.rank <= Trigger.TRAFFIC.rank
        )
        if not (request and is_urgent and started_at < request.at <= now + CLOCK_TOLERANCE):
            request = None

        schedule = replace(self, request=request, paused_at=now, pause=0.0, key_pause=0.0)
        if trigger is not Trigger.SCHEDULE and self.stretch:
            return schedule
        return replace(schedule, anchor=started_at, stretch=rng.uniform(1 - JITTER, 1 + JITTER))

    def told_to_wait(self, seconds: float) -> Self:
        seconds = min(seconds, LONGEST_PAUSE)
        return replace(self, pause=max(self.pause, seconds), key_pause=seconds)

    def failed(self, interval: float, rounds: int, *, has_answered: bool) -> Self:
        """Try again soon, and then ever more rarely. ``rounds`` have failed in a row."""
        longest = LONGEST_PAUSE if has_answered else LONGEST_RETRY_UNANSWERED
        pause = backoff(rounds, min(interval, FIRST_RETRY), min(LONGEST_RETRY_INTERVALS * interval, longest))
        return replace(self, pause=pause).asking(NextRun(Trigger.RETRY, self.paused_at))


def turn_for(wants: Want, verdict: Verdict, interval: float, now: float) -> NextRun | None:
    """The round that gives the detectors what they want most."""
    if Want.PROBE in wants:
        return NextRun(Trigger.CONFIRMATION, now)
    if Want.PAIR in wants:
        is_learning = verdict.drift is DriftState.LEARNING
        return NextRun(Trigger.LEARNING if is_learning else Trigger.CONFIRMATION, now, awaits_reference=True)
    if Want.BASELINE in wants:
        return NextRun(Trigger.LEARNING, now)
    return NextRun(Trigger.WATCH, now + WATCH_SHARE * interval) if Want.MORE_OFTEN in wants else None
