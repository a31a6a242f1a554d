"""A request to the simulated provider, in any dialect."""

import re
from collections.abc import Iterator
from typing import Any, Self

import msgspec

from servedby.dialects.base import Dialect, Json
from servedby.dialects.content import dig
from servedby.fingerprint.challenges import COUNTS
from servedby.fingerprint.numbers import LARGEST, MINIMUM_NUMBERS

LONGEST_CHALLENGE = 2000  # Characters at the end of the last turn in which a challenge is looked for.

_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
_TEXT_FIELDS = ("text", "content", "parts", "output", "tool_calls", "function", "arguments")


class Question(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    key: str = ""
    stream: bool = False
    wants_usage: bool = True
    effort: str | None = None
    service_tier: str | None = None
    has_system_prompt: bool = False
    has_tools: bool = False
    turns: tuple[str, ...]  # All that the model reads, in order. Tools and a system prompt are a turn each.

    @classmethod
    def read(cls, dialect: Dialect, path: str, body: Json, key: str) -> Self:
        """Raises ValueError if a field has the wrong type."""
        conversation = body.get(dialect.turns_field)
        messages = conversation if isinstance(conversation, list) else [conversation]
        system = [body[field] for field in _SYSTEM_FIELDS if body.get(field)]
        tools = [msgspec.json.encode(body["tools"]).decode()] if body.get("tools") else []
        roles = [dig(message, "role") for message in messages]
        stream = bool(body.get("stream")) or "streamGenerateContent" in path

        fields = {
            "model": dialect.model_in_path(path) or body.get("model"),
            "key": key,
            "stream": stream,
            "wants_usage": not (stream and "stream_options" in dialect.optional_fields)
            or bool(dig(body, "stream_options", "include_usage")),
            "effort": body.get("reasoning_effort")
            or dig(body, "reasoning", "effort")
            or dig(body, "output_config", "effort")
            or dig(body, "generationConfig", "thinkingConfig", "thinkingLevel"),
            "service_tier": body.get("service_tier") or body.get("serviceTier"),
            "has_system_prompt": bool(system) or "system" in roles or "developer" in roles,
            "has_tools": bool(tools),
            "turns": ["\n".join(_texts(turn)) for turn in (*tools, *system, *messages)] or [""],
        }
        return msgspec.convert(fields, cls)

    @property
    def count(self) -> int | None:
        """How many numbers the end of the last turn asks for. None means that it holds no challenge."""
        ending = self.turns[-1][-LONGEST_CHALLENGE:]
        mentioned = [int(digits) for digits in re.findall(r"(?<![0-9])[0-9]{2,4}(?![0-9])", ending)]
        counts = [number for number in mentioned if number >= MINIMUM_NUMBERS and number != LARGEST]
        if LARGEST not in mentioned or not counts:
            return None
        return next((count for count in reversed(counts) if count in COUNTS), counts[0])


def _texts(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, list):
        for item in node:
            yield from _texts(item)
    elif isinstance(node, dict):
        yield from _texts([node.get(field) for field in _TEXT_FIELDS])
