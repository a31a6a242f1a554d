"""The text in a request or a reply, gathered so that it can be set against the tokens that were billed.

Parts are in OpenAI's or Anthropic's spelling. A dialect that spells them otherwise translates them first.
"""

from typing import Any

import msgspec

CLIENT_TOOLS = (None, "function", "custom")  # The types of tool that a request defines and the app runs.
SYSTEM_ROLES = ("system", "developer")

_TEXT_TYPES = frozenset(
    (
        *("message", "text", "input_text", "output_text", "refusal", "text_delta", "input_json_delta"),
        *("function", "function_call", "function_call_output", "tool_use", "tool_result"),
        *("custom_tool_call", "custom_tool_call_output"),
    )
)
_TEXT_FIELDS = frozenset(
    (
        *("content", "text", "output", "refusal"),
        *("tool_calls", "function", "function_call", "name", "partial_json"),
    )
)
_ARGUMENT_FIELDS = frozenset(("arguments", "input"))  # JSON, as text or as an object.

_REASONING_TYPES = frozenset(
    ("reasoning", "thinking", "redacted_thinking", "thinking_delta", "signature_delta")
)
_REASONING_FIELDS = frozenset(
    ("reasoning", "reasoning_content", "reasoning_details", "thought_signature", "extra_content")
)

# Media, and the traces of a tool that the server ran.
_OTHER_FIELDS = frozenset(("audio", "images", "annotations", "executed_tools"))


class Prompt(msgspec.Struct, frozen=True, kw_only=True):
    """What a request gives the model, and what it asks of the provider."""

    parts: list[Any]
    has_system: bool = False
    tools: list[Any] = []
    output_format: Any = None  # A schema, which some providers count as input.
    is_whole: bool = True  # False if the server adds to it or may drop some, as with a stored conversation.

    effort: str | int | None = None  # A level of reasoning, or a budget of tokens.
    tier: str | None = None
    fallbacks: list[str] = []  # Other models that the request allows.


class Content:
    def __init__(self, parts: list[Any]) -> None:
        self.texts: list[str] = []
        self.parts = 0  # Messages and blocks. Each costs a few tokens of framing.
        self.calls = 0  # Of tools.
        self.reasoning_bytes = 0  # Kept apart, since what is shown is often a summary or encrypted.
        self.is_all_text = True
        self._add(parts)

    def _add(self, part: Any) -> None:
        if isinstance(part, str):
            self.texts.append(part)
        elif isinstance(part, list):
            for each in part:
                self._add(each)
        elif isinstance(part, dict):
            self._add_block(part)

    def _add_block(self, block: dict[str, Any]) -> None:
        kind = block.get("type")
        if kind in _REASONING_TYPES:
            self.reasoning_bytes += len(as_json(block))
            return
        if kind and kind not in _TEXT_TYPES:
            self.is_all_text = False
            return

        self.parts += 1
        self.calls += bool(block.get("name"))
        for field, value in block.items():
            if not value:
                continue
            if field in _TEXT_FIELDS:
                self._add(value)
            elif field in _ARGUMENT_FIELDS:
                self.texts.append(as_json(value))
            elif field in _REASONING_FIELDS:
                self.reasoning_bytes += len(as_json(value))
            elif field in _OTHER_FIELDS:
                self.is_all_text = False


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def fallbacks_of(request: dict[str, Any]) -> list[str]:
    """OpenRouter's `models` and others' `fallbacks` hold names, or objects with a name."""
    given = [*(request.get("models") or ()), *(request.get("fallbacks") or ())]
    names = (dig(each, "model") or each for each in given)
    return [name for name in names if isinstance(name, str)]


def dig(document: Any, *path: str | int) -> Any:
    """The value at a path in decoded JSON, or None."""
    try:
        for step in path:
            document = document[step]
    except (LookupError, TypeError):
        return None
    return document
