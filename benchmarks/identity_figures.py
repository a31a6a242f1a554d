"""The identity test alone, on real answers that its bank never saw, at the rate of `score` and `check`."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.audited_target import CachingScorer
from benchmarks.drift_figures import Pair, Runs, by_run, first_runs, pairs_of
from benchmarks.figure import Figure
from servedby.fingerprint.discriminant.scorer import Discriminant, ReferenceAnswer, fit
from servedby.fingerprint.identity import Identity, IdentityState, update_identity, weigh_answer
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.rivalry import case_against
from servedby.fingerprint.scoring import POOL_SIZE, Decision, Model, Scorer

RATE = 1 / 8760
TESTED_ENVIRONMENTS = 4

# One answer in twenty confuses two models that lie fewer deviations apart than this.
NEAR_TWINS = 3.29

# A batch with fewer answers than this is too little to stand for its model in a bank.
SHORTEST_RUN = 27

MATCH, MISMATCH, UNDECIDED = IdentityState.MATCH, IdentityState.MISMATCH, IdentityState.UNDECIDED


@dataclass(frozen=True)
class Split:
    """A bank, and the runs of answers that were kept out of it."""

    fitted: Discriminant
    scorer: Scorer
    runs: Runs

    @classmethod
    def of(cls, answers: Sequence[ReferenceAnswer], is_tested: Callable[[ReferenceAnswer], bool]) -> "Split":
        fitted = fit(answer for answer in answers if not is_tested(answer))
        return cls(fitted, CachingScorer(fitted), by_run(filter(is_tested, answers)))

    def states(self, answers: Sequence[Numbers], expect: Model, **options: bool) -> list[IdentityState]:
        """After each answer."""
        identity, found = Identity(), []
        for answer in answers:
            identity = update_identity(identity, answer, self.scorer, expect.id, RATE, **options)
            found.append(identity.state)
        return found

    def relatives(self) -> tuple[list[Pair], list[Pair]]:
        """Ordered pairs of one family that are near twins, and those that are not. Twins are in neither."""
        index = {model: position for position, model in enumerate(self.scorer.models)}
        separation = self.fitted.calibration.pairs.whole.separation
        is_near = np.maximum(separation, separation.T) < NEAR_TWINS

        pairs = [(a, b) for a, b in pairs_of(index)[1] if b.id not in self.scorer.twins(a.id)]
        near = [(a, b) for a, b in pairs if is_near[index[a], index[b]]]
        return near, [pair for pair in pairs if pair not in near]


def by_environments(answers: Sequence[ReferenceAnswer], most: int | None = None) -> list[Split]:
    """Each four neighbouring environments are tested against a bank of the others."""
    names = sorted({answer.environment for answer in answers})
    groups = [
        names[start : start + TESTED_ENVIRONMENTS] for start in range(0, len(names), TESTED_ENVIRONMENTS)
    ]
    return [Split.of(answers, lambda each, own=group: each.environment in own) for group in groups[:most]]


def by_runs(answers: Sequence[ReferenceAnswer], position: int = 0) -> Split:
    """The bank has each model's run at this position, or else its first. Others differ in host or effort."""
    sizes = Counter((answer.model, answer.run) for answer in answers)
    in_bank = {}
    for model in {model for model, _ in sizes}:
        runs = sorted(run for (own, run), size in sizes.items() if own == model and size >= SHORTEST_RUN)
        in_bank[model] = runs[position if position < len(runs) else 0]
    return Split.of(answers, lambda answer: answer.run != in_bank[answer.model])


def honest_figures(splits: Sequence[Split]) -> Iterator[Figure]:
    runs = [split.states(answers, model) for split in splits for (model, _), answers in split.runs.items()]
    yield Figure.share("Honest runs that end `undecided`", (run[-1] is UNDECIDED for run in runs))
    yield Figure.share("Honest runs ever called `mismatch`", (MISMATCH in run for run in runs))


def other_run_figures(split: Split, position: int = 0) -> Iterator[Figure]:
    title = f"Run {position + 1} as the bank: runs at another effort or host"
    runs = [(model, answers) for (model, _), answers in split.runs.items()]
    for known, is_shifted in (("unstated", False), ("stated", True)):
        accused = (MISMATCH in split.states(answers, model, is_shifted=is_shifted) for model, answers in runs)
        yield Figure.share(f"{title} ever called `mismatch`, the effort {known}", accused)

    rounds = (answers[at : at + POOL_SIZE] for _, answers in runs for at in range(0, len(answers), POOL_SIZE))
    unknown = (split.scorer.analyse(each).decision is Decision.UNKNOWN for each in rounds)
    yield Figure.share(f"{title}: their rounds called `unknown`", unknown)


def near_figures(splits: Sequence[Split]) -> Iterator[Figure]:
    ends = [
        split.states(first_runs(split.runs)[new], old)[-1]
        for split in splits
        for old, new in split.relatives()[0]
    ]
    yield Figure.share(
        "Swaps between near twins that still `match` after 12 answers", (end is MATCH for end in ends)
    )
    yield Figure.share("Those that are a `mismatch` by then", (end is MISMATCH for end in ends))


def swap_figures(splits: Sequence[Split], most_pairs: int) -> Iterator[Figure]:
    rng = random.Random(0)
    strangers, relatives = [], []
    for split in splits:
        own = first_runs(split.runs)
        strangers += [
            (split, old, own[old], own[new]) for old, new in rng.sample(pairs_of(own)[0], most_pairs)
        ]
        relatives += [
            (split, old, own[old], own[new]) for old, new in rng.sample(split.relatives()[1], most_pairs)
        ]

    caught = (MISMATCH in split.states(foreign[:6], old) for split, old, _, foreign in strangers)
    yield Figure.share("Swap to another family, `mismatch` within 6 answers", caught)

    caught = (
        MISMATCH in split.states(_one_in_three(own, other, rng), old) for split, old, own, other in strangers
    )
    yield Figure.share("One answer in three from another family, `mismatch` within 12", caught)

    caught = (MISMATCH in split.states(foreign, old) for split, old, _, foreign in relatives)
    yield Figure.share("Swap to any other relative, `mismatch` within 12 answers", caught)

    for name, trials in (("another family", strangers), ("such a relative", relatives)):
        caught = (_follow_ups_alarm(split.scorer, foreign[:6], old) for split, old, _, foreign in trials)
        yield Figure.share(f"With the room that follow-ups get: {name} within 6 answers", caught)


def _follow_ups_alarm(scorer: Scorer, answers: Sequence[Numbers], expect: Model) -> bool:
    weighed = (weigh_answer(answer, scorer, expect.id, is_shifted=True) for answer in answers)
    return case_against(filter(None, weighed), share=0.5, rate=RATE / 10).score >= 1


def _one_in_three(own: Sequence[Numbers], foreign: Sequence[Numbers], rng: random.Random) -> list[Numbers]:
    """Twelve answers, with a foreign one at a random place in every three."""
    honest = rng.sample(own, 8)
    threes = ([other, *honest[2 * at : 2 * at + 2]] for at, other in enumerate(rng.sample(foreign, 4)))
    return [answer for three in threes for answer in rng.sample(three, 3)]
