"""Real answers through the whole monitor, the schedule and the default budget. None is in its own bank."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence

from benchmarks.audited_target import AuditedTarget, CachingScorer
from benchmarks.drift_figures import by_model, pairs_of
from benchmarks.figure import Figure
from benchmarks.identity_figures import HeldOutRounds, one_in_three
from servedby.fingerprint.discriminant import ReferenceAnswer, fit
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Analysis, Evidence, Model, Scorer

SWAP_ANSWERS = 9

# At this rate drift needs a baseline of only 12, so that one model's 18 answers can make it stable.
LOOSE_FALSE_ALARMS = 14


class HeldOutScorer:
    """Judges each answer by the fit that never saw its environment.

    No one fit is blind to several environments, so answers read together are cut to the latest one's.
    """

    def __init__(self, held_out: HeldOutRounds) -> None:
        rounds = [each for own in held_out.values() for each in own]
        self._fits = {answer: scorer for scorer, answers in rounds for answer in answers}

        first = rounds[0][0]
        self.name, self.models = first.name, first.models
        self.twins, self.frequencies = first.twins, first.frequencies

    def weigh(self, answer: Numbers, expect: str) -> Evidence | None:
        return self._fits[answer].weigh(answer, expect)

    def analyse(self, answers: Sequence[Numbers]) -> Analysis:
        latest = self._fits[answers[-1]]
        return latest.analyse([answer for answer in answers if self._fits[answer] is latest])


def cost_figures(
    held_out: HeldOutRounds, whole: Scorer, repeats: Mapping[str, Sequence[Numbers]], orders: int = 5
) -> Iterator[Figure]:
    """Probes are counted from the moment that a target first has an attribution and asks for no more."""
    rng, scorer = random.Random(0), HeldOutScorer(held_out)
    own = [(model.id, scorer, _shuffled(held_out, model, rng)) for model in held_out for _ in range(orders)]
    yield _cost("Probes an interval for an honest, settled target", own)

    again = [
        (model, whole, rng.sample(each, len(each))) for model, each in repeats.items() for _ in range(orders)
    ]
    yield _cost("The same for the repeats, against the whole bank", again)


def swap_figures(held_out: HeldOutRounds, most_pairs: int | None = None) -> Iterator[Figure]:
    """A swap comes after 15 to 17 honest answers, so at every place in a group of three."""
    rng, scorer = random.Random(0), HeldOutScorer(held_out)
    strangers, _ = pairs_of(held_out, most_pairs, rng)

    name = f"A swap to another family pages in its first interval, within {SWAP_ANSWERS} answers"
    for title, bank, false_alarms, targets in (
        (name, scorer, 1, 1),
        ("The same as one of 20 targets", scorer, 1, 20),
        (
            f"The same with no bank, and `false_alarms_per_year: {LOOSE_FALSE_ALARMS}`",
            None,
            LOOSE_FALSE_ALARMS,
            1,
        ),
    ):
        honest = {}
        for index, model in enumerate(held_out):
            answers = _shuffled(held_out, model, rng)
            target = AuditedTarget(
                model.id, bank, targets=targets, false_alarms_per_year=false_alarms, hurries_baseline=False
            )
            honest[model] = target.run(answers[: 15 + index % 3] if bank else answers)

        paged = sum(
            _pages_at_once(copy.copy(honest[old]), _shuffled(held_out, new, rng)) for old, new in strangers
        )
        yield Figure.count(title, paged, len(strangers))


def mixture_figures(
    answers: Sequence[ReferenceAnswer], held_out: HeldOutRounds, most_pairs: int | None = None
) -> Iterator[Figure]:
    rng = random.Random(0)
    name = "Through the monitor: one answer in three foreign, `mismatch` within 12 answers"
    half, unseen = half_bank(answers)
    by_environment = {model: _shuffled(held_out, model, rng) for model in held_out}

    for title, scorer, models in (
        (name, HeldOutScorer(held_out), by_environment),
        ("The same with a bank of half the environments", half, unseen),
    ):
        strangers, _ = pairs_of(models, most_pairs, rng)
        caught = 0
        for old, new in strangers:
            target = AuditedTarget(old.id, scorer, hurries_baseline=False)
            rounds = target.rounds(iter(one_in_three(models[old], models[new], rng)))
            caught += any(each.verdict.identity is IdentityState.MISMATCH for each in rounds)
        yield Figure.count(title, caught, len(strangers))


def half_bank_figures(answers: Sequence[ReferenceAnswer], most_pairs: int | None = None) -> Iterator[Figure]:
    """A target swaps as soon as it has been attributed."""
    rng, (scorer, models) = random.Random(0), half_bank(answers)
    strangers, _ = pairs_of(models, most_pairs, rng)

    named = changed = paged = 0
    for old, new in strangers:
        target = AuditedTarget(old.id, scorer, hurries_baseline=False)
        rounds = target.rounds(iter(rng.sample(models[old], len(models[old]))))
        attribution = next((each.verdict.attribution for each in rounds if each.verdict.attribution), None)
        named += attribution in {old.id, *scorer.twins(old.id)}

        target.run(rng.sample(models[new], len(models[new])))
        changed += target.verdict.attribution_changes == 1
        paged += target.pages

    total = len(strangers)
    yield Figure.count("Bank of half the answers: first attribution right within 9 answers", named, total)
    yield Figure.count("Then a swap to another family: exactly one change within 9 answers", changed, total)
    yield Figure.count("The same swap pages within 9 answers", paged, total)


def absent_model_figure(answers: Sequence[ReferenceAnswer], shuffles: int = 10) -> Figure:
    """A model that the bank lacks is read now as this, now as that. None of it may count as a change."""
    rng, changes = random.Random(0), []
    for model, own in by_model(answers).items():
        scorer = CachingScorer(fit(answer for answer in answers if answer.model != model))
        targets = (AuditedTarget(model.id, scorer).run(rng.sample(own, len(own))) for _ in range(shuffles))
        changes += [target.verdict.attribution_changes > 0 for target in targets]

    name = "Honest models that the bank lacks, said to change within 18 answers"
    return Figure.count(name, sum(changes), len(changes))


def half_bank(answers: Sequence[ReferenceAnswer]) -> tuple[Scorer, Mapping[Model, Sequence[Numbers]]]:
    """The fit of every second environment, and each model's answers from the others."""
    in_bank = sorted({answer.environment for answer in answers})[::2]
    scorer = CachingScorer(fit(answer for answer in answers if answer.environment in in_bank))
    return scorer, by_model(answer for answer in answers if answer.environment not in in_bank)


def _shuffled(held_out: HeldOutRounds, model: Model, rng: random.Random) -> list[Numbers]:
    """A model's answers, with its environments in a random order."""
    rounds = rng.sample(held_out[model], len(held_out[model]))
    return [answer for _, answers in rounds for answer in answers]


def _cost(name: str, runs: Iterable[tuple[str, Scorer, Sequence[Numbers]]]) -> Figure:
    answers = intervals = 0
    for model, scorer, given in runs:
        target = AuditedTarget(model, scorer, hurries_baseline=False)
        rounds = target.rounds(iter(given))
        settled = next(
            (copy.copy(each) for each in rounds if each.verdict.attribution and each.is_quiet), target
        )
        for _ in rounds:
            pass
        answers += target.answers - settled.answers
        intervals += target.intervals - settled.intervals
    return Figure(name, f"{answers / intervals:.2f} ({answers:,} in {intervals:,})", answers / intervals)


def _pages_at_once(target: AuditedTarget, answers: Sequence[Numbers]) -> bool:
    """Whether a page stands before the schedule sends its second round."""
    last = target.intervals + 1
    rounds = target.rounds(iter(answers[:SWAP_ANSWERS]))
    return any(each.pages and each.intervals <= last for each in rounds)
