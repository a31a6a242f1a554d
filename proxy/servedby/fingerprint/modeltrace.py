"""The published ModelTrace score, for a bank that holds statistics and no answers (``unified_bank.json``).

The score is closed-set, so this scorer never says ``unknown``. With no answers to hold out, its twins and
its evidence about identity are cautious rules and not measurements.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from servedby.fingerprint.features import Floats, bins, root_shares
from servedby.fingerprint.numbers import LARGEST, Numbers
from servedby.fingerprint.ranking import Ranking, analyse_round, smoothed_shares
from servedby.fingerprint.scoring import MECHANICAL, POOL_SIZE, STRONGEST_ODDS, Analysis, Evidence, Model
from servedby.fingerprint.screen import is_mechanical, written_by_a_model

SCHEMA = "robust-number-fingerprint-bank"

QUARTERS = 4
QUARTER_BINS = 16
ORDERED_SIZE = QUARTERS * QUARTER_BINS + 10

# Relatives whose mean frequencies point this much the same way are taken for twins.
TWIN_COSINE = 0.4

# Scores are standard scores, so a bank of few or well-separated models may state any sharpness at all.
HIGHEST_IDENTITY_BETA = 3.5
# This is subtracted from the log-odds for a rival, so that a lead of one standard score is no evidence.
DISCOUNT = 3.5


class BankModel(msgspec.Struct, frozen=True):
    id: str
    counts: list[float]
    display_name: str | None = None
    family: str | None = None
    family_name: str | None = None
    response_count: int | None = None


class FeatureBlock(msgspec.Struct, frozen=True):
    feature_mean: list[float]
    feature_scale: list[float]
    nuisance_basis: list[list[float]]
    centroids: list[list[float]]


class OrderedBlock(FeatureBlock, frozen=True):
    weight: float
    environment_centroids: list[list[list[float]]]


class Robust(msgspec.Struct, frozen=True):
    model_order: list[str]
    hellinger: FeatureBlock
    ordered_blocks: OrderedBlock


class Temperature(msgspec.Struct, frozen=True):
    beta: float
    cv_accuracy: float | None = None


class ModelTraceBank(msgspec.Struct, frozen=True):
    schema: str
    models: list[BankModel]
    robust: Robust
    calibration: dict[str, Temperature]


def _array(name: str, values: Any, *shape: int) -> Floats:
    problem = ValueError(f"{name} must hold {' by '.join(map(str, shape))} finite numbers")
    try:
        array = np.array(values, dtype=np.float64) if values else np.empty((0, *shape[1:]))
    except ValueError:
        raise problem from None

    if array.shape != shape or not np.isfinite(array).all():
        raise problem
    return array


def _standard_scores(values: Floats) -> Floats:
    standard: Floats = (values - values.mean()) / max(float(values.std()), 1e-12)
    return standard


def _unit(vector: Floats) -> Floats:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


class _Space:
    """One block's statistics, as checked arrays."""

    def __init__(self, name: str, block: FeatureBlock, models: int, size: int) -> None:
        self.mean = _array(f"{name}.feature_mean", block.feature_mean, size)
        self.scale = _array(f"{name}.feature_scale", block.feature_scale, size)
        self.nuisance = _array(
            f"{name}.nuisance_basis", block.nuisance_basis, len(block.nuisance_basis), size
        )
        self.centroids = _array(f"{name}.centroids", block.centroids, models, size)
        if (self.scale <= 0).any():
            raise ValueError(f"{name}.feature_scale must be positive")

    def standardise(self, raw: Floats) -> Floats:
        return (raw - self.mean) / self.scale

    def score(self, standard: Floats) -> Floats:
        projected = standard - self.nuisance @ standard @ self.nuisance
        return _standard_scores(self.centroids @ _unit(projected))


def _model_of(entry: BankModel) -> Model:
    # Old banks name no family. An id starts with it by convention.
    family = entry.family or entry.id.split("-")[0]
    return Model(entry.id, family, entry.family_name or family, entry.display_name or entry.id)


