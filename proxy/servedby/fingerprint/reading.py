"""What a bank makes of some answers, reduced to the little that is worth remembering."""

from collections.abc import Sequence

from msgspec import Struct

from servedby.fingerprint.packing import Packed, unpack
from servedby.fingerprint.scoring import Decision, Scorer

# Labels that name no bank model.
UNKNOWN = Decision.UNKNOWN.value
NOT_MODEL = Decision.NOT_MODEL.value

_IN_WORDS = {
    UNKNOWN: "a model that the bank does not recognise",
    NOT_MODEL: "something other than a language model",
}


class Reading(Struct, frozen=True):
    # A bank id, `unknown` or `not_model`. Only a bank model has a family and a probability.
    label: str
    family: str | None = None
    probability: float | None = None

    def shares_family(self, other: "Reading") -> bool:
        return self.family is not None and self.family == other.family


def read(answers: Sequence[Packed], scorer: Scorer) -> Reading:
    """The probability covers the model's twins, since no list can choose among them."""
    analysis = scorer.analyse([unpack(answer) for answer in answers])
    if analysis.prediction is None:
        return Reading(NOT_MODEL if analysis.decision is Decision.NOT_MODEL else UNKNOWN)

    alike = scorer.twins(analysis.prediction) | {analysis.prediction}
    family = next(result.family for result in analysis.results if result.model == analysis.prediction)
    probability = sum(result.probability for result in analysis.results if result.model in alike)
    return Reading(analysis.prediction, family, round(min(probability, 1.0), 4))


def is_listed(label: str | None, scorer: Scorer) -> bool:
    return any(model.id == label for model in scorer.models)


def same_model(one: str | None, other: str | None, scorer: Scorer) -> bool:
    """Whether two labels are equal, or name twins."""
    return one == other or (one is not None and is_listed(one, scorer) and other in scorer.twins(one))


def in_words(label: str) -> str:
    return _IN_WORDS.get(label, label)
