"""OpenAI's Responses."""

from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw

from servedby.dialects.base import Api, Dialect, Finish, Json, RequestSettings, is_chosen, without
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
from servedby.dialects.failures import NO_MESSAGE, openai_error_body, read_error
from servedby.dialects.reply import Reply
from servedby.dialects.server_state import is_reference
from servedby.dialects.settings import Settings, common_settings, output_form
from servedby.dialects.tools import Tool, decode_list, read_tools, tools_field_of
from servedby.dialects.turn import Role, SealKind, ToolCall, Turn
from servedby.dialects.usage import read_usage

_FINAL_STATUSES = {
    "response.completed": "completed",
    "response.done": "completed",
    "response.incomplete": "incomplete",
    "response.failed": "failed",
}

_TEXT_DELTA = "response.output_text.delta"

# The items that call a tool of the app's, each with whether the tool takes any text.
_CALLS = {"function_call": False, "custom_tool_call": True}


class _Part(msgspec.Struct, gc=False):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct, gc=False):
    type: str | None = None
    phase: str | None = None
    content: list[_Part] | str | None = None
    summary: Raw = ABSENT
    encrypted_content: Raw = ABSENT
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Raw = ABSENT
    input: Raw = ABSENT

    @property
    def parts(self) -> list[_Part]:
        return self.content if isinstance(self.content, list) else []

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


_decode_parts = decoder_of(list[_Part], [])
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
    turns_type = list[Raw] | str
    limit_fields = ("max_output_tokens",)
    text_type = "input_text"
    system_role = "developer"
    forbids_server_tools = True
    system_fields = ("instructions",)
    setting_fields = ("max_output_tokens", "reasoning", "text")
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

    def read_event(self, data: bytes, reply: Reply) -> None:
        event = _decode_event(data)
        kind = event.type or ""
        if kind.endswith(".delta"):
            _read_delta(kind, text_or_none(event.delta), reply)
        elif kind == "error" or (not kind and is_set(event.error)):
            reply.note_error(read_error(event.error) or read_error(event.message) or NO_MESSAGE)
        elif kind == "response.output_text.done":
            # It repeats the deltas, but some relays send none.
            if not (reply.text_size or reply.is_commentary):
                _read_delta(_TEXT_DELTA, text_or_none(event.text), reply)
        elif kind == "response.output_item.added" and event.item:
            reply.is_commentary = event.item.is_commentary
        elif kind == "response.output_item.done" and event.item:
            _read_items([event.item], reply)
        elif event.response or kind in _FINAL_STATUSES:
            _read_response(event.response or _Response(), _FINAL_STATUSES.get(kind), reply)

    def read_whole(self, data: bytes, reply: Reply) -> None:
        response = _decode_response(data)
        _read_response(response, text_or_none(response.status) or "unknown", reply)
        reply.lacks_answer = response.output is None

    def read_turn(self, turn: Any) -> Turn:
        if isinstance(turn, str):
            return Turn(Role.USER, texts=[turn])

        kind = turn.get("type") or "message"
        is_result = kind.endswith("_output")
        read = Turn.by(turn.get("role") or ("tool" if is_result else "assistant"))
        read.declares_tools = bool(turn.get("tools"))
        if is_reference(turn):
            read.add_other(turn)
        elif kind == "message":
            read.add_content(turn.get("content"))
        elif kind in _CALLS:
            arguments, namespace = turn.get("arguments", turn.get("input")), as_text(turn.get("namespace"))
            read.add_call(
                turn["name"], arguments, turn.get("call_id"), namespace=namespace, is_freeform=_CALLS[kind]
            )
        elif kind.removesuffix("_output") in _CALLS:
            read.add_result(turn.get("output"))
        elif kind == "reasoning":
            words = "".join(part["text"] for part in turn.get("content") or turn.get("summary") or ())
            seal = turn.get("encrypted_content")
            read.add_reasoning(words, seal, SealKind.ENCRYPTED if seal else None)
        else:
            read.add_other(turn)
        return read

    def read_settings(self, fields: Json) -> Settings:
        return common_settings(
            fields,
            output_limit=fields.get("max_output_tokens"),
            effort=dig(fields, "reasoning", "effort"),
            keeps_reasoning=dig(fields, "reasoning", "context") == "all_turns",
            is_whole=dig(fields, "reasoning", "mode") != "pro",  # That mode runs the model several times.
            **output_form(dig(fields, "text", "format")),
        )

    def read_tools(self, field: Raw) -> Iterable[Tool]:
        return read_tools(decode_list(field))

    def tools_in_turn(self, turn: Raw) -> Iterable[Tool]:
        return self.read_tools(tools_field_of(turn))

    def new_turn(self, text: str, role: str = "user") -> Json:
        return {"type": "message", "role": role, "content": self._extended([], text)}

    def with_text_in_result(self, turn: Json, text: str) -> Json | None:
        output = turn.get("output")
        takes_text = isinstance(output, str) or turn["type"].removesuffix("_output") in _CALLS
        is_json = turn["type"] == "local_shell_call_output"
        return turn | {"output": self._extended(output, text)} if takes_text and not is_json else None

    def without_distortions(self, body: Json) -> Json:
        body = super().without_distortions(body) | {"store": False}
        if text := body.get("text"):
            body["text"] = without(text, "format")
        return body

    def error_body(self, status: int, code: str, message: str) -> bytes:
        return openai_error_body(status, code, message)


