"""Shrinkage linear discriminant analysis, and its predictions for answers that it was not fitted on.

It assumes that the answers of all models scatter alike about their own model's mean. A bank's rows and scores
are most of the memory that a fit takes, so they are kept at half precision and worked on in parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from servedby.fingerprint import features
from servedby.fingerprint.features import Integers, Rows
from servedby.fingerprint.numbers import Numbers

Table = NDArray[np.float16]  # One row for each answer of a bank.

# What is added to the variance in every direction, in units of the mean variance. A bank has about as many
# answers as there are features, so much of the sample covariance is noise.
RIDGE = 1.5

# More folds would cost time in proportion, and each fit already sees five sixths of the bank.
FOLDS = 6

# Keeps a model that is hardly distinct from the bank's average from getting a length of zero or less.
LEAST_SIGNAL_SHARE = 0.1

ROWS_AT_ONCE = 2048

# Hutchinson's estimate of a trace is within about 1% with this many vectors, and needs no inverse.
TRACE_VECTORS = 32

_LARGEST_SCORE = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Scale:
    """Turns raw features into the rows that are fitted and scored."""

    mean: Rows
    spread: Rows

    def apply(self, rows: Rows) -> Rows:
        """Overwrites the rows."""
        return features.standardise(rows, self.mean, self.spread)


@dataclass(frozen=True)
class Linear:
    """One direction for each model."""

    first_column: int
    weights: Rows  # Models by features.
    average: Rows  # The fitted models' mean. It is not quite zero, since `Scale` saw held-out answers too.
    lengths: Rows  # Each model's squared Mahalanobis distance from the bank's average.

    def score(self, rows: Rows) -> Rows:
        """Nominal log-likelihoods, answers by models, relative to the bank's average answer."""
        own = rows[:, self.first_column :][:, : len(self.average)]
        scores: Rows = (own - self.average) @ self.weights.T - self.lengths / np.float32(2)
        return scores


@dataclass(frozen=True)
class HeldOut:
    """Every answer's scores from a fit that never saw its fold."""

    table: Table  # Answers by models.
    folds: Integers  # For each answer.
    lengths: Rows  # Folds by models.
    usable: tuple[Integers, ...]  # For each model, the answers whose fit knew that model, in fold order.

    def scores(self, model: int) -> Rows:
        """The scores that one model's answers get for every model."""
        return self.table[self.usable[model]].astype(np.float32)

    def likeness(self, model: int) -> Rows:
        return likeness_of(self.scores(model), self.lengths[self.folds[self.usable[model]]])


def likeness_of(scores: Rows, lengths: Rows) -> Rows:
    """An answer's projection on each model's mean: 1 at that mean, and 0 at the bank's average."""
    return scores / lengths + np.float32(0.5)


def round_means(table: Rows, size: int) -> Rows:
    """The mean of every run of ``size`` neighbouring answers, which mostly share an environment."""
    means: Rows = np.mean([np.roll(table, shift, axis=0) for shift in range(size)], axis=0)
    return means


def describe_bank(answers: Sequence[Numbers], labels: Integers) -> tuple[Table, Scale]:
    """The answers' standardised features. Every model counts the same in the mean, whatever its size."""
    everything = np.arange(len(answers))
    rows = np.empty((len(answers), features.SIZE), dtype=np.float16)
    for part in _parts(everything):
        rows[part] = features.describe([answers[index] for index in part])

    # One answer's worth of the spread between models stands in where each has only one answer.
    centres, variance = _moments(rows, labels, everything)
    variance += centres.var(axis=0) / len(rows)
    scale = Scale(centres.mean(axis=0), np.sqrt(features.with_block_mean(variance) + np.float32(1e-12)))

    for part in _parts(everything):
        rows[part] = scale.apply(rows[part].astype(np.float32))
    return rows, scale


