"""Measures the discriminant's accuracy on a bank, by nested cross-validation.

Each fit includes its own calibration, and sees none of the answers that it is tested on.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import msgspec
import numpy as np

from servedby.fingerprint.discriminant.fitting import FOLDS
from servedby.fingerprint.discriminant.scorer import (
    Discriminant,
    ReferenceAnswer,
    distinct_answers,
    fit,
    split_into_folds,
)
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import POOL_SIZE, Analysis, Decision, Model

CALIBRATION_BINS = 10


class Accuracy(msgspec.Struct, frozen=True):
    """The results of held-out trials with this number of answers.

    The leader counts even in an `unknown` round.
    """

    answers: int
    trials: int
    correct: int
    correct_or_twin: int
    correct_family: int
    unknown: int
    not_model: int
    mean_probability: float | None
    calibration_error: float | None  # The mean gap between stated probability and accuracy, in ten bins.


class Absence(msgspec.Struct, frozen=True):
    """Rounds of models that were left out of the bank."""

    rounds: int
    unknown: int
    called_twin: int
    called_nearest: int  # Taken for the nearest model that was left in, or the nearest of its family.


class Confusion(msgspec.Struct, frozen=True):
    model: str
    taken_for: str
    answers: int


class Evaluation(msgspec.Struct, frozen=True):
    models: int
    answers: int
    environments: int
    uncalibrated: tuple[str, ...]
    accuracy: tuple[Accuracy, ...]
    absent: Absence
    twins: tuple[tuple[str, str], ...]
    confusions: tuple[Confusion, ...]  # Between single answers, commonest first.


@dataclass(frozen=True)
class HeldOutRound:
    model: Model
    answers: tuple[Numbers, ...]


@dataclass(frozen=True)
class _Trial:
    model: Model
    leader: str | None
    family: str | None
    probability: float
    decision: Decision

    @classmethod
    def of(cls, model: Model, analysis: Analysis) -> "_Trial":
        if not analysis.results:
            return cls(model, None, None, 0.0, analysis.decision)
        best = analysis.results[0]
        return cls(model, best.model, best.family, best.probability, analysis.decision)


def rounds_of(answers: Iterable[ReferenceAnswer]) -> list[HeldOutRound]:
    """Group the answers of one run and one environment in threes. The last round may be short."""
    groups: defaultdict[tuple[Model, str, str], list[Numbers]] = defaultdict(list)
    for answer in answers:
        groups[answer.model, answer.run, answer.environment].append(answer.numbers)

    return [
        HeldOutRound(model, tuple(lists[start : start + POOL_SIZE]))
        for (model, _, _), lists in groups.items()
        for start in range(0, len(lists), POOL_SIZE)
    ]


def held_out_rounds(answers: Sequence[ReferenceAnswer]) -> Iterator[tuple[Discriminant, list[HeldOutRound]]]:
    """For each fold, a scorer fitted on the others, and the fold's rounds of the models that it knows."""
    folds, _ = split_into_folds(answers)
    for fold in np.unique(folds):
        fitted = [answer for answer, own in zip(answers, folds, strict=True) if own != fold]
        known = {answer.model.id for answer in fitted}
        tested = [a for a, own in zip(answers, folds, strict=True) if own == fold and a.model.id in known]
        if tested:
            yield fit(fitted), rounds_of(tested)


