"""What a bank's held-out answers say about how far its scores can be trusted.

Everything here is measured on the bank at hand, so no figure from one bank is carried to another.
It assumes that an honest endpoint differs from its bank entry about as much as one environment does
from the others.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist

import msgspec
import numpy as np

from servedby.fingerprint.features import Floats, Integers, Rows
from servedby.fingerprint.fitting import HeldOut
from servedby.fingerprint.ranking import softmax
from servedby.fingerprint.scoring import POOL_SIZE, STRONGEST_ODDS, Model

# With fewer held-out answers than this, nothing is known about how a model's answers vary.
FEWEST_ANSWERS = 6
# And with fewer than this in the whole bank, a stated probability would be a guess.
FEWEST_CALIBRATION_ANSWERS = 30
# A sample of this many rounds fixes one number well, and keeps the cost linear in the number of models.
MOST_CALIBRATION_ROUNDS = 2500

SHARPNESSES = np.geomspace(1 / 256, 4, 41)
# Scores treat two thousand features as independent, so they need about this much tempering.
UNCALIBRATED_SHARPNESS = 0.03

# The share of a known model's rounds that may be called unknown for being too little like it.
UNKNOWN_RATE = 0.02
# However alike a bank's answers are, a live endpoint may sit this far from its entry.
HIGHEST_UNKNOWN_LINE = 0.75
# And one stray round in a small bank must not make every stranger look known.
LOWEST_UNKNOWN_LINE = 0.35

# Twins are mistaken for each other in this share of single answers. A swap between twins goes unseen,
# so between families it takes much more.
TWIN_CONFUSION_IN_FAMILY = 0.05
TWIN_CONFUSION_ACROSS_FAMILIES = 0.2

# Odds are discounted until honest answers average this, not 1: room for an entry that is slightly off.
HONEST_ODDS = 0.15

# A rival's lead counts up to this many times its lead in the weaker group of features. With equal groups
# the factor would be 2, so this cuts only leads that rest on one group.
AGREEMENT_FACTOR = 4

# An answer is unlike a model if it is nearer the bank's average, and also rare for that model.
HIGHEST_UNLIKE_LINE = 0.5
UNLIKE_RATE = 0.02


class Tolerance(msgspec.Struct, frozen=True):
    """How far from one model its own answers stray."""

    sharpness: float  # Turns a rival's lead into log-odds.
    discount: float  # Taken off those log-odds.
    unlike_line: float


class Profile(msgspec.Struct, frozen=True):
    twins: tuple[int, ...]
    is_calibrated: bool
    tolerance: Tolerance | None  # None if the bank holds too little to judge this model's identity.


class Calibration(msgspec.Struct, frozen=True):
    sharpness: tuple[float, ...]  # For one, two and three answers.
    unknown_lines: tuple[float, ...]  # The same.
    profiles: tuple[Profile, ...]  # One a model.


def calibrate(held_out: HeldOut, models: Sequence[Model], dealt: frozenset[int]) -> Calibration:
    """``dealt`` names the models whose held-out answers share an environment with their fitted ones."""
    tested = {model: rows for model, rows in enumerate(held_out.usable) if len(rows) >= FEWEST_ANSWERS}
    twins = _find_twins(held_out, models, tested)
    if len(tested) < 2:
        profiles = tuple(Profile(own_twins, False, None) for own_twins in twins)
        return Calibration(
            (UNCALIBRATED_SHARPNESS,) * POOL_SIZE, (LOWEST_UNKNOWN_LINE,) * POOL_SIZE, profiles
        )

    sizes = range(1, POOL_SIZE + 1)
    sharpness = tuple(_fit_sharpness(held_out, tested, size) for size in sizes)
    unknown_lines = tuple(_fit_unknown_line(held_out, tested, size) for size in sizes)
    tolerances = _fit_tolerances(held_out, tested, twins)

    across_environments = tested.keys() - dealt
    is_enough = sum(len(tested[model]) for model in across_environments) >= FEWEST_CALIBRATION_ANSWERS
    profiles = tuple(
        Profile(own_twins, is_enough and model in across_environments, tolerances.get(model))
        for model, own_twins in enumerate(twins)
    )
    return Calibration(sharpness, unknown_lines, profiles)


def rival_leads(group_scores: Rows, expected: Sequence[int]) -> tuple[Rows, Integers]:
    """For each answer, how far the best model outside ``expected`` leads the best inside, and which it is.

    A channel's own prompt or sampling can shift which values a model picks, or their order, but seldom
    both towards the same rival. So a rival leads only as far as both groups of features agree.
    """
    best = np.array(expected)[group_scores.sum(axis=0)[:, expected].argmax(axis=1)]
    by_group = group_scores - np.take_along_axis(group_scores, best[None, :, None], axis=2)

    leads = np.minimum(by_group.sum(axis=0), AGREEMENT_FACTOR * np.maximum(by_group.min(axis=0), 0))
    leads[:, expected] = -np.inf
    return leads.max(axis=1), leads.argmax(axis=1)


def _rounds(table: Rows, rows: Integers, size: int) -> Floats:
    """The mean of every run of ``size`` neighbouring answers, which mostly share an environment."""
    means: Floats = np.mean([table[np.roll(rows, shift)] for shift in range(size)], axis=0, dtype=np.float64)
    return means


def _low_line(values: Floats, rate: float) -> float:
    """A line that a share ``rate`` of values fall below. A normal curve guards small samples.

    The curve is fitted to the lower half alone, as high values say nothing about low ones.
    """
    middle = np.median(values)
    lower_spread = math.sqrt(2 * np.mean(np.minimum(values - middle, 0) ** 2))
    by_curve = middle + NormalDist().inv_cdf(rate) * lower_spread
    return float(min(np.quantile(values, rate, method="weibull"), by_curve))


def _fit_sharpness(held_out: HeldOut, tested: dict[int, Integers], size: int) -> float:
    """Temperature scaling: the factor on the scores that gives held-out rounds the least log loss."""
    stride = math.ceil(sum(map(len, tested.values())) / MOST_CALIBRATION_ROUNDS)
    losses = np.zeros(len(SHARPNESSES))

    for model, rows in tested.items():
        scores = _rounds(held_out.scores, rows, size)
        truth = softmax(SHARPNESSES[:, None, None] * scores[::stride])[:, :, model]
        losses -= np.log(truth + 1e-300).sum(axis=1)

    # A bank with no held-out error would ask for infinite confidence.
    return float(min(SHARPNESSES[losses.argmin()], _normal_sharpness(held_out, tested, size)))


def _normal_sharpness(held_out: HeldOut, tested: dict[int, Integers], size: int) -> float:
    """The factor that makes a typical pair's lead a true log-odds, if leads are normal.

    The variance of a normal log-odds is twice its mean. This needs no held-out errors, and is not dragged
    down by the confusion between twins, which is no question of identity.
    """
    factors = []
    for model, rows in tested.items():
        scores = _rounds(held_out.scores, rows, size)
        leads = np.delete(scores[:, [model]] - scores, model, axis=1)
        factors.append(np.median(2 * leads.mean(axis=0) / (leads.var(axis=0, ddof=1) + 1e-9)))
    return float(np.clip(np.median(factors), SHARPNESSES[0], SHARPNESSES[-1]))


def leader_likeness(held_out: HeldOut, rows_by_model: Iterable[Integers], size: int) -> Floats:
    """Each held-out round's likeness to the model that leads it."""
    likeness = []
    for rows in rows_by_model:
        best = _rounds(held_out.scores, rows, size).argmax(axis=1)
        likeness.append(_rounds(held_out.likeness, rows, size)[np.arange(len(rows)), best])
    return np.concatenate(likeness)


