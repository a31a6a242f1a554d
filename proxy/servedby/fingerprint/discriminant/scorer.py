"""The default scorer: a linear discriminant, fitted and calibrated on a bank's reference answers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from servedby.fingerprint import features
from servedby.fingerprint.discriminant.calibration import Calibration, calibrate
from servedby.fingerprint.discriminant.fitting import (
    Linear,
    Scale,
    assign_folds,
    describe_bank,
    fit_linear,
    hold_out,
    likeness_of,
)
from servedby.fingerprint.discriminant.habits import FaintHabits, fit_habits
from servedby.fingerprint.features import Integers, Rows
from servedby.fingerprint.numbers import LARGEST, Numbers
from servedby.fingerprint.pairs import best_rival
from servedby.fingerprint.ranking import Ranking, analyse_round, smoothed_shares
from servedby.fingerprint.scoring import MECHANICAL, POOL_SIZE, STRONGEST_ODDS, Analysis, Evidence, Model
from servedby.fingerprint.screen import HABIT_DEVIATIONS, is_mechanical, seems_random

# Raise this with any change to the features, the fit or the calibration. Cached fits are keyed by it.
FIT_VERSION = 10

# Another host or effort may take an answer this far below its model's line of likeness. Unless a rival
# explains it better, such an answer is no match, and no evidence of another model either.
UNUSUAL_REACH = 0.25

# In a bank of few models, `novelty` has little to go by. Below this likeness, a round is always unknown.
LOWEST_LIKENESS = 0.35

# One generator's list in twenty shows habits this strong, in standard deviations. Such a list is not held
# against a model whose own lists can seem random.
TRACE_OF_HABITS = 1.65

_STORED_NUMBER = np.dtype("<f4")


class ReferenceAnswer(msgspec.Struct, frozen=True):
    model: Model
    environment: str
    numbers: Numbers
    run: str = ""  # The batch. A model's runs may differ in host or in reasoning effort.


@dataclass(frozen=True)
class Parameters:
    """All that a fit learns."""

    version: int
    models: tuple[Model, ...]
    counts: Rows  # Of each value, for each model.
    scale: Scale
    linears: tuple[Linear, ...]  # For each of `features.VIEWS`. The first ranks the models.
    calibration: Calibration
    habits: tuple[FaintHabits, ...]
    random_writers: tuple[int, ...]  # The models with a reference answer that seems random.


class Discriminant:
    name = "discriminant"

    def __init__(self, parameters: Parameters) -> None:
        self.models = parameters.models
        self.calibration = parameters.calibration
        self._fit = parameters
        self._lengths = [linear.lengths for linear in parameters.linears]
        self._shares = smoothed_shares(parameters.counts.astype(np.float64))
        self._index = {model.id: index for index, model in enumerate(self.models)}

    def analyse(self, answers: Sequence[Numbers]) -> Analysis:
        return analyse_round(answers, self, self._shares, self._screen, self._rank)

    def twins(self, model: str) -> frozenset[str]:
        if model not in self._index:
            return frozenset()
        return frozenset(self.models[twin].id for twin in self.calibration.profiles[self._index[model]].twins)

    def frequencies(self, model: str) -> tuple[float, ...]:
        return tuple(self._shares[self._index[model]].tolist())

    def weigh(self, answer: Numbers, expect: str, is_shifted: bool = False) -> Evidence | None:
        model = self._index[expect]
        if not self._screen([answer]):
            is_excused = model in self._fit.random_writers and self._habits(answer) > TRACE_OF_HABITS
            return None if is_excused else MECHANICAL

        profile = self.calibration.profiles[model]
        if (tolerance := profile.tolerance) is None:
            return None

        scores, expected = self._scores([answer]), [model, *profile.twins]
        likenesses = [likeness_of(*each) for each in zip(scores, self._lengths, strict=True)]
        likeness = likenesses[0]
        shortfall, *group_shortfalls = (tolerance.unlike_line - each[expected].max() for each in likenesses)

        # Any model may write a list that seems random, if it reasons for long enough.
        log_odds = self.calibration.pairs.log_odds(scores, expected, is_shifted)
        log_odds = np.where(seems_random(answer), np.minimum(log_odds, 0), log_odds)
        rival = int(best_rival(scores[0], expected))
        odds = _capped(log_odds[rival] - tolerance.discount)

        # Some bank model is the nearest even to an answer from outside the bank, so it is named only if it
        # fits.
        is_named = shortfall <= 0 or self._is_like(likeness, rival, is_shifted)
        near = np.where(likeness < LOWEST_LIKENESS, np.minimum(log_odds, 0), log_odds)

        # A shift seldom moves both groups of features, for the reason that `Pairs` gives.
        is_left_by_both = min(group_shortfalls) > 0 and scores[0].argmax() not in expected and not is_shifted
        is_typical = any(self._is_like(likeness, each, is_shifted) for each in expected)
        return Evidence(
            odds=odds,
            rival=self.models[rival].id if is_named else None,
            is_unlike=bool(is_left_by_both or shortfall > UNUSUAL_REACH),
            fits=bool(odds <= 1 and shortfall <= 0 and is_typical),
            relatives={self.models[each].id: _capped(near[each]) for each in tolerance.relatives},
        )

    def _scores(self, answers: Sequence[Numbers]) -> list[Rows]:
        """The answers' mean scores, for each of ``features.VIEWS``."""
        rows = self._fit.scale.apply(features.describe(answers))
        return [linear.score(rows).mean(axis=0) for linear in self._fit.linears]

    def _habits(self, answer: Numbers) -> float:
        if not seems_random(answer):
            return 0.0
        return sum(each.strength(answer) for each in self._fit.habits)

    def _screen(self, answers: list[Numbers]) -> list[Numbers]:
        """Lists that seem random are kept if their faint habits are beyond chance, alone or together."""
        habits = {answer: self._habits(answer) for answer in answers if seems_random(answer)}
        doubtful = {answer: strength for answer, strength in habits.items() if strength <= HABIT_DEVIATIONS}
        if sum(doubtful.values()) > HABIT_DEVIATIONS * math.sqrt(len(doubtful)):
            doubtful = {}
        return [
            each for each in answers if (each in habits or not is_mechanical(each)) and each not in doubtful
        ]

    def _rank(self, answers: Sequence[Numbers]) -> Ranking:
        scores = self._scores(answers)
        best, likeness = int(scores[0].argmax()), likeness_of(scores[0], self._lengths[0])
        is_disputed = self.calibration.pairs.is_disputed(scores, best)
        return Ranking(
            scores=scores[0].astype(np.float64),
            sharpness=self.calibration.sharpness[min(len(answers), POOL_SIZE) - 1],
            is_calibrated=self.calibration.profiles[best].is_calibrated,
            is_unknown=is_disputed or self._is_stranger(likeness, best, len(answers)),
            may_seem_random=best in self._fit.random_writers,
        )

    def _is_like(self, likeness: Rows, model: int, is_shifted: bool) -> bool:
        """Whether one answer could be this model's. A shifted one need not have the model's usual profile."""
        if is_shifted:
            return bool(likeness[model] >= LOWEST_LIKENESS)
        return not self._is_stranger(likeness, model, 1)

    def _is_stranger(self, likeness: Rows, leader: int, answers: int) -> bool:
        novelty = self.calibration.novelty
        is_remote = bool(likeness[leader] < LOWEST_LIKENESS)
        return is_remote or (novelty is not None and novelty.is_stranger(likeness, leader, answers))

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self._fit, enc_hook=_pack_array)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Discriminant":
        try:
            parameters = msgspec.msgpack.decode(data, type=Parameters, dec_hook=_unpack_array)
        except msgspec.DecodeError as error:
            raise ValueError(f"not a fitted discriminant: {error}") from error
        if parameters.version != FIT_VERSION:
            raise ValueError(f"fitted by method version {parameters.version}, not {FIT_VERSION}")
        return cls(parameters)


