"""A year of simulated targets through the real monitor, schedule and default budget.

Run ``python -m benchmarks.simulated_year``. Writing and weighing answers is much of the cost, so each honest
target writes a limited number and gives them over and over in a new order. The monitor's own tests still see
new groups of answers all the time. `--distinct 20000` reuses nothing.
"""

import argparse
import copy
import functools
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile

import msgspec
import numpy as np

from benchmarks.audited_target import HOUR, AuditedTarget, CachingScorer
from benchmarks.figure import Figure, print_table
from servedby.bank.reference import read_reference, reference_answers
from servedby.detectors.alert import Severity
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.challenges import COUNTS
from servedby.fingerprint.discriminant.scorer import fit
from servedby.fingerprint.drift import ROUNDS_IN_A_YEAR, DriftState
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Scorer
from servedby.fingerprint.sifting import REMEMBERED
from servedby.simulator.bank import PROMPTS, reference_file
from servedby.simulator.models import MODELS, SimulatedModel, make_models

TARGETS = 20
DISTINCT = 2 * REMEMBERED + 100
SETTLING_HOURS = 24  # After this, the probes that learned the baseline no longer weigh on the day's budget.
LONGEST_WAIT_HOURS = 500

# Every fifth target serves a model that the bank lacks, though it holds three of its relatives.
_FAMILIES = make_models(16, seed=1)
ABSENT = _FAMILIES[::4]
LISTED = (*MODELS.values(), *(model for model in _FAMILIES if model not in ABSENT))


@functools.cache
def simulated_scorer() -> Scorer:
    return fit(reference_answers(read_reference(reference_file(LISTED), "simulated")))


def honest_year(index: int, hours: int, distinct: int) -> Counter[str]:
    """How many pages, tickets, changes and probes one target gives rise to once it has settled."""
    is_absent = index % 5 == 4
    model = ABSENT[index // 5] if is_absent else LISTED[index - index // 5]
    target = AuditedTarget(model.id, CachingScorer(simulated_scorer()), targets=TARGETS, seed=index)
    rounds = target.rounds(_reshuffled(written([model], index), distinct, index))

    counts, before, settled = Counter[str](), Verdict(), None
    for _ in takewhile(lambda each: each.now < hours * HOUR, rounds):
        now = target.verdict
        if now.severity and now.severity is not before.severity:
            counts[now.severity] += 1
        if settled is None and now.drift is not DriftState.LEARNING and target.is_quiet:
            settled = copy.copy(target)
        before = now

    kind, settled = "absent" if is_absent else "listed", settled or target
    counts["changes"] = before.attribution_changes
    counts[f"{kind} answers"] = target.answers - settled.answers
    counts[f"{kind} intervals"] = target.intervals - settled.intervals
    return counts


def honest_figures(
    hours: int = ROUNDS_IN_A_YEAR, distinct: int = DISTINCT, targets: int = TARGETS
) -> Iterator[Figure]:
    counts = sum((honest_year(index, hours, distinct) for index in range(targets)), Counter[str]())

    yield Figure.number(
        f"Simulated: pages in {hours:,} hours of {targets} honest targets", counts[Severity.PAGE]
    )
    yield Figure.number("Their tickets", counts[Severity.TICKET])
    yield Figure.number("Their changes of attribution", counts["changes"])
    for kind, words in (("listed", "holds"), ("absent", "lacks")):
        probes = counts[f"{kind} answers"] / counts[f"{kind} intervals"]
        yield Figure.number(f"Their probes an interval, where the bank {words} the model", probes)


def mixture_figure(one_in: int, trials: int = 60) -> Figure:
    """After an honest start, each answer comes from another family with a chance of one in `one_in`."""
    rng, waits = random.Random(one_in), []
    for trial in range(trials):
        model = LISTED[trial % len(LISTED)]
        other = rng.choice([each for each in LISTED if each.family != model.family])

        target = copy.copy(_settled(model))
        start = target.now
        for _ in target.rounds(written([other] + [model] * (one_in - 1), TARGETS + trial)):
            if target.pages or target.now > start + LONGEST_WAIT_HOURS * HOUR:
                break
        waits.append((target.now - start) / HOUR)

    return Figure.wait(f"Simulated: hours to a page, one answer in {one_in} foreign at random", waits)


def speed_figures(answers: int = 500) -> Iterator[Figure]:
    """Processor time of a round, with nothing reused, and the size of the state that it leaves."""
    honest, stranger = LISTED[0], LISTED[2]
    for targets in (TARGETS, 1000):
        target = AuditedTarget(honest.id, simulated_scorer(), targets=targets)
        usual = _timed(target, list(islice(written([honest], 0), answers)))
        slowest = _timed(target, list(islice(written([stranger], 1), 12)))[-1]

        median, slow = statistics.median(usual), usual[len(usual) * 99 // 100]
        measured = f"median {median:.0f} ms, 99 in 100 within {slow:.0f} ms"
        yield Figure(f"Simulated: an honest round, among {targets:,} targets", measured)
        yield Figure("The slowest round of a swap", f"{slowest:.0f} ms")
        yield Figure("The state after it", f"{len(msgspec.json.encode(target.state)) / 1000:.0f} KB")


def written(pool: Sequence[SimulatedModel], seed: int) -> Iterator[Numbers]:
    rng, pick, prompts = np.random.default_rng(seed), random.Random(seed).choice, list(PROMPTS.values())
    while True:
        yield pick(pool).answer(pick(COUNTS), rng, pick(prompts))


@functools.cache
def _settled(model: SimulatedModel) -> AuditedTarget:
    target = AuditedTarget(model.id, simulated_scorer(), targets=TARGETS)
    rounds = target.rounds(written([model], 0))
    return next(each for each in rounds if each.now > SETTLING_HOURS * HOUR and each.is_quiet)


def _timed(target: AuditedTarget, answers: Sequence[Numbers]) -> list[float]:
    """Each round's milliseconds, shortest first."""
    times, started = [], time.process_time()
    for _ in target.rounds(iter(answers)):
        times.append(1000 * (time.process_time() - started))
        started = time.process_time()
    return sorted(times)


def _reshuffled(fresh: Iterator[Numbers], distinct: int, seed: int) -> Iterator[Numbers]:
    """The halves take turns, so that no answer comes again soon enough to pass for a cached one."""
    given = []
    for answer in islice(fresh, distinct):
        given.append(answer)
        yield answer

    rng, middle = random.Random(seed), distinct // 2
    while True:
        for half in (given[:middle], given[middle:]):
            yield from rng.sample(half, len(half))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distinct", type=int, default=DISTINCT, help="answers that a target writes")
    distinct = parser.parse_args().distinct
    if distinct < 2 * REMEMBERED:
        parser.error(f"with fewer than {2 * REMEMBERED} distinct answers, they would count as cached")

    print_table(chain(speed_figures(), map(mixture_figure, (3, 10)), honest_figures(distinct=distinct)))


if __name__ == "__main__":
    main()
