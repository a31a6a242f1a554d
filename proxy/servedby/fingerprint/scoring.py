"""What every scorer offers, and the shape of its results."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Protocol

import msgspec

from servedby.fingerprint.numbers import Numbers

# A scorer is calibrated for up to this many answers scored together.
POOL_SIZE = 3

# One answer's odds are capped at this, because a bank of a few hundred answers can't measure rarer events.
STRONGEST_ODDS = 500.0

# A model has at most this many near relatives. Each one takes a part of the false-alarm rate.
MOST_RELATIVES = 4


class Decision(StrEnum):
    SCORED = "scored"
    PARTIAL = "partial"  # Scored from fewer answers than a round has.
    UNKNOWN = "unknown"  # A language model, but not plainly one that the bank holds.
    NOT_MODEL = "not_model"  # Lists that no language model wrote.
    UNSCORABLE = "unscorable"  # No usable answer.


class Model(msgspec.Struct, frozen=True):
    id: str
    family: str
    family_name: str
    display_name: str


class Candidate(msgspec.Struct, frozen=True):
    model: str
    family: str
    score: float
    probability: float
    similarity: float


class Analysis(msgspec.Struct, frozen=True):
    """One round's attribution.

    ``prediction`` and ``probability`` are set only when the decision is ``scored`` or ``partial``.
    ``results`` ranks every bank model, also when it is ``unknown``; probabilities assume that the answers
    come from one of them.
    """

    decision: Decision
    prediction: str | None = None
    probability: float | None = None
    results: tuple[Candidate, ...] = ()
    families: dict[str, float] = {}
    twins: tuple[str, ...] = ()  # The models that no number of answers can tell from the prediction.
    calibrated: bool = False
    scorer: str = ""
    answers: int = 0  # Distinct answers that were scored.
    skewed: int = 0
    duplicates: int = 0
    screened: int = 0  # Answers set aside because no language model seems to have written them.


class Evidence(msgspec.Struct, frozen=True):
    """What one answer says about whether a given bank model, or a twin of it, wrote the answer."""

    # How many times better another model explains the answer, discounted so that it averages
    # less than 1 over honest answers (an e-value). At most ``STRONGEST_ODDS``.
    odds: float
    rival: str | None  # That other model, if there is one.
    is_unlike: bool  # Too far from the expected model to be put down to an unusual channel.
    fits: bool  # Like the expected model, and no rival explains it clearly better.
    # The same odds for each near relative. One answer says little about them, so they are added up apart.
    relatives: dict[str, float] = {}


# A mechanical list is no rival's, and odds of 1 favour nobody.
MECHANICAL = Evidence(odds=1.0, rival=None, is_unlike=True, fits=False)


class Scorer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def models(self) -> tuple[Model, ...]: ...

    def analyse(self, answers: Sequence[Numbers]) -> Analysis:
        """Attribute one round. Identical answers count once."""
        ...

    def twins(self, model: str) -> frozenset[str]:
        """The other bank models that the fingerprint can't tell from this one."""
        ...

    def frequencies(self, model: str) -> tuple[float, ...]:
        """The share of each value from 1 to 355 in the model's reference answers."""
        ...

    def weigh(self, answer: Numbers, expect: str, is_shifted: bool = False) -> Evidence | None:
        """Weigh one answer against a bank model, or return None if the bank holds too little to judge.

        ``is_shifted`` says that it was asked for at another reasoning effort than the bank's answers.
        """
        ...
