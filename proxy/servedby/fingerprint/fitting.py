"""Shrinkage linear discriminant analysis, and its predictions for answers that it was not fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from servedby.fingerprint import features
from servedby.fingerprint.challenges import COUNTS
from servedby.fingerprint.features import LAYOUT, Integers, Layout, Rows

# How far the covariance is pulled towards a sphere. A bank has about as many answers as there are
# features, so the sample covariance is mostly noise.
SHRINKAGE = 0.8

# More folds would cost time in proportion, and each fit already sees five sixths of the bank.
FOLDS = 6

# Keeps a model that is hardly distinct from the bank's average from getting a length of zero or less.
LEAST_SIGNAL_SHARE = 0.1

# A fresh answer passes its model's oddest one now and then, but not by this factor.
REACH_MARGIN = 1.3


@dataclass(frozen=True)
class Linear:
    """One direction a model. Assumes that all models' answers scatter alike about their own mean."""

    mean: Rows
    scale: Rows
    weights: Rows  # models by features
    # Each model's squared Mahalanobis distance from the bank's average: groups of features by models.
    group_lengths: Rows
    reach: Rows  # How far from the bank's average each model's oddest answer lies.
    layout: Layout = LAYOUT

    @property
    def lengths(self) -> Rows:
        lengths: Rows = self.group_lengths.sum(axis=0)
        return lengths

    def is_beyond(self, rows: Rows, counts: Sequence[int], model: int) -> bool:
        """Whether most of these answers lie far further out than any of the model's own.

        Scores see only an answer's direction, so one from far outside the bank can still score well.
        A list of fewer numbers than a probe asks for is noisier, by the root of the ratio.
        """
        noise = np.sqrt(np.maximum(COUNTS.start / np.array(counts), 1))
        return bool(
            np.median(_distances(rows, self.mean, self.scale) / noise) > REACH_MARGIN * self.reach[model]
        )

    def score(self, rows: Rows) -> Rows:
        """Nominal log-likelihoods, answers by models, relative to the bank's average answer."""
        scores: Rows = self.score_groups(rows).sum(axis=0)
        return scores

    def score_groups(self, rows: Rows) -> Rows:
        """The parts of ``score`` that come from the value features and from the order features."""
        standard = features.standardise(rows.copy(), self.mean, self.scale, self.layout)
        projections = np.stack(
            [standard[:, group] @ self.weights[:, group].T for group in self.layout.groups]
        )
        scores: Rows = projections - self.group_lengths[:, None] / np.float32(2)
        return scores


@dataclass(frozen=True)
class HeldOut:
    """Every answer's scores from a fit that never saw its fold."""

    scores: Rows  # answers by models
    group_scores: Rows  # groups of features by answers by models
    likeness: Rows  # answers by models
    usable: tuple[Integers, ...]  # For each model, the rows whose fit knew that model, in fold order.


def likeness_of(scores: Rows, lengths: Rows) -> Rows:
    """An answer's projection on each model's mean: 1 at that mean, and 0 at the bank's average."""
    return scores / lengths + np.float32(0.5)


def fit_linear(
    rows: Rows, labels: Integers, model_count: int, layout: Layout = LAYOUT, shrinkage: float = SHRINKAGE
) -> Linear:
    """Overwrites ``rows``, which are most of the memory that a fit takes."""
    counts = np.bincount(labels, minlength=model_count)
    mean = rows.mean(axis=0)
    scale = features.scale_of(_within_variance(rows, labels, counts), layout)

    reach = np.array(
        [_distances(rows[labels == model], mean, scale).max(initial=0) for model in range(model_count)]
    )

    residuals = features.standardise(rows, mean, scale, layout)
    centres = _centre_by_model(residuals, labels, counts)

    reliability = _reliability(centres, residuals, counts, layout)
    centres *= reliability
    residuals *= reliability

    weights = np.empty_like(centres)
    lengths = []
    for group in layout.groups:
        weights[:, group], noise = _whiten(centres[:, group], residuals[:, group], counts, shrinkage)

        # The mean of a few answers lies further out than the true one. Left uncorrected, that would
        # make a model with few answers lose to any relative that has many.
        apparent = np.einsum("mf,mf->m", weights[:, group], centres[:, group])
        lengths.append(
            np.maximum(apparent - noise / np.maximum(counts, 1), LEAST_SIGNAL_SHARE * apparent + 1e-6)
        )

    return Linear(mean, scale, weights * reliability, np.array(lengths, dtype=np.float32), reach, layout)


def _distances(rows: Rows, mean: Rows, scale: Rows) -> Rows:
    """The root mean square of each answer's standardised features."""
    distances: Rows = np.sqrt(np.square((rows - mean) / scale).mean(axis=1))
    return distances


