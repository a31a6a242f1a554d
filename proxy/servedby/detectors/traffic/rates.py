"""What a target bills for each part of a text, as its own counts have shown.

A count is a sum: so much for each token of text, for each turn, for each call, and so on. The rates are
fitted by Bayesian linear regression, one count at a time (a Kalman filter). The errors are assumed to grow
with the parts, and an outlier is clipped, so that no one count can move the rates far. Nothing is forgotten,
so the rates are an average of all the target's work, and slow padding hardly moves them.
"""

import math
from collections.abc import Iterator
from operator import mul
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from servedby.conversations.counts import Parts

# Each rate before any count, and its standard deviation. They are wide enough for any family.
_FIRST_RATES = (1.25, 0.1, 0.5, 0.5, 0.5, 0.5)
_FIRST_DOUBTS = (0.3, 0.2, 0.4, 0.4, 0.4, 0.5)
_FIRST_COVARIANCE = tuple(
    tuple(doubt**2 * (row == column) for column in range(len(_FIRST_DOUBTS)))
    for row, doubt in enumerate(_FIRST_DOUBTS)
)
_NOISE = (
    0.06,
    0.0,
    0.1,
    0.1,
    0.2,
    0.1,
)  # The standard deviation of each rate from one real text to the next.

OUTLIER = 3  # In standard deviations.
_SCATTER_COUNTS = 12  # The scatter is a moving average over about this many counts,
_LEAST_SCATTER = 0.2  # and a calm run is no promise that the next text is like the last.

# Fitting is slow, and the rates soon settle. After the first counts it takes only one in every few.
_FIRST_COUNTS, _COUNTS_APART = 100, 17


class Rates(Struct, frozen=True, omit_defaults=True):
    rates: tuple[float, ...] = _FIRST_RATES  # In the order of `Parts`.
    covariance: tuple[tuple[float, ...], ...] = _FIRST_COVARIANCE
    scatter: float = 1.0  # The variance of this target's errors, as a multiple of the usual one.
    counts: int = 0

    def shares(self, parts: Parts) -> Iterator[float]:
        """The tokens that each part is expected to take."""
        return map(mul, self.rates, parts)

    def expected(self, parts: Parts) -> float:
        return math.fsum(self.shares(parts))

    def doubt(self, parts: Parts) -> float:
        """The standard deviation of `expected`. It shrinks as counts of similar texts come in."""
        return math.sqrt(max(math.fsum(map(mul, self._leverage(parts), parts)), 0.0))

    def error(self, parts: Parts) -> float:
        """The standard deviation of one honest count about `expected`."""
        doubt = self.doubt(parts) if self.counts < _FIRST_COUNTS else 0
        return math.sqrt(self.scatter) * math.hypot(doubt, _noise(parts))

    def after(self, parts: Parts, tokens: int) -> Self:
        if self.counts > _FIRST_COUNTS and self.counts % _COUNTS_APART:
            return replace(self, counts=self.counts + 1)

        leverage = self._leverage(parts)
        variance = math.fsum(map(mul, leverage, parts)) + _noise(parts) ** 2
        limit = OUTLIER * math.sqrt(variance)
        error = min(max(tokens - self.expected(parts), -limit), limit)

        gains = [each / variance for each in leverage]
        scatter = self.scatter + (error**2 / variance - self.scatter) / _SCATTER_COUNTS
        return type(self)(
            tuple([rate + gain * error for rate, gain in zip(self.rates, gains, strict=True)]),
            tuple(
                tuple([cell - gain * each for cell, each in zip(row, leverage, strict=True)])
                for row, gain in zip(self.covariance, gains, strict=True)
            ),
            max(scatter, _LEAST_SCATTER),
            self.counts + 1,
        )

    def _leverage(self, parts: Parts) -> list[float]:
        return [math.fsum(map(mul, row, parts)) for row in self.covariance]


def _noise(parts: Parts) -> float:
    """A count is a whole number, so it is never surer than one token."""
    return math.hypot(1, *map(mul, _NOISE, parts))
