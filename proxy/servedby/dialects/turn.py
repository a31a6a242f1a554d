"""One turn of a conversation, in terms that are the same for every dialect."""

import re
from enum import StrEnum
from typing import Any

import msgspec

from servedby.dialects.base import Json, without
from servedby.dialects.decoding import as_text, dig

# What a cache mark asks for when it names no time.
SHORTEST_CACHE_SECONDS = 300

_DURATION = re.compile(r"(\d{1,5})([smh])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}

_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("document", "document_url", "file", "input_file"), "document"),
    **dict.fromkeys(("input_audio", "audio_url"), "audio"),
    **dict.fromkeys(("video_url", "input_video"), "video"),
}
_MEDIA_FIELDS = ("data", "url", "file_data", "image_url", "file_url", "file_id")


class Role(StrEnum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"  # Any turn that holds a tool's result, even where the API calls it the user's.


_ROLES = {
    **{role.value: role for role in Role},
    "developer": Role.SYSTEM,
    "model": Role.ASSISTANT,
    "function": Role.TOOL,
}


class ToolCall(msgspec.Struct, frozen=True, gc=False):
    name: str
    arguments: str  # As they were written, and not checked.
    id: str = ""
    namespace: str = ""
    is_freeform: bool = False  # The tool takes any text, so its arguments need not be JSON.


class SealKind(StrEnum):
    SIGNATURE = "signature"  # Anthropic's.
    REDACTED = "redacted"  # Anthropic's, for thinking that is not shown at all.
    ENCRYPTED = "encrypted"  # OpenAI's and xAI's.
    THOUGHT_SIGNATURE = "thought_signature"  # Gemini's.


class Reasoning(msgspec.Struct, frozen=True, gc=False):
    """One block of reasoning. A block that has a kind and no seal has a place for one, which is empty."""

    text: str
    seal: str = ""
    kind: SealKind | None = None


class Media(msgspec.Struct, frozen=True, gc=False):
    kind: str  # image, document, audio or video.
    data: str = ""  # In base64.
    address: str = ""  # A URL or a file's id, if the request does not carry the data.


class Turn(msgspec.Struct):
    """A dialect fills it in. Its methods may raise one of ``WRONG_FORM`` for a part of an unknown form."""

    role: Role
    texts: list[str] = []
    calls: list[ToolCall] = []
    results: list[str] = []
    media: list[Media] = []
    reasoning: list[Reasoning] = []
    other_parts: list[Any] = []  # Those that we can't count, such as the traces of a server's tools.
    declares_tools: bool = False
    cache_seconds: int | None = None  # How long it asks to be cached.
    effort: str | None = None

    @classmethod
    def by(cls, role: str | None) -> "Turn":
        return cls(_ROLES.get(role or "", Role.USER))

    @property
    def is_opaque(self) -> bool:
        return bool(self.other_parts)

    def canonical(self) -> bytes:
        """The same bytes wherever the cache marks stand, however text is spelled, and without reasoning."""
        calls = [(call.name, call.arguments) for call in self.calls]
        said = (self.texts, calls, self.results, self.media, self.other_parts)
        return msgspec.json.encode((self.role, said), order="sorted") if any(said) else b""

    def add_content(self, content: Any) -> None:
        """Take a text, or a list of blocks in OpenAI's or Anthropic's spelling."""
        for block in content if isinstance(content, list) else [content]:
            if isinstance(block, str):
                self.add_text(block)
            elif block is not None:
                self.note_cache_mark(block)
                self._add_block(block)

    def add_text(self, text: str | None) -> None:
        if text:
            self.texts.append(as_text(text))

    def add_call(self, name: str | None, arguments: Any, call_id: str | None = None, **more: Any) -> None:
        self.calls.append(ToolCall(as_text(name), as_text(arguments), as_text(call_id), **more))

    def add_result(self, content: Any) -> None:
        first = len(self.texts)
        self.add_content(as_text(content) if isinstance(content, dict | int | float) else content)
        self.results.append("".join(self.texts[first:]))
        del self.texts[first:]
        self.role = Role.TOOL

    def add_reasoning(self, text: str | None, seal: str | None = None, kind: SealKind | None = None) -> None:
        if text or seal:
            self.reasoning.append(Reasoning(as_text(text), as_text(seal), kind))

    def add_other(self, part: Json) -> None:
        self.other_parts.append(without(part, "cache_control"))

    def note_cache_mark(self, part: Json) -> None:
        if mark := part.get("cache_control") or part.get("prompt_cache_breakpoint"):
            self.cache_seconds = max(self.cache_seconds or 0, cache_seconds(dig(mark, "ttl")))

    def _add_block(self, block: Json) -> None:
        kind = block.get("type")
        if kind in _TEXT_TYPES or kind == "refusal":
            self.add_text(block.get("text") or block.get("refusal"))
        elif kind == "tool_result":
            self.add_result(block.get("content"))
        elif kind == "tool_use":
            self.add_call(block["name"], block.get("input"), block.get("id"))
        elif kind == "thinking":
            self.add_reasoning(block.get("thinking"), block.get("signature"), SealKind.SIGNATURE)
        elif kind == "redacted_thinking":
            self.add_reasoning("", block.get("data"), SealKind.REDACTED)
        elif kind in _MEDIA_KINDS:
            self.media.append(_media(_MEDIA_KINDS[kind], block.get("source") or block.get(kind) or block))
        else:
            self.declares_tools |= kind in ("tool_addition", "tool_reference")
            self.add_other(block)


def cache_seconds(ttl: object) -> int:
    """The length of a time such as ``1h``."""
    match = _DURATION.fullmatch(str(ttl))
    return int(match[1]) * _UNIT_SECONDS[match[2]] if match else SHORTEST_CACHE_SECONDS


def _media(kind: str, source: Any) -> Media:
    if isinstance(source, dict):
        if source.get("data") and source.get("type") != "text" and not source["data"].startswith("data:"):
            return Media(kind, source["data"])
        source = next(filter(None, map(source.get, _MEDIA_FIELDS)), "")

    address = as_text(source)
    return Media(kind, address.partition(",")[2]) if address.startswith("data:") else Media(kind, "", address)
