"""Decides whether a round is from a model that the bank lacks.

Some bank model always has the highest score, so leading proves nothing. Each model's answers have a profile,
which says how like every bank model they are. An outside model shows two signs: it is less like the leader
than the leader's own answers are, and its Mahalanobis distance from the leader's profile is large. Both signs
are standardised on held-out rounds, and then added.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from servedby.fingerprint.discriminant.fitting import HeldOut, round_means
from servedby.fingerprint.features import Floats, Rows
from servedby.fingerprint.scoring import POOL_SIZE

# The share of held-out rounds that are called unknown. The final fit has seen more answers than the fits that
# scored those, so it calls about half as many fresh rounds unknown.
UNKNOWN_RATE = 0.05

# The standard error of so high a quantile, in standard errors of the mean.
QUANTILE_ERROR = 2.5

# Likenesses to relatives move together, so their covariance is nearly singular. This share of their mean
# variance is added in every direction.
RIDGE = 0.05


@dataclass(frozen=True)
class Novelty:
    profiles: Rows  # Models by models: the mean likeness of each model's answers.
    whitening: Rows
    scatter: Rows  # For each model: the variance of its likeness, and its answers' usual squared distance.
    weights: Rows  # Of the two signs, for rounds of one, two and three answers.
    lines: Rows  # A round with a higher weighted sum is unknown. There is one line for each size of round.

    def is_stranger(self, likeness: Rows, leader: int, answers: int) -> bool:
        """``likeness`` is the mean over the round, which has ``answers`` answers."""
        size = min(answers, POOL_SIZE) - 1
        (signs,) = _signs(likeness[None] - self.profiles[leader], leader, self.whitening, self.scatter)
        return bool(signs @ self.weights[size] > self.lines[size])


def fit_novelty(held_out: HeldOut, tested: Sequence[int]) -> Novelty:
    count = len(held_out.usable)
    profiles = np.eye(count, dtype=np.float32)
    covariance = np.zeros_like(profiles)
    for model in tested:
        likeness = held_out.likeness(model)
        profiles[model] = likeness.mean(axis=0)
        covariance += np.cov(likeness.T, dtype=np.float32) / len(tested)

    covariance[np.diag_indices(count)] += RIDGE * np.trace(covariance) / count + 1e-9
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T

    def departures(model: int, size: int) -> Rows:
        """How each round differs from the mean of the model's other answers, as a fresh round would."""
        own = held_out.likeness(model) - profiles[model]
        return round_means(own, size) * np.float32(len(own) / (len(own) - size))

    # A model's own scatter is known only roughly, so it is averaged with the bank's.
    own = np.array([_scatter(departures(model, 1), model, whitening) for model in tested], dtype=np.float32)
    scatter = np.tile(own.mean(axis=0) + np.float32(1e-9), (count, 1))
    scatter[tested] = (scatter[tested] + own) / 2

    weights, lines = np.zeros((POOL_SIZE, 2), dtype=np.float32), np.zeros(POOL_SIZE, dtype=np.float32)
    for index in range(POOL_SIZE):
        signs = np.concatenate(
            [_signs(departures(each, index + 1), each, whitening, scatter) for each in tested]
        )
        weights[index] = 1 / (signs.std(axis=0) + 1e-9)
        lines[index] = _line(signs @ weights[index], index + 1)

    # Nothing is known of an untested model's profile, so only a lack of likeness counts against it.
    scatter[np.setdiff1d(np.arange(count), tested), 1] = np.inf
    return Novelty(profiles, whitening, scatter, weights, lines)


def _line(oddness: Floats, size: int) -> float:
    """The line for a round of this size.

    A smaller round gets a lower rate, and a small bank gets a margin.
    """
    rate = UNKNOWN_RATE * size / POOL_SIZE
    line = np.quantile(oddness, 1 - rate, method="weibull")
    return float(line + oddness.std() * QUANTILE_ERROR / math.sqrt(len(oddness) / size))


def _scatter(departures: Rows, model: int, whitening: Rows) -> tuple[float, float]:
    return float(np.mean(departures[:, model] ** 2)), float(np.median(_squares(departures, whitening)))


def _signs(departures: Rows, model: int, whitening: Rows, scatter: Rows) -> Floats:
    """For each round, its lack of likeness and its distance, both in units of this model's scatter."""
    variance, usual = scatter[model]
    distances = np.sqrt(_squares(departures, whitening) / usual)
    return np.column_stack([-departures[:, model] / np.sqrt(variance), distances])


def _squares(departures: Rows, whitening: Rows) -> Rows:
    squares: Rows = np.square(departures @ whitening).sum(axis=1)
    return squares
