"""The blocks of features that the nested rows choose from: those in use, and those tried and dropped.

Offering only the blocks in use would carry a choice made on the whole corpus into every fold.
"""

from functools import partial

import numpy as np

from servedby.fingerprint import features
from servedby.fingerprint.features import Block, Floats, Integers, bins, root_shares
from servedby.fingerprint.numbers import LARGEST

PAIR_BUCKETS = 4096


def _fading_earliness(values: Integers, places: int) -> Floats:
    seen, first_position = np.unique(values, return_index=True)
    earliness = np.zeros(LARGEST)
    earliness[seen - 1] = np.exp(-first_position / places)
    return earliness


def _range_by_quarter(values: Integers) -> Floats:
    return np.concatenate([root_shares(part, 16) for part in np.array_split(bins(values, 16), 4)])


def _hundreds_and_digits_by_half(values: Integers) -> Floats:
    halves = np.array_split(values // 100 * 10 + values % 10, 2)
    return np.concatenate([root_shares(half, 40) for half in halves])


def _hundreds_triples(values: Integers) -> Floats:
    hundreds = values // 100
    return root_shares(hundreds[:-2] * 16 + hundreds[1:-1] * 4 + hundreds[2:], 64)


def _fine_transitions(values: Integers) -> Floats:
    return root_shares(bins(values[:-1], 16) * 16 + bins(values[1:], 16), 256)


def _exact_steps(values: Integers) -> Floats:
    return root_shares(np.diff(values) + LARGEST, 2 * LARGEST)


def _exact_pairs(values: Integers) -> Floats:
    """Neighbouring values, in buckets by Knuth's multiplicative hash."""
    hashes = (values[:-1] * LARGEST + values[1:]) * 2654435761 % 2**32
    return np.sqrt(np.bincount(hashes * PAIR_BUCKETS // 2**32, minlength=PAIR_BUCKETS))


def _successors(values: Integers) -> Floats:
    """For each value, how far above the mean the next one lies."""
    sums = np.bincount(values[:-1] - 1, weights=values[1:] - values.mean(), minlength=LARGEST)
    return sums.astype(np.float64)


VALUE_BLOCKS: tuple[Block, ...] = (
    *features.VALUE_BLOCKS,
    *(partial(_fading_earliness, places=places) for places in (8, 16, 32, 96)),
)
ORDER_BLOCKS: tuple[Block, ...] = (
    *features.ORDER_BLOCKS,
    _range_by_quarter,
    _hundreds_and_digits_by_half,
    _hundreds_triples,
    _fine_transitions,
    _exact_steps,
    _exact_pairs,
    _successors,
)