def _read_delta(kind: str, piece: str | None, reply: Reply) -> None:
    if not piece:
        return
    if kind == _TEXT_DELTA:
        reply.add_text(piece)
    elif kind.startswith("response.reasoning"):
        reply.add_thinking(piece)
    elif kind == "response.refusal.delta":
        reply.add_refusal(piece)
    else:
        reply.other_size += len(piece)  # A call is read from its finished item, as clients do.


def _read_response(response: _Response, status: str | None, reply: Reply) -> None:
    """``status`` is None for a response that is still being written."""
    reply.note_names(response.id, response.model)
    reply.service_tier = text_or_none(response.service_tier) or reply.service_tier
    reply.note_usage(read_usage(response.usage), tuple(fields_of(response.usage)))
    reply.note_error(read_error(response.error) or (NO_MESSAGE if status == "failed" else None))

    if status is not None:
        # A stream's last event repeats its items. Relays may send them only there, or only before.
        has_come = {"reasoning": reply.has_seal} | dict.fromkeys(_CALLS, reply.has_calls)
        _read_items([item for item in response.output or () if not has_come.get(item.type or "")], reply)
        reply.has_ended = True

    if "incomplete" in (status, text_or_none(response.status)):
        reply.note_finish((response.incomplete_details or _IncompleteDetails()).reason or "incomplete")
    elif status == "completed":
        reply.note_finish(status)


def _read_items(items: list[_Item], reply: Reply) -> None:
    """Read finished items. Their words count only if none of that kind came before, as deltas."""
    has_text, has_commentary, has_thinking = reply.text_size > 0, reply.has_commentary, reply.is_thinking
    has_refusal = reply.finish is Finish.REFUSAL

    for item in items:
        if item.type == "message":
            reply.is_commentary = item.is_commentary
            for part in item.parts:
                if part.type == "refusal" and not has_refusal:
                    reply.add_refusal(part.refusal or "")
                elif part.type == "output_text" and not (has_commentary if item.is_commentary else has_text):
                    _read_delta(_TEXT_DELTA, part.text, reply)
        elif item.type == "reasoning":
            words = "".join(part.text or "" for part in item.parts or _decode_parts(item.summary))
            if words and not has_thinking:
                reply.add_thinking(words)
            if seal := text_or_none(item.encrypted_content):
                reply.seal_thinking(SealKind.ENCRYPTED, seal)
        elif item.type in _CALLS:
            arguments = text_of(item.arguments or item.input)
            names = (item.call_id or "", item.namespace or "")
            reply.begin_call(ToolCall(item.name or "", arguments, *names, is_freeform=_CALLS[item.type]))
        else:
            reply.is_opaque = True
    reply.is_commentary = False
