"""Counts of what a target has lately shown. They are forgotten as it sends more replies, or with time."""

from typing import Self

from msgspec import Struct

from servedby.detectors.traffic.shares import STALE_SECONDS

REMEMBERED_REPLIES = 2000

# One case fades to this in about 4,600 replies. A target with less has a clean past.
TRACE = 0.1


def faded(count: float, *, adds_one: bool) -> float:
    """A count after one more reply, with exponential forgetting. It is 0 once only a trace is left."""
    count = count * (1 - 1 / REMEMBERED_REPLIES) + adds_one
    return round(count, 6) if count >= TRACE else 0.0


class Skips(Struct, frozen=True, omit_defaults=True):
    """How many calls or replies could not be checked. It starts over when none has come for long."""

    count: int = 0
    at: float = 0.0

    def plus(self, more: int, at: float) -> Self:
        count = self.count if at - self.at < STALE_SECONDS else 0
        return type(self)(count + more, at if more else self.at)
