"""An answer's habits as a vector, in blocks that each look at one kind of habit. Needs no bank.

Models avoid repeating themselves, so a histogram of 300 draws from 355 values saturates, and most of
what tells them apart lies in the order. Counts enter as square roots of shares, which evens out their
variance (the Hellinger transform).
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from servedby.fingerprint.numbers import LARGEST, Numbers

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Rows = NDArray[np.float32]

# At the start of a list, a model does not yet have to avoid the values that it has used.
FIRST_PLACES = 8
FIRST_STRETCH = 50

# The place that stands for "never written". It lies past the end of any list that a probe asks for.
NEVER = 400

# Bins are as fine as 300 numbers can fill, at a few numbers to a cell.
FIRST_PLACE_BINS = 12
STEP_BINS = 48
TRANSITION_BINS = 8
TRIPLE_BINS = 5

# Models avoid writing a value near a recent one. These say how far back, and how near, that is measured.
LAGS = 24
NEARNESS = (0, 2, 10)
WIDEST_GAP = 8

# Waits are binned on a scale of half octaves, which ends at about 100 places.
WAIT_BINS = 14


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


def _written_again(values: Integers) -> Floats:
    return (value_counts(values) > 1).astype(np.float64)


def _first_appearance(values: Integers) -> Integers:
    places = np.full(LARGEST, NEVER)
    seen, first = np.unique(values, return_index=True)
    places[seen - 1] = np.minimum(first, NEVER)
    return places


def _earliness(values: Integers) -> Floats:
    """For each value, 1 if it comes first, falling to 0 the later it first appears."""
    return np.maximum(1 - _first_appearance(values) / len(values), 0)


def _opening(values: Integers) -> Floats:
    """How early each value appears, on a logarithmic scale. The first few dozen places count most."""
    return -np.log(_first_appearance(values) + 3)


def _first_places(values: Integers) -> Floats:
    return np.eye(FIRST_PLACE_BINS)[bins(np.resize(values, FIRST_PLACES), FIRST_PLACE_BINS)].ravel()


def _tens_by_third(values: Integers) -> Floats:
    return np.concatenate([root_shares(part, LARGEST // 10 + 1) for part in np.array_split(values // 10, 3)])


def _last_digits_by_quarter(values: Integers) -> Floats:
    return np.concatenate([root_shares(part, 10) for part in np.array_split(values % 10, 4)])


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


def _recurrences(labels: Integers) -> tuple[Integers, Integers]:
    """The places at which a label comes again, and how many places it had waited."""
    places = np.argsort(labels, kind="stable")
    is_again = np.diff(labels[places]) == 0
    return places[1:][is_again], np.diff(places)[is_again]


def _repeats(values: Integers) -> Floats:
    """How soon a value is used again, on a doubling scale, and in which sixth of the list."""
    places, waits = _recurrences(values)
    octaves = np.bincount(np.minimum(np.log2(waits).astype(np.int64), 8), minlength=9)
    sixths = np.bincount(places * 6 // len(values), minlength=6)
    roots: Floats = np.sqrt(np.concatenate([octaves, sixths]) / len(values))
    return roots


def _waits(values: Integers) -> Floats:
    """How soon the list returns to a last digit, to a ten, to two last digits and to a fifty."""
    waits = [_recurrences(labels)[1] for labels in (values % 10, values // 10, values % 100, values // 50)]
    halves = [np.minimum((2 * np.log2(each)).astype(np.int64), WAIT_BINS - 1) for each in waits]
    return np.concatenate([root_shares(each, WAIT_BINS) for each in halves])


def _neighbours(values: Integers) -> Floats:
    """How often a value is at or near the one that came a given number of places before it."""
    padded = np.concatenate([values, np.full(LAGS, 2 * LARGEST)])
    gaps = np.abs(sliding_window_view(padded[1:], len(values)) - values)
    roots: Floats = np.sqrt(np.concatenate([(gaps <= near).mean(axis=1) for near in NEARNESS]))
    return roots


def _gaps(values: Integers) -> Floats:
    """How far each value lies from the nearest one written before it, in the first two stretches."""
    start = values[: 2 * FIRST_STRETCH]
    is_earlier = np.tri(len(start), k=-1, dtype=np.bool_)
    gaps = np.abs(start[:, None] - start).min(axis=1, where=is_earlier, initial=WIDEST_GAP)
    return np.concatenate([root_shares(part, WIDEST_GAP + 1) for part in np.split(gaps, [FIRST_STRETCH])])


_VALUE_BLOCKS = (_frequencies, _written_again, _earliness, _opening, _last_two_digits)
_ORDER_BLOCKS = (
    _first_places,
    _tens_by_third,
    _last_digits_by_quarter,
    _steps,
    _transitions,
    _triples,
    _repeats,
    _waits,
    _neighbours,
    _gaps,
)
_BLOCKS = _VALUE_BLOCKS + _ORDER_BLOCKS

_ENDS = np.cumsum([len(block(np.arange(1, LARGEST + 1))) for block in _BLOCKS])
SIZE = int(_ENDS[-1])

# The columns that a discriminant may be fitted on: all of them, those about values, and those about order.
_VALUE_SIZE = int(_ENDS[len(_VALUE_BLOCKS) - 1])
VIEWS = (range(SIZE), range(_VALUE_SIZE), range(_VALUE_SIZE, SIZE))


def describe(answers: Sequence[Numbers]) -> Rows:
    """One row of raw features for each answer."""
    rows = np.empty((len(answers), SIZE), dtype=np.float32)
    for row, answer in zip(rows, answers, strict=True):
        row[:] = _row(tuple(answer))
    return rows


# A new answer is weighed alone, and then read with each of its neighbours. A row takes 9 KB.
@lru_cache(maxsize=256)
def _row(answer: Numbers) -> Rows:
    if not answer or min(answer) < 1 or max(answer) > LARGEST:
        raise ValueError(f"an answer must be a list of numbers from 1 to {LARGEST}")

    values = np.array(answer, dtype=np.int64)
    return np.concatenate([block(values) for block in _BLOCKS], dtype=np.float32)


def _blocks_of(rows: Rows, columns: range = VIEWS[0]) -> list[Rows]:
    ends = [end - columns.start for end in _ENDS.tolist() if columns.start < end <= columns.stop]
    return [rows[..., start:end] for start, end in pairwise([0, *ends])]


def with_block_mean(variance: Rows, columns: range = VIEWS[0]) -> Rows:
    """Average each feature's variance with that of its whole block. That keeps rare features in bounds."""
    return np.concatenate([(block + block.mean()) / 2 for block in _blocks_of(variance, columns)])


def standardise(rows: Rows, mean: Rows, scale: Rows) -> Rows:
    """In place, standardise each feature, and give each block a fixed length so that none can dominate.

    The length is the fourth root of the block's size. That is midway between giving every block the same
    weight and giving every feature the same weight.
    """
    rows -= mean
    rows /= scale
    for block in _blocks_of(rows):
        lengths = np.sqrt(np.einsum("af,af->a", block, block))
        block *= block.shape[1] ** 0.25 / np.maximum(lengths[:, None], 1e-6)
    return rows
