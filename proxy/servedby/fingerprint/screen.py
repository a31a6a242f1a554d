"""Recognising lists that no language model wrote. Needs no bank.

Asked for random numbers, a model overdoes it: it leaps across the range and hardly ever writes two close
values in a row. A generator or a shuffle has no such fear, and a rule has no variety.
"""

import numpy as np

from servedby.fingerprint.features import Integers
from servedby.fingerprint.numbers import Numbers

# A step is small if it spans under a tenth of the list's range, as 19% of a generator's steps do and
# almost none of a model's. At half of that, the line is four standard errors below a generator's 300 numbers.
SMALL_STEP = 0.1
MOST_SMALL_STEPS = 0.095

# A list follows a rule if most of its steps, taken around the range, are one of a few sizes.
RULE_STEP_SIZES = 4
MOST_RULE_STEPS = 0.7


def is_mechanical(numbers: Numbers) -> bool:
    """True for a random generator, a shuffled or sorted range, a count, a constant or a progression."""
    values = np.array(numbers, dtype=np.int64)
    steps = np.diff(values)
    if not steps.any():
        return True

    return _small_share(steps, int(np.ptp(values))) > MOST_SMALL_STEPS or _rule_share(steps) > MOST_RULE_STEPS


def _small_share(steps: Integers, span: int) -> float:
    return float(np.mean(np.abs(steps) <= SMALL_STEP * span))


def _rule_share(steps: Integers) -> float:
    _, counts = np.unique(steps, return_counts=True)
    return float(np.sort(counts)[-RULE_STEP_SIZES:].sum() / len(steps))
