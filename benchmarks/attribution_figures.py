"""Attribution on real answers, and on lists that no language model wrote."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from benchmarks.figure import Figure
from servedby.fingerprint.discriminant import ReferenceAnswer
from servedby.fingerprint.evaluation import Evaluation, rounds_of
from servedby.fingerprint.numbers import LARGEST, Numbers
from servedby.fingerprint.scoring import POOL_SIZE, Decision, Scorer

ListMaker = Callable[[np.random.Generator, int], np.ndarray]


def _progression(rng: np.random.Generator, count: int) -> np.ndarray:
    return (rng.integers(LARGEST) + rng.integers(2, LARGEST) * np.arange(count)) % LARGEST + 1


MECHANICAL: dict[str, ListMaker] = {
    "generator": lambda rng, count: rng.integers(1, LARGEST + 1, count),
    "sample of the range": lambda rng, count: rng.permutation(LARGEST)[:count] + 1,
    "shuffled count": lambda rng, count: rng.permutation(count) + 1,
    "sorted generator": lambda rng, count: np.sort(rng.integers(1, LARGEST + 1, count)),
    "count": lambda rng, count: np.arange(count) + 1,
    "countdown": lambda rng, count: LARGEST - np.arange(count),
    "constant": lambda rng, count: np.full(count, rng.integers(1, LARGEST + 1)),
    "progression": _progression,
}


def mechanical_list(kind: str, rng: np.random.Generator) -> Numbers:
    return tuple(MECHANICAL[kind](rng, int(rng.integers(292, 334))).tolist())


def accuracy_figures(result: Evaluation) -> Iterator[Figure]:
    one, two, three = result.accuracy
    absent = result.absent

    yield Figure.count("Top-1, one answer", one.correct, one.trials)
    yield Figure.count("Top-1, three answers", three.correct, three.trials)
    yield Figure.count("Rounds called unknown, the model left out", absent.unknown, absent.rounds)
    yield Figure.count("Rounds called unknown, the model in the bank", three.unknown, three.trials)

    yield Figure.count("Top-1 or its twin, one answer", one.correct_or_twin, one.trials)
    yield Figure.count("Top-1 or its twin, three answers", three.correct_or_twin, three.trials)
    yield Figure.count("Rounds taken for a twin, the model left out", absent.called_twin, absent.rounds)
    errors = ", ".join(f"{row.calibration_error:.1%}" for row in (one, two, three))
    yield Figure("Calibration error for one, two and three answers", errors)


def repeat_figures(whole: Scorer, repeats: Sequence[ReferenceAnswer]) -> Iterator[Figure]:
    """Bank models that were collected again, through another channel or at another reasoning effort."""
    rounds = [(one.model.id, one.answers) for one in rounds_of(repeats) if len(one.answers) == POOL_SIZE]
    singles = [(answer.model.id, (answer.numbers,)) for answer in repeats]

    for size, trials in (("one answer", singles), ("three answers", rounds)):
        analyses = [(model, whole.analyse(lists)) for model, lists in trials]
        correct = sum(best.model == model for model, one in analyses for best in one.results[:1])
        yield Figure.count(f"Repeats against the whole bank: top-1, {size}", correct, len(trials))

    unknown = sum(whole.analyse(lists).decision is Decision.UNKNOWN for _, lists in rounds)
    yield Figure.count("Repeats against the whole bank: rounds called unknown", unknown, len(rounds))


def screen_figures(
    scorers: Sequence[Scorer], real: Sequence[ReferenceAnswer], lists_per_kind: int, seed: int = 0
) -> Iterator[Figure]:
    rng = np.random.default_rng(seed)
    lists = [mechanical_list(kind, rng) for kind in MECHANICAL for _ in range(lists_per_kind)]
    attributed = sum(any(scorer.analyse([numbers]).results for scorer in scorers) for numbers in lists)
    yield Figure.count("Non-model lists attributed, by either scorer", attributed, len(lists))

    # Neighbouring answers of one model stand in for a round, as these come in no whole environments.
    rounds = [real[start : start + POOL_SIZE] for start in range(len(real) - POOL_SIZE + 1)]
    rounds = [round_ for round_ in rounds if round_[0].model == round_[-1].model]
    decisions = [scorers[0].analyse([answer.numbers for answer in round_]).decision for round_ in rounds]

    name = "Overlapping rounds of ragged answers from outside the bank, called"
    yield Figure.count(f"{name} `not_model`", decisions.count(Decision.NOT_MODEL), len(rounds))
    yield Figure.count(f"{name} `unknown`", decisions.count(Decision.UNKNOWN), len(rounds))
