"""A year of simulated targets through the real monitor: ``python -m benchmarks.simulated_year``.

Writing and scoring answers is most of a round's cost. So by default each target writes a limited number of
rounds and gives them over and over in a new order, with the bank's readings remembered. The monitor's own
tests still see new groups of answers every round. `--distinct 8760` reuses nothing.
"""

import argparse
import functools
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import msgspec
import numpy as np

from benchmarks.figure import Figure
from servedby.bank.reference import read_reference, reference_answers
from servedby.detectors.alert import Severity
from servedby.detectors.base import Answer, Context, Policy, Want
from servedby.detectors.monitor import MonitorState, Step, observe_round, verdict_of
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.challenges import COUNTS
from servedby.fingerprint.discriminant import fit
from servedby.fingerprint.drift import ROUNDS_IN_A_YEAR
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import POOL_SIZE, Analysis, Scorer
from servedby.fingerprint.sifting import REMEMBERED
from servedby.simulator.bank import PROMPTS, reference_file
from servedby.simulator.models import MODELS, SimulatedModel, make_models

TARGETS = 20
FALSE_ALARMS_PER_YEAR = 1
RATE = FALSE_ALARMS_PER_YEAR / TARGETS / ROUNDS_IN_A_YEAR

# Enough to learn a baseline and fill every window.
WARM_UP_ROUNDS = 16
LONGEST_WAIT = 500

# Every fifth target serves a model that the bank lacks, though it holds three of its relatives.
_FAMILIES = make_models(16, seed=1)
ABSENT = _FAMILIES[::4]
LISTED = (*MODELS.values(), *(model for model in _FAMILIES if model not in ABSENT))


class Remembering:
    """A scorer that works out each result once."""

    def __init__(self, scorer: Scorer) -> None:
        self.name, self.models = scorer.name, scorer.models
        self.twins, self.frequencies = scorer.twins, scorer.frequencies
        self.weigh = functools.cache(scorer.weigh)
        self._analyse = functools.cache(scorer.analyse)

    def analyse(self, answers: Sequence[Numbers]) -> Analysis:
        return self._analyse(tuple(answers))


@functools.cache
def simulated_scorer() -> Scorer:
    return fit(reference_answers(read_reference(reference_file(LISTED), "simulated")))


