"""How well the bank tells each two models apart, and what one answer then says about one against the other.

The lead of a rival's score over the expected model's is taken to be normal, with the mean and the spread that
it has in the held-out answers of each. The odds for the rival are a likelihood ratio. It does not test
the expected model as the bank has it, but a version that has moved some way towards the rival. That leaves
room for the bank's own error and for a host's shift.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from servedby.fingerprint.discriminant.fitting import HeldOut
from servedby.fingerprint.features import Integers, Rows

Mask = NDArray[np.bool_]

# The allowance for a shift, in standard deviations of one answer's lead. The bank's own error adds about a
# quarter. In the published bank, another host moves the lead between near relatives by up to half a deviation
# in all. Another reasoning effort moves the lead of their value features by up to one.
HOST_SHIFT = 0.25
EFFORT_SHIFT = 0.6

# A shifted model comes to resemble its own family most, so there the room is at least this share of the gap.
FAMILY_SHIFT = 0.25

# We assume that a shift seldom makes one whole group of features look like a rival's: these are the log-odds
# against it. So a group can overrule a rival only if it clearly favours the expected model.
RARE_SHIFT = 3.0


@dataclass(frozen=True)
class Leads:
    """Each rival's lead over each model in that model's own answers. The tables are models by rivals."""

    mean: Rows
    deviation: Rows
    separation: Rows  # How many deviations higher the lead is in the rival's own answers.

    @classmethod
    def of(cls, held_out: HeldOut, is_tested: Mask) -> "Leads":
        mean = np.zeros((len(is_tested), len(is_tested)), dtype=np.float32)
        variance = np.zeros_like(mean)
        for model in np.flatnonzero(is_tested).tolist():
            scores = held_out.scores(model)
            leads = scores - scores[:, [model]]
            mean[model], variance[model] = leads.mean(axis=0), leads.var(axis=0, ddof=1)

        # A model with too few held-out answers gets the figures of the same pair, seen from the other side.
        mean[~is_tested], variance[~is_tested] = mean.T[~is_tested], variance.T[~is_tested]

        # A few answers can be alike by luck, so a model's own spread counts only if it is the larger.
        deviation = np.sqrt(np.maximum(variance, (variance + variance.T) / 2) + np.float32(1e-9))
        return cls(mean, deviation, -(mean + mean.T) / deviation)

    def log_odds(self, scores: Rows, model: int, room: Rows) -> Rows:
        gap = np.maximum(self.separation[model] - room, 0)
        excess = (scores - scores[..., [model]] - self.mean[model]) / self.deviation[model] - room
        odds: Rows = gap * (excess - gap / 2)
        return odds


@dataclass(frozen=True)
class Pairs:
    """A rival must win by all the features together, and neither group of features may speak against it.

    A reseller's sampling can change which values a model picks until they look like a rival's. Another
    reasoning effort can do the same to their order. It is rare that both move towards the same model.
    """

    whole: Leads
    values: Leads
    order: Leads
    answers: Rows  # How many held-out answers each model has.
    families: Rows  # A number for each model's family.

    @classmethod
    def of(cls, views: Sequence[HeldOut], is_tested: Mask, families: Sequence[str]) -> "Pairs":
        whole, values, order = (Leads.of(each, is_tested) for each in views)
        answers = np.array([max(len(each), 1) for each in views[0].usable], dtype=np.float32)
        numbered = np.unique(families, return_inverse=True)[1].astype(np.float32)
        return cls(whole, values, order, answers, numbered)

    def family_of(self, model: int) -> Mask:
        in_family: Mask = self.families == self.families[model]
        return in_family

    def rivals(self, model: int, is_shifted: bool = False) -> Mask:
        """The models that enough answers can tell from this one."""
        return self._are_apart(self.values if is_shifted else self.whole, model, is_shifted)

    def log_odds(self, scores: Sequence[Rows], expected: list[int], is_shifted: bool = False) -> Rows:
        """For each rival, on the last axis, given the scores of each of ``features.VIEWS``.

        ``expected`` is a model and then its twins. A model that can't be told from it gets no odds at all.
        """
        model = expected[0]
        is_rival = self.rivals(model, is_shifted)
        is_rival[expected] = False

        whole = self.whole.log_odds(scores[0], model, self._room(self.whole, model, False))
        values = self.values.log_odds(scores[1], model, self._room(self.values, model, is_shifted))
        order = self.order.log_odds(scores[2], model, np.zeros_like(self.answers))

        # Inside a family a shift of the order is common, so there the values must prove the case themselves.
        is_common = self.family_of(model) & self._are_apart(self.values, model, False)
        odds = np.minimum.reduce([whole, values + RARE_SHIFT * ~is_common, order + RARE_SHIFT])
        return np.where(is_rival, odds, -np.inf)

    def is_disputed(self, scores: Sequence[Rows], leader: int) -> bool:
        """Whether one group of features clearly prefers a model of another family to the leader."""
        no_room, others = np.zeros_like(self.answers), ~self.family_of(leader)
        groups = zip((self.values, self.order), scores[1:], strict=True)
        return any((leads.log_odds(own, leader, no_room)[others] > RARE_SHIFT).any() for leads, own in groups)

    def _room(self, leads: Leads, model: int, is_shifted: bool) -> Rows:
        """How far an honest endpoint's lead may lie from the bank's, for each rival."""
        error = np.sqrt(1 / self.answers[model] + 1 / self.answers)
        shift = EFFORT_SHIFT if is_shifted else HOST_SHIFT
        room: Rows = np.maximum(shift + error, FAMILY_SHIFT * leads.separation[model] * self.family_of(model))
        return room

    def _are_apart(self, leads: Leads, model: int, is_shifted: bool) -> Mask:
        """For each rival, whether a gap is left when both models get their room."""
        are_apart: Mask = leads.separation[model] > 2 * self._room(leads, model, is_shifted)
        return are_apart


def best_rival(scores: Rows, expected: list[int]) -> Integers:
    """The model with the highest score outside ``expected``, along the last axis."""
    others = scores.copy()
    others[..., expected] = -np.inf
    best: Integers = others.argmax(axis=-1)
    return best
