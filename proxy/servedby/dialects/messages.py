"""Anthropic's Messages."""

from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from servedby.dialects.base import (
    DONE,
    MALFORMED,
    NOTHING,
    UNREADABLE,
    Api,
    Dialect,
    Json,
    RequestSettings,
    Update,
    is_chosen,
    not_json,
    raised_limits,
    read_finish,
)
from servedby.dialects.content import Prompt, dig, fallbacks_of
from servedby.dialects.decoding import ABSENT, fields_of, is_set, text_or_none
from servedby.dialects.failures import NO_MESSAGE, anthropic_error_body, read_error
from servedby.dialects.usage import read_usage

API_VERSION = "2023-06-01"
FAST_MODE_BETA = "fast-mode-2026-02-01"
# The API requires a limit. The bank was collected with this one, and some models allow no more.
MAX_TOKENS = 8192

_RUN_BY_APP = ("custom", "bash_2", "text_editor_2", "computer_2", "memory_2")  # Tools' types start so.

# The field that takes each tier. Messages has no `flex` or `ultrafast`, so those are not sent.
TIER_FIELDS = {"fast": "speed", "standard": "speed", "auto": "service_tier", "standard_only": "service_tier"}


class _Block(msgspec.Struct, gc=False):
    """A content block, or a delta of a block or of the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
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
    message: _Message | str | None = None
    content_block: _Block | None = None
    delta: _Block | None = None
    usage: Raw = ABSENT
    error: Raw = ABSENT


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

    def read_event(self, data: bytes) -> Update:
        try:
            event = _decode_event(data)
        except UNREADABLE:
            return not_json(data)

        block = event.delta or event.content_block or _NO_BLOCK
        if event.type in ("content_block_delta", "content_block_start"):
            return Update(text=_text(block), other_output=_other_output(block))
        if event.type == "message_delta":
            return replace(_read_usage(event.usage), finish=read_finish(block.stop_reason))
        if event.type == "message_start" and isinstance(event.message, _Message):
            return _read_start(event.message)
        if event.type == "error" or is_set(event.error):
            words = event.message if isinstance(event.message, str) else None
            return Update(error=read_error(event.error) or words or NO_MESSAGE)
        return DONE if event.type == "message_stop" else NOTHING

    def read_reply(self, data: bytes) -> Update:
        try:
            message = _decode_message(data)
        except UNREADABLE:
            return MALFORMED

        blocks = message.content or []
        return replace(
            _read_usage(message.usage),
            text="".join(map(_text, blocks)),
            other_output=sum(map(_other_output, blocks)),
            model=text_or_none(message.model),
            reply_id=text_or_none(message.id),
            finish=read_finish(message.stop_reason),
            no_answer=message.content is None,
            end=True,
            error=read_error(message.error),
        )

    def prompt(self, request: Json) -> Prompt:
        thinking = dig(request, "thinking", "type")
        level = dig(request, "output_config", "effort") if thinking != "disabled" else None
        # Without thinking, the effort only sets the length of the answer.
        effort = f"{thinking or 'default'}_{level}" if level else thinking
        return Prompt(
            parts=[request.get("system"), request.get("messages")],
            has_system=bool(request.get("system")),
            tools=request.get("tools") or [],
            output_format=dig(request, "output_config", "format") or request.get("output_format"),
            is_whole=not (request.get("mcp_servers") or request.get("container") or _may_drop_input(request)),
            effort=dig(request, "thinking", "budget_tokens") or effort,
            tier=request.get("speed") or request.get("service_tier"),
            fallbacks=fallbacks_of(request),
        )

    def followed(self, request: Json, text: str, least_limit: int) -> Json | None:
        turns = request["messages"]
        blocks = [] if isinstance(turns[-1]["content"], str) else turns[-1]["content"]
        if (
            turns[-1]["role"] != "user"
            or any(block["type"] == "tool_result" for block in blocks)
            or not all(
                (tool.get("type") or "custom").startswith(_RUN_BY_APP) for tool in request.get("tools") or ()
            )
            or dig(request, "tool_choice", "type") not in (None, "auto", "none")
            or self.prompt(request).output_format
        ):
            return None

        body = request | raised_limits(request, least_limit, "max_tokens")
        return body | {"messages": [*turns, {"role": "user", "content": text}]}

    def output(self, documents: list[Json]) -> list[Any]:
        return [each.get("content") or each.get("content_block") or each.get("delta") for each in documents]

    def error_body(self, status: int, code: str, message: str) -> bytes:
        return anthropic_error_body(status, code, message)


def _may_drop_input(request: Json) -> bool:
    """Earlier thinking is never counted on, so an edit that clears only that changes nothing."""
    edits = dig(request, "context_management", "edits") or ()
    return any(not edit.get("type", "").startswith("clear_thinking") for edit in edits)


def _read_usage(field: Raw) -> Update:
    """The tier is reported inside the usage, and so is fast mode, which is asked for like a tier."""
    fields = fields_of(field)
    speed, tier = (text_or_none(fields.get(name, ABSENT)) for name in ("speed", "service_tier"))
    return Update(
        usage=read_usage(field),
        usage_fields=tuple(fields),
        service_tier=speed if speed == "fast" else tier or speed,
    )


def _read_start(message: _Message) -> Update:
    # The output count here is a placeholder. Kept, it would pass for the cost of a stream that is cut short.
    start = _read_usage(message.usage)
    return replace(
        start,
        usage=start.usage and replace(start.usage, output_tokens=None, reasoning_tokens=None),
        model=text_or_none(message.model),
        reply_id=text_or_none(message.id),
    )


def _text(block: _Block) -> str:
    return block.text or "" if block.type in ("text", "text_delta") else ""


def _other_output(block: _Block) -> int:
    return len(block.thinking or block.partial_json or "")
