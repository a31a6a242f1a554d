"""Tests whether an endpoint's answers have changed, whether that deserves a page, and whether it has ended.

All three are permutation tests of later answers against earlier ones. They assume only that an honest
endpoint's answers are exchangeable, so they hold however badly the bank reads it. The bank only makes them
more sensitive.
"""

import functools
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from servedby.fingerprint.contrast import Contrast, contrast, likeness
from servedby.fingerprint.drift import ORDINARY_LEVEL, SUSPECT_LEVEL
from servedby.fingerprint.identity import IdentityState, identity_of
from servedby.fingerprint.packing import Packed, unpack
from servedby.fingerprint.permutation import NO_ALARM_LEVEL, Gram, smallest_level
from servedby.fingerprint.reading import NOT_MODEL, Reading, are_alike
from servedby.fingerprint.scoring import POOL_SIZE, Scorer

# A change needs the smallest p-value that six answers can reach against a full set of settled ones.
SETTLED_ANSWERS = 18
CHANGE_LEVEL = smallest_level(SETTLED_ANSWERS + 6, 6)

# Just after a first attribution there are fewer settled answers. It is then enough that the observed split is
# among this many of the most extreme ones.
MOST_EXTREME_SPLITS = 10

# Two answers that the bank reads as one model get this much more likeness. That is about as much as sharing a
# family gives.
BANK_WEIGHT = 0.2

# Having the bank read each answer takes tens of milliseconds, so it is skipped if habits alone give an
# ordinary p-value. With only a few earlier answers, the p-value must be above this higher level.
ORDINARY_AMONG_FEW = 0.3

# A group of answers is tested in up to three runs, each by permutation and by the identity test both ways.
TESTS_AN_ANSWER = 9 / POOL_SIZE


class Departure(Struct, frozen=True):
    """The model that answered before a change. It is kept until it returns, or the change is accepted."""

    before: Reading
    answers: tuple[Packed, ...]
    # The new model is of another family, on evidence that fits the false-alarm rate.
    pages: bool = False


class ChangeTests:
    """The tests after one answer. The rate is the chance of a false page that they may take together."""

    def __init__(self, scorer: Scorer, rate: float, seed: int) -> None:
        self.scorer = scorer
        self._page_level = rate / TESTS_AN_ANSWER
        self._rng = np.random.default_rng(abs(seed))
        self._roots = functools.cache(self._root_probabilities)

    def seem_alike(self, earlier: Sequence[Packed], later: Sequence[Packed]) -> bool:
        return self._test(earlier, later, NO_ALARM_LEVEL).p_value > ORDINARY_LEVEL

    def has_changed(self, earlier: Sequence[Packed], later: Sequence[Packed]) -> bool:
        level = CHANGE_LEVEL
        if len(earlier) < SETTLED_ANSWERS:
            extreme = MOST_EXTREME_SPLITS * smallest_level(len(earlier) + len(later), len(later))
            level = min(max(level, extreme), SUSPECT_LEVEL)

        return self._test(earlier, later, level).p_value <= level

    def is_back(self, departure: Departure, new: Reading, answers: Sequence[Packed]) -> bool:
        """Whether the earlier model has returned.

        Its name decides, or else its habits do, because `unknown` names no model and a new bank may rename
        it.
        """
        if new.family and are_alike(departure.before.label, new.label, self.scorer):
            return True

        alike = SUSPECT_LEVEL if new.label == departure.before.label else ORDINARY_LEVEL
        return self._test(departure.answers, answers, NO_ALARM_LEVEL).p_value > alike

    def is_worth_a_page(self, departure: Departure, new: Reading, answers: Sequence[Packed]) -> bool:
        found = self._test(departure.answers, answers, self._page_level)
        if found.p_value <= self._page_level:
            return found.clear or bool(new.family and departure.before.family)

        # There may be too few answers for a permutation test to reach the level, so the identity test is used
        # too. Its error rate does not hold for a model that the bank lacks, so the effect must also be large.
        return found.clear and (
            new.label == NOT_MODEL
            or self._tells_apart(departure.before.label, departure.answers, answers)
            or self._tells_apart(new.label, answers, departure.answers)
        )

    def _tells_apart(self, model: str, own: Sequence[Packed], other: Sequence[Packed]) -> bool:
        states = [
            identity_of(list(map(unpack, each)), self.scorer, model, self._page_level).state
            for each in (own, other)
        ]
        return states == [IdentityState.MATCH, IdentityState.MISMATCH]

    def _test(self, earlier: Sequence[Packed], later: Sequence[Packed], level: float) -> Contrast:
        answers = [*earlier, *later]
        groups = range(len(earlier)), range(len(earlier), len(answers))
        habits = likeness(answers)

        unaided = contrast(habits, *groups, NO_ALARM_LEVEL, self._rng)
        if unaided.p_value > (ORDINARY_LEVEL if len(earlier) >= SETTLED_ANSWERS else ORDINARY_AMONG_FEW):
            return unaided

        aided = contrast(habits + BANK_WEIGHT * self._read_alike(answers), *groups, level, self._rng)
        return replace(unaided, p_value=aided.p_value)

    def _read_alike(self, answers: Sequence[Packed]) -> Gram:
        """The overlap (Bhattacharyya) of each two answers' probabilities, which ignores the groups."""
        roots: Gram = np.array([self._roots(answer) for answer in answers])
        return roots @ roots.T

    def _root_probabilities(self, answer: Packed) -> list[float]:
        found = {each.model: each.probability for each in self.scorer.analyse([unpack(answer)]).results}
        return [found.get(model.id, 0.0) ** 0.5 for model in self.scorer.models]
