"""When a target's next round is due."""

import random
from enum import StrEnum

import msgspec
from msgspec.structs import replace

JITTER = 0.15  # Either way, so that a relay can't learn the beat and the mean interval stays as configured.

LONGEST_BACKOFF_FACTOR = 16
LONGEST_PAUSE = 4 * 3600.0  # However often probes fail, and whatever Retry-After says.
BUDGET_RECHECK_SECONDS = 60.0
REFERENCE_PATIENCE = 0.5  # Of an interval: how long a target waits for its reference's next round.
CLOCK_TOLERANCE = 60.0  # Replicas' clocks may differ this much before we conclude that one was set back.


class Trigger(StrEnum):
    SCHEDULE = "schedule"
    OPERATOR = "operator"
    CONFIRMATION = "confirmation"
    CLAIM = "claim"  # The model name or system fingerprint in forwarded replies changed.
    CONFIGURATION = "configuration"


class Request(msgspec.Struct, frozen=True):
    """A wish for a round ahead of the schedule."""

    trigger: Trigger
    at: float


class Turn(msgspec.Struct, frozen=True):
    """A round as the schedule sees it: why it runs, and which request it answers."""

    trigger: Trigger
    started_at: float
    request: Request | None

    @property
    def is_scheduled(self) -> bool:
        return self.trigger is Trigger.SCHEDULE


class Schedule(msgspec.Struct, frozen=True):
    """The facts that the next round's time follows from, so that a changed interval applies at once."""

    anchor: float = 0.0  # When the last scheduled round started.
    stretch: float = 0.0  # The next gap, in intervals. A new target has none.
    paused_at: float = 0.0
    pause: float = 0.0
    request: Request | None = None

    @property
    def operator_waits(self) -> bool:
        return self.request is not None and self.request.trigger is Trigger.OPERATOR

    def due_at(self, interval: float, now: float, *, awaits_reference: bool = False) -> float:
        if self.operator_waits or max(self.anchor, self.paused_at) > now + CLOCK_TOLERANCE:
            return now

        resumes_at = self.paused_at + self.pause
        if self.request is not None:
            return max(now, resumes_at)
        gap = self.stretch + (REFERENCE_PATIENCE if awaits_reference else 0)
        return max(self.anchor + gap * interval, resumes_at)

    def turn(self, interval: float, now: float) -> Turn:
        """The round that is due. The schedule's own answers any request as well."""
        is_early = self.anchor - CLOCK_TOLERANCE <= now < self.anchor + self.stretch * interval
        trigger = self.request.trigger if self.request is not None and is_early else Trigger.SCHEDULE
        return Turn(trigger, now, self.request)

    def asking(self, trigger: Trigger, now: float) -> "Schedule":
        if self.request is not None and trigger is not Trigger.OPERATOR:
            return self
        return replace(self, request=Request(trigger, now))

    def redirected(self, now: float) -> "Schedule":
        """The probes now go elsewhere, so an earlier failure or Retry-After is no reason to wait."""
        return replace(self.asking(Trigger.CONFIGURATION, now), pause=0.0)

    def refused(self, turn: Turn, interval: float) -> "Schedule":
        """After the budget said no: a wish is dropped, and the schedule asks again shortly."""
        if not turn.is_scheduled:
            return replace(self, request=None)

        now, pause = turn.started_at, min(interval, BUDGET_RECHECK_SECONDS)
        anchor = min(self.anchor, now - self.stretch * interval)  # It stays due if the clock was set back.
        return replace(self, request=None, anchor=anchor, paused_at=now, pause=pause)

    def after(self, turn: Turn, now: float, pause: float) -> "Schedule":
        """A request that arrived while the round ran is kept: the round may predate its cause."""
        request = None if self.request == turn.request else self.request
        schedule = replace(self, request=request, paused_at=now, pause=pause)
        if not turn.is_scheduled:
            return schedule
        return replace(schedule, anchor=turn.started_at, stretch=random.uniform(1 - JITTER, 1 + JITTER))


def backoff(interval: float, failed_rounds: int, retry_after: float | None) -> float:
    """How long to leave an upstream alone. One failed round is no reason to; each further one doubles it."""
    factor = min(2 ** (failed_rounds - 1), LONGEST_BACKOFF_FACTOR) if failed_rounds > 1 else 0
    return min(max(factor * interval, retry_after or 0), LONGEST_PAUSE)
