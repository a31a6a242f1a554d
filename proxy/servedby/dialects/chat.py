"""OpenAI's Chat Completions, as OpenAI and the many servers that copy it speak it."""

import re
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from servedby.dialects.base import Api, Dialect, Json, RequestSettings, is_chosen, without
from servedby.dialects.decoding import ABSENT, decoder_of, dig, fields_of, is_set, text_of, text_or_none
from servedby.dialects.failures import NO_MESSAGE, openai_error_body, read_error
from servedby.dialects.reply import Reply
from servedby.dialects.settings import Settings, common_settings, output_form
from servedby.dialects.tools import Tool, decode_list, read_tools, tools_field_of
from servedby.dialects.turn import Role, SealKind, ToolCall, Turn
from servedby.dialects.usage import read_usage

_OPENAI_MODEL = re.compile(r"gpt-(?!oss)|codex|(?:^|[/.\]-])o\d", re.IGNORECASE)


class _Part(msgspec.Struct, gc=False):
    type: str | None = None
    text: str | None = None
    thinking: Raw = ABSENT  # Mistral's, which is a list of parts.


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Raw = ABSENT
    input: Raw = ABSENT  # Of a custom tool.


class _Signed(msgspec.Struct, gc=False):
    """The places where Google's endpoint and the gateways before it put a thought signature."""

    thought_signature: str | None = None
    google: "_Signed | None" = None


