"""OpenAI's Chat Completions, as OpenAI and the many servers that copy it speak it."""

from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw

from servedby.dialects.base import (
    MALFORMED,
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
from servedby.dialects.content import CLIENT_TOOLS, SYSTEM_ROLES, Prompt, dig, fallbacks_of
from servedby.dialects.decoding import ABSENT, fields_of, is_set, text_or_none
from servedby.dialects.failures import NO_MESSAGE, openai_error_body, read_error
from servedby.dialects.usage import read_usage

# With any of these, the server searches, shortens the prompt, or bills for text that it did not send.
_SERVER_SIDE = (
    "web_search_options",
    "search_parameters",
    "enable_search",
    "plugins",
    "preset",
    "transforms",
    "prediction",
)


class _Part(msgspec.Struct, gc=False):
    type: str | None = None
    text: str | None = None


class _Message(msgspec.Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    # Only the size of these matters, so they stay undecoded.
    reasoning_content: Raw = ABSENT
    reasoning: Raw = ABSENT
    tool_calls: Raw = ABSENT


class _Choice(msgspec.Struct, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None  # As in the older /completions.
    finish_reason: str | None = None
    error: Raw = ABSENT


class _Completion(msgspec.Struct, gc=False):
    """A chunk, or a whole completion."""

    id: Raw = ABSENT
    model: Raw = ABSENT
    system_fingerprint: Raw = ABSENT
    choices: list[_Choice] | None = None
    service_tier: Raw = ABSENT
    usage: Raw = ABSENT
    x_groq: Raw = ABSENT
    error: Raw = ABSENT


_decode = msgspec.json.Decoder(_Completion, strict=False).decode
_NO_CHOICE = _Choice()
_SILENCE = _Message()


class Chat(Dialect):
    api = Api.CHAT
    title = "Chat Completions"
    batch_format = "chat_completions"
    path = "/chat/completions"
    # The older endpoints report their usage and errors in the same way.
    routes = MappingProxyType({path: api, "/completions": "completions", "/embeddings": "embeddings"})
    optional_fields = ("stream_options", "max_completion_tokens", "max_tokens")
    older_names = MappingProxyType({"max_completion_tokens": "max_tokens"})
    declares_reasoning = False

    def body(self, settings: RequestSettings, prompt: str) -> Json:
        messages = [{"role": "user", "content": prompt}]
        if settings.system_prompt:
            messages.insert(0, {"role": "system", "content": settings.system_prompt})

        body: Json = {"model": settings.model, "messages": messages, "stream": settings.stream}
        if is_chosen(settings.reasoning_effort):
            body["reasoning_effort"] = settings.reasoning_effort
        if settings.stream:
            body["stream_options"] = {"include_usage": True}
        if is_chosen(settings.service_tier):
            body["service_tier"] = settings.service_tier
        if settings.output_limit and "max_tokens" not in settings.body:  # OpenAI refuses the two together.
            body["max_completion_tokens"] = settings.output_limit
        return body

    def read_event(self, data: bytes) -> Update:
        try:
            return _read(_decode(data), whole=False)
        except UNREADABLE:
            return not_json(data)

    def read_reply(self, data: bytes) -> Update:
        try:
            return _read(_decode(data), whole=True)
        except UNREADABLE:
            return MALFORMED

    def prompt(self, request: Json) -> Prompt:
        effort = request.get("reasoning_effort") or dig(request, "reasoning", "effort")
        budget = dig(request, "reasoning", "max_tokens") or dig(request, "thinking", "budget_tokens")
        tools = request.get("tools") or request.get("functions") or []
        # A reply here does not show what a tool on the server has added.
        has_server_tools = any(tool.get("type") not in CLIENT_TOOLS for tool in tools)
        is_managed = any(request.get(field) not in (None, False, []) for field in _SERVER_SIDE)
        return Prompt(
            parts=[request.get("messages")],
            has_system=dig(request, "messages", 0, "role") in SYSTEM_ROLES,
            tools=tools,
            output_format=request.get("response_format"),
            is_whole=not (has_server_tools or is_managed or (request.get("n") or 1) > 1),
            effort=effort or budget or dig(request, "thinking", "type"),
            tier=request.get("service_tier"),
            fallbacks=fallbacks_of(request),
        )

    def followed(self, request: Json, text: str, least_limit: int) -> Json | None:
        turns, choice = request["messages"], request.get("tool_choice") or request.get("function_call")
        if (
            turns[-1]["role"] != "user"
            or any(tool["type"] not in ("function", "custom") for tool in request.get("tools") or ())
            or choice not in (None, "auto", "none")
            or dig(request, "response_format", "type") == "json_schema"
            or "audio" in (request.get("modalities") or ())
        ):
            return None

        body = request | raised_limits(request, least_limit, "max_tokens", "max_completion_tokens")
        if body.get("store"):
            body["store"] = False
            body.pop("metadata", None)  # OpenAI takes it only for a stored completion.
        return body | {"messages": [*turns, {"role": "user", "content": text}]}

    def output(self, documents: list[Json]) -> list[Any]:
        choices = (choice for document in documents for choice in document.get("choices") or ())
        return [choice.get("delta") or choice.get("message") for choice in choices]

    def error_body(self, status: int, code: str, message: str) -> bytes:
        return openai_error_body(status, code, message)


def _read(completion: _Completion, *, whole: bool) -> Update:
    choice = completion.choices[0] if completion.choices else _NO_CHOICE
    message = (choice.message or choice.delta if whole else choice.delta or choice.message) or _SILENCE

    # This runs for every event, and most have neither field.
    error = None
    if completion.error or choice.error:
        error = read_error(completion.error) or read_error(choice.error)

    content = message.content or choice.text or ""
    if not isinstance(content, str):
        content = "".join(part.text or "" for part in content if part.type == "text")

    if message.refusal:
        finish: Finish | None = Finish.REFUSAL
    else:
        finish = read_finish(choice.finish_reason)

    other_output = len(message.refusal or "")
    if message.reasoning_content or message.reasoning:  # Some servers send the same under both names.
        other_output += _size(message.reasoning_content) or _size(message.reasoning)
    if message.tool_calls:
        other_output += _size(message.tool_calls)

    usage = completion.usage
    if completion.x_groq and not is_set(usage):  # Groq's streams carry it in a field of their own.
        usage = fields_of(completion.x_groq).get("usage", ABSENT)

    return Update(
        text=content,
        other_output=other_output,
        usage=read_usage(usage),
        usage_fields=tuple(fields_of(usage)),
        service_tier=text_or_none(completion.service_tier),
        model=text_or_none(completion.model),
        system_fingerprint=text_or_none(completion.system_fingerprint),
        reply_id=text_or_none(completion.id),
        finish=finish,
        end=whole,
        no_answer=whole and not completion.choices,
        error=error or (NO_MESSAGE if choice.finish_reason == "error" else None),
    )


def _size(value: Raw) -> int:
    """The length of a JSON value without its quotes or brackets."""
    return max(len(value) - 2, 0) if is_set(value) else 0
