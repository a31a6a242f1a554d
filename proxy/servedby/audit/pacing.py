"""Keeps the probes of all targets at one upstream from using up the rate limit that apps need."""

from collections.abc import Sequence

from servedby.audit.schedule import CLOCK_TOLERANCE, Trigger, Turn
from servedby.audit.status import TargetView

MOST_PROBES_AT_ONCE = 6  # For each replica.

# The gap between two rounds grows with the upstream's targets, which spreads a fleet's first rounds.
GAP_A_TARGET = 0.02
LONGEST_GAP = 2.0
GAPS_SHARE = 0.5  # Of the shortest interval: the gaps always leave room for every scheduled round.

YIELD_SECONDS = 30.0  # After an app has seen a 429, unless it was told to wait longer.
LONGEST_YIELD = 600.0  # Or an upstream could stop its own audit by refusing an app now and then.


class Pace:
    """When one upstream may get its next probe. The pauses that it asks for are stored, and hold for all."""

    def __init__(self) -> None:
        self.last_start = 0.0
        self._gap = 0.0
        self._paused_until = 0.0
        self._yields_until = 0.0

    def look(self, views: Sequence[TargetView], apps_wait: float | None) -> None:
        """``views`` are all of its targets. ``apps_wait`` is None unless an app has just got a 429."""
        now = views[0].now
        if apps_wait is not None:
            self._yields_until = max(self._yields_until, now + max(apps_wait, YIELD_SECONDS))

        # A time that lies ahead was noted before the clock was set back.
        self.last_start = min(self.last_start, now)
        self._yields_until = min(self._yields_until, now + LONGEST_YIELD)
        pauses = [view.status.schedule for view in views if view.status.schedule.upstream_pause]
        ends = (
            each.paused_at + each.upstream_pause for each in pauses if each.paused_at < now + CLOCK_TOLERANCE
        )
        self._paused_until = max(ends, default=0.0)

        shortest = min(view.target.interval for view in views)
        self._gap = min(GAP_A_TARGET * (len(views) - 1), LONGEST_GAP, GAPS_SHARE * shortest / len(views))

    def earliest(self, turn: Turn) -> float:
        """When this round may start. An operator's waits for nothing, and a confirmation for no gap."""
        if turn.trigger is Trigger.OPERATOR:
            return turn.at

        waits = [turn.at, self._paused_until, min(self._yields_until, turn.at + LONGEST_YIELD)]
        return max(*waits, turn.at if turn.trigger is Trigger.CONFIRMATION else self.last_start + self._gap)
