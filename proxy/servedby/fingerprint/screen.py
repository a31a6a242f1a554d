"""Recognises lists that no language model wrote. It needs no bank.

A list that follows a rule has no variety, and a random generator's list has no habits. A model can't hide its
habits: above all, it jumps across the range and hardly ever writes two close values in a row. Each test for a
habit is set so that about one generator's list in a million shows that habit by chance.
"""

import math
from functools import lru_cache

import numpy as np

from servedby.fingerprint.features import Floats, Integers
from servedby.fingerprint.numbers import Numbers

# A step is small if it spans at most a tenth of the list's range, as 19% of a generator's steps do.
SMALL_STEP = 0.1
GENERATOR_SMALL_STEPS = 1 - (1 - SMALL_STEP) ** 2
# However short the list, fewer small steps than this are taken for a habit.
FEWEST_SMALL_STEPS = 0.05

# A list follows a rule if this share of its steps are small, or are one of a few sizes,
MOST_RULE_STEPS = 0.7
RULE_STEP_SIZES = 4
# or if it goes round and round a few values.
FEWEST_DISTINCT = 0.1

HABIT_BINS = 10
HABIT_DEVIATIONS = 4.75  # Chance goes this many standard deviations out once in a million times.
CHI_SQUARE_LINE = 77.2  # It is as rare, for three histograms of ten bins: 27 degrees of freedom.


# A new answer is screened alone, and then with each of its neighbours.
@lru_cache(maxsize=256)
def is_mechanical(numbers: Numbers) -> bool:
    """True for a random generator, a shuffled or sorted range, a count, a constant or a progression."""
    return follows_rule(numbers) or not _shows_habits(np.array(numbers, dtype=np.int64))


def seems_random(numbers: Numbers) -> bool:
    """True for the mechanical lists that involve chance. A few models write such lists too."""
    return is_mechanical(numbers) and not follows_rule(numbers)


def written_by_a_model(answers: list[Numbers]) -> list[Numbers]:
    return [answer for answer in answers if not is_mechanical(answer)]


def follows_rule(numbers: Numbers) -> bool:
    """True for the mechanical lists that involve no chance."""
    values = np.array(numbers, dtype=np.int64)
    if len(np.unique(values)) <= max(FEWEST_DISTINCT * len(values), 2):
        return True

    # Steps over two places show two progressions that take turns.
    shares = (_small_steps(values), _commonest(np.diff(values)), _commonest(values[2:] - values[:-2]))
    return max(shares) > MOST_RULE_STEPS


def _small_steps(values: Integers) -> float:
    return float(np.mean(np.abs(np.diff(values)) <= SMALL_STEP * np.ptp(values)))


def _commonest(steps: Integers) -> float:
    _, counts = np.unique(steps, return_counts=True)
    return float(np.sort(counts)[-RULE_STEP_SIZES:].sum() / len(steps))


def _shows_habits(values: Integers) -> bool:
    """Whether the list differs from uniform draws over its own range, with or without replacement."""
    error = math.sqrt(GENERATOR_SMALL_STEPS * (1 - GENERATOR_SMALL_STEPS) / len(values))
    leaps = _small_steps(values) < max(GENERATOR_SMALL_STEPS - HABIT_DEVIATIONS * error, FEWEST_SMALL_STEPS)
    return leaps or _has_odd_repeats(values) or _unevenness(values) > CHI_SQUARE_LINE


def _has_odd_repeats(values: Integers) -> bool:
    """Compare the number of values never drawn with its mean and variance in the occupancy problem."""
    span, distinct = int(np.ptp(values)) + 1, len(np.unique(values))
    if distinct == min(len(values), span):
        return False

    mean = span * (1 - 1 / span) ** len(values)
    variance = span * (span - 1) * (1 - 2 / span) ** len(values) + mean - mean**2
    return (span - distinct - mean) ** 2 > HABIT_DEVIATIONS**2 * (variance + 1)


def _unevenness(values: Integers) -> float:
    """Pearson's chi-square, summed over last digits, parts of the range and sizes of step."""
    offsets = values - values.min()
    span = int(offsets.max()) + 1
    even = np.ones(span)

    # Steps have a triangular distribution, which is cut into bins of equal chance.
    steps = np.convolve(even, even)
    step_bins = ((np.cumsum(steps) - steps / 2) / steps.sum() * HABIT_BINS).astype(np.int64)

    return (
        _chi_square(offsets, np.arange(span) % HABIT_BINS, even)
        + _chi_square(offsets, np.arange(span) * HABIT_BINS // span, even)
        + _chi_square(np.diff(offsets) + span - 1, step_bins, steps)
    )


def _chi_square(outcomes: Integers, bin_of: Integers, chances: Floats) -> float:
    expected = np.bincount(bin_of, weights=chances) * len(outcomes) / chances.sum()
    observed = np.bincount(bin_of[outcomes], minlength=len(expected))
    possible = expected > 0
    return float(((observed - expected)[possible] ** 2 / expected[possible]).sum())
