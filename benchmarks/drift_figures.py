"""Drift on real answers. No answer is both learned from and tested."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations

from benchmarks.figure import Figure
from servedby.fingerprint.discriminant import ReferenceAnswer
from servedby.fingerprint.drift import SMALLEST_BASELINE, DriftState, compare_answers
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Model

ByModel = Mapping[Model, Sequence[Numbers]]
Pair = tuple[Model, Model]


def drift_figures(
    answers: Sequence[ReferenceAnswer],
    repeats: Mapping[str, Sequence[Numbers]],
    most_pairs: int | None = None,
    shuffles: int = 20,
    seed: int = 0,
) -> Iterator[Figure]:
    """`repeats` holds some of the models' answers from another day, by model id."""
    rng, models = random.Random(seed), by_model(answers)
    strangers, relatives = pairs_of(models, most_pairs, rng)

    def waits(pairs: Iterable[Pair]) -> list[int]:
        trials = (
            compare_answers(rng.sample(models[old], SMALLEST_BASELINE), rng.sample(models[new], 12))
            for old, new in pairs
        )
        return [trial.answers_to_alarm for trial in trials if trial.answers_to_alarm]

    caught = waits(strangers)
    name = "Drift to another family within {} answers, baseline of 12"
    yield Figure.count(name.format(6), sum(wait <= 6 for wait in caught), len(strangers))
    yield Figure.count(name.format(9), sum(wait <= 9 for wait in caught), len(strangers))
    name = "Drift inside a family within 12 answers"
    yield Figure.count(name, len(waits(relatives)), len(relatives))

    splits = [rng.sample(own, len(own)) for own in models.values() for _ in range(shuffles)]
    honest = [(own[:SMALLEST_BASELINE], own[SMALLEST_BASELINE:]) for own in splits]
    for model, own in models.items():
        if later := repeats.get(model.id):
            honest += [(own, later), (later, own)]
            honest += [(rng.sample(own, SMALLEST_BASELINE), later) for _ in range(shuffles)]

    alarms = sum(compare_answers(*trial).state is DriftState.CHANGED for trial in honest)
    yield Figure.count("Drift alarms on shuffled splits of one model, and on repeats", alarms, len(honest))


def by_model(answers: Iterable[ReferenceAnswer]) -> ByModel:
    models: defaultdict[Model, list[Numbers]] = defaultdict(list)
    for answer in answers:
        models[answer.model].append(answer.numbers)
    return models


def pairs_of(models: Iterable[Model], most: int | None, rng: random.Random) -> tuple[list[Pair], list[Pair]]:
    """Ordered pairs of models from different families, and from the same."""
    pairs = list(permutations(models, 2))
    strangers = [(old, new) for old, new in pairs if old.family != new.family]
    return rng.sample(strangers, most or len(strangers)), [pair for pair in pairs if pair not in strangers]
