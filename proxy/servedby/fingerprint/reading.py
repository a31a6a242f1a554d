"""A short summary of which model a bank sees in some answers. It is small enough to store."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.packing import Packed, unpack
from servedby.fingerprint.scoring import Analysis, Candidate, Decision, Scorer

# Labels that name no bank model.
UNKNOWN = Decision.UNKNOWN.value
NOT_MODEL = Decision.NOT_MODEL.value

# Answers are a mix of known models if the bank can name this share of them. An outside model's answers also
# have several leaders, but the bank seldom names so many.
KNOWN_SHARE_OF_A_MIX = 0.75

_IN_WORDS = {
    UNKNOWN: "a model that the bank does not recognise",
    NOT_MODEL: "something other than a language model",
}


class Reading(Struct, frozen=True, omit_defaults=True):
    # A bank id, `unknown` or `not_model`. Only a bank model has a family and a probability.
    label: str
    family: str | None = None
    probability: float | None = None  # Of the model and its twins together.
    twins: tuple[str, ...] = ()

    def shares_family(self, other: "Reading") -> bool:
        return self.family is not None and self.family == other.family


def read(answers: Sequence[Packed], scorer: Scorer) -> Reading:
    """A mix of known models reads as the commonest of them."""
    lists = [unpack(answer) for answer in answers]
    analysis = scorer.analyse(lists)
    if analysis.decision is Decision.UNKNOWN:
        analysis = _commonest_in_mix(lists, scorer) or analysis
    if analysis.prediction is None:
        return Reading(NOT_MODEL if analysis.decision is Decision.NOT_MODEL else UNKNOWN)

    alike = {analysis.prediction, *analysis.twins}
    probability = min(sum(result.probability for result in analysis.results if result.model in alike), 1.0)
    return Reading(analysis.prediction, analysis.results[0].family, round(probability, 4))


def with_twins(reading: Reading, scorer: Scorer, expect: str | None) -> Reading:
    """Fill in the model's twins. If the expected model is one of them, the reading takes its name."""
    twins = scorer.twins(reading.label)
    if expect is not None and expect in twins:
        family = family_of(expect, scorer)
        reading, twins = replace(reading, label=expect, family=family), scorer.twins(expect)
    return replace(reading, twins=tuple(sorted(twins)))


def _commonest_in_mix(answers: Sequence[Numbers], scorer: Scorer) -> Analysis | None:
    """Group the answers by their own leaders, because the answers of two models together are like neither."""
    groups: defaultdict[str, list[Numbers]] = defaultdict(list)
    for answer in answers:
        for leader in scorer.analyse([answer]).results[:1]:
            groups[min({leader.model, *scorer.twins(leader.model)})].append(answer)

    known = [analysis for analysis in map(scorer.analyse, groups.values()) if analysis.prediction]
    if len(known) < 2 or sum(analysis.answers for analysis in known) < KNOWN_SHARE_OF_A_MIX * len(answers):
        return None
    return max(known, key=lambda analysis: analysis.answers)


def family_of(label: str | None, scorer: Scorer) -> str | None:
    return next((model.family for model in scorer.models if model.id == label), None)


def is_listed(label: str | None, scorer: Scorer) -> bool:
    return family_of(label, scorer) is not None


def are_alike(one: str | None, other: str | None, scorer: Scorer) -> bool:
    """Whether two labels are equal, or name twins."""
    return one == other or other in scorer.twins(one or "")


def merged(candidates: Iterable[Candidate], name: Callable[[str], str]) -> list[Candidate]:
    """A ranking in which twins share one name, and so one row and the sum of their probabilities."""
    rows: dict[str, Candidate] = {}
    for candidate in candidates:
        shared = name(candidate.model)
        row = rows.get(shared) or replace(candidate, model=shared, probability=0)
        rows[shared] = replace(row, probability=row.probability + candidate.probability)
    return sorted(rows.values(), key=lambda row: -row.probability)


def named(label: str, scorer: Scorer) -> str:
    """A label in words, with its twins."""
    return in_words(label, sorted(scorer.twins(label)))


def in_words(label: str, twins: Sequence[str] = ()) -> str:
    if not twins:
        return _IN_WORDS.get(label, label)
    return f"{label} or its {'twin' if len(twins) == 1 else 'twins'} {', '.join(twins)}"
