"""Finds faint habits in a list that the screen can't tell from a random generator's.

Some models write such lists, above all when they reason at length. The bank's own examples show the
direction in which they still lean, and simulated generators show how far chance goes in that direction.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from servedby.fingerprint import features
from servedby.fingerprint.features import Rows
from servedby.fingerprint.numbers import LARGEST, Numbers

# Features depend on a list's length, so generators are simulated at several. A longer list is cut.
LENGTHS = (80, 120, 170, 230, 290, 350)
SIMULATED_LISTS = 100  # At each length.

# The simulated generators use the whole range. A list that spans less than this is not compared with them.
NARROWEST = LARGEST - 20


@dataclass(frozen=True)
class FaintHabits:
    """One kind of generator, and the direction from it to the bank's lists that seem to be its work."""

    repeats: bool  # Whether the generator draws with replacement.
    direction: Rows
    means: Rows  # Of the generator's lists along that direction, for each of the `LENGTHS`.
    deviations: Rows

    def strength(self, answer: Numbers) -> float:
        """How far the answer lies along the direction, in standard deviations of the generator's lists."""
        if _has_repeats(answer) != self.repeats or max(answer) - min(answer) < NARROWEST:
            return 0.0

        answer = answer[: LENGTHS[-1]]
        found = float(features.describe([answer])[0] @ self.direction)
        mean, deviation = (np.interp(len(answer), LENGTHS, each) for each in (self.means, self.deviations))
        return float((found - mean) / deviation)


def fit_habits(examples: Sequence[Numbers]) -> tuple[FaintHabits, ...]:
    """``examples`` are the bank's answers that seem random."""
    kinds = {
        repeats: [each for each in examples if _has_repeats(each) == repeats] for repeats in (True, False)
    }
    return tuple(_fit(lists, repeats) for repeats, lists in kinds.items() if lists)


def _fit(examples: Sequence[Numbers], repeats: bool) -> FaintHabits:
    """A diagonal discriminant, in which a feature counts as far as its difference is more than noise."""
    examples = [each[: LENGTHS[-1]] for each in examples]
    simulated = _simulate(repeats, seed=0)
    mix = np.array(
        [np.interp([len(each) for each in examples], LENGTHS, one) for one in np.eye(len(LENGTHS))]
    )
    shares = mix.mean(axis=1).astype(np.float32)

    difference = features.describe(examples).mean(axis=0) - shares @ simulated.mean(axis=1)
    variance = features.with_block_mean(shares @ simulated.var(axis=1))
    noise = variance * (1 / len(examples) + 1 / SIMULATED_LISTS) + 1e-12
    signal = features.with_block_mean(np.maximum(difference**2 - noise, 0))
    direction = difference * signal / (signal + noise) * (variance > 0) / (variance + 1e-12)

    # The direction was fitted to the lists above, which biases their scores. So fresh lists measure chance.
    chance = _simulate(repeats, seed=1) @ direction
    return FaintHabits(repeats, direction, chance.mean(axis=1), chance.std(axis=1, ddof=1) + 1e-6)


@functools.cache
def _simulate(repeats: bool, seed: int) -> Rows:
    """The features of a generator's lists. The axes are the length, the list and the feature."""
    rng = np.random.default_rng(seed)
    lengths = np.repeat(LENGTHS, SIMULATED_LISTS)
    lists = [tuple((rng.choice(LARGEST, length, replace=repeats) + 1).tolist()) for length in lengths]
    return features.describe(lists).reshape(len(LENGTHS), SIMULATED_LISTS, -1)


def _has_repeats(answer: Numbers) -> bool:
    return len(set(answer)) < len(answer)
