"""Small statistical tools that several tests share."""

import math
from collections.abc import Sequence
from statistics import fmean

Z_95 = 1.96  # A 95% interval reaches this many standard errors to each side.


def cusum(height: float, step: float, ceiling: float = math.inf) -> float:
    """Move a CUSUM chart (Page's test) by one observation.

    The chart never goes below zero, so a long honest past earns no credit. The ceiling keeps an alarm from
    outlasting its cause.
    """
    return min(max(height + step, 0.0), ceiling)


def mixture_step(odds: float, share: float) -> float:
    """The log-likelihood ratio of one observation, if only ``share`` of them come from another source."""
    return math.log(1 - share + share * odds)


def share_above(some: Sequence[float], others: Sequence[float]) -> float:
    """The Mann-Whitney statistic: the share of pairs in which ``some`` is larger. A tie counts as half."""
    return fmean((one > other) + (one == other) / 2 for one in some for other in others)
