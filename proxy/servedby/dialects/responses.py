"""OpenAI's Responses."""

from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw

from servedby.dialects.base import (
    MALFORMED,
    NOTHING,
    UNREADABLE,
    Api,
    Dialect,
    Finish,
    Json,
    RequestSettings,
    Update,
    is_chosen,
    not_json,
    raised_limits,
    read_finish,
)
from servedby.dialects.content import SYSTEM_ROLES, Prompt, dig, fallbacks_of
from servedby.dialects.decoding import ABSENT, fields_of, is_set, text_or_none
from servedby.dialects.failures import NO_MESSAGE, openai_error_body, read_error
from servedby.dialects.usage import read_usage

_FINAL_STATUSES = {
    "response.completed": "completed",
    "response.done": "completed",
    "response.incomplete": "incomplete",
    "response.failed": "failed",
}

# With any of these, the server adds to the input or may drop some of it.
_SERVER_SIDE = ("previous_response_id", "conversation", "prompt", "context_management", "plugins")


class _Part(msgspec.Struct, gc=False):
    type: str | None = None
    text: str | None = None


class _Item(msgspec.Struct, gc=False):
    type: str | None = None
    phase: str | None = None
    content: list[_Part] | str | None = None

    @property
    def is_commentary(self) -> bool:
        return self.phase == "commentary"


class _IncompleteDetails(msgspec.Struct, gc=False):
    reason: str | None = None


class _Response(msgspec.Struct, gc=False):
    id: Raw = ABSENT
    model: Raw = ABSENT
    status: Raw = ABSENT
    output: list[_Item] | None = None
    incomplete_details: _IncompleteDetails | None = None
    service_tier: Raw = ABSENT
    usage: Raw = ABSENT
    error: Raw = ABSENT


class _Event(msgspec.Struct, gc=False):
    type: str | None = None
    delta: Raw = ABSENT
    text: Raw = ABSENT
    item: _Item | None = None
    response: _Response | None = None
    message: Raw = ABSENT
    error: Raw = ABSENT


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_response = msgspec.json.Decoder(_Response).decode