def evaluate(
    reference: Iterable[ReferenceAnswer],
    *,
    absent_groups: int = FOLDS,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Evaluation:
    """To measure ``unknown``, models are dealt into ``absent_groups``, which leave the bank in turn."""
    answers = distinct_answers(reference)
    whole = fit(answers)
    ids = [model.id for model in whole.models]
    if len(ids) < 2:
        raise ValueError("it takes at least two models to measure how well they are told apart")

    # Ids are in order, so dealing them out puts relatives into different groups.
    groups = [set(ids[start::absent_groups]) for start in range(min(absent_groups, len(ids)))]
    steps = FOLDS + len(groups)

    trials: dict[int, list[_Trial]] = {size: [] for size in range(1, POOL_SIZE + 1)}
    for done, (scorer, rounds) in enumerate(held_out_rounds(answers), start=1):
        for size, found in trials.items():
            found += _try_subsets(scorer, rounds, size)
        on_progress(done, steps)

    strangers: list[_Trial] = []
    nearest: dict[str, set[str]] = {}
    for done, group in enumerate(groups, start=FOLDS + 1):
        scorer = fit(answer for answer in answers if answer.model.id not in group)
        strangers += _try_subsets(scorer, rounds_of(a for a in answers if a.model.id in group), POOL_SIZE)
        nearest |= {model: _nearest(whole, model, group) for model in group}
        on_progress(done, steps)

    profiles = zip(ids, whole.calibration.profiles, strict=True)
    return Evaluation(
        models=len(ids),
        answers=len(answers),
        environments=len({answer.environment for answer in answers}),
        uncalibrated=tuple(model for model, profile in profiles if not profile.is_calibrated),
        accuracy=tuple(_accuracy(size, found, whole) for size, found in trials.items()),
        absent=_absence(strangers, whole, nearest),
        twins=tuple((model, twin) for model in ids for twin in sorted(whole.twins(model)) if model < twin),
        confusions=_confusions(trials[1]),
    )


def _try_subsets(scorer: Discriminant, rounds: Iterable[HeldOutRound], size: int) -> list[_Trial]:
    return [
        _Trial.of(round_.model, scorer.analyse(subset))
        for round_ in rounds
        for subset in combinations(round_.answers, size)
    ]


def _accuracy(size: int, trials: Sequence[_Trial], whole: Discriminant) -> Accuracy:
    ranked = [trial for trial in trials if trial.leader is not None]
    correct = np.array([trial.leader == trial.model.id for trial in ranked], dtype=bool)
    stated = np.array([trial.probability for trial in ranked])

    bins = np.minimum((stated * CALIBRATION_BINS).astype(np.int64), CALIBRATION_BINS - 1)
    gaps = np.abs(np.bincount(bins, weights=stated - correct))

    return Accuracy(
        answers=size,
        trials=len(trials),
        correct=int(correct.sum()),
        correct_or_twin=int(correct.sum())
        + sum(trial.leader in whole.twins(trial.model.id) for trial in ranked),
        correct_family=sum(trial.family == trial.model.family for trial in ranked),
        unknown=sum(trial.decision is Decision.UNKNOWN for trial in trials),
        not_model=sum(trial.decision is Decision.NOT_MODEL for trial in trials),
        mean_probability=float(stated.mean()) if ranked else None,
        calibration_error=float(gaps.sum() / len(ranked)) if ranked else None,
    )


def _nearest(whole: Discriminant, model: str, absent: set[str]) -> set[str]:
    """The remaining model that is hardest to tell from this one, the same in its family, and their twins."""
    index = [each.id for each in whole.models].index(model)
    separation = whole.calibration.pairs.whole.separation
    ranked = [whole.models[each] for each in np.argsort(separation[index] + separation[:, index])]
    remaining = [each for each in ranked if each.id not in absent]
    relatives = [each for each in remaining if each.family == whole.models[index].family]
    return {name for each in remaining[:1] + relatives[:1] for name in (each.id, *whole.twins(each.id))}


def _absence(trials: Sequence[_Trial], whole: Discriminant, nearest: Mapping[str, set[str]]) -> Absence:
    named = [trial for trial in trials if trial.decision is not Decision.UNKNOWN]
    return Absence(
        rounds=len(trials),
        unknown=len(trials) - len(named),
        called_twin=sum(trial.leader in whole.twins(trial.model.id) for trial in named),
        called_nearest=sum(trial.leader in nearest[trial.model.id] for trial in named),
    )


def _confusions(trials: Sequence[_Trial]) -> tuple[Confusion, ...]:
    pairs = Counter((t.model.id, t.leader) for t in trials if t.leader is not None and t.leader != t.model.id)
    return tuple(Confusion(model, taken_for, count) for (model, taken_for), count in pairs.most_common())