def fit_linear(rows: Table, columns: range, labels: Integers, fitted: Integers) -> Linear:
    """Fit these columns of the standardised rows at the positions ``fitted``."""
    rows, model_count = rows[:, columns.start : columns.stop], labels.max() + 1
    counts = np.bincount(labels[fitted], minlength=model_count)
    centres, variance = _moments(rows, labels, fitted)
    reliability = _reliability(centres[counts > 0], variance, float(counts[counts > 0].mean()), columns)

    def residuals(answers: Integers) -> Rows:
        part = rows[answers].astype(np.float32)
        part -= centres[labels[answers]]
        part *= reliability
        return part

    average = centres[counts > 0].mean(axis=0)
    weights, noise = (centres - average) * reliability, 0.0
    if (ridge := RIDGE * len(fitted) * float(np.mean(variance * reliability**2))) > 1e-9:
        if len(fitted) < (size := rows.shape[1]):
            # With fewer answers than features, the Woodbury identity gives the same from a smaller matrix.
            wide = residuals(fitted)
            solved, spent = _solve(wide @ wide.T, ridge, weights @ wide.T)
            weights = (weights - solved @ wide) / np.float32(ridge)
        else:
            scatter = np.zeros((size, size), dtype=np.float32)
            for part in map(residuals, _parts(fitted)):
                scatter += part.T @ part
            weights, spent = _solve(scatter, ridge, weights)

        # Generalised cross-validation gives a fresh answer's squared distance from its model's true mean.
        freedom = len(fitted) - np.count_nonzero(counts)
        weights *= freedom
        noise = freedom * spent / max(freedom - spent, 1)

    # The mean of a few answers lies further out than the true one. Left uncorrected, that would make a
    # model with few answers lose to any relative that has many.
    weights *= reliability
    apparent = np.einsum("mf,mf->m", weights, centres - average)
    noise *= 1 - 1 / np.count_nonzero(counts)
    lengths = np.maximum(apparent - noise / np.maximum(counts, 1), LEAST_SIGNAL_SHARE * apparent + 1e-6)
    return Linear(columns.start, weights, average, lengths.astype(np.float32))


def _parts(answers: Integers) -> list[Integers]:
    return np.array_split(answers, len(answers) // ROWS_AT_ONCE + 1)


def _moments(rows: Table, labels: Integers, fitted: Integers) -> tuple[Rows, Rows]:
    """Each model's mean, and each feature's variance about those means."""
    centres = np.zeros((labels.max() + 1, rows.shape[1]), dtype=np.float32)
    scatter = np.zeros(rows.shape[1], dtype=np.float32)
    for model in np.unique(own_labels := labels[fitted]):
        own = rows[fitted[own_labels == model]].astype(np.float32)
        centres[model] = own.mean(axis=0)
        scatter += np.square(own - centres[model]).sum(axis=0)
    return centres, scatter / np.float32(len(fitted))


def _reliability(centres: Rows, variance: Rows, answers_a_model: float, columns: range) -> Rows:
    """A weight for each feature: the root of the share of its spread between models that is not noise."""
    noise = variance / max(answers_a_model - 1, 1)

    # One feature's estimate is itself noisy, so it is averaged with its block's.
    signal = features.with_block_mean(np.maximum(centres.var(axis=0) - noise, 0), columns)
    reliability: Rows = np.sqrt(signal / (signal + noise + 1e-12)).astype(np.float32)
    return reliability


def _solve(gram: Rows, ridge: float, vectors: Rows) -> tuple[Rows, float]:
    """Divide the vectors by the matrix plus the ridge. Also return the degrees of freedom spent."""
    gram[np.diag_indices_from(gram)] += ridge
    signs = np.random.default_rng(0).choice(np.array([-1, 1], dtype=np.float32), (TRACE_VECTORS, len(gram)))
    solved = np.linalg.solve(gram, np.concatenate([vectors, signs]).T).T
    trace = float(np.sum(solved[len(vectors) :] * signs)) / TRACE_VECTORS
    return np.ascontiguousarray(solved[: len(vectors)]), len(gram) - ridge * trace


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


def hold_out(rows: Table, columns: range, labels: Integers, folds: Integers) -> HeldOut:
    model_count = labels.max() + 1
    scores = np.zeros((len(rows), model_count), dtype=np.float16)
    lengths = np.ones((FOLDS, model_count), dtype=np.float32)
    is_usable = np.zeros(len(rows), dtype=bool)

    for fold in np.unique(folds):
        tested, fitted = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        is_known = np.bincount(labels[fitted], minlength=model_count) > 0
        if np.count_nonzero(is_known) < 2:
            continue

        # A model that this fit never saw ranks last.
        linear = fit_linear(rows, columns, labels, fitted)
        for part in _parts(tested):
            found = linear.score(rows[part].astype(np.float32))
            found[:, ~is_known] = found.min(axis=1, keepdims=True) - 1
            scores[part] = found.clip(-_LARGEST_SCORE, _LARGEST_SCORE)
        lengths[fold] = np.where(is_known, linear.lengths, linear.lengths.max())
        is_usable[tested] = is_known[labels[tested]]

    order = np.argsort(folds, kind="stable")
    order = order[is_usable[order]]
    usable = tuple(order[labels[order] == model] for model in range(model_count))
    return HeldOut(scores, folds, lengths, usable)
