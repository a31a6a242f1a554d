"""The identity test alone, on held-out real answers, at the rate that `score` and `check` use."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations

from benchmarks.audited_target import CachingScorer
from benchmarks.drift_figures import by_model, pairs_of
from benchmarks.figure import Figure
from servedby.fingerprint.discriminant import ReferenceAnswer, fit
from servedby.fingerprint.evaluation import held_out_rounds
from servedby.fingerprint.identity import (
    Identity,
    IdentityState,
    advance,
    alarm_line,
    update_identity,
    weigh_answer,
)
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import POOL_SIZE, Evidence, Model, Scorer

HOURS_A_YEAR = 8760
RATE = 1 / HOURS_A_YEAR

# A round with the scorer that never saw it. A model has one for each environment.
ScoredRound = tuple[Scorer, Sequence[Numbers]]
HeldOutRounds = Mapping[Model, Sequence[ScoredRound]]


def hold_out(answers: Sequence[ReferenceAnswer]) -> HeldOutRounds:
    rounds: defaultdict[Model, list[ScoredRound]] = defaultdict(list)
    for scorer, tested in held_out_rounds(answers):
        cached = CachingScorer(scorer)
        for round_ in tested:
            rounds[round_.model].append((cached, round_.answers))
    return rounds


def states(rounds: Iterable[ScoredRound], expect: str) -> list[IdentityState]:
    identity, found = Identity(), []
    for scorer, answers in rounds:
        for answer in answers:
            identity = update_identity(identity, answer, scorer, expect, RATE)
        found.append(identity.state)
    return found


def honest_figures(
    held_out: HeldOutRounds, whole: Scorer, repeats: Mapping[str, Sequence[Numbers]]
) -> Iterator[Figure]:
    runs = [states(rounds, model.id) for model, rounds in held_out.items()]
    for model, answers in repeats.items():
        starts = range(0, len(answers), POOL_SIZE)
        runs.append(states(((whole, answers[start : start + POOL_SIZE]) for start in starts), model))

    accused = sum(IdentityState.MISMATCH in run for run in runs)
    yield Figure.count("Honest endpoints called `mismatch`, repeats included", accused, len(runs))

    matches = sum(run.count(IdentityState.MATCH) for run in runs)
    yield Figure.count("Their rounds that end in `match`", matches, sum(map(len, runs)))


def swap_figures(held_out: HeldOutRounds, most_pairs: int | None = None, seed: int = 0) -> Iterator[Figure]:
    """Every trial starts with two honest rounds, and takes the environments in an order of its own."""
    rng = random.Random(seed)
    any_scorer = next(iter(held_out.values()))[0][0]
    pairs = list(permutations(held_out, 2))
    strangers = [(one, other) for one, other in pairs if one.family != other.family]
    strangers = rng.sample(strangers, most_pairs or len(strangers))
    relatives = [(a, b) for a, b in pairs if a.family == b.family and b.id not in any_scorer.twins(a.id)]

    def caught(pairs: Sequence[tuple[Model, Model]], foreign: int, rounds: int) -> int:
        runs = (states(_mix(held_out[a], held_out[b], foreign, rng)[: 2 + rounds], a.id) for a, b in pairs)
        return sum(IdentityState.MISMATCH in run[2:] for run in runs)

    name = "Swap to another family, `mismatch` within 6 answers"
    yield Figure.count(name, caught(strangers, POOL_SIZE, 2), len(strangers))
    name = "One answer of every round from another family, `mismatch` within 12 answers"
    yield Figure.count(name, caught(strangers, 1, 4), len(strangers))
    name = "Swap to a relative that is no twin, `mismatch` within 12 answers"
    yield Figure.count(name, caught(relatives, POOL_SIZE, 4), len(relatives))


def _mix(
    honest: Sequence[ScoredRound], other: Sequence[ScoredRound], foreign: int, rng: random.Random
) -> list[ScoredRound]:
    """Two honest rounds, then rounds in which ``foreign`` answers are the other model's."""
    paired = rng.sample(list(zip(honest, other, strict=True)), len(honest))
    mixed: list[ScoredRound] = [own for own, _ in paired[:2]]
    for (scorer, own), (_, theirs) in paired[2:]:
        taken = rng.sample(theirs, min(foreign, len(theirs)))
        mixed.append((scorer, [*taken, *rng.sample(own, POOL_SIZE - foreign)]))
    return mixed


def resampled_year_figure(held_out: HeldOutRounds, seed: int = 0) -> Figure:
    """Each model's few held-out answers, drawn again and again: does the evidence creep up?"""
    rng = random.Random(seed)
    alarms, count = 0, POOL_SIZE * HOURS_A_YEAR
    for model, rounds in held_out.items():
        weighed = [weigh_answer(answer, scorer, model.id) for scorer, answers in rounds for answer in answers]
        alarms += _false_alarms([one for one in weighed if one], count, 1 / count, rng)

    name = f"False `mismatch` in {count:,} resampled answers a model, at a rate that allows one each"
    return Figure.number(name, alarms)


def half_bank_figures(answers: Sequence[ReferenceAnswer], most_pairs: int | None = None) -> Iterator[Figure]:
    """Every second environment makes the bank, and then the others do."""
    rng, environments = random.Random(0), sorted({answer.environment for answer in answers})
    caught, accused = [], []
    for in_bank in (environments[::2], environments[1::2]):
        scorer = CachingScorer(fit(answer for answer in answers if answer.environment in in_bank))
        models = by_model(answer for answer in answers if answer.environment not in in_bank)
        accused += [_is_ever_mismatch(own, scorer, model) for model, own in models.items()]
        caught += [
            _is_ever_mismatch(one_in_three(models[old], models[new], rng), scorer, old)
            for old, new in pairs_of(models, most_pairs, rng)[0]
        ]

    title = "Banks of half the environments:"
    yield Figure.count(f"{title} one answer in three foreign, `mismatch` within 12", sum(caught), len(caught))
    yield Figure.count(f"{title} honest endpoints called `mismatch`", sum(accused), len(accused))


def one_in_three(own: Sequence[Numbers], foreign: Sequence[Numbers], rng: random.Random) -> list[Numbers]:
    """Twelve answers, with a foreign one at a random place in every three."""
    honest = rng.sample(own, 8)
    threes = ([other, *honest[2 * at : 2 * at + 2]] for at, other in enumerate(rng.sample(foreign, 4)))
    return [answer for three in threes for answer in rng.sample(three, 3)]


def _is_ever_mismatch(answers: Sequence[Numbers], scorer: Scorer, expect: Model) -> bool:
    return IdentityState.MISMATCH in states(((scorer, [answer]) for answer in answers), expect.id)


def _false_alarms(pool: Sequence[Evidence], answers: int, rate: float, rng: random.Random) -> int:
    identity, alarms = Identity(), 0
    for _ in range(answers):
        identity = advance(identity, rng.choice(pool), set(), alarm_line(rate))
        if identity.state is IdentityState.MISMATCH:
            identity, alarms = Identity(), alarms + 1
    return alarms
