"""An answer's habits as a vector, in blocks that each look at one kind of habit. Needs no bank.

Models avoid repeating themselves, so a histogram of 300 draws from 355 values saturates, and most of
what tells them apart lies in the order. Counts enter as square roots of shares, which evens out their
variance (the Hellinger transform).
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from servedby.fingerprint.numbers import LARGEST, Numbers

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Rows = NDArray[np.float32]

# The start of a list is chosen freely, before the wish not to repeat takes over.
OPENING = 48
QUARTERS = 4
VALUE_BINS = 16
STEP_BINS = 48
TRANSITION_BINS = 8
LAGS = 12


def value_counts(numbers: Sequence[int] | Integers) -> Integers:
    """How often each value from 1 to 355 occurs."""
    return np.bincount(np.asarray(numbers, dtype=np.int64) - 1, minlength=LARGEST)


def root_shares(labels: Integers, size: int) -> Floats:
    """The square root of each label's share, with half a count added to every one."""
    counts = np.bincount(labels, minlength=size) + 0.5
    return np.sqrt(counts / counts.sum())


def bins(values: Integers, count: int) -> Integers:
    return (values - 1) * count // LARGEST


def values_by_quarter(values: Integers) -> Floats:
    quarters = np.array_split(bins(values, VALUE_BINS), QUARTERS)
    return np.concatenate([root_shares(quarter, VALUE_BINS) for quarter in quarters])


def _frequencies(values: Integers) -> Floats:
    return root_shares(values - 1, LARGEST)


def _opening(values: Integers) -> Floats:
    return root_shares(values[:OPENING] - 1, LARGEST)


def _earliness(values: Integers) -> Floats:
    """For each value, 1 if it comes first, fading to 0 the later it first appears."""
    seen, first_position = np.unique(values, return_index=True)
    earliness = np.zeros(LARGEST)
    earliness[seen - 1] = np.exp(-first_position / (2 * OPENING))
    return earliness


def _last_digits_by_quarter(values: Integers) -> Floats:
    return np.concatenate([root_shares(quarter, 10) for quarter in np.array_split(values % 10, QUARTERS)])


def _last_two_digits(values: Integers) -> Floats:
    return root_shares(values % 100, 100)


def _steps(values: Integers) -> Floats:
    return root_shares((np.diff(values) + LARGEST) * STEP_BINS // (2 * LARGEST), STEP_BINS)


def _transitions(values: Integers) -> Floats:
    coarse = bins(values, TRANSITION_BINS)
    return root_shares(coarse[:-1] * TRANSITION_BINS + coarse[1:], TRANSITION_BINS**2)


def _lags(values: Integers) -> Floats:
    """How much a value resembles the one a few places before: in size, and in its last digit."""
    centred = values - values.mean()
    spread = centred @ centred + 1
    digits = values % 10

    lags = range(1, LAGS + 1)
    correlations = [centred[lag:] @ centred[:-lag] / spread for lag in lags]
    same_digit = [np.count_nonzero(digits[lag:] == digits[:-lag]) / len(values) for lag in lags]
    return np.array(correlations + same_digit)


_BLOCKS: tuple[Callable[[Integers], Floats], ...] = (
    _frequencies,
    _opening,
    _earliness,
    values_by_quarter,
    _last_digits_by_quarter,
    _last_two_digits,
    _steps,
    _transitions,
    _lags,
)

BLOCK_SIZES = tuple(len(block(np.arange(1, LARGEST + 1))) for block in _BLOCKS)
SIZE = sum(BLOCK_SIZES)
_BLOCK_STARTS = np.cumsum((0, *BLOCK_SIZES[:-1]))


def describe(answers: Sequence[Numbers]) -> Rows:
    """One row of raw features for each answer."""
    rows = np.empty((len(answers), SIZE), dtype=np.float32)
    for row, answer in zip(rows, answers, strict=True):
        if not answer or min(answer) < 1 or max(answer) > LARGEST:
            raise ValueError(f"an answer must be a list of numbers from 1 to {LARGEST}")

        values = np.array(answer, dtype=np.int64)
        row[:] = np.concatenate([block(values) for block in _BLOCKS])
    return rows


def spread_of(rows: Rows) -> tuple[Rows, Rows]:
    """The mean and the scale by which to standardise features."""
    deviation = rows.std(axis=0)
    return rows.mean(axis=0), np.where(deviation > 1e-6, deviation, np.float32(1))


def standardise(rows: Rows, mean: Rows, scale: Rows) -> Rows:
    """Standardise each feature, then give each block unit length so that all blocks weigh the same."""
    standard = rows - mean
    standard /= scale
    for block in np.split(standard, _BLOCK_STARTS[1:], axis=1):
        block /= np.maximum(np.linalg.norm(block, axis=1, keepdims=True), 1e-6)
    return standard


def embed(answers: Sequence[Numbers]) -> Rows:
    """Features standardised among these answers alone. The order of the answers plays no part."""
    rows = describe(answers)
    return standardise(rows, *spread_of(rows))
