"""What a bank's held-out answers say about how far its scores can be trusted.

Everything here is measured on the bank at hand. It assumes that an honest endpoint differs from its bank
entry about as much as one environment does from the others, plus the room that ``pairs`` leaves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import msgspec
import numpy as np

from servedby.fingerprint.discriminant.fitting import HeldOut, round_means
from servedby.fingerprint.discriminant.novelty import Novelty, fit_novelty
from servedby.fingerprint.features import Rows
from servedby.fingerprint.pairs import Mask, Pairs, best_rival
from servedby.fingerprint.ranking import softmax
from servedby.fingerprint.scoring import MOST_RELATIVES, POOL_SIZE, STRONGEST_ODDS, Model

# With fewer held-out answers than this, nothing is known about how a model's answers vary.
FEWEST_ANSWERS = 6
# With fewer than this in the whole bank, a stated probability would be a guess.
FEWEST_CALIBRATION_ANSWERS = 30
# A sample of this many rounds fixes one number well, and keeps the cost linear in the number of models.
MOST_CALIBRATION_ROUNDS = 2500

SHARPNESSES = np.geomspace(1 / 256, 4, 41)
# Scores treat two thousand features as independent, so they need about this much tempering.
UNCALIBRATED_SHARPNESS = 0.03

# A rival that is nearer than this many deviations gets a chart of its own, because one answer says too little
# about it. The limit is higher inside a family, where more room is left for a shift.
NEAR = 3.5
NEAR_IN_FAMILY = 6.0

# The odds for the best of all rivals are discounted until honest answers average this. Below 1, it leaves
# room for odd answers that the bank happens to lack.
HONEST_ODDS = 0.5

# An answer is unlike a model if it is nearer to the bank's average, and also rare for that model.
HIGHEST_UNLIKE_LINE = 0.5
UNLIKE_RATE = 0.02


class Tolerance(msgspec.Struct, frozen=True):
    """How far from one model its own answers stray."""

    discount: float  # This is subtracted from the log-odds for the best rival.
    unlike_line: float
    relatives: tuple[int, ...]  # The nearest rivals, which one answer can't tell from the model.


class Profile(msgspec.Struct, frozen=True):
    twins: tuple[int, ...]
    is_calibrated: bool = False
    tolerance: Tolerance | None = None  # None if the bank holds too little to judge this model's identity.


@dataclass(frozen=True)
class Calibration:
    sharpness: tuple[float, ...]  # For one, two and three answers.
    profiles: tuple[Profile, ...]  # One for each model.
    pairs: Pairs
    novelty: Novelty | None = None  # None if fewer than two models could be tested.


def calibrate(views: Sequence[HeldOut], models: Sequence[Model], dealt: frozenset[int]) -> Calibration:
    """Takes the held-out scores of each of ``features.VIEWS``.

    ``dealt`` names the models whose held-out answers share an environment with their fitted ones.
    """
    whole = views[0]
    is_tested = np.array([len(answers) >= FEWEST_ANSWERS for answers in whole.usable])
    tested: list[int] = np.flatnonzero(is_tested).tolist()
    pairs = Pairs.of(views, is_tested, [model.family for model in models])
    twins = _find_twins(pairs, is_tested)
    if len(tested) < 2:
        return Calibration((UNCALIBRATED_SHARPNESS,) * POOL_SIZE, tuple(map(Profile, twins)), pairs)

    across_environments = set(tested) - dealt
    is_enough = sum(len(whole.usable[model]) for model in across_environments) >= FEWEST_CALIBRATION_ANSWERS
    tolerances = _fit_tolerances(views, pairs, tested, twins)
    profiles = tuple(
        Profile(own_twins, is_enough and model in across_environments, tolerances.get(model))
        for model, own_twins in enumerate(twins)
    )
    sharpness = tuple(_fit_sharpness(whole, tested, size) for size in range(1, POOL_SIZE + 1))
    return Calibration(sharpness, profiles, pairs, fit_novelty(whole, tested))


def _fit_sharpness(held_out: HeldOut, tested: Sequence[int], size: int) -> float:
    """Temperature scaling: the factor on the scores that gives held-out rounds the least log loss.

    A bank with no held-out error would ask for infinite confidence. So the factor is at most the one that
    makes a typical pair's lead a true log-odds. The variance of a normal log-odds is twice its mean.
    """
    stride = math.ceil(sum(len(held_out.usable[model]) for model in tested) / MOST_CALIBRATION_ROUNDS)
    losses, factors = np.zeros(len(SHARPNESSES)), []

    for model in tested:
        scores = round_means(held_out.scores(model), size).astype(np.float64)
        truth = softmax(SHARPNESSES[:, None, None] * scores[::stride])[:, :, model]
        losses -= np.log(truth + 1e-300).sum(axis=1)

        leads = np.delete(scores[:, [model]] - scores, model, axis=1)
        factors.append(np.median(2 * leads.mean(axis=0) / (leads.var(axis=0, ddof=1) + 1e-9)))

    return float(np.clip(np.median(factors), SHARPNESSES[0], SHARPNESSES[losses.argmin()]))


def _find_twins(pairs: Pairs, is_tested: Mask) -> list[tuple[int, ...]]:
    """Twins lie so close together that a host's shift and the bank's error could make up the whole gap."""
    models = range(len(is_tested))
    are_apart = np.array([pairs.rivals(model) for model in models])

    # Nothing shows that an untested model can be told from its family.
    in_family = np.array([pairs.family_of(model) for model in models])
    are_twins = np.where(is_tested[:, None] & is_tested, ~(are_apart | are_apart.T), in_family)
    np.fill_diagonal(are_twins, False)
    return [tuple(np.flatnonzero(row).tolist()) for row in are_twins]


def _fit_tolerances(
    views: Sequence[HeldOut], pairs: Pairs, tested: Sequence[int], twins: Sequence[tuple[int, ...]]
) -> dict[int, Tolerance]:
    """Each model's tolerance comes from its own answers or from the whole bank's, whichever allows more."""
    odds: dict[int, float] = {}
    likeness: dict[int, Rows] = {}
    relatives: dict[int, tuple[int, ...]] = {}
    for model in tested:
        is_rival = pairs.rivals(model)
        is_rival[list(twins[model])] = False
        if not is_rival.any():
            continue

        scores, expected = [each.scores(model) for each in views], [model, *twins[model]]
        log_odds = pairs.log_odds(scores, expected)
        best = log_odds[np.arange(len(log_odds)), best_rival(scores[0], expected)]
        odds[model] = float(np.exp(np.minimum(best, math.log(STRONGEST_ODDS / HONEST_ODDS))).mean())
        likeness[model] = views[0].likeness(model)[:, expected].max(axis=1)

        separation = pairs.whole.separation[model]
        is_near = is_rival & (separation < np.where(pairs.family_of(model), NEAR_IN_FAMILY, NEAR))
        nearest = np.argsort(separation)
        relatives[model] = tuple(nearest[is_near[nearest]][:MOST_RELATIVES].tolist())
    if not odds:
        return {}

    # The odds may average less than 1 by luck. That must not make the discount smaller.
    bank_odds = max(1.0, float(np.mean(list(odds.values()))))
    bank_line = min(HIGHEST_UNLIKE_LINE, _low_line(np.concatenate(list(likeness.values()))))
    return {
        model: Tolerance(
            discount=math.log(max(odds[model], bank_odds) / HONEST_ODDS),
            unlike_line=min(bank_line, _low_line(likeness[model])),
            relatives=relatives[model],
        )
        for model in odds
    }


def _low_line(likeness: Rows) -> float:
    """The line that a share ``UNLIKE_RATE`` of answers fall below. A normal curve guards small samples.

    The curve is fitted to the lower half alone, since high values say nothing about low ones.
    """
    middle = np.median(likeness)
    lower_spread = math.sqrt(2 * np.mean(np.minimum(likeness - middle, 0) ** 2))
    by_curve = middle + NormalDist().inv_cdf(UNLIKE_RATE) * lower_spread
    return float(min(np.quantile(likeness, UNLIKE_RATE, method="weibull"), by_curve))