def _fit_unknown_line(held_out: HeldOut, tested: dict[int, Integers], size: int) -> float:
    line = _low_line(leader_likeness(held_out, tested.values(), size), UNKNOWN_RATE)
    return min(max(line, LOWEST_UNKNOWN_LINE), HIGHEST_UNKNOWN_LINE)


def _find_twins(
    held_out: HeldOut, models: Sequence[Model], tested: dict[int, Integers]
) -> list[tuple[int, ...]]:
    """Pairs whose held-out answers are confused. A normal curve is steadier than a count of few errors."""
    lead = np.zeros((len(models), len(models)))
    square = np.zeros_like(lead)
    for model, rows in tested.items():
        leads = held_out.scores[rows, model, None] - held_out.scores[rows]
        lead[model], square[model] = leads.mean(axis=0), (leads**2).mean(axis=0)

    lead, square = (lead + lead.T) / 2, (square + square.T) / 2
    separation = lead / np.sqrt(np.maximum(square - lead**2, 1e-9))

    families = np.array([model.family for model in models])
    in_family = families[:, None] == families
    line = np.where(
        in_family,
        -NormalDist().inv_cdf(TWIN_CONFUSION_IN_FAMILY),
        -NormalDist().inv_cdf(TWIN_CONFUSION_ACROSS_FAMILIES),
    )

    # Nothing shows that an untested model can be told from its relatives.
    is_tested = np.isin(np.arange(len(models)), list(tested))
    are_twins = np.where(is_tested[:, None] & is_tested, separation < line, in_family)
    np.fill_diagonal(are_twins, False)
    return [tuple(np.flatnonzero(row).tolist()) for row in are_twins]


def _fit_tolerances(
    held_out: HeldOut, tested: dict[int, Integers], twins: Sequence[tuple[int, ...]]
) -> dict[int, Tolerance]:
    """Each model gets the more lenient of its own record and the whole bank's."""
    sharpness = _normal_sharpness(held_out, tested, 1)
    odds: dict[int, float] = {}
    likeness: dict[int, Floats] = {}
    for model, rows in tested.items():
        expected = [model, *twins[model]]
        if len(expected) < len(twins):
            leads, _ = rival_leads(held_out.group_scores[:, rows], expected)
            strongest = math.log(STRONGEST_ODDS / HONEST_ODDS)
            odds[model] = float(np.exp(np.minimum(sharpness * leads, strongest)).mean())
            likeness[model] = held_out.likeness[rows][:, expected].max(axis=1).astype(np.float64)
    if not odds:
        return {}

    # Calibrated odds average 1 in theory, so a lucky sample earns no less of a discount than that.
    bank_odds = max(1.0, float(np.mean(list(odds.values()))))
    bank_line = min(HIGHEST_UNLIKE_LINE, _low_line(np.concatenate(list(likeness.values())), UNLIKE_RATE))
    return {
        model: Tolerance(
            sharpness=sharpness,
            discount=math.log(max(odds[model], bank_odds) / HONEST_ODDS),
            unlike_line=min(bank_line, _low_line(likeness[model], UNLIKE_RATE)),
        )
        for model in odds
    }
