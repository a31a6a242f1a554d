"""Measures turns and replies. Their text goes no further than this file."""

import base64
import contextlib
import operator
import struct
from collections.abc import Iterable
from typing import NamedTuple

from servedby.conversations.counting import Tokenizer
from servedby.conversations.families import LEAST_IMAGE_TOKENS, Family
from servedby.dialects.base import UNREADABLE
from servedby.dialects.decoding import as_text, decode_bounded, dig
from servedby.dialects.turn import Media, Role, ToolCall, Turn

_PIXELS_A_TOKEN = 2048  # Twice the most that any puts in one token.
_PNG_START = "iVBORw0KGgo"

# Reasoning that is sent back may count as input. Sealed or not, it takes more characters a token than this.
_CHARACTERS_A_REASONING_TOKEN = 2.5


class Size(NamedTuple):
    """Tokens are as we count them."""

    text: int = 0
    code: int = 0  # A part of the text,
    unusual: int = 0  # as is this. See `counting.Tokens`.
    tools: int = 0  # Their definitions, as JSON. Providers rewrite those.
    reasoning: int = 0  # The most tokens that it can take.
    images: int = 0  # The fewest tokens that they can take.

    turns: int = 0  # A tool's result counts as one, and an item that holds only reasoning as none.
    calls: int = 0
    arguments: int = 0  # Of the calls that are not written as JSON.
    unbounded: int = 0  # Parts that can only add tokens, and any number of them, such as media.
    opaque: int = 0  # Parts that can also take tokens away, such as the summary of a compaction.


def total(sizes: Iterable[Size]) -> Size:
    return Size(*map(sum, zip(*sizes, strict=True)))


def difference(whole: Size, part: Size) -> Size:
    return Size(*map(operator.sub, whole, part))


def size_of_turn(turn: Turn, tokenizer: Tokenizer, family: Family) -> Size:
    texts, reasoning = [*turn.results], sum(len(each.seal or each.text) for each in turn.reasoning)
    for text in turn.texts:
        if turn.role is Role.ASSISTANT and "</think>" in text:  # Templates drop some or all of such a text.
            reasoning += len(text)
        else:
            texts.append(text)
    calls = [_as_written(call, family) for call in turn.calls]
    texts += (text for text, _ in calls)

    # A turn may define tools, or only name some that the provider then puts in.
    definitions = [tools for part in turn.other_parts if (tools := dig(part, "tools"))]
    counts = [tokenizer.count(text) for text in texts if text]
    return Size(
        text=sum(each.all for each in counts),
        code=sum(each.code for each in counts),
        unusual=sum(each.unusual for each in counts),
        tools=tokenizer.count(as_text(definitions)).all if definitions else 0,
        reasoning=round(reasoning / _CHARACTERS_A_REASONING_TOKEN),
        images=sum(_least_tokens(each, family) for each in turn.media if each.kind == "image"),
        turns=len(turn.results) or int(bool(texts) or not turn.reasoning),
        calls=len(calls),
        arguments=sum(arguments for _, arguments in calls),
        unbounded=len(turn.media) + (turn.declares_tools and not definitions),
        opaque=turn.is_opaque and not (turn.declares_tools or is_stored_reasoning(turn)),
    )


def is_stored_reasoning(turn: Turn) -> bool:
    """It names reasoning that the server has kept, so it can stand for any number of tokens."""
    return any(dig(part, "type") == "reasoning" for part in turn.other_parts)


def _as_written(call: ToolCall, family: Family) -> tuple[str, int]:
    """Its text, and how many arguments a template must frame.

    OpenAI's models write a call as JSON. Most others write its names and values, with no escapes.
    """
    if not (family.vocabulary or call.is_freeform):
        with contextlib.suppress(*UNREADABLE):
            if isinstance(arguments := decode_bounded(call.arguments.encode()), dict):
                pairs = (f"{name} {as_text(value)}" for name, value in arguments.items())
                return " ".join((call.name, *pairs)), len(arguments)
    return f"{call.name} {call.arguments}", 0


def _least_tokens(image: Media, family: Family) -> int:
    """Icons and screenshots are usually PNG files, which give their size in their first bytes."""
    if image.data.startswith(_PNG_START):
        with contextlib.suppress(ValueError, struct.error):
            width, height = struct.unpack(">16xII", base64.b64decode(image.data[:32]))
            return int(min(width * height // _PIXELS_A_TOKEN, family.image))
    return LEAST_IMAGE_TOKENS
