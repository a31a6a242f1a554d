"""Drift on real answers. No answer is both learned from and tested."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations

from benchmarks.figure import Figure
from servedby.fingerprint.discriminant.scorer import ReferenceAnswer
from servedby.fingerprint.drift import SMALLEST_BASELINE, DriftState, compare_answers
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Model

Runs = Mapping[tuple[Model, str], Sequence[Numbers]]
Pair = tuple[Model, Model]

LATER_ANSWERS = 12


def drift_figures(answers: Sequence[ReferenceAnswer], most_pairs: int) -> Iterator[Figure]:
    rng, models = random.Random(0), first_runs(by_run(answers))

    def drifts(baseline: Sequence[Numbers], later: Sequence[Numbers]) -> bool:
        return compare_answers(baseline, later).state is DriftState.CHANGED

    for name, pairs in zip(("to another family", "inside a family"), pairs_of(models), strict=True):
        caught = (
            drifts(rng.sample(models[old], SMALLEST_BASELINE), rng.sample(models[new], LATER_ANSWERS))
            for old, new in rng.sample(pairs, most_pairs)
        )
        yield Figure.share(
            f"Drift {name} within {LATER_ANSWERS} answers, baseline of {SMALLEST_BASELINE}", caught
        )

    shuffled = (rng.sample(own, len(own)) for own in models.values())
    alarms = (drifts(own[:SMALLEST_BASELINE], own[SMALLEST_BASELINE:]) for own in shuffled)
    yield Figure.share("Drift alarms on a shuffled run of one model", alarms)


def by_run(answers: Iterable[ReferenceAnswer]) -> Runs:
    runs: defaultdict[tuple[Model, str], list[Numbers]] = defaultdict(list)
    for answer in answers:
        runs[answer.model, answer.run].append(answer.numbers)
    return runs


def first_runs(runs: Runs) -> dict[Model, Sequence[Numbers]]:
    return {model: runs[model, run] for model, run in sorted(runs, key=lambda key: key[1], reverse=True)}


def pairs_of(models: Iterable[Model]) -> tuple[list[Pair], list[Pair]]:
    """Ordered pairs of models from different families, and from the same."""
    pairs = list(permutations(models, 2))
    return [(a, b) for a, b in pairs if a.family != b.family], [
        (a, b) for a, b in pairs if a.family == b.family
    ]
