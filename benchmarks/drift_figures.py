"""Drift, and the whole monitor, on real answers. No answer is both learned from and tested."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations

from benchmarks.figure import Figure
from servedby.detectors.alert import Severity
from servedby.detectors.base import Answer, Context, Policy
from servedby.detectors.monitor import MonitorState, observe_round, verdict_of
from servedby.fingerprint.discriminant import ReferenceAnswer, fit
from servedby.fingerprint.drift import ROUNDS_IN_A_YEAR, SMALLEST_BASELINE, DriftState, compare_answers
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import POOL_SIZE, Model, Scorer

ByModel = Mapping[Model, Sequence[Numbers]]
Pair = tuple[Model, Model]

RATE = 1 / ROUNDS_IN_A_YEAR


def drift_figures(
    answers: Sequence[ReferenceAnswer],
    repeats: Mapping[str, Sequence[Numbers]],
    most_pairs: int | None = None,
    shuffles: int = 20,
    seed: int = 0,
) -> Iterator[Figure]:
    """`repeats` holds some of the models' answers from another day, by model id."""
    rng, models = random.Random(seed), _by_model(answers)
    strangers, relatives = _pairs(models, most_pairs, rng)

    def waits(pairs: Iterable[Pair]) -> list[int]:
        trials = (
            compare_answers(rng.sample(models[old], SMALLEST_BASELINE), rng.sample(models[new], 12))
            for old, new in pairs
        )
        return [trial.answers_to_alarm for trial in trials if trial.answers_to_alarm]

    caught = waits(strangers)
    name = "Drift to another family within {} answers, baseline of 12"
    yield Figure.count(name.format(6), sum(wait <= 6 for wait in caught), len(strangers))
    yield Figure.at_least(name.format(9), sum(wait <= 9 for wait in caught), len(strangers), 0.99)
    name = "Drift inside a family within 12 answers"
    yield Figure.at_least(name, len(waits(relatives)), len(relatives), 32 / 44)

    splits = [rng.sample(own, len(own)) for own in models.values() for _ in range(shuffles)]
    honest = [(own[:SMALLEST_BASELINE], own[SMALLEST_BASELINE:]) for own in splits]
    for model, own in models.items():
        if later := repeats.get(model.id):
            honest += [(own, later), (later, own)]
            honest += [(rng.sample(own, SMALLEST_BASELINE), later) for _ in range(shuffles)]

    alarms = sum(compare_answers(*trial).state is DriftState.CHANGED for trial in honest)
    yield Figure.at_most(
        "Drift alarms on shuffled splits of one model, and on repeats", alarms, len(honest), 0
    )


def monitor_figures(
    answers: Sequence[ReferenceAnswer], most_pairs: int | None = None, seed: int = 0
) -> Iterator[Figure]:
    """Every second environment makes the bank. A target then swaps as soon as it has been attributed."""
    rng = random.Random(seed)
    in_bank = sorted({answer.environment for answer in answers})[::2]
    scorer = fit(answer for answer in answers if answer.environment in in_bank)
    models = _by_model(answer for answer in answers if answer.environment not in in_bank)
    strangers, _ = _pairs(models, most_pairs, rng)

    named = changed = paged = 0
    for old, new in strangers:
        state = MonitorState()
        for state in _rounds(MonitorState(), models[old], old, scorer, rng):
            if verdict_of(state).attribution:
                break
        named += verdict_of(state).attribution in {old.id, *scorer.twins(old.id)}

        *_, state = _rounds(state, models[new], old, scorer, rng)
        changed += verdict_of(state).attribution_changes == 1
        paged += verdict_of(state).severity is Severity.PAGE

    total = len(strangers)
    yield Figure.count("Bank of half the answers: first attribution right within 9 answers", named, total)
    yield Figure.count("Then a swap to another family: exactly one change within 9 answers", changed, total)
    yield Figure.count("The same swap pages within 9 answers", paged, total)


def absent_model_figure(answers: Sequence[ReferenceAnswer], shuffles: int = 10, seed: int = 0) -> Figure:
    """A model that the bank lacks is read now as this, now as that. None of it may count as a change."""
    rng, changes, runs = random.Random(seed), 0, 0
    for model, own in _by_model(answers).items():
        scorer = fit(answer for answer in answers if answer.model != model)
        for _ in range(shuffles):
            *_, state = _rounds(MonitorState(), own, model, scorer, rng)
            changes, runs = changes + bool(verdict_of(state).attribution_changes), runs + 1

    return Figure.at_most(
        "Honest models that the bank lacks, said to change within 18 answers", changes, runs, 0.01
    )


def _rounds(
    state: MonitorState, answers: Sequence[Numbers], expect: Model, scorer: Scorer, rng: random.Random
) -> Iterator[MonitorState]:
    shuffled = [Answer(numbers) for numbers in rng.sample(answers, len(answers))]
    for start in range(0, len(shuffled), POOL_SIZE):
        round_ = shuffled[start : start + POOL_SIZE]
        state = observe_round(state, round_, Context(0, start, Policy(expect.id, RATE), scorer)).state
        yield state


def _by_model(answers: Iterable[ReferenceAnswer]) -> ByModel:
    models: defaultdict[Model, list[Numbers]] = defaultdict(list)
    for answer in answers:
        models[answer.model].append(answer.numbers)
    return models


def _pairs(models: ByModel, most: int | None, rng: random.Random) -> tuple[list[Pair], list[Pair]]:
    """Ordered pairs of models from different families, and from the same."""
    pairs = list(permutations(models, 2))
    strangers = [(old, new) for old, new in pairs if old.family != new.family]
    return rng.sample(strangers, most or len(strangers)), [pair for pair in pairs if pair not in strangers]
