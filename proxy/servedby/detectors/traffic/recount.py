"""The arithmetic of a follow-up: its input should be the original's, plus the challenge's, plus a constant.

That constant, the surplus, is a few tokens of framing, less any prompt that the upstream adds to every
request. A surplus that seems off is held against a control: a follow-up of a raw probe. Both halves of a
control hold the challenge, so a relay that spots it sends both to the same model.
"""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.base import Answer
from servedby.dialects.app_request import ReplyFacts
from servedby.dialects.model_names import same_model
from servedby.dialects.shape import Shape

TOLERANCE = 8  # Tokens. Two current tokenizers differ by more on nine texts of a few KB in ten.
COUNT_TOLERANCE = 2  # What the count in a challenge can change its length by.
USUAL_SURPLUS = range(-8, 33)  # Where the upstream adds no prompt of its own. It needs no control.
CONTROL_LASTS = 3600.0
SHORTEST_CACHED = 1024  # Tokens. Providers cache no shorter prompt.
PROBES_KEPT = 48


class Recount(Struct, frozen=True, omit_defaults=True):
    """What is usual at one upstream."""

    surplus: int | None = None
    controlled_at: float | None = None
    has_cache: bool = False
    probes: tuple[tuple[str, int, str], ...] = ()  # The wording, input count and route of the latest.

    def after_probe(self, answer: Answer) -> Self:
        if not answer.input_tokens or answer.is_repeated:
            return self
        probe = (answer.wording, answer.input_tokens, _route(answer.shape))
        return replace(self, probes=(*self.probes, probe)[-PROBES_KEPT:])

    def after_follow_up(self, surplus: int, reply: ReplyFacts) -> Self:
        usual = surplus if self.surplus is None and surplus in USUAL_SURPLUS else self.surplus
        return replace(self, surplus=usual, has_cache=self.has_cache or bool(reply.usage.cached_tokens))

    def can_compare(self, reply: ReplyFacts, original: ReplyFacts) -> bool:
        """A router may send the two to different hosts, each of which frames a prompt in its own way."""
        return not self._is_mix_of_hosts or _route(reply.shape) == _route(original.shape)

    def is_off(self, surplus: int, at: float) -> bool | None:
        """None if it seems so, and a control must say."""
        # A surplus and its control each rest on counts that may be off by twice the spread.
        if self.surplus is not None and abs(surplus - self.surplus) <= TOLERANCE + 4 * self._spread:
            return False
        return True if self.controlled_at is not None and at - self.controlled_at < CONTROL_LASTS else None

    def support(self, reply: ReplyFacts, original: ReplyFacts, *, shares_cache: bool) -> str:
        """A second sign, in words, that the follow-up took another route. A mix of hosts gives them all."""
        if self._is_mix_of_hosts:
            return ""
        if _route(reply.shape) != _route(original.shape):
            return "their replies have another shape"
        if reply.model and original.model and not same_model(reply.model, original.model):
            return "their replies name another model"

        is_cacheable = shares_cache and (original.usage.input_tokens or 0) >= SHORTEST_CACHED
        cached = original.usage.cached_tokens or 0
        is_lost = (cached or self.has_cache) and 2 * (reply.usage.cached_tokens or 0) <= cached
        return "the prompt cache was lost" if is_cacheable and is_lost else ""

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