def honest_year(target: int, rounds: int, distinct: int) -> Counter[str]:
    """How many pages, tickets, changes and requests for an extra round one target gives rise to."""
    model = ABSENT[target // 5] if target % 5 == 4 else LISTED[target - target // 5]
    written = list(islice(_written([model], target), distinct))

    counts: Counter[str] = Counter()
    before = Verdict()
    for step in _watched(
        islice(_reshuffled(written, target), rounds), model, Remembering(simulated_scorer())
    ):
        now = verdict_of(step.state)
        if now.severity and now.severity is not before.severity:
            counts[now.severity] += 1
        counts["changes"] += now.attribution_changes - before.attribution_changes
        counts["extra"] += Want.PROBE in step.wants
        before = now
    return counts


def honest_figures(
    rounds: int = ROUNDS_IN_A_YEAR, distinct: int = 730, targets: int = TARGETS
) -> Iterator[Figure]:
    counts = sum((honest_year(target, rounds, distinct) for target in range(targets)), Counter[str]())

    pages, total = counts[Severity.PAGE], rounds * targets
    name = f"Pages in {rounds:,} hourly rounds of {targets} honest targets"
    yield Figure(name, str(pages), f"at most {FALSE_ALARMS_PER_YEAR}", pages <= FALSE_ALARMS_PER_YEAR)
    yield Figure("Their tickets", str(counts[Severity.TICKET]))
    yield Figure("Their changes of attribution", str(counts["changes"]))
    yield Figure.count("Their rounds that ask for another at once", counts["extra"], total)


def pool_figure(one_in: int, trials: int = 60) -> Figure:
    """After an honest start, each answer comes from another family with a chance of one in `one_in`."""
    rng, waits = random.Random(one_in), []
    for trial in range(trials):
        model = LISTED[trial % len(LISTED)]
        other = rng.choice([each for each in LISTED if each.family != model.family])
        honest = islice(_written([model], trial), WARM_UP_ROUNDS)
        mixed = islice(_written([other] + [model] * (one_in - 1), trials + trial), LONGEST_WAIT)

        steps = _watched(chain(honest, mixed), model, simulated_scorer())
        paging = (at for at, step in enumerate(steps, 1) if verdict_of(step.state).severity is Severity.PAGE)
        waits.append(next(paging, WARM_UP_ROUNDS + LONGEST_WAIT) - WARM_UP_ROUNDS)

    waits.sort()
    median, most = statistics.median(waits), waits[trials * 9 // 10]
    measured = f"median {median:g}, nine in ten within {most}, worst {waits[-1]}"
    return Figure(f"Rounds to a page, one answer in {one_in} foreign at random", measured)


def cost_figures(rounds: int = 500) -> Iterator[Figure]:
    """Processor time of `observe`, with nothing reused, and the size of the state that it returns."""
    honest, stranger = LISTED[0], LISTED[2]
    for rate, name in ((RATE, "20 hourly targets"), (1e-8, "a rate of 1e-8")):
        given = [*islice(_written([honest], 0), rounds), *islice(_written([stranger], 1), 4)]
        steps, times, sizes = _watched(iter(given), honest, simulated_scorer(), rate), [], []
        for _ in given:
            started = time.process_time()
            state = next(steps).state
            times.append(1000 * (time.process_time() - started))
            sizes.append(len(msgspec.json.encode(state)))

        usual = sorted(times[:rounds])
        median, slow = statistics.median(usual), usual[rounds * 99 // 100]
        measured = f"median {median:.0f} ms, 99 in 100 within {slow:.0f} ms"
        yield Figure(f"An honest round, at {name}", measured, "under 50 ms", slow < 50)
        yield Figure(f"The slowest round of a swap, at {name}", f"{max(times[rounds:]):.0f} ms")
        yield Figure(f"The largest state, at {name}", f"{max(sizes) / 1000:.0f} KB")


def _written(pool: Sequence[SimulatedModel], seed: int) -> Iterator[list[Answer]]:
    rng, pick, prompts = np.random.default_rng(seed), random.Random(seed).choice, list(PROMPTS.values())
    while True:
        yield [Answer(pick(pool).answer(pick(COUNTS), rng, pick(prompts))) for _ in range(POOL_SIZE)]


def _reshuffled(rounds: list[list[Answer]], seed: int) -> Iterator[list[Answer]]:
    """The halves take turns, so that no answer comes again soon enough to pass for a cached one."""
    rng, middle = random.Random(seed), len(rounds) // 2
    while True:
        for half in (rounds[:middle], rounds[middle:]):
            yield from rng.sample(half, len(half))
        assert middle * POOL_SIZE >= REMEMBERED, "too few distinct rounds"


def _watched(
    rounds: Iterator[list[Answer]], expect: SimulatedModel, scorer: Scorer, rate: float = RATE
) -> Iterator[Step]:
    state, policy = MonitorState(), Policy(expect.id, rate)
    for hour, answers in enumerate(rounds):
        step = observe_round(state, answers, Context(3600.0 * hour, 100 * hour, policy, scorer))
        state = step.state
        yield step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distinct", type=int, default=730, help="rounds that each honest target writes")
    distinct = parser.parse_args().distinct

    print("| Figure (simulated) | Measured | Goal |\n| --- | --- | --- |")
    for part in (cost_figures(), map(pool_figure, (3, 10)), honest_figures(distinct=distinct)):
        for figure in part:
            goal = figure.goal if figure.is_met else f"{figure.goal}: **missed**"
            print(f"| {figure.name} | {figure.measured} | {goal} |", flush=True)


if __name__ == "__main__":
    main()