class Responses(Dialect):
    api = Api.RESPONSES
    title = "Responses"
    batch_format = "responses"
    path = "/responses"
    companions = ("/input_tokens", "/compact")
    routes = MappingProxyType({path: api})
    turns_field = "input"
    optional_fields = ("max_output_tokens", "store")

    def body(self, settings: RequestSettings, prompt: str) -> Json:
        messages = [{"role": "user", "content": prompt}]
        body: Json = {"model": settings.model, "input": messages, "stream": settings.stream, "store": False}
        if settings.system_prompt:
            body["instructions"] = settings.system_prompt
        if is_chosen(settings.reasoning_effort):
            body["reasoning"] = {"effort": settings.reasoning_effort}
        if is_chosen(settings.service_tier):
            body["service_tier"] = settings.service_tier
        if settings.output_limit:
            body["max_output_tokens"] = settings.output_limit
        return body

    def read_event(self, data: bytes) -> Update:
        try:
            event = _decode_event(data)
        except UNREADABLE:
            return not_json(data)

        kind = event.type or ""
        if kind == "response.output_text.delta":
            return Update(text=text_or_none(event.delta) or "")
        if kind.endswith(".delta"):
            finish = Finish.REFUSAL if kind == "response.refusal.delta" else None
            return Update(other_output=len(text_or_none(event.delta) or ""), finish=finish)
        if kind == "error" or (not kind and is_set(event.error)):
            return Update(error=read_error(event.error) or read_error(event.message) or NO_MESSAGE)

        if kind == "response.output_text.done":
            return Update(repeated_text=text_or_none(event.text) or "")
        if kind == "response.output_item.added" and event.item:
            return Update(aside=event.item.is_commentary)
        if kind == "response.output_item.done" and event.item:
            return Update(repeated_text=_text(_answer_parts([event.item])), aside=False)
        if event.response or kind in _FINAL_STATUSES:
            return _read(event.response or _Response(), _FINAL_STATUSES.get(kind), whole=False)
        return NOTHING

    def read_reply(self, data: bytes) -> Update:
        try:
            response = _decode_response(data)
        except UNREADABLE:
            return MALFORMED
        return _read(response, text_or_none(response.status), whole=True)

    def prompt(self, request: Json) -> Prompt:
        items = request.get("input") or ""
        has_stored_reasoning = any(
            dig(item, "type") == "reasoning" and not (item.get("encrypted_content") or item.get("content"))
            for item in (items if isinstance(items, list) else ())
        )
        is_managed = any(map(request.get, _SERVER_SIDE)) or request.get("truncation") == "auto"
        return Prompt(
            parts=[request.get("instructions"), items],
            has_system=bool(request.get("instructions")) or dig(items, 0, "role") in SYSTEM_ROLES,
            tools=request.get("tools") or [],
            output_format=dig(request, "text", "format"),
            # In a mode such as `pro`, the server runs the model several times.
            is_whole=not (has_stored_reasoning or is_managed or dig(request, "reasoning", "mode") == "pro"),
            effort=dig(request, "reasoning", "effort"),
            tier=request.get("service_tier"),
            fallbacks=fallbacks_of(request),
        )

    def followed(self, request: Json, text: str, least_limit: int) -> Json | None:
        given = request["input"]
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        # An item of the input can add tools too.
        tools = [tool for each in (request, *items) for tool in each.get("tools") or ()]
        if (
            items[-1].get("role") != "user"
            or not all(map(_is_run_by_app, tools))
            or request.get("tool_choice") not in (None, "auto", "none")
            or dig(request, "text", "format", "type") == "json_schema"
        ):
            return None

        body = request | raised_limits(request, least_limit, "max_output_tokens")
        turn = {"role": "user", "content": [{"type": "input_text", "text": text}]}
        return body | {"input": [*items, turn], "store": False}

    def output(self, documents: list[Json]) -> list[Any]:
        """Some relays leave the items out of a stream's last event."""
        done = [each.get("item") for each in documents if each.get("type") == "response.output_item.done"]
        deltas = [each.get("delta") for each in documents if str(each.get("type")).endswith(".delta")]
        return done or documents[-1].get("output") or dig(documents[-1], "response", "output") or deltas

    def error_body(self, status: int, code: str, message: str) -> bytes:
        return openai_error_body(status, code, message)


def _is_run_by_app(tool: Json) -> bool:
    if tool["type"] == "namespace":
        return all(map(_is_run_by_app, tool["tools"]))
    return tool["type"] in ("function", "custom", "local_shell", "apply_patch")


def _read(response: _Response, status: str | None, *, whole: bool) -> Update:
    parts = _answer_parts(response.output or [])

    finish = None
    if any(part.type == "refusal" for part in parts):
        finish = Finish.REFUSAL
    elif "incomplete" in (status, text_or_none(response.status)):
        details = response.incomplete_details or _IncompleteDetails()
        finish = read_finish(details.reason) or Finish.OTHER
    elif status == "completed":
        finish = Finish.STOP

    return Update(
        text=_text(parts) if whole else "",
        repeated_text="" if whole else _text(parts),
        usage=read_usage(response.usage),
        usage_fields=tuple(fields_of(response.usage)),
        service_tier=text_or_none(response.service_tier),
        model=text_or_none(response.model),
        reply_id=text_or_none(response.id),
        finish=finish,
        no_answer=whole and response.output is None,
        end=whole or status is not None,
        error=read_error(response.error) or (NO_MESSAGE if status == "failed" else None),
    )


def _answer_parts(items: list[_Item]) -> list[_Part]:
    return [
        part
        for item in items
        if item.type == "message" and not item.is_commentary and isinstance(item.content, list)
        for part in item.content
    ]


def _text(parts: list[_Part]) -> str:
    return "".join(part.text or "" for part in parts if part.type == "output_text")