class _Call(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    custom: _Function | None = None
    extra_content: Raw = ABSENT
    provider_specific_fields: Raw = ABSENT


class _Detail(msgspec.Struct, gc=False):
    """One of LiteLLM's `thinking_blocks`, or of OpenRouter's `reasoning_details`."""

    type: str | None = None
    format: str | None = None
    thinking: str | None = None
    text: str | None = None
    summary: str | None = None
    signature: str | None = None
    data: str | None = None

    @property
    def words(self) -> str:
        return self.thinking or self.text or self.summary or ""

    @property
    def seal_kind(self) -> SealKind | None:
        vendor = (self.format or "").partition("-")[0]
        is_anthropic = vendor == "anthropic" or self.type in ("thinking", "redacted_thinking")
        if vendor == "google":
            return SealKind.THOUGHT_SIGNATURE
        if self.data:
            return SealKind.REDACTED if is_anthropic else SealKind.ENCRYPTED
        # Snowflake streams Claude's reasoning as details that have no place for a signature.
        return SealKind.SIGNATURE if self.type == "thinking" or self.signature else None


class _Message(msgspec.Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    # Servers differ over the forms of these, so each is decoded by itself.
    reasoning_content: Raw = ABSENT
    reasoning: Raw = ABSENT
    thinking_blocks: Raw = ABSENT
    reasoning_details: Raw = ABSENT
    extra_content: Raw = ABSENT
    tool_calls: Raw = ABSENT
    function_call: Raw = ABSENT
    # Media, and the traces of a tool that the server ran.
    audio: Raw = ABSENT
    images: Raw = ABSENT
    annotations: Raw = ABSENT
    executed_tools: Raw = ABSENT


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
    provider: Raw = ABSENT
    choices: list[_Choice] | None = None
    service_tier: Raw = ABSENT
    usage: Raw = ABSENT
    x_groq: Raw = ABSENT
    error: Raw = ABSENT


_decode = msgspec.json.Decoder(_Completion, strict=False).decode
_NO_CHOICE = _Choice()
_NO_FUNCTION = _Function()
_decode_parts = decoder_of(list[_Part], [])
_decode_calls = decoder_of(list[_Call], [])
_decode_function = decoder_of(_Function, _NO_FUNCTION)
_decode_details = decoder_of(list[_Detail], [])
_decode_audio = decoder_of(dict[str, Raw], {})
_decode_signed = decoder_of(_Signed, _Signed())


class Chat(Dialect):
    api = Api.CHAT
    title = "Chat Completions"
    batch_format = "chat_completions"
    path = "/chat/completions"
    # The older endpoints report their usage and errors in the same way.
    routes = MappingProxyType({path: api, "/completions": "completions", "/embeddings": "embeddings"})
    optional_fields = ("stream_options", "max_completion_tokens", "max_tokens")
    limit_fields = ("max_tokens", "max_completion_tokens")
    system_role = "system"
    declares_reasoning = False
    tool_fields = ("tools", "functions")
    setting_fields = (
        *("max_tokens", "max_completion_tokens", "n", "response_format", "modalities"),
        *("reasoning_effort", "reasoning", "thinking"),
    )

    def limit_fields_for(self, model: str) -> tuple[str, ...]:
        """OpenAI's models refuse the older name. Others, such as DeepSeek's, may ignore the newer."""
        return self.limit_fields[::-1] if _OPENAI_MODEL.search(model) else self.limit_fields

    def limit_fields_in(self, body: Json, model: str) -> tuple[str, ...]:
        """DeepSeek ignores `max_completion_tokens`, so it gets `max_tokens` whatever the app has used."""
        used = super().limit_fields_in(body, model)
        return tuple(dict.fromkeys((*used, "max_tokens"))) if "deepseek" in model.lower() else used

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
        # OpenAI refuses the two names together.
        if settings.output_limit and settings.body.keys().isdisjoint(self.limit_fields):
            body[self.limit_fields_for(settings.model)[0]] = settings.output_limit
        return body

    def read_event(self, data: bytes, reply: Reply) -> None:
        chunk = _decode(data)
        choice = chunk.choices[0] if chunk.choices else _NO_CHOICE
        # Every chunk repeats the names, so they are read only at the two ends of a stream.
        is_end = reply.model is None or choice.finish_reason or choice is _NO_CHOICE
        if is_end or len(chunk.usage) > len("null") or chunk.x_groq or chunk.error or choice.error:
            _read_facts(chunk, choice, reply)
        _read_output(choice, choice.delta or choice.message, reply)

    def read_whole(self, data: bytes, reply: Reply) -> None:
        completion = _decode(data)
        choice = completion.choices[0] if completion.choices else _NO_CHOICE
        _read_facts(completion, choice, reply)
        _read_output(choice, choice.message or choice.delta, reply)
        reply.lacks_answer = choice is _NO_CHOICE

    def read_turn(self, turn: Any) -> Turn:
        read = Turn.by(turn.get("role"))
        read.note_cache_mark(turn)
        if read.role is Role.TOOL:
            read.add_result(turn.get("content"))
        else:
            read.add_content(turn.get("content"))
        read.add_text(turn.get("refusal"))

        for call in turn.get("tool_calls") or ():
            function = call.get("function") or call["custom"]
            arguments = function.get("arguments", function.get("input"))
            read.add_call(function["name"], arguments, call.get("id"), is_freeform="input" in function)
            signature = dig(call, "extra_content", "google", "thought_signature")
            read.add_reasoning("", signature, SealKind.THOUGHT_SIGNATURE)
        if name := dig(turn, "function_call", "name"):
            read.add_call(name, turn["function_call"].get("arguments"))

        given = turn.get("thinking_blocks") or turn.get("reasoning_details") or []
        details = msgspec.convert(given, list[_Detail])
        if not any(detail.words for detail in details):
            read.add_reasoning(turn.get("reasoning_content") or turn.get("reasoning"))
        for detail in details:
            read.add_reasoning(detail.words, detail.signature or detail.data, detail.seal_kind)

        read.declares_tools = bool(turn.get("tools"))
        read.other_parts += filter(None, (turn.get("tools"), turn.get("audio")))
        return read

    def read_settings(self, fields: Json) -> Settings:
        effort = fields.get("reasoning_effort") or dig(fields, "reasoning", "effort")
        return common_settings(
            fields,
            output_limit=fields.get("max_completion_tokens") or fields.get("max_tokens"),
            effort=effort or dig(fields, "thinking", "type"),
            thinking_budget=dig(fields, "reasoning", "max_tokens")
            or dig(fields, "thinking", "budget_tokens"),
            wants_media=any(each != "text" for each in fields.get("modalities") or ()),
            choices=fields.get("n") or 1,
            **output_form(fields.get("response_format")),
        )

    def read_tools(self, field: Raw) -> Iterable[Tool]:
        return read_tools(decode_list(field))

    def tools_in_turn(self, turn: Raw) -> Iterable[Tool]:
        return self.read_tools(tools_field_of(turn))

    def with_tool_choice(self, body: Json, choice: str) -> Json:
        return body | {"function_call" if body.get("function_call") else "tool_choice": choice}

    def without_distortions(self, body: Json) -> Json:
        body = super().without_distortions(body)
        # OpenAI takes `metadata` only for a stored completion.
        return without(body, "metadata") | {"store": False} if body.get("store") else body

    def error_body(self, status: int, code: str, message: str) -> bytes:
        return openai_error_body(status, code, message)


def _read_facts(completion: _Completion, choice: _Choice, reply: Reply) -> None:
    reply.note_names(completion.id, completion.model)
    reply.system_fingerprint = text_or_none(completion.system_fingerprint) or reply.system_fingerprint
    reply.host = reply.host or text_or_none(completion.provider)
    reply.service_tier = text_or_none(completion.service_tier) or reply.service_tier

    usage = completion.usage
    if completion.x_groq and not is_set(usage):  # Groq's streams carry it in a field of their own.
        usage = fields_of(completion.x_groq).get("usage", ABSENT)
    reply.note_usage(read_usage(usage), tuple(fields_of(usage)))

    reply.note_finish(choice.finish_reason)
    if completion.error or choice.error:
        reply.note_error(read_error(completion.error) or read_error(choice.error))
    if choice.finish_reason == "error":
        reply.note_error(NO_MESSAGE)


def _read_output(choice: _Choice, message: _Message | None, reply: Reply) -> None:
    content = (message and message.content) or choice.text
    if isinstance(content, list):
        _read_parts(content, reply)
    elif content:
        reply.add_text(content)
    if message is None:
        return

    if message.reasoning_content or message.reasoning or message.thinking_blocks or message.reasoning_details:
        _read_reasoning(message, reply)
    if message.extra_content:
        _read_thought_signature(message.extra_content, reply)
    if message.refusal:
        reply.add_refusal(message.refusal)

    if message.tool_calls and is_set(message.tool_calls):
        for call in _decode_calls(message.tool_calls):
            _read_call(call, reply)
    elif message.function_call and is_set(message.function_call):
        _read_call(_Call(function=_decode_function(message.function_call)), reply)

    if message.audio or message.images or message.annotations or message.executed_tools:
        audio = _decode_audio(message.audio).values()  # Some servers always send it, with empty fields.
        reply.is_opaque |= any(
            map(is_set, (*audio, message.images, message.annotations, message.executed_tools))
        )


def _read_parts(parts: list[_Part], reply: Reply) -> None:
    for part in parts:
        if part.type == "thinking":
            inner = "".join(each.text or "" for each in _decode_parts(part.thinking))
            reply.add_thinking(inner or text_or_none(part.thinking) or "")
        elif part.type != "text":
            reply.is_opaque = True
        elif part.text:
            reply.add_text(part.text)


def _read_reasoning(message: _Message, reply: Reply) -> None:
    """Gateways send the same words under several names, of which only the blocks have seals."""
    blocks = message.thinking_blocks if is_set(message.thinking_blocks) else message.reasoning_details
    details = _decode_details(blocks) if is_set(blocks) else []
    words = text_or_none(message.reasoning_content) or text_or_none(message.reasoning)
    if words and not any(detail.words for detail in details):
        reply.add_thinking(words)

    for detail in details:
        seal = detail.signature or detail.data
        if kind := detail.seal_kind:
            reply.seal_thinking(kind, seal, detail.words)
        elif detail.words:
            reply.add_thinking(detail.words)


def _read_thought_signature(field: Raw, reply: Reply) -> None:
    signed = _decode_signed(field)
    if seal := (signed.google or signed).thought_signature:
        reply.seal_thinking(SealKind.THOUGHT_SIGNATURE, seal)


def _read_call(call: _Call, reply: Reply) -> None:
    function = call.function or call.custom or _NO_FUNCTION
    arguments = text_of(function.arguments or function.input)

    if call.id or function.name:
        known = reply.open_call(call.index) if reply.is_stream else None
        # Some servers give every call one index, or none. Others repeat the name in each chunk.
        has_other_id = bool(known and known.id and call.id and call.id != known.id)
        if known is None or (function.name and known.name and (has_other_id or _is_next(call, known))):
            head = ToolCall(function.name or "", "", call.id or "", is_freeform=call.custom is not None)
            reply.begin_call(head, call.index)
        elif function.name and not known.name:
            reply.amend_call(replace(known, name=function.name), call.index)
        _read_thought_signature(call.extra_content or call.provider_specific_fields, reply)

    if arguments:
        reply.add_arguments(arguments, call.index)


def _is_next(call: _Call, known: ToolCall) -> bool:
    """Whether a named chunk starts another call, where the ids do not say."""
    function = call.function or call.custom or _NO_FUNCTION
    return function.name != known.name or (call.index is None and not call.id)
