"""Real answers through the whole monitor, the schedule and the default budget. None is in its own bank."""

import copy
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.audited_target import AuditedTarget
from benchmarks.drift_figures import first_runs, pairs_of
from benchmarks.figure import Figure
from benchmarks.identity_figures import MATCH, Split
from servedby.fingerprint.discriminant.scorer import ReferenceAnswer
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Analysis, Evidence, Model

HONEST_ANSWERS = 15
SWAP_ANSWERS = 9
ABSENT_EVERY = 4  # So relatives, whose ids are neighbours, mostly stay in the bank.


class HeldOutScorer:
    """Judges each answer by the bank that never saw its environment.

    No one bank is blind to every environment, so answers that are read together are cut to the latest one's.
    """

    def __init__(self, splits: Sequence[Split]) -> None:
        self._fits = {answer: each.scorer for each in splits for run in each.runs.values() for answer in run}

        first = splits[0].scorer
        self.name, self.models = first.name, first.models
        self.twins, self.frequencies = first.twins, first.frequencies

    def weigh(self, answer: Numbers, expect: str, is_shifted: bool = False) -> Evidence | None:
        return self._fits[answer].weigh(answer, expect, is_shifted)

    def analyse(self, answers: Sequence[Numbers]) -> Analysis:
        latest = self._fits[answers[-1]]
        return latest.analyse([answer for answer in answers if self._fits[answer] is latest])


def honest_figures(splits: Sequence[Split], every: int = 1) -> Iterator[Figure]:
    """Probes are counted from the moment that a target first has an attribution and asks for no more."""
    scorer, alarms = HeldOutScorer(splits), []
    answers = intervals = 0
    for model, own in list(_shuffled(splits, random.Random(0)).items())[::every]:
        target, settled, has_alarmed = AuditedTarget(model.id, scorer, hurries_baseline=False), None, False
        for _ in target.rounds(iter(own)):
            has_alarmed |= bool(target.verdict.alerts)
            if settled is None and target.verdict.attribution and target.is_quiet:
                settled = copy.copy(target)

        alarms.append(has_alarmed)
        answers += target.answers - (settled or target).answers
        intervals += target.intervals - (settled or target).intervals

    cost = answers / intervals
    yield Figure(
        "Probes an interval for an honest, settled target", f"{cost:.2f} ({answers:,} in {intervals:,})", cost
    )
    yield Figure.share("Honest targets with a page or a ticket", alarms)


def swap_figures(splits: Sequence[Split], most_pairs: int) -> Iterator[Figure]:
    rng, scorer = random.Random(0), HeldOutScorer(splits)
    models = _shuffled(splits, rng)
    strangers = rng.sample(pairs_of(models)[0], most_pairs)

    name = f"A swap to another family pages in its first interval, within {SWAP_ANSWERS} answers"
    for title, targets in ((name, 1), ("The same as one of 20 targets", 20)):
        honest = {
            old: AuditedTarget(old.id, scorer, targets=targets, hurries_baseline=False).run(
                models[old][:HONEST_ANSWERS]
            )
            for old in {old for old, _ in strangers}
        }
        yield Figure.share(
            title, (_pages_at_once(copy.copy(honest[old]), models[new]) for old, new in strangers)
        )


def absent_figures(answers: Sequence[ReferenceAnswer]) -> Iterator[Figure]:
    """A model that the bank lacks is read now as this, now as that. None of it may count as a change."""
    absent = sorted({answer.model.id for answer in answers})[1::ABSENT_EVERY]
    rng, split = random.Random(0), Split.of(answers, lambda answer: answer.model.id in absent)
    models = {model: rng.sample(own, len(own)) for model, own in first_runs(split.runs).items()}

    targets = (AuditedTarget(model.id, split.scorer).run(own) for model, own in models.items())
    changed = (target.verdict.attribution_changes > 0 for target in targets)
    yield Figure.share("Honest models that the bank lacks, said to change", changed)

    for name, is_kin in (("another family", False), ("the same family", True)):
        passes = (
            split.states(own[:12], expect)[-1] is MATCH
            for model, own in models.items()
            for expect in split.scorer.models
            if (expect.family == model.family) is is_kin
        )
        yield Figure.share(f"A substitute that the bank lacks, of {name}: `match` after 12 answers", passes)


def _shuffled(splits: Sequence[Split], rng: random.Random) -> dict[Model, list[Numbers]]:
    """Each model's first run. The answers of one split stay together, so that they can be read together."""
    models: defaultdict[Model, list[Numbers]] = defaultdict(list)
    for split in splits:
        for model, own in first_runs(split.runs).items():
            models[model] += rng.sample(own, len(own))
    return models


def _pages_at_once(target: AuditedTarget, answers: Sequence[Numbers]) -> bool:
    """Whether a page stands before the schedule sends its second round."""
    last = target.intervals + 1
    rounds = target.rounds(iter(answers[-SWAP_ANSWERS:]))
    return any(each.pages and each.intervals <= last for each in rounds)
