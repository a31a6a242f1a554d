"""Anthropic's Messages."""

from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from servedby.dialects.base import Api, Dialect, Json, RequestSettings, is_chosen, without
from servedby.dialects.decoding import (
    ABSENT,
    as_text,
    decoder_of,
    dig,
    fields_of,
    is_set,
    text_of,
    text_or_none,
)
from servedby.dialects.failures import NO_MESSAGE, anthropic_error_body, read_error
from servedby.dialects.reply import Reply
from servedby.dialects.settings import Settings, common_settings, output_form
from servedby.dialects.tools import Tool, decode_list, read_tools
from servedby.dialects.turn import SealKind, ToolCall, Turn
from servedby.dialects.usage import read_usage

API_VERSION = "2023-06-01"
FAST_MODE_BETA = "fast-mode-2026-02-01"
# The API requires a limit. The bank was collected with this one, and some models allow no more.
MAX_TOKENS = 8192

# The field that takes each tier. Messages has no `flex` or `ultrafast`, so those are not sent.
TIER_FIELDS = {"fast": "speed", "standard": "speed", "auto": "service_tier", "standard_only": "service_tier"}


class _Block(msgspec.Struct, gc=False):
    """A content block, or a delta of a block or of the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Raw = ABSENT  # Of redacted thinking.
    id: str | None = None
    name: str | None = None
    input: Raw = ABSENT
    partial_json: str | None = None
    stop_reason: str | None = None


class _Message(msgspec.Struct, gc=False):
    id: Raw = ABSENT
    model: Raw = ABSENT
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: Raw = ABSENT
    error: Raw = ABSENT


class _Event(msgspec.Struct, gc=False):
    type: str | None = None
    index: int | None = None
    message: _Message | str | None = None
    content_block: _Block | None = None
    delta: _Block | None = None
    usage: Raw = ABSENT
    error: Raw = ABSENT


class _Addition(msgspec.Struct, gc=False):
    definition: Raw = ABSENT


class _TurnBlock(msgspec.Struct, gc=False):
    tool: _Addition | None = None


class _Turn(msgspec.Struct, gc=False):
    content: list[_TurnBlock] | None = None


_decode_turn = decoder_of(_Turn, _Turn())
_decode_event = msgspec.json.Decoder(_Event).decode
_decode_message = msgspec.json.Decoder(_Message).decode
_NO_BLOCK = _Block()


class Messages(Dialect):
    api = Api.MESSAGES
    title = "Messages"
    batch_format = "messages"
    path = "/messages"
    companions = ("/count_tokens",)
    routes = MappingProxyType({path: api})
    # The SDK sends the first. Its older releases send the second, which is all that some relays know.
    key_headers = ("Authorization", "x-api-key")
    azure_key_headers = ("api-key", "x-api-key")
    sdk_header = "anthropic-version"
    azure_root = "/anthropic"
    limit_fields = ("max_tokens",)
    forbids_server_tools = True
    system_fields = ("system",)
    setting_fields = ("max_tokens", "thinking", "output_config", "output_format", "speed")

    def route(self, path: str) -> str | None:
        # OpenAI's Assistants API has /threads/ID/messages.
        return None if "/threads/" in path else super().route(path)

    def sends_tier(self, tier: str) -> bool:
        return tier in TIER_FIELDS

    def models_url(self, base: str) -> str:
        url = super().models_url(base)
        return f"{url}{'&' if '?' in url else '?'}limit=1000"  # A page has 20 models otherwise.

    def headers(self, settings: RequestSettings) -> dict[str, str]:
        headers = {"anthropic-version": API_VERSION}
        if settings.service_tier == "fast":
            headers["anthropic-beta"] = FAST_MODE_BETA
        return headers

    def body(self, settings: RequestSettings, prompt: str) -> Json:
        body: Json = {
            "model": settings.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": min(settings.output_limit or MAX_TOKENS, MAX_TOKENS),
            "stream": settings.stream,
        }
        if settings.system_prompt:
            body["system"] = settings.system_prompt

        if settings.reasoning_effort == "none":
            body["thinking"] = {"type": "disabled"}
        elif is_chosen(settings.reasoning_effort):
            body["thinking"] = {"type": "adaptive"}
            body["output_config"] = {"effort": settings.reasoning_effort}

        if settings.service_tier in TIER_FIELDS:
            body[TIER_FIELDS[settings.service_tier]] = settings.service_tier
        return body

    def read_event(self, data: bytes, reply: Reply) -> None:
        event = _decode_event(data)
        kind, block = event.type, event.delta or event.content_block or _NO_BLOCK
        if kind == "content_block_delta":
            _read_delta(block, event.index, reply)
        elif kind == "content_block_start":
            _read_block(block, event.index, reply)
        elif kind == "message_delta":
            _read_usage(event.usage, reply)
            reply.note_finish(block.stop_reason)
        elif kind == "message_start" and isinstance(event.message, _Message):
            reply.note_names(event.message.id, event.message.model)
            _read_usage(event.message.usage, reply, is_start=True)
        elif kind == "error" or is_set(event.error):
            words = event.message if isinstance(event.message, str) else None
            reply.note_error(read_error(event.error) or words or NO_MESSAGE)
        elif kind == "message_stop":
            reply.has_ended = True

    def read_whole(self, data: bytes, reply: Reply) -> None:
        message = _decode_message(data)
        reply.note_names(message.id, message.model)
        _read_usage(message.usage, reply)
        for index, block in enumerate(message.content or ()):
            _read_block(block, index, reply)
        reply.note_finish(message.stop_reason)
        reply.note_error(read_error(message.error))
        reply.lacks_answer = message.content is None

    def read_turn(self, turn: Any) -> Turn:
        read = Turn.by(turn.get("role"))
        read.add_content(turn.get("content"))
        read.effort = as_text(dig(turn, "output_config", "effort")) or None
        return read

    def read_settings(self, fields: Json) -> Settings:
        thinking = dig(fields, "thinking", "type")
        level = dig(fields, "output_config", "effort") if thinking != "disabled" else None
        form = dig(fields, "output_config", "format") or fields.get("output_format")
        edits = dig(fields, "context_management", "edits") or ()
        return common_settings(
            fields,
            output_limit=fields.get("max_tokens"),
            # Without thinking, the effort only sets the length of the answer.
            effort=f"{thinking or 'default'}_{level}" if level else thinking,
            thinking_budget=dig(fields, "thinking", "budget_tokens"),
            tier=fields.get("speed") or fields.get("service_tier"),
            keeps_reasoning=any(edit.get("keep") in ("all", {"type": "all"}) for edit in edits),
            expects_answer=fields.get("compaction") is None,
            **output_form(form and form | {"strict": True}),
        )

    def read_tools(self, field: Raw) -> Iterable[Tool]:
        return read_tools(decode_list(field))

    def tools_in_turn(self, turn: Raw) -> Iterable[Tool]:
        additions = (block.tool for block in _decode_turn(turn).content or () if block.tool)
        return read_tools(each.definition for each in additions if each.definition)

    def with_text(self, turn: Json, text: str) -> Json:
        """The cache holds whole blocks, so a text is left as it is and gets a block after it."""
        content = turn.get("content")
        blocks = [{"type": "text", "text": content}] if content and isinstance(content, str) else content
        return turn | {"content": self._extended(blocks or [], text)}

    def with_text_in_result(self, turn: Json, text: str) -> Json | None:
        blocks = list(turn["content"])
        last = max(index for index, block in enumerate(blocks) if block["type"] == "tool_result")
        content = blocks[last].get("content")
        if isinstance(content, list) and any(part["type"] == "tool_reference" for part in content):
            return None  # What a tool search has found can't be mixed with text.
        blocks[last] = blocks[last] | {"content": self._extended(content, text)}
        return turn | {"content": blocks}

    def with_tool_choice(self, body: Json, choice: str) -> Json:
        return body | {"tool_choice": {"type": choice}}

    def without_distortions(self, body: Json) -> Json:
        body = super().without_distortions(body)
        if config := body.get("output_config"):
            body["output_config"] = without(config, "format")
        return body

    def error_body(self, status: int, code: str, message: str) -> bytes:
        return anthropic_error_body(status, code, message)


def _read_usage(field: Raw, reply: Reply, *, is_start: bool = False) -> None:
    usage, fields = read_usage(field), fields_of(field)
    if usage and is_start:
        # This output count is a placeholder. It would pass for the cost of a stream that is cut short.
        usage = replace(usage, output_tokens=None, reasoning_tokens=None)
    reply.note_usage(usage, tuple(fields))

    # The tier is reported inside the usage, and so is fast mode, which is asked for like a tier.
    speed, tier = (text_or_none(fields.get(name, ABSENT)) for name in ("speed", "service_tier"))
    reply.service_tier = (speed if speed == "fast" else tier or speed) or reply.service_tier


def _read_block(block: _Block, index: int | None, reply: Reply) -> None:
    """Read a whole block, or the start of one."""
    if block.type == "text":
        _read_delta(block, index, reply)
    elif block.type == "thinking":
        reply.begin_thinking(SealKind.SIGNATURE)
        _read_delta(block, index, reply)
    elif block.type == "redacted_thinking":
        reply.begin_thinking()
        reply.seal_thinking(SealKind.REDACTED, text_or_none(block.data))
    elif block.type == "tool_use":
        reply.begin_call(ToolCall(block.name or "", text_of(block.input), block.id or ""), index)
    else:
        reply.is_opaque = True


def _read_delta(delta: _Block, index: int | None, reply: Reply) -> None:
    if delta.text and delta.type in ("text_delta", "text"):
        reply.add_text(delta.text)
    elif delta.partial_json:
        reply.add_arguments(delta.partial_json, index)
    elif delta.thinking:
        reply.add_thinking(delta.thinking)
    if delta.signature:
        reply.seal_thinking(SealKind.SIGNATURE, delta.signature)
