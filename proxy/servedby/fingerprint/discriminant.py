"""The default scorer: a linear discriminant, fitted and calibrated on a bank's reference answers."""

import math
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from servedby.fingerprint import features
from servedby.fingerprint.calibration import Calibration, calibrate, rival_leads
from servedby.fingerprint.challenges import COUNTS
from servedby.fingerprint.features import Integers, Rows
from servedby.fingerprint.fitting import Linear, assign_folds, fit_linear, hold_out, likeness_of
from servedby.fingerprint.numbers import LARGEST, Numbers
from servedby.fingerprint.ranking import Ranking, analyse_round, smoothed_shares
from servedby.fingerprint.scoring import MECHANICAL, POOL_SIZE, STRONGEST_ODDS, Analysis, Evidence, Model
from servedby.fingerprint.screen import ONE_IN_A_MILLION, follows_rule, is_mechanical

# Raise this with any change to the features, the fit or the calibration: cached fits are keyed by it.
FIT_VERSION = 8

# Halfway from the bank's average to a model.
LOWEST_PLAIN_LINE = 0.5

# A channel may take an answer this far below its model's line of likeness. If no rival leads, such an
# answer is no match, and no evidence of another model either.
UNUSUAL_REACH = 0.25

# A family is not named if one group of features prefers another by over this share of the whole lead.
MOST_DISSENT = 0.2

_STORED_NUMBER = np.dtype("<f4")


class ReferenceAnswer(msgspec.Struct, frozen=True):
    model: Model
    environment: str
    numbers: Numbers


class _Stored(msgspec.Struct, frozen=True):
    version: int
    models: tuple[Model, ...]
    calibration: Calibration
    plain: dict[int, float]
    counts: bytes
    mean: bytes
    scale: bytes
    weights: bytes
    lengths: bytes
    reach: bytes


