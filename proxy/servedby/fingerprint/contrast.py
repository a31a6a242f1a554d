"""Measures how much one group of answers differs from another, with no bank.

A discriminant learns which features matter. A permutation test can't, so its blocks of features have fixed
weights. The long blocks weigh most, because their noise averages out and one odd answer hardly moves them.
"""

from collections.abc import Sequence
from functools import lru_cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from servedby.fingerprint.numbers import LARGEST
from servedby.fingerprint.packing import LONGEST, Packed, unpack_array
from servedby.fingerprint.permutation import Gram, p_value

# Each block's length and weight, in the order of `_habits`.
BLOCKS = (
    (LARGEST, 2.0),  # how early each value first appears
    (LARGEST, 0.5),  # how often each value appears
    (100, 0.4),  # last two digits
    (3 * 36, 0.45),  # tens, by third of the list
    (4 * 10, 0.25),  # last digits, by quarter of the list
    (10 * 10, 0.3),  # which last digit follows which
    (8 * 8, 0.2),  # which eighth of the range follows which
    (8 * 8, 0.3),  # the eighths in which the first eight numbers lie
    (48, 0.2),  # step sizes
    (6 * 2, 0.1),  # repeats, by sixth of the list
)
_SIZES = [size for size, _ in BLOCKS]
_STARTS = np.cumsum([0, *_SIZES[:-1]])
_SHARES = np.array([weight for _, weight in BLOCKS]) / sum(weight for _, weight in BLOCKS)

# This is about the longest list that is asked for. A value that first appears later counts as never written.
HORIZON = 330

# A feature that varies less than this among the answers is constant, and rounding must not be magnified.
FLAT = 1e-6

# Twins and one model's own answers stay well under this effect; nearly all other families lie above it.
CLEAR_EFFECT = 0.08


class Contrast(msgspec.Struct, frozen=True):
    p_value: float
    # The squared distance between the groups' true means over the variance within them; 0 when alike.
    effect: float

    @property
    def clear(self) -> bool:
        return self.effect >= CLEAR_EFFECT


def likeness(answers: Sequence[Packed]) -> Gram:
    """Inner products of the answers' habits, standardised among them all, whatever their order."""
    rows = np.array([_habits(answer) for answer in answers], dtype=np.float64)
    rows -= rows.mean(axis=0)

    # A few answers give only a rough estimate of a feature's deviation, so it is divided by the root of that.
    rows /= np.sqrt(np.sqrt(np.mean(rows**2, axis=0)) + FLAT)
    return _block_cosines(rows)


def oddness_rank(earlier: Sequence[Packed], answer: Packed) -> int:
    """Rank one answer among them all. Rank 1 is the answer that shares the others' habits least.

    Habits are measured from a uniform distribution here. If they were centred on the answers' own mean, one
    foreign answer would cancel itself out.
    """
    rows = np.array([_habits(each) for each in (*earlier, answer)], dtype=np.float64)
    rows -= np.repeat(np.add.reduceat(rows, _STARTS, axis=1) / _SIZES, _SIZES, axis=1)
    shared = _block_cosines(rows).sum(axis=1)
    return int(np.count_nonzero(shared <= shared[-1]))


def _block_cosines(rows: NDArray[np.float64]) -> Gram:
    lengths = np.add.reduceat(rows**2, _STARTS, axis=1) + FLAT
    scaled: Gram = rows * np.repeat(np.sqrt(_SHARES / lengths), _SIZES, axis=1)
    return scaled @ scaled.T


def contrast(gram: Gram, earlier: range, later: range, level: float, rng: np.random.Generator) -> Contrast:
    """Test the answers at `later` against those at `earlier`. See `p_value` for `level`."""
    chosen = [*earlier, *later]
    part = gram[chosen][:, chosen]
    means = part.mean(axis=0)
    part = part - means - means[:, None] + means.mean()

    # Centring makes the two groups' sums opposite, so one block of the matrix gives both.
    scale = 1 / len(earlier) + 1 / len(later)
    between = part[-len(later) :, -len(later) :].sum() * scale
    within = (np.trace(part) - between) / (len(chosen) - 2) + FLAT

    return Contrast(p_value(part, len(later), level, rng), effect=float(scale * (between / within - 1)))


# Every round is tested against the same baseline. A row takes 5 KB, and this holds those of a few dozen
# targets.
@lru_cache(maxsize=1024)
def _habits(answer: Packed) -> NDArray[np.float32]:
    values = unpack_array(answer)
    places = np.arange(len(values))
    progress = places / len(values)
    eighth, digit = (values - 1) * 8 // LARGEST, values % 10

    first_place = np.full(LARGEST, LONGEST)
    np.minimum.at(first_place, values - 1, places)
    earliness = np.maximum(1 - first_place / HORIZON, 0)

    labels = (
        values - 1,
        values % 100,
        (progress * 3).astype(int) * 36 + values // 10,
        (progress * 4).astype(int) * 10 + digit,
        digit[:-1] * 10 + digit[1:],
        eighth[:-1] * 8 + eighth[1:],
        places[:8] * 8 + eighth[:8],
        (np.diff(values) + LARGEST) * 48 // (2 * LARGEST),
        (progress * 6).astype(int) * 2 + (places > first_place[values - 1]),
    )
    # Roots of smoothed shares, which evens out the variance of rare and common labels.
    shares = [
        np.sqrt((np.bincount(label, minlength=size) + 0.5) / (len(label) + size / 2))
        for label, size in zip(labels, _SIZES[1:], strict=True)
    ]
    return np.concatenate([earliness, *shares], dtype=np.float32)
