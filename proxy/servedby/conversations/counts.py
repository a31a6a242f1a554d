"""What an exchange was billed, beside what its text can account for. It is journaled, and holds no text."""

from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from servedby.conversations.families import EXACT_MOST
from servedby.dialects.usage import Usage

_SHORTFALL = 0.1
_ODD_TEXT = 0.2  # For each token of ours.
FEWEST_MISSING = 20  # In tokens. Our count of a short text can be off by a few.


class Parts(NamedTuple):
    """What a count is made of. A host bills each part at a rate of its own."""

    text: int  # As we count it.
    code: int  # A part of the text.
    turns: int  # The most tokens that hosts take to frame its turns,
    calls: int  # and its calls of tools.
    tools: int  # The most that their definitions take.
    reasoning: int  # The most that reasoning takes, where we can't count it.


class Billed(Struct, frozen=True, array_like=True, gc=False):
    """A count that a reply reported, and the bounds that an honest one keeps to."""

    tokens: int
    text: int  # As we count it.
    least: int
    most: int
    framing: int  # The part of `most` that is not text: special tokens, tools and earlier reasoning.
    parts: Parts | None = None  # None where they would not tell the count, as for an image or a rare script.

    @property
    def excess(self) -> int:
        """How far it lies outside its bounds. Below them, that is negative."""
        if self.least <= self.tokens <= self.most:
            return 0
        return max(self.tokens - self.most, 0) + min(self.tokens - self.least, 0)

    @property
    def width(self) -> int:
        return self.most - self.least

    @property
    def is_exact(self) -> bool:
        """Whether its text was counted with the model's own tokenizer."""
        return self.most - self.framing <= round(EXACT_MOST * self.text)

    @property
    def odd_text(self) -> int:
        """The tokens by which a rare text can pass the bounds of a closed tokenizer."""
        return 0 if self.is_exact else round(_ODD_TEXT * self.text)

    @property
    def is_cut(self) -> bool:
        """A count that is only a little low was made by another tokenizer."""
        return self.tokens < self.least and -self.excess > max(_SHORTFALL * self.least, FEWEST_MISSING)


class Growth(Struct, frozen=True, array_like=True, gc=False):
    """From one request of a conversation to a later one."""

    before: int  # The earlier request's input tokens.
    added: Billed  # Its `tokens` are how far the count has grown.
    border: int  # 1 from a user's turn to a tool result, -1 the other way, and otherwise 0.
    template: int  # About the most by which two hosts' templates could differ on this request.
    adds_image: bool = False
    droppable: int = 0  # The reasoning that a provider may have left out from now on.
    # What was added beside a long reply. The reply's own count is known, so these bounds are much closer.
    beside_reply: Billed | None = None


class Prefix(Struct, frozen=True, array_like=True, gc=False):
    """The start of a request that was sent before, within the cache's life."""

    tokens: int  # The provider should have read this many from its cache.
    # Agents change settings and drop reasoning at a user's turn, and a router may have chosen a new host.
    may_be_lost: bool
    conversation: int = 0  # The one in which it was first sent.

    def is_missed(self, usage: Usage) -> bool:
        """A router's other host has usually cached an earlier part of it, which is most of it."""
        return 2 * (usage.cached_tokens or 0) < self.tokens


class LeftOut(IntEnum):
    """Whether an input count that is too low lacks just what a cache would hold."""

    NO = 0
    PERHAPS = 1  # A dropped system prompt would look the same.
    YES = 2


class Counts(Struct, frozen=True, omit_defaults=True, gc=False):
    """None is what could not be measured."""

    conversation: int = 0  # Tells it from the others, and says nothing of its text.
    turn: int = 0  # How many of its requests were seen before, not counting those that came again.

    input: Billed | None = None
    step: Growth | None = None
    prefix: Prefix | None = None
    left_out: LeftOut = LeftOut.NO
    image_tokens: int = 0  # The part of the input's `least` that is for images.

    output: Billed | None = None  # Without the reasoning.
    may_hide_reasoning: bool = False  # The output's count may include reasoning of which there is no trace.
    reasoning: int | None = None  # None if the reply does not say whether there was any.
    sealed: Billed | None = (
        None  # The reasoning, with the answer if they are billed as one, held to its seal.
    )
