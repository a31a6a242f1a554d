"""An answer's habits as a vector, in blocks that each look at one kind of habit. Needs no bank.

Models avoid repeating themselves, so a histogram of 300 draws from 355 values saturates, and most of
what tells them apart lies in the order. Counts enter as square roots of shares, which evens out their
variance (the Hellinger transform).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from servedby.fingerprint.numbers import LARGEST, Numbers

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Rows = NDArray[np.float32]

# The start of a list is chosen freely, before the wish not to repeat takes over.
OPENING = 48
FIRST_PLACES = 8

# Bins are as fine as 300 numbers can fill, at a few numbers to a cell.
FIRST_PLACE_BINS = 12
STEP_BINS = 48
TRANSITION_BINS = 8
TRIPLE_BINS = 5
LAGS = 12

# Differences up to this size get bins of their own: a model that walks through the range makes many.
NEAR = 24
NEAR_BIN_WIDTH = 3


def value_counts(numbers: Sequence[int] | Integers) -> Integers:
    """How often each value from 1 to 355 occurs."""
    return np.bincount(np.asarray(numbers, dtype=np.int64) - 1, minlength=LARGEST)


def root_shares(labels: Integers, size: int) -> Floats:
    """The square root of each label's share, with half a count added to every one."""
    counts = np.bincount(labels, minlength=size) + 0.5
    roots: Floats = np.sqrt(counts / counts.sum())
    return roots


def bins(values: Integers, count: int) -> Integers:
    return (values - 1) * count // LARGEST


def _frequencies(values: Integers) -> Floats:
    return root_shares(values - 1, LARGEST)


def _opening(values: Integers) -> Floats:
    return root_shares(values[:OPENING] - 1, LARGEST)


def _earliness(values: Integers) -> Floats:
    """For each value, 1 if it comes first, falling to 0 the later it first appears."""
    seen, first_position = np.unique(values, return_index=True)
    earliness = np.zeros(LARGEST)
    earliness[seen - 1] = 1 - first_position / len(values)
    return earliness


def _first_places(values: Integers) -> Floats:
    return np.eye(FIRST_PLACE_BINS)[bins(np.resize(values, FIRST_PLACES), FIRST_PLACE_BINS)].ravel()


