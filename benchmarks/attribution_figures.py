"""Attribution on real answers, and on lists that no language model wrote."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.figure import Figure
from servedby.fingerprint.discriminant.evaluation import Evaluation
from servedby.fingerprint.numbers import LARGEST, Numbers
from servedby.fingerprint.scoring import Decision, Scorer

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
    wrong = three.trials - three.correct_family
    yield Figure.count("Rounds with the wrong family, or none", wrong, three.trials)
    yield Figure.count("Real answers called `not_model`, alone", one.not_model, one.trials)
    yield Figure.count("Real rounds called `not_model`", three.not_model, three.trials)
    yield Figure.count("Rounds called `unknown`, the model in the bank", three.unknown, three.trials)
    yield Figure.count("Rounds called `unknown`, the model left out", absent.unknown, absent.rounds)

    placed = absent.unknown + absent.called_nearest
    yield Figure.count(
        "Rounds called `unknown` or its nearest relative, the model left out", placed, absent.rounds
    )
    errors = ", ".join(f"{row.calibration_error:.1%}" for row in (one, two, three))
    yield Figure("Calibration error for one, two and three answers", errors)
    yield Figure("Twins", "; ".join(" and ".join(pair) for pair in result.twins))


def screen_figure(scorer: Scorer, lists_per_kind: int) -> Figure:
    rng = np.random.default_rng(0)
    lists = (mechanical_list(kind, rng) for kind in MECHANICAL for _ in range(lists_per_kind))
    passed = (scorer.analyse([numbers]).decision is not Decision.NOT_MODEL for numbers in lists)
    return Figure.share("Lists of generators and rules that pass for a model's", passed)
