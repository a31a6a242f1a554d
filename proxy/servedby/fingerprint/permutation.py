"""A two-sample permutation test whose p-value stays valid, and cheap, far out in the tail.

The statistic is the squared distance between the two groups' means. The only assumption is that the answers
are exchangeable. If there are few ways to split them, all are tried. Otherwise they are sampled. A plain
sample would need a billion draws to show p = 1e-9, so the sample favours splits whose members resemble each
other, and weights correct for that. Counting the observed split among the draws keeps the p-value valid for
any number of draws and any proposal that ignores the labels (Harrison's correction for importance sampling).
"""

import itertools
import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

# Inner products of the answers' features, centred on their mean. The group under test comes last.
Gram = NDArray[np.float64]
Splits = NDArray[np.intp]

# Listing this many splits takes a few milliseconds.
MOST_LISTED = 40_000

# Sampling stops early only to accept the answers as alike, which can't add a false alarm.
PLAIN_DRAWS = (64, 1024)
ENOUGH_HITS = 8
ROUGH_DRAWS = 512
CLEARLY_ABOVE = 300
FINAL_DRAWS = 8192

# A sampled p-value scatters around the true one, so the line must lie this far above the smallest.
SAMPLING_HEADROOM = 2

# How strongly a proposal prefers the next member to resemble those it has, in standard deviations.
# A mixture, because the best tilt depends on the data.
TILTS = np.array([0.8, 1.7, 3.5])

# Give this level when no alarm depends on the result. The test then stops at its first estimate.
NO_ALARM_LEVEL = 0.0

# Sums of the same numbers in another order must still count as ties.
ROUNDING = 1e-9


def smallest_level(total: int, group: int) -> float:
    """The lowest alarm line that a perfectly separated group of this size reaches.

    It never rises with `total`: the last sizes that are listed promise no more than the first sampled one.
    """
    splits = _distinct_splits(total, group)
    return max(1 / splits, SAMPLING_HEADROOM / max(splits, MOST_LISTED))


def p_value(gram: Gram, group: int, level: float, rng: np.random.Generator) -> float:
    """The chance of a split as extreme as the last `group` answers. Precise only near `level` or below."""
    total = len(gram)
    observed = gram[-group:, -group:].sum() - ROUNDING

    for draws in PLAIN_DRAWS:
        members = rng.permuted(np.tile(np.arange(total) < group, (draws, 1)), axis=1)
        hits = np.count_nonzero(_statistics(gram, members) >= observed)
        if hits >= ENOUGH_HITS and hits / draws > 4 * level:
            return float((hits + 1) / (draws + 1))

        if _distinct_splits(total, group) <= MOST_LISTED:
            return float(np.mean(_statistics(gram, _every_split(total, group)) >= observed))

    rough = _weighted_p_value(gram, group, observed, ROUGH_DRAWS, rng)
    if rough > CLEARLY_ABOVE * level:
        return rough
    return _weighted_p_value(gram, group, observed, FINAL_DRAWS, rng)


def _distinct_splits(total: int, group: int) -> int:
    """A split into equal halves ties with its mirror image."""
    return math.comb(total, group) // (2 if total == 2 * group else 1)


def _statistics(gram: Gram, members: NDArray[np.bool_]) -> NDArray[np.float64]:
    indicators = members.astype(np.float64)
    sums: NDArray[np.float64] = np.einsum("ij,ij->i", indicators @ gram, indicators)
    return sums


@lru_cache(maxsize=16)
def _every_split(total: int, group: int) -> NDArray[np.bool_]:
    return _members(np.array(list(itertools.combinations(range(total), group))), total)


def _members(splits: Splits, total: int) -> NDArray[np.bool_]:
    members = np.zeros((len(splits), total), dtype=np.bool_)
    np.put_along_axis(members, splits, True, axis=1)
    return members


def _weighted_p_value(gram: Gram, group: int, observed: float, draws: int, rng: np.random.Generator) -> float:
    """Build each split one member at a time. Split 0 is the observed one, in a random order."""
    total = len(gram)
    splits = np.arange(draws + 1)
    own_tilt = rng.integers(len(TILTS), size=draws + 1)
    observed_order = total - 1 - rng.permutation(group)
    spread = gram[~np.eye(total, dtype=np.bool_)].std() + ROUNDING

    # Each split is a column, since numpy is slow on short rows. A member's likeness is minus infinity.
    likeness = np.zeros((total, draws + 1))
    odds = np.empty((len(TILTS), *likeness.shape))

    # Under each tilt, how much likelier each split is than under a uniform choice.
    ratios = np.ones((len(TILTS), draws + 1))

    for taken in range(group):
        tilts = TILTS[:, None, None] / (spread * math.sqrt(max(taken, 1)))
        np.exp(np.multiply(tilts, likeness - likeness.max(axis=0), out=odds), out=odds)

        running = np.select([own_tilt == each for each in range(len(TILTS))], list(odds))
        for row in range(1, total):  # Several times as fast as `cumsum`.
            running[row] += running[row - 1]
        chosen = (running <= rng.random(draws + 1) * running[-1]).sum(axis=0)
        chosen[0] = observed_order[taken]

        ratios *= odds[:, chosen, splits] / odds.sum(axis=1) * (total - taken)
        likeness += gram.take(chosen, axis=1)
        likeness[chosen, splits] = -np.inf

    extreme = _statistics(gram, np.isinf(likeness).T) >= observed
    return min(1.0, float(np.mean(extreme / ratios.mean(axis=0))))