def _tens_by_third(values: Integers) -> Floats:
    return np.concatenate([root_shares(part, LARGEST // 10 + 1) for part in np.array_split(values // 10, 3)])


def _last_digits_by_quarter(values: Integers) -> Floats:
    return np.concatenate([root_shares(part, 10) for part in np.array_split(values % 10, 4)])


def _last_digit_pairs(values: Integers) -> Floats:
    return root_shares(values[:-1] % 10 * 10 + values[1:] % 10, 100)


def _last_two_digits(values: Integers) -> Floats:
    return root_shares(values % 100, 100)


def _steps(values: Integers) -> Floats:
    return root_shares((np.diff(values) + LARGEST) * STEP_BINS // (2 * LARGEST), STEP_BINS)


def _transitions(values: Integers) -> Floats:
    """Which part of the range follows which, one, two and three places on."""
    coarse = bins(values, TRANSITION_BINS)
    pairs = [coarse[:-lag] * TRANSITION_BINS + coarse[lag:] for lag in (1, 2, 3)]
    return np.concatenate([root_shares(pair, TRANSITION_BINS**2) for pair in pairs])


def _triples(values: Integers) -> Floats:
    coarse = bins(values, TRIPLE_BINS)
    return root_shares((coarse[:-2] * TRIPLE_BINS + coarse[1:-1]) * TRIPLE_BINS + coarse[2:], TRIPLE_BINS**3)


def _returns(values: Integers) -> Floats:
    """How closely the list comes back to where it was, two to six places earlier."""
    gaps = [np.clip(values[lag:] - values[:-lag], -NEAR, NEAR) + NEAR for lag in range(2, 7)]
    return np.concatenate(
        [root_shares(gap // NEAR_BIN_WIDTH, 2 * NEAR // NEAR_BIN_WIDTH + 1) for gap in gaps]
    )


def _repeats(values: Integers) -> Floats:
    """How soon a value is used again, on a doubling scale, and in which sixth of the list."""
    positions = np.argsort(values, kind="stable")
    is_repeat = np.diff(values[positions]) == 0

    distance = np.minimum(np.log2(np.diff(positions)[is_repeat]).astype(np.int64), 8)
    sixth = positions[1:][is_repeat] * 6 // len(values)
    counts = np.concatenate([np.bincount(distance, minlength=9), np.bincount(sixth, minlength=6)])
    return np.sqrt(counts / len(values))


def _lags(values: Integers) -> Floats:
    """How much a value resembles the one a few places before: in size, and in its last digit."""
    centred = values - values.mean()
    spread = centred @ centred + 1
    digits = values % 10

    lags = range(1, LAGS + 1)
    correlations = [centred[lag:] @ centred[:-lag] / spread for lag in lags]
    same_digit = [np.count_nonzero(digits[lag:] == digits[:-lag]) / len(values) for lag in lags]
    return np.array(correlations + same_digit)


Block = Callable[[Integers], Floats]

VALUE_BLOCKS: tuple[Block, ...] = (_frequencies, _opening, _earliness, _last_two_digits)
ORDER_BLOCKS: tuple[Block, ...] = (
    _first_places,
    _tens_by_third,
    _last_digits_by_quarter,
    _last_digit_pairs,
    _steps,
    _transitions,
    _triples,
    _returns,
    _repeats,
    _lags,
)
_BLOCKS = VALUE_BLOCKS + ORDER_BLOCKS


@dataclass(frozen=True)
class Layout:
    """How a row's columns divide into blocks, and into those about values and those about order."""

    value_sizes: tuple[int, ...]
    order_sizes: tuple[int, ...]

    @property
    def groups(self) -> tuple[slice, slice]:
        return slice(sum(self.value_sizes)), slice(sum(self.value_sizes), None)

    def split(self, rows: Rows) -> list[Rows]:
        return np.split(rows, np.cumsum(self.value_sizes + self.order_sizes)[:-1], axis=-1)


def _sizes(blocks: Sequence[Block]) -> tuple[int, ...]:
    return tuple(len(block(np.arange(1, LARGEST + 1))) for block in blocks)


LAYOUT = Layout(_sizes(VALUE_BLOCKS), _sizes(ORDER_BLOCKS))
BLOCK_SIZES = LAYOUT.value_sizes + LAYOUT.order_sizes
SIZE = sum(BLOCK_SIZES)


def describe(answers: Sequence[Numbers]) -> Rows:
    """One row of raw features for each answer."""
    rows = np.empty((len(answers), SIZE), dtype=np.float32)
    for row, answer in zip(rows, answers, strict=True):
        row[:] = _row(tuple(answer))
    return rows


# A new answer is weighed alone, and then read with each of its neighbours. A row takes 8 KB.
@lru_cache(maxsize=256)
def _row(answer: Numbers) -> Rows:
    if not answer or min(answer) < 1 or max(answer) > LARGEST:
        raise ValueError(f"an answer must be a list of numbers from 1 to {LARGEST}")

    values = np.array(answer, dtype=np.int64)
    return np.concatenate([block(values) for block in _BLOCKS], dtype=np.float32)


def with_block_mean(variance: Rows, layout: Layout = LAYOUT) -> Rows:
    """Average each feature's variance with that of its whole block."""
    return np.concatenate([(block + block.mean()) / 2 for block in layout.split(variance)])


def scale_of(variance: Rows, layout: Layout = LAYOUT) -> Rows:
    """What to divide features by. The block's part in it stops rare features from blowing up."""
    scale: Rows = np.sqrt(with_block_mean(variance, layout) + np.float32(1e-12))
    return scale


def standardise(rows: Rows, mean: Rows, scale: Rows, layout: Layout = LAYOUT) -> Rows:
    """In place, standardise each feature, then give each block a fixed length so that none can dominate.

    The length is the fourth root of the block's size: midway between equal blocks and equal features.
    """
    rows -= mean
    rows /= scale
    for block in layout.split(rows):
        block *= block.shape[1] ** 0.25 / np.maximum(np.linalg.norm(block, axis=1, keepdims=True), 1e-6)
    return rows
