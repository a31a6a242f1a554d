"""The arithmetic of a follow-up: its input should be the original's, plus the challenge's, plus a constant.

That constant, the surplus, is a few tokens of framing, less any prompt that the upstream adds to every
request. A surplus that seems off is held against a control, which is a follow-up of a raw probe. Both halves
of a control hold the challenge, so a relay that spots it sends both to the same model.
"""

from collections.abc import Collection
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.base import Answer
from servedby.dialects.follow_ups.app_request import ReplyFacts
from servedby.dialects.model_names import names_agree
from servedby.dialects.shape import Shape

TOLERANCE = 8  # Tokens. Two current tokenizers differ by more on nine texts of a few KB in ten.
COUNT_TOLERANCE = 2  # What the count in a challenge can change its length by.
USUAL_SURPLUS = range(-8, 33)  # Where the upstream adds no prompt of its own. It needs no control.
CONTROL_LASTS = 3600.0
PROBES_KEPT = 48


class _Usual(Struct, frozen=True, omit_defaults=True):
    surplus: int | None = None
    controlled_at: float | None = None


class Recount(Struct, frozen=True, omit_defaults=True):
    """What is usual at one upstream. A challenge has more framing if it is a turn of its own."""

    with_turn: _Usual = _Usual()
    without_turn: _Usual = _Usual()
    probes: tuple[tuple[str, int, str], ...] = ()  # The wording, input count and route of the latest.

    @property
    def surplus(self) -> int | None:
        return self.without_turn.surplus if self.with_turn.surplus is None else self.with_turn.surplus

    def after_probe(self, answer: Answer) -> Self:
        if not answer.input_tokens or answer.is_repeated:
            return self
        probe = (answer.wording, answer.input_tokens, _route(answer.shape))
        return replace(self, probes=(*self.probes, probe)[-PROBES_KEPT:])

    def after_follow_up(self, surplus: int, adds_turn: bool) -> Self:
        is_first = self._usual(adds_turn).surplus is None and surplus in USUAL_SURPLUS
        return self._with_usual(adds_turn, _Usual(surplus)) if is_first else self

    def after_control(self, surplus: int, adds_turn: bool, at: float) -> Self:
        return self._with_usual(adds_turn, _Usual(surplus, at))

    def is_controlled(self, adds_turn: bool, at: float) -> bool:
        controlled_at = self._usual(adds_turn).controlled_at
        return controlled_at is not None and abs(at - controlled_at) < CONTROL_LASTS

    def offset(self, surplus: int, adds_turn: bool) -> int | None:
        """How far a surplus is from the usual one. None until that is known."""
        usual = self._usual(adds_turn).surplus
        return None if usual is None else surplus - usual

    def tolerance(self, offsets: Collection[int]) -> int:
        """How far off an honest recount may be, given the offsets of recent follow-ups.

        A router's hosts may count tools differently, which probes don't show. Its follow-ups are then off
        in both directions. A relay that diverts only the challenge is always off in the same direction.
        """
        both_ways = max(min(max(offsets, default=0), -min(offsets, default=0)), 0)

        # A surplus and its control each rest on counts that may be off by twice the probes' spread.
        return TOLERANCE + 4 * self._spread + 2 * both_ways * (both_ways > TOLERANCE)

    def can_compare(self, reply: ReplyFacts, original: ReplyFacts) -> bool:
        """A router may send the two to different hosts, each of which frames a prompt in its own way."""
        return not self._is_mix_of_hosts or _route(reply.shape) == _route(original.shape)

    def second_sign(self, reply: ReplyFacts, original: ReplyFacts) -> str:
        """Another sign, in words, that the follow-up took another route. A mix of hosts gives them all.

        A lost cache is no such sign. Any change of host loses it, so it comes with every recount that is off.
        """
        if self._is_mix_of_hosts:
            return ""
        if _route(reply.shape) != _route(original.shape):
            return "their replies have another shape"
        if reply.model and original.model and not names_agree(reply.model, original.model):
            return "their replies name another model"
        return ""

    def _usual(self, adds_turn: bool) -> _Usual:
        return self.with_turn if adds_turn else self.without_turn

    def _with_usual(self, adds_turn: bool, usual: _Usual) -> Self:
        return replace(self, with_turn=usual) if adds_turn else replace(self, without_turn=usual)

    @property
    def _spread(self) -> int:
        """How far the counts of one prompt lie apart."""
        counts: dict[str, list[int]] = {}
        for wording, tokens, _ in self.probes:
            counts.setdefault(wording, []).append(tokens)
        return max([0, *(max(each) - min(each) - COUNT_TOLERANCE for each in counts.values())])

    @property
    def _is_mix_of_hosts(self) -> bool:
        return self._spread > 0 or len({route for _, _, route in self.probes}) > 1


def surplus_of(reply: ReplyFacts, original: ReplyFacts, raw_input_tokens: int | None) -> int | None:
    """Some relays report zero when they don't count."""
    after, before = reply.usage.input_tokens, original.usage.input_tokens
    return after - before - raw_input_tokens if after and before and raw_input_tokens else None


def _route(shape: Shape | None) -> str:
    return " ".join((shape.id_prefix, *shape.usage_fields)) if shape else ""