class Discriminant:
    name = "discriminant"

    def __init__(
        self,
        models: Sequence[Model],
        counts: Rows,
        linear: Linear,
        calibration: Calibration,
        plain: dict[int, float],
    ) -> None:
        """``plain`` maps each model whose lists can seem random to the likeness that clears such a list."""
        self._plain = plain
        self.models = tuple(models)
        self.calibration = calibration
        self._counts = counts
        self._linear = linear
        self._shares = smoothed_shares(counts.astype(np.float64))
        self._families = np.array([model.family for model in models])
        self._index = {model.id: index for index, model in enumerate(models)}

    def analyse(self, answers: Sequence[Numbers]) -> Analysis:
        return analyse_round(answers, self.name, self.models, self._shares, self._is_mechanical, self._rank)

    def twins(self, model: str) -> frozenset[str]:
        if model not in self._index:
            return frozenset()
        return frozenset(self.models[twin].id for twin in self.calibration.profiles[self._index[model]].twins)

    def frequencies(self, model: str) -> tuple[float, ...]:
        return tuple(self._shares[self._index[model]].tolist())

    def weigh(self, answer: Numbers, expect: str) -> Evidence | None:
        if self._is_mechanical(answer):
            return MECHANICAL

        profile = self.calibration.profiles[self._index[expect]]
        if (tolerance := profile.tolerance) is None:
            return None

        expected = [self._index[expect], *profile.twins]
        rows = features.describe([answer])
        group_scores = self._linear.score_groups(rows)
        (lead,), (rival,) = rival_leads(group_scores, expected)
        log_odds = tolerance.sharpness * float(lead) - tolerance.discount

        (scores,) = group_scores.sum(axis=0)
        likeness = likeness_of(scores, self._linear.lengths)
        shortfall = tolerance.unlike_line - float(likeness[expected].max())
        is_unlike = shortfall > (0 if lead > 0 else UNUSUAL_REACH)

        # Some bank model is always the nearest, even to an answer from outside the bank.
        is_stranger = is_unlike and (
            likeness[rival] < self.calibration.unknown_lines[0]
            or self._linear.is_beyond(rows, [len(answer)], rival)
        )
        return Evidence(
            odds=math.exp(min(log_odds, math.log(STRONGEST_ODDS))),
            rival=None if is_stranger else self.models[rival].id,
            is_unlike=is_unlike,
            fits=shortfall <= 0 and int(scores.argmax()) in expected,
        )

    def _is_mechanical(self, answer: Numbers) -> bool:
        """The screen, except that a list may seem random if it is like a bank model whose own lists do."""
        if not is_mechanical(answer):
            return False
        if not self._plain or follows_rule(answer):
            return True

        likeness = likeness_of(self._linear.score(features.describe([answer])), self._linear.lengths)
        return all(likeness[0, model] < line for model, line in self._plain.items())

    def _rank(self, answers: Sequence[Numbers]) -> Ranking:
        rows = features.describe(answers)
        group_scores = self._linear.score_groups(rows).mean(axis=1)
        scores = group_scores.sum(axis=0)
        best = int(scores.argmax())
        likeness = float(likeness_of(scores, self._linear.lengths)[best])

        size = min(len(answers), POOL_SIZE) - 1
        is_unknown = (
            likeness < self.calibration.unknown_lines[size]
            or self._linear.is_beyond(rows, [len(answer) for answer in answers], best)
            or _is_disputed(group_scores, self._families == self._families[best])
        )
        return Ranking(
            scores=scores.astype(np.float64),
            sharpness=self.calibration.sharpness[size],
            is_calibrated=self.calibration.profiles[best].is_calibrated,
            is_unknown=is_unknown,
        )

    def to_bytes(self) -> bytes:
        linear = self._linear
        arrays = (self._counts, linear.mean, linear.scale, linear.weights, linear.group_lengths, linear.reach)
        packed = (array.astype(_STORED_NUMBER).tobytes() for array in arrays)
        return msgspec.msgpack.encode(
            _Stored(FIT_VERSION, self.models, self.calibration, self._plain, *packed)
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> "Discriminant":
        try:
            stored = msgspec.msgpack.decode(data, type=_Stored)
        except msgspec.DecodeError as error:
            raise ValueError(f"not a fitted discriminant: {error}") from error
        if stored.version != FIT_VERSION:
            raise ValueError(f"fitted by method version {stored.version}, not {FIT_VERSION}")

        count = len(stored.models)
        linear = Linear(
            mean=_unpack(stored.mean, features.SIZE),
            scale=_unpack(stored.scale, features.SIZE),
            weights=_unpack(stored.weights, count, features.SIZE),
            group_lengths=_unpack(stored.lengths, len(features.LAYOUT.groups), count),
            reach=_unpack(stored.reach, count),
        )
        return cls(
            stored.models, _unpack(stored.counts, count, LARGEST), linear, stored.calibration, stored.plain
        )


def _is_disputed(group_scores: Rows, in_family: NDArray[np.bool_]) -> bool:
    """Whether the value features and the order features disagree about the leading family."""
    if in_family.all():
        return False

    def lead(scores: Rows) -> float:
        return float(scores[in_family].max() - scores[~in_family].max())

    return -min(map(lead, group_scores)) > MOST_DISSENT * lead(group_scores.sum(axis=0))


def _unpack(data: bytes, *shape: int) -> Rows:
    return np.frombuffer(data, dtype=_STORED_NUMBER).reshape(shape).astype(np.float32)


def fit(answers: Iterable[ReferenceAnswer]) -> Discriminant:
    """Fit and calibrate. The result does not depend on the order of the answers."""
    kept = distinct_answers(answers)
    if not kept:
        raise ValueError("there is no reference answer to fit")

    models = list({answer.model.id: answer.model for answer in kept}.values())
    labels = _number([answer.model.id for answer in kept])
    folds, dealt = split_into_folds(kept)

    counts = np.zeros((len(models), LARGEST), dtype=np.float32)
    for label, answer in zip(labels, kept, strict=True):
        counts[label] += features.value_counts(answer.numbers)

    rows = features.describe([answer.numbers for answer in kept])
    calibration = calibrate(hold_out(rows, labels, folds, len(models)), models, dealt)
    linear = fit_linear(rows, labels, len(models))

    seems_random = [is_mechanical(answer.numbers) and not follows_rule(answer.numbers) for answer in kept]
    plain = _plain_lines(linear, np.unique(labels[seems_random]).tolist())
    return Discriminant(models, counts, linear, calibration, plain)


def _plain_lines(linear: Linear, plain: Sequence[int]) -> dict[int, float]:
    """For each of these models, a likeness that no generator and no shuffle reaches."""
    if not plain:
        return {}

    rng = np.random.default_rng(0)
    lines = np.full(len(linear.lengths), LOWEST_PLAIN_LINE)
    for replace in (True, False):
        lists = [tuple(rng.choice(LARGEST, count, replace=replace) + 1) for count in COUNTS]
        likeness = likeness_of(linear.score(features.describe(lists)), linear.lengths)
        lines = np.maximum(lines, likeness.mean(axis=0) + ONE_IN_A_MILLION * likeness.std(axis=0))
    return {model: float(lines[model]) for model in plain}


def distinct_answers(answers: Iterable[ReferenceAnswer]) -> list[ReferenceAnswer]:
    """Sort by model and environment, and drop copies, which would let a held-out answer be seen."""
    ordered = sorted(answers, key=lambda answer: (answer.model.id, answer.environment, answer.numbers))
    return list({(answer.model.id, answer.numbers): answer for answer in ordered}.values())


def split_into_folds(answers: Sequence[ReferenceAnswer]) -> tuple[Integers, frozenset[int]]:
    labels = _number([answer.model.id for answer in answers])
    return assign_folds(labels, _number([answer.environment for answer in answers]))


def _number(names: Sequence[str]) -> Integers:
    index = {name: position for position, name in enumerate(sorted(set(names)))}
    return np.array([index[name] for name in names], dtype=np.int64)