def _within_variance(rows: Rows, labels: Integers, counts: Integers) -> Rows:
    scatter: Rows = np.zeros(rows.shape[1], dtype=np.float32)
    for model in np.flatnonzero(counts):
        scatter += rows[labels == model].var(axis=0) * int(counts[model])

    # One answer's worth of the total variance stands in where there is one answer a model.
    scatter += rows.var(axis=0)
    scatter /= len(rows)
    return scatter


def _centre_by_model(rows: Rows, labels: Integers, counts: Integers) -> Rows:
    """Subtract each model's mean from its rows, in place, and return the means."""
    centres = np.zeros((len(counts), rows.shape[1]), dtype=np.float32)
    for model in np.flatnonzero(counts):
        own = labels == model
        centres[model] = rows[own].mean(axis=0)
        rows[own] -= centres[model]
    return centres


def _reliability(centres: Rows, residuals: Rows, counts: Integers, layout: Layout) -> Rows:
    """A weight for each feature: the root of the share of its spread between models that is not noise."""
    present = counts > 0
    freedom = max(len(residuals) - np.count_nonzero(present), 1)
    noise = np.einsum("af,af->f", residuals, residuals) / freedom / float(counts[present].mean())

    # One feature's estimate is itself noisy, so it is averaged with its block's.
    signal = features.with_block_mean(np.maximum(centres[present].var(axis=0) - noise, 0), layout)
    reliability: Rows = np.sqrt(signal / (signal + noise + 1e-12)).astype(np.float32)
    return reliability


def _whiten(centres: Rows, residuals: Rows, counts: Integers, shrinkage: float) -> tuple[Rows, float]:
    """Multiply the centres by the inverse of the shrunken covariance.

    Also returns a fresh answer's expected squared distance from its model's true mean, estimated by
    generalised cross-validation.
    """
    answers, size = residuals.shape
    freedom = answers - np.count_nonzero(counts)
    scatter = float(np.einsum("af,af->", residuals, residuals))
    if scatter < 1e-6:
        return centres, 0.0

    # With fewer answers than features, the Woodbury identity gives the same from a smaller matrix.
    is_wide = answers < size
    ridge = shrinkage / (1 - shrinkage) * scatter / size
    gram = residuals @ residuals.T if is_wide else residuals.T @ residuals
    gram[np.diag_indices_from(gram)] += ridge
    inverse = np.linalg.inv(gram)
    solved = (centres - centres @ residuals.T @ inverse @ residuals) / ridge if is_wide else centres @ inverse

    leverage = (len(inverse) - ridge * float(np.trace(inverse))) / freedom
    to_covariance = freedom / (1 - shrinkage)
    return solved * np.float32(to_covariance), to_covariance * leverage / (1 - leverage)


def assign_folds(labels: Integers, environments: Integers) -> tuple[Integers, frozenset[int]]:
    """Give each environment a fold, and name the models that had to be split some other way.

    A model with one fold could never be tested, so its answers are dealt out in turn. That hides the
    effect of wording, which is why its probabilities don't count as calibrated.
    """
    folds = environments % FOLDS
    dealt = frozenset(int(model) for model in np.unique(labels) if np.ptp(folds[labels == model]) == 0)
    for model in dealt:
        folds[labels == model] = np.arange(np.count_nonzero(labels == model)) % FOLDS
    return folds, dealt


def hold_out(
    rows: Rows,
    labels: Integers,
    folds: Integers,
    model_count: int,
    layout: Layout = LAYOUT,
    shrinkage: float = SHRINKAGE,
) -> HeldOut:
    scores = np.zeros((len(layout.groups), len(rows), model_count), dtype=np.float32)
    likeness = np.zeros_like(scores[0])
    is_usable = np.zeros(len(rows), dtype=bool)

    for fold in np.unique(folds):
        tested = folds == fold
        is_known = np.bincount(labels[~tested], minlength=model_count) > 0
        if np.count_nonzero(is_known) < 2:
            continue

        linear = fit_linear(rows[~tested], labels[~tested], model_count, layout, shrinkage)
        found = linear.score_groups(rows[tested])
        scores[:, tested] = np.where(is_known, found, found.min(axis=-1, keepdims=True) - 1)
        likeness[tested] = np.where(is_known, likeness_of(found.sum(axis=0), linear.lengths), 0)
        is_usable[tested] = is_known[labels[tested]]

    order = np.argsort(folds, kind="stable")
    order = order[is_usable[order]]
    usable = tuple(order[labels[order] == model] for model in range(model_count))
    return HeldOut(scores.sum(axis=0), scores, likeness, usable)
