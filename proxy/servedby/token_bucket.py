"""A rate limit that allows a burst."""

from msgspec import Struct


class TokenBucket(Struct, frozen=True):
    """Holds up to ``size`` tokens, and gains ``rate`` of them a second.

    Its whole state is the time at which it will be full again. The caller keeps that number, which is 0 for
    a new bucket, so that it can be stored, and any clock will do.
    """

    size: float
    rate: float

    def left(self, full_at: float, now: float) -> float:
        """The tokens that it holds. That is below zero after more were taken than it had."""
        return self.size - max(full_at - now, 0.0) * self.rate

    def take(self, full_at: float, now: float, tokens: float = 1.0) -> float:
        """Return the time at which it will be full again, whether or not it had that many."""
        return max(full_at, now) + tokens / self.rate
