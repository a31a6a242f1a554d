"""What a bank makes of some answers, reduced to the little that the monitor remembers."""

from collections.abc import Sequence

from msgspec import Struct

from servedby.audit.verdicts import NOT_MODEL, UNKNOWN
from servedby.fingerprint import identity
from servedby.fingerprint.identity import Identity
from servedby.fingerprint.packing import Packed, unpack
from servedby.fingerprint.scoring import Analysis, Decision, Scorer


class Reading(Struct, frozen=True):
    # A bank id, `unknown` or `not_model`. Only a bank model has a family and a probability.
    label: str
    family: str | None = None
    probability: float | None = None

    def is_kin(self, other: "Reading") -> bool:
        return self.family is not None and self.family == other.family


def reading_of(analysis: Analysis, scorer: Scorer) -> Reading:
    """The probability covers the model's twins, since choosing among them is no part of the claim."""
    if analysis.prediction is None:
        return Reading(NOT_MODEL if analysis.decision is Decision.NOT_MODEL else UNKNOWN)

    alike = scorer.twins(analysis.prediction) | {analysis.prediction}
    family = next(result.family for result in analysis.results if result.model == analysis.prediction)
    probability = sum(result.probability for result in analysis.results if result.model in alike)
    return Reading(analysis.prediction, family, round(min(probability, 1.0), 4))


def read(answers: Sequence[Packed], scorer: Scorer) -> Reading:
    return reading_of(scorer.analyse([unpack(answer) for answer in answers]), scorer)


def is_listed(label: str | None, scorer: Scorer) -> bool:
    return any(model.id == label for model in scorer.models)


def same_model(one: str | None, other: str | None, scorer: Scorer) -> bool:
    """Whether two labels are equal, or name twins."""
    return one == other or (one is not None and is_listed(one, scorer) and other in scorer.twins(one))


def identity_of(answers: Sequence[Packed], expect: str | None, scorer: Scorer, rate: float) -> Identity:
    """The identity test, run from its start over answers already seen."""
    return identity.identity_of(map(unpack, answers), scorer, expect, rate)
