"""Keeps the probes of all targets at one upstream from using up the rate limit that apps need."""

import math
from collections.abc import Sequence

from servedby.audit.schedule import CLOCK_TOLERANCE, Trigger, Turn
from servedby.audit.status import TargetView

MOST_PROBES_AT_ONCE = 6  # For each replica.

# The gap between two rounds grows with the upstream's targets, which spreads a fleet's first rounds.
GAP_A_TARGET = 0.02
LONGEST_GAP = 2.0
GAPS_SHARE = 0.5  # Of the shortest interval: the gaps always leave room for every scheduled round.

YIELD_SECONDS = 30.0  # After an app has seen a 429.
LONGEST_YIELD = 600.0  # Or an upstream could stop its own audit by refusing an app now and then.


class Pace:
    """What one upstream allows just now. ``views`` are all of its targets."""

    def __init__(self, views: Sequence[TargetView], last_start: float, app_refused_at: float | None) -> None:
        now = views[0].now
        pauses = (view.status.schedule for view in views if view.status.schedule.upstream_pause)
        ends = (
            each.paused_at + each.upstream_pause for each in pauses if each.paused_at < now + CLOCK_TOLERANCE
        )
        self._paused_until = max(ends, default=0.0)
        self._yields_until = -math.inf if app_refused_at is None else app_refused_at + YIELD_SECONDS

        shortest = min(view.target.interval for view in views)
        gap = min(GAP_A_TARGET * (len(views) - 1), LONGEST_GAP, GAPS_SHARE * shortest / len(views))
        self._gap_ends = min(last_start, now) + gap

    def earliest(self, turn: Turn) -> float:
        """When this round may start. An operator's waits for nothing, and a confirmation for no gap."""
        if turn.trigger is Trigger.OPERATOR:
            return turn.at

        waits = [turn.at, self._paused_until, min(self._yields_until, turn.at + LONGEST_YIELD)]
        return max(*waits, turn.at if turn.trigger is Trigger.CONFIRMATION else self._gap_ends)