def _check_outline(bank: ModelTraceBank) -> None:
    ids = [entry.id for entry in bank.models]
    if bank.schema != SCHEMA:
        raise ValueError(f"the schema is {bank.schema!r}, and only {SCHEMA!r} is supported")
    if not ids or len(set(ids)) < len(ids):
        raise ValueError("models must list at least one model, and each only once")
    if bank.robust.model_order != ids:
        raise ValueError("robust.model_order differs from the ids of models")
    if any(count < 0 for entry in bank.models for count in entry.counts):
        raise ValueError("models[].counts must not be negative")
    if not 0 <= bank.robust.ordered_blocks.weight <= 1:
        raise ValueError("robust.ordered_blocks.weight must be from 0 to 1")

    for size in range(1, POOL_SIZE + 1):
        if str(size) not in bank.calibration or not 0 < bank.calibration[str(size)].beta < math.inf:
            raise ValueError(f"calibration lacks a positive beta for {size} answers")


class ModelTraceScorer:
    name = "modeltrace"

    def __init__(self, bank: ModelTraceBank) -> None:
        _check_outline(bank)
        count = len(bank.models)
        ordered = bank.robust.ordered_blocks

        self.models = tuple(map(_model_of, bank.models))
        self._index = {model.id: index for index, model in enumerate(self.models)}
        self._families = np.array([model.family for model in self.models])
        self._temperatures = [bank.calibration[str(size + 1)] for size in range(POOL_SIZE)]

        counts = _array("models[].counts", [entry.counts for entry in bank.models], count, LARGEST)
        self._shares = smoothed_shares(counts)

        self._marginal = _Space("robust.hellinger", bank.robust.hellinger, count, LARGEST)
        self._ordered = _Space("robust.ordered_blocks", ordered, count, ORDERED_SIZE)
        self._weight = ordered.weight
        self._templates = _array(
            "robust.ordered_blocks.environment_centroids",
            ordered.environment_centroids,
            *(max(1, len(ordered.environment_centroids)), count, ORDERED_SIZE),
        )

    def analyse(self, answers: Sequence[Numbers]) -> Analysis:
        return analyse_round(answers, self, self._shares, written_by_a_model, self._rank)

    def twins(self, model: str) -> frozenset[str]:
        if model not in self._index:
            return frozenset()

        index = self._index[model]
        centroids = self._marginal.centroids
        return frozenset(
            self.models[relative].id
            for relative in np.flatnonzero(self._families == self._families[index])
            if relative != index and _unit(centroids[relative]) @ _unit(centroids[index]) > TWIN_COSINE
        )

    def frequencies(self, model: str) -> tuple[float, ...]:
        return tuple(self._shares[self._index[model]].tolist())

    def weigh(self, answer: Numbers, expect: str, is_shifted: bool = False) -> Evidence | None:
        """Only another family counts against the expected model. A relative in the lead prevents a match."""
        if is_mechanical(answer):
            return MECHANICAL

        is_relative = self._families == self._families[self._index[expect]]
        if is_relative.all():
            return None

        scores = self._score(answer)
        rival = int(np.where(is_relative, -np.inf, scores).argmax())
        expected = max(scores[self._index[model]] for model in (expect, *self.twins(expect)))

        beta = min(self._temperatures[0].beta, HIGHEST_IDENTITY_BETA)
        log_odds = beta * float(scores[rival] - expected) - DISCOUNT
        return Evidence(
            odds=math.exp(min(log_odds, math.log(STRONGEST_ODDS))),
            rival=self.models[rival].id,
            is_unlike=False,
            fits=bool(expected == scores.max()),
        )

    def _rank(self, answers: Sequence[Numbers]) -> Ranking:
        temperature = self._temperatures[min(len(answers), POOL_SIZE) - 1]
        scores = np.mean([self._score(answer) for answer in answers], axis=0)
        return Ranking(scores, temperature.beta, is_calibrated=temperature.cv_accuracy is not None)

    def _score(self, answer: Numbers) -> Floats:
        values = np.array(answer, dtype=np.int64)
        marginal = self._marginal.score(self._marginal.standardise(root_shares(values - 1, LARGEST)))

        quarters = np.array_split(bins(values, QUARTER_BINS), QUARTERS)
        histograms = [root_shares(quarter, QUARTER_BINS) for quarter in quarters]
        standard = self._ordered.standardise(np.concatenate([*histograms, root_shares(values % 10, 10)]))

        template = _standard_scores((self._templates @ _unit(standard)).max(axis=0))
        ordered = _standard_scores(0.5 * template + 0.5 * self._ordered.score(standard))
        return (1 - self._weight) * marginal + self._weight * ordered
