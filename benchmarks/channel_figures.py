"""Honest answers from other collectors' channels, and under long prompts. None is in the bank."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

from benchmarks.audited_target import AuditedTarget
from benchmarks.figure import Figure
from servedby.fingerprint.discriminant import ReferenceAnswer
from servedby.fingerprint.evaluation import rounds_of
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Decision, Model, Scorer

# The loosest rate that `score` and `check` use comes to about this many a year for one hourly target.
LOOSE_FALSE_ALARMS = 14


def channel_figures(whole: Scorer, answers: Sequence[ReferenceAnswer]) -> Iterator[Figure]:
    families = {model.id: model.family for model in whole.models}

    def misnamed(model: Model, lists: Sequence[Numbers]) -> bool:
        return families.get(whole.analyse(lists).prediction or "", model.family) != model.family

    rounds, title = rounds_of(answers), "Other channels and long contexts:"
    wrong = sum(misnamed(each.model, each.answers) for each in rounds)
    yield Figure.count(f"{title} rounds named as another family", wrong, len(rounds))
    unknown = sum(whole.analyse(each.answers).decision is Decision.UNKNOWN for each in rounds)
    yield Figure.count(f"{title} rounds called unknown", unknown, len(rounds))

    by_model: defaultdict[Model, list[ReferenceAnswer]] = defaultdict(list)
    for answer in answers:
        by_model[answer.model].append(answer)

    subsets = [
        misnamed(model, [answer.numbers for answer in subset])
        for model, own in by_model.items()
        for size in (1, 2, 3)
        for subset in combinations(own, size)
    ]
    yield Figure.count(f"{title} any one, two or three answers named so", sum(subsets), len(subsets))

    runs = [
        _is_accused(
            model, whole, [each.numbers for each in sorted(own, key=lambda a: a.environment != first)]
        )
        for model, own in by_model.items()
        for first in sorted({answer.environment for answer in own})
    ]
    name = f"{title} `mismatch`, an alert or another family's attribution, with each environment first"
    yield Figure.count(name, sum(runs), len(runs))


def _is_accused(model: Model, scorer: Scorer, answers: Sequence[Numbers]) -> bool:
    target = AuditedTarget(model.id, scorer, false_alarms_per_year=LOOSE_FALSE_ALARMS)
    verdicts = (each.verdict for each in target.rounds(iter(answers)))
    return any(
        each.identity is IdentityState.MISMATCH or each.alerts or each.family not in (None, model.family)
        for each in verdicts
    )
