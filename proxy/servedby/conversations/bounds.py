"""The fewest and the most tokens that an honest host bills for something of a known size."""

from msgspec.structs import replace

from servedby.conversations.counts import Billed, Style
from servedby.conversations.families import Family
from servedby.conversations.sizes import Size

# Another tokenizer's tokens for each of ours, on unusual text. A rare script can take a token a byte.
_LEAST_ON_UNUSUAL, _MOST_ON_UNUSUAL = 0.4, 5.0

UNBOUNDED_TOKENS = 1_000_000  # Stands for a part whose tokens the request does not show.

# A text has a style if this much of it is prose, or code. Mixed texts are counted with code.
_MOSTLY = 0.8
# A ratio can be told where the framing, which is known only roughly, is at most this share of the text.
_MOST_FRAMING = 0.35

_CALLS_TO_AVERAGE = 3

# How far two hosts' templates for one model are taken to differ: for a tool's JSON, and for each turn.
_TEMPLATE_SHARE_OF_TOOLS = 0.3
_TEMPLATE_TOKENS_A_TURN = 8


def added_to_input(tokens: int, size: Size, family: Family, *, once: int = 0, dropped: int = 0) -> Billed:
    """``once`` is the most that a host adds to the request as a whole. It may leave out ``dropped``."""
    framing = once + family.turn * size.turns + _of_calls(size, family) + size.reasoning
    framing += round(family.most_for_tools * size.tools) + UNBOUNDED_TOKENS * size.unbounded
    return _billed(tokens, size, family, framing, dropped)


def whole_input(tokens: int, size: Size, family: Family, opening: int = 0) -> Billed:
    """``opening`` is the part of the text that is its system prompt."""
    once = family.template + (family.tool_prompt if size.tools or size.calls else 0)
    if size.calls > _CALLS_TO_AVERAGE and size.text and family.most > family.most_on_average:
        # The many texts of a tool loop average out, but a system prompt is one text.
        most = family.most_on_average + (family.most - family.most_on_average) * opening / size.text
        family = replace(family, most=most)
    return added_to_input(tokens, size, family, once=once)


def template_difference(size: Size, family: Family) -> int:
    """About the most by which two honest hosts of one model differ in their counts of a request."""
    return (
        round(_TEMPLATE_SHARE_OF_TOOLS * size.tools)
        + _TEMPLATE_TOKENS_A_TURN * size.turns
        + family.tool_prompt
    )


def output(tokens: int, size: Size, family: Family, more: int) -> Billed:
    framing = family.end + more + (_of_calls(size, family) + family.before_call if size.calls else 0)
    return _billed(tokens, size, family, framing, 0)


def sealed_reasoning(tokens: int, characters: int, family: Family) -> Billed:
    """A seal is the reasoning, encrypted, so it grows with the tokens."""
    return Billed(tokens, characters, 0, round((characters - family.seal_base) / family.seal_rate), 0)


def _of_calls(size: Size, family: Family) -> int:
    return family.call * size.calls + family.argument * size.arguments


def _billed(tokens: int, size: Size, family: Family, framing: int, dropped: int) -> Billed:
    usual = size.text - size.unusual
    least = int(family.least * usual + _LEAST_ON_UNUSUAL * size.unusual) + size.images - dropped
    most = round(family.most * usual + _MOST_ON_UNUSUAL * size.unusual) + framing

    style = Style.NONE
    if not family.is_exact and max(framing, dropped) < _MOST_FRAMING * size.text:
        if usual - size.code >= _MOSTLY * size.text:
            style = Style.PROSE
        elif usual >= _MOSTLY * size.text:
            style = Style.CODE
    return Billed(tokens, size.text, least, most, framing, style)
