"""The fewest and the most tokens that an honest host bills for something of a known size."""

from servedby.conversations.counts import Billed, Parts
from servedby.conversations.families import Family
from servedby.conversations.sizes import Size

# Another tokenizer's tokens for each of ours, on unusual text. A rare script can take a token a byte.
_LEAST_ON_UNUSUAL, _MOST_ON_UNUSUAL = 0.4, 5.0

UNBOUNDED_TOKENS = 1_000_000  # Stands for a part whose tokens the request does not show.

_MOST_UNUSUAL = 0.1  # A text with a larger share of it keeps to no rate.

# How far two hosts' templates for one model are taken to differ: for a tool's JSON, and for each turn.
_TEMPLATE_SHARE_OF_TOOLS = 0.3
_TEMPLATE_TOKENS_A_TURN = 8


def added_to_input(
    tokens: int,
    size: Size,
    family: Family,
    *,
    template: int = 0,
    brings_tools: bool = False,
    dropped: int = 0,
) -> Billed:
    """``template`` is the most that a host adds to the request as a whole. It may leave out ``dropped``."""
    tools = round(family.most_for_tools * size.tools) + family.tool_prompt * brings_tools
    turns = template + family.turn * size.turns
    parts = Parts(size.text, size.code, turns, _of_calls(size, family), tools, size.reasoning)
    return _billed(tokens, size, family, parts, dropped)


def whole_input(tokens: int, size: Size, family: Family) -> Billed:
    has_tools = bool(size.tools or size.calls)
    return added_to_input(tokens, size, family, template=family.template, brings_tools=has_tools)


def template_difference(size: Size, family: Family) -> int:
    """About the most by which two honest hosts of one model differ in their counts of a request."""
    return (
        round(_TEMPLATE_SHARE_OF_TOOLS * size.tools)
        + _TEMPLATE_TOKENS_A_TURN * size.turns
        + family.tool_prompt
    )


def output(tokens: int, size: Size, family: Family, more: int, unshown: int = 0) -> Billed:
    """``more`` is framing of this reply's own, and ``unshown`` the most reasoning that its count includes."""
    unshown += family.before_call if size.calls else 0
    parts = Parts(size.text, size.code, family.end + more, _of_calls(size, family), 0, unshown)
    return _billed(tokens, size, family, parts, 0)


def sealed_reasoning(tokens: int, characters: int, family: Family) -> Billed:
    """A seal is the reasoning, encrypted, so it grows with the tokens. The `text` is in characters."""
    return Billed(tokens, characters, 0, round((characters - family.seal_base) / family.seal_rate), 0)


def _of_calls(size: Size, family: Family) -> int:
    return family.call * size.calls + family.argument * size.arguments


def _billed(tokens: int, size: Size, family: Family, parts: Parts, dropped: int) -> Billed:
    usual = size.text - size.unusual
    framing = parts.turns + parts.calls + parts.tools + parts.reasoning + UNBOUNDED_TOKENS * size.unbounded
    least = int(family.least * usual + _LEAST_ON_UNUSUAL * size.unusual) + size.images - dropped
    most = round(family.most * usual + _MOST_ON_UNUSUAL * size.unusual) + framing

    keeps_to_rates = framing < UNBOUNDED_TOKENS and size.unusual <= _MOST_UNUSUAL * size.text
    return Billed(tokens, size.text, least, most, framing, parts if keeps_to_rates else None)
