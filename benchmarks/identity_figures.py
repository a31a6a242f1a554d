"""Identity on held-out real answers, and over a year on simulated ones."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations
from statistics import median

import numpy as np

from benchmarks.figure import Figure
from servedby.bank.reference import read_reference, reference_answers
from servedby.fingerprint.challenges import COUNTS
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
from servedby.simulator.bank import PROMPTS, reference_file
from servedby.simulator.models import SimulatedModel, make_models

HOURS_A_YEAR = 8760
RATE = 1 / HOURS_A_YEAR

# A round with the scorer that never saw it. A model has one for each environment.
ScoredRound = tuple[Scorer, Sequence[Numbers]]
HeldOutRounds = Mapping[Model, Sequence[ScoredRound]]


def hold_out(answers: Sequence[ReferenceAnswer]) -> HeldOutRounds:
    rounds: defaultdict[Model, list[ScoredRound]] = defaultdict(list)
    for scorer, tested in held_out_rounds(answers):
        for round_ in tested:
            rounds[round_.model].append((scorer, round_.answers))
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
    yield Figure.at_most("Honest endpoints called `mismatch`, repeats included", accused, len(runs), 0)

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
    yield Figure.at_least(name, caught(strangers, POOL_SIZE, 2), len(strangers), 0.95)
    name = "One answer of every round from another family, `mismatch` within 12 answers"
    yield Figure.at_least(name, caught(strangers, 1, 4), len(strangers), 0.8)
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
    alarms = 0
    for model, rounds in held_out.items():
        weighed = [weigh_answer(answer, scorer, model.id) for scorer, answers in rounds for answer in answers]
        alarms += _false_alarms([one for one in weighed if one], HOURS_A_YEAR, RATE, rng)

    name = f"False `mismatch` in a year of {len(held_out)} hourly targets, held-out answers resampled"
    return Figure(name, str(alarms), f"at most {len(held_out)}", alarms <= len(held_out))


def simulated_figures(
    targets: int = 20, answers: int = 1000, rounds: int = HOURS_A_YEAR, seed: int = 0
) -> Iterator[Figure]:
    """Rounds are drawn from ``answers`` fresh answers a model, as writing a year's would take an hour."""
    rng, numpy_rng = random.Random(seed), np.random.default_rng(seed)
    models = make_models(targets, seed)
    scorer = fit(reference_answers(read_reference(reference_file(models, seed=seed), "simulated")))
    rate = RATE / targets

    def weigh(writer: SimulatedModel, expect: SimulatedModel, count: int) -> list[Evidence]:
        prompts = list(PROMPTS.values())
        lists = (writer.answer(rng.choice(COUNTS), numpy_rng, rng.choice(prompts)) for _ in range(count))
        return [evidence for numbers in lists if (evidence := weigh_answer(numbers, scorer, expect.id))]

    honest = {model: weigh(model, model, answers) for model in models}
    alarms = sum(_false_alarms(pool, rounds, rate, rng) for pool in honest.values())
    name = f"Simulated: false `mismatch` in {rounds:,} rounds of {targets} honest targets"
    yield Figure(name, str(alarms), "at most 1", alarms <= 1)

    strangers = {model: rng.choice([one for one in models if one.family != model.family]) for model in models}
    foreign = {model: weigh(stranger, model, answers // 10) for model, stranger in strangers.items()}
    for one_in in (3, 10):
        waits = sorted(
            _rounds_to_mismatch(honest[model], foreign[model], 1 / one_in, rate, rng)
            for model in models
            for _ in range(20)
        )
        name = f"Simulated: answers to `mismatch`, one answer in {one_in} foreign at random"
        yield Figure(name, f"median {median(waits):g}; nine in ten within {waits[len(waits) * 9 // 10]}")


def _false_alarms(pool: Sequence[Evidence], rounds: int, rate: float, rng: random.Random) -> int:
    identity, alarms = Identity(), 0
    for _ in range(rounds):
        identity = advance(identity, rng.choice(pool), set(), alarm_line(rate))
        if identity.state is IdentityState.MISMATCH:
            identity, alarms = Identity(), alarms + 1
    return alarms


def _rounds_to_mismatch(
    honest: Sequence[Evidence], foreign: Sequence[Evidence], share: float, rate: float, rng: random.Random
) -> int:
    identity, rounds = Identity(), 0
    while identity.state is not IdentityState.MISMATCH and rounds < HOURS_A_YEAR:
        evidence = rng.choice(foreign if rng.random() < share else honest)
        identity, rounds = advance(identity, evidence, set(), alarm_line(rate)), rounds + 1
    return rounds