def _capped(log_odds: float) -> float:
    return math.exp(min(log_odds, math.log(STRONGEST_ODDS)))


def _pack_array(array: Rows) -> tuple[tuple[int, ...], bytes]:
    return array.shape, array.astype(_STORED_NUMBER).tobytes()


def _unpack_array(_: type, packed: Any) -> Rows:
    shape, data = packed
    return np.frombuffer(data, dtype=_STORED_NUMBER).reshape(shape)


def fit(answers: Iterable[ReferenceAnswer]) -> Discriminant:
    """Fit and calibrate. The result does not depend on the order of the answers."""
    kept = distinct_answers(answers)
    if not kept:
        raise ValueError("there is no reference answer to fit")

    models = tuple({answer.model.id: answer.model for answer in kept}.values())
    labels = _number([answer.model.id for answer in kept])
    folds, dealt = split_into_folds(kept)

    counts = np.zeros((len(models), LARGEST), dtype=np.float32)
    for label, answer in zip(labels, kept, strict=True):
        counts[label] += features.value_counts(answer.numbers)

    rows, scale = describe_bank([answer.numbers for answer in kept], labels)
    linears = tuple(fit_linear(rows, columns, labels, np.arange(len(kept))) for columns in features.VIEWS)
    held_out = [hold_out(rows, columns, labels, folds) for columns in features.VIEWS]
    del rows  # They are most of the memory that a fit takes.

    calibration = calibrate(held_out, models, dealt)
    seeming_random = [index for index, answer in enumerate(kept) if seems_random(answer.numbers)]
    habits = fit_habits([kept[index].numbers for index in seeming_random])
    random_writers = tuple(np.unique(labels[seeming_random]).tolist())
    return Discriminant(
        Parameters(FIT_VERSION, models, counts, scale, linears, calibration, habits, random_writers)
    )


def distinct_answers(answers: Iterable[ReferenceAnswer]) -> list[ReferenceAnswer]:
    """Sort by model, environment and run. Copies are dropped, since they let a fit see a held-out answer."""
    ordered = sorted(answers, key=lambda each: (each.model.id, each.environment, each.run, each.numbers))
    return list({(answer.model.id, answer.numbers): answer for answer in ordered}.values())


def split_into_folds(answers: Sequence[ReferenceAnswer]) -> tuple[Integers, frozenset[int]]:
    labels = _number([answer.model.id for answer in answers])
    return assign_folds(labels, _number([answer.environment for answer in answers]))


def _number(names: Sequence[str]) -> Integers:
    index = {name: position for position, name in enumerate(sorted(set(names)))}
    return np.array([index[name] for name in names], dtype=np.int64)
