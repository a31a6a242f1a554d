"""Google's generateContent, as the Gemini API and Vertex AI speak it."""

import functools
import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec
from msgspec import Raw

from servedby.dialects.base import (
    DISTORTING_FIELDS,
    MODELS_PATH,
    Api,
    Dialect,
    Json,
    RequestSettings,
    is_chosen,
    without,
)
from servedby.dialects.decoding import ABSENT, as_text, decoder_of, fields_of, is_set, text_of
from servedby.dialects.failures import read_error
from servedby.dialects.reply import Reply
from servedby.dialects.settings import Settings, common_settings
from servedby.dialects.tools import Tool, decode_list
from servedby.dialects.turn import Media, SealKind, ToolCall, Turn
from servedby.dialects.usage import Count, Usage

TIERS = ("flex", "standard", "priority")

# Gemini 2 takes a number of tokens in place of a level. Google's OpenAI-compatible endpoint uses these.
_THINKING_BUDGETS = {"none": 0, "minimal": 1024, "low": 1024, "medium": 8192, "high": 24576}

_ENDPOINT = re.compile(r"/models/(.+)(?::|%3[aA])(?:streamG|g)enerateContent$")
_CAPITAL = re.compile("(?=[A-Z])")
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    504: "DEADLINE_EXCEEDED",
}
_TOOL_CHOICES = {"ANY": "required", "NONE": "none"}
_OWN_FORM_FIELDS = ("candidate_count", "response_mime_type", "response_schema", "response_json_schema")
_OPENAI_NAMES = {
    "contents": "messages",
    "system_instruction": "system",
    "cached_content": "conversation",
    "tool_config": "tool_choice",
    "candidate_count": "n",
    "response_mime_type": "response_format",
}


class _Call(msgspec.Struct, rename="camel", gc=False):
    id: str | None = None
    name: str | None = None
    args: Raw = ABSENT
    will_continue: bool | None = None  # Vertex AI can stream the arguments, in a form that we don't read.


class _Part(msgspec.Struct, rename="camel", gc=False):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None
    inline_data: Raw = ABSENT


class _Content(msgspec.Struct, gc=False):
    parts: list[_Part] | None = None


class _Candidate(msgspec.Struct, rename="camel", gc=False):
    content: _Content | None = None
    finish_reason: str | None = None
    grounding_metadata: Raw = ABSENT


class _Response(msgspec.Struct, rename="camel", gc=False):
    """A chunk, or a whole reply."""

    response_id: Raw = ABSENT
    model_version: Raw = ABSENT
    candidates: list[_Candidate] | None = None
    prompt_feedback: Raw = ABSENT
    usage_metadata: Raw = ABSENT
    error: Raw = ABSENT


class _Counts(msgspec.Struct, rename="camel"):
    prompt_token_count: Count = None
    tool_use_prompt_token_count: Count = None
    cached_content_token_count: Count = None
    candidates_token_count: Count = None
    thoughts_token_count: Count = None
    service_tier: str | None = None
    traffic_type: str | None = None  # Vertex AI's name for the tier.


class _Model(msgspec.Struct):
    name: str


class _Models(msgspec.Struct):
    models: list[_Model]


class _Declaration(msgspec.Struct, gc=False):
    name: str = ""
    parameters: Raw = ABSENT
    parametersJsonSchema: Raw = ABSENT  # noqa: N815
    parameters_json_schema: Raw = ABSENT


_decode_declaration = decoder_of(_Declaration, _Declaration())
_decode_group = decoder_of(dict[str, Raw], {})
_decode_event = msgspec.json.Decoder(_Response).decode
_decode_reply = msgspec.json.Decoder(_Response | list[_Response]).decode
_decode_counts = decoder_of(_Counts, _Counts())


class Gemini(Dialect):
    api = Api.GEMINI
    title = "Gemini"
    batch_format = "gemini"
    path = ":generateContent"
    routes = MappingProxyType({})  # The model's name is part of the path.
    turns_field = "contents"
    turns_type = list[Raw] | dict[str, Raw]
    system_fields = ("systemInstruction", "system_instruction")
    setting_fields = ("generationConfig", "generation_config", "toolConfig", "tool_config", "serviceTier")
    has_blind_tests = False

    key_headers = ("x-goog-api-key",)
    sdk_header = "x-goog-api-client"
    limit_fields = ("maxOutputTokens", "max_output_tokens")
    optional_fields = ("maxOutputTokens",)

    def url(self, base: str, settings: RequestSettings) -> str:
        model = quote(self.model_name(settings.model))
        if settings.stream:
            return self._with_query(base, f"{MODELS_PATH}/{model}:streamGenerateContent", "alt=sse")
        return self._with_query(base, f"{MODELS_PATH}/{model}:generateContent")

    def models_url(self, base: str) -> str:
        return self._with_query(base, MODELS_PATH, "pageSize=1000")

    def read_models(self, data: bytes) -> list[str]:
        models = msgspec.json.decode(data, type=_Models).models
        return [self.model_name(model.name) for model in models]

    def route(self, path: str) -> str | None:
        return self.api if path.endswith("enerateContent") and self.model_in_path(path) else None

    def model_in_path(self, path: str) -> str:
        match = _ENDPOINT.match(path, max(path.find(MODELS_PATH + "/"), 0))
        return unquote(match[1]) if match else ""

    def model_name(self, written: str) -> str:
        return written.removeprefix("models/")  # Google's own lists have it.

    def extra_fields(self, body: Mapping[str, object]) -> Mapping[str, str]:
        """The API takes each name in camel case or in snake case."""
        fields = map(str, (*body, *self.options(body)))
        names = {_snake_name(field): field for field in fields}
        return {_OPENAI_NAMES.get(name, name): field for name, field in names.items()}

    def options(self, body: Mapping[str, object]) -> Json:
        config = body.get("generationConfig") or body.get("generation_config")
        return config if isinstance(config, dict) else {}

    def with_options(self, body: Json, options: Json) -> Json:
        return _with_config(body, self.options(body) | options)

    def sends_tier(self, tier: str) -> bool:
        return tier in TIERS

    def body(self, settings: RequestSettings, prompt: str) -> Json:
        body: Json = {"contents": [{"role": "user", "parts": [{"text": prompt}]}]}
        if settings.system_prompt:
            body["systemInstruction"] = {"parts": [{"text": settings.system_prompt}]}
        if settings.service_tier in TIERS:
            body["serviceTier"] = settings.service_tier

        config: Json = {}
        if settings.output_limit:
            config["maxOutputTokens"] = settings.output_limit
        if (effort := settings.reasoning_effort) and is_chosen(effort):
            is_budget = effort == "none" or ("gemini-2" in settings.model and effort in _THINKING_BUDGETS)
            config["thinkingConfig"] = (
                {"thinkingBudget": _THINKING_BUDGETS[effort]}
                if is_budget
                else {"thinkingLevel": effort.upper()}
            )
        return body | {"generationConfig": config} if config else body

    def read_event(self, data: bytes, reply: Reply) -> None:
        chunk = _decode_event(data)
        # Until the last chunk, the counts may be too high.
        _read(chunk, reply, has_counts=not chunk.candidates or bool(chunk.candidates[0].finish_reason))

    def read_whole(self, data: bytes, reply: Reply) -> None:
        """Without ``alt=sse``, a stream comes as one array of its chunks."""
        document = _decode_reply(data)
        chunks = document if isinstance(document, list) else [document]
        for chunk in chunks:
            _read(chunk, reply, has_counts=chunk is chunks[-1])
        reply.lacks_answer = reply.finish is None and not any(chunk.candidates for chunk in chunks)

    def read_turn(self, turn: Any) -> Turn:
        read = Turn.by(turn.get("role"))
        for part in _as_list(turn.get("parts")):
            _read_part(_snake_case(part), read)
        return read

    def read_system(self, system: Any) -> Turn:
        return self.read_turn({"role": "system", "parts": system["parts"]})

    def read_settings(self, fields: Json) -> Settings:
        fields = _snake_case(fields)
        config = _snake_case(fields.get("generation_config"))
        thinking = _snake_case(config.get("thinking_config"))
        calling = _snake_case(_snake_case(fields.get("tool_config")).get("function_calling_config"))
        schema = config.get("response_json_schema") or config.get("response_schema")
        is_json = config.get("response_mime_type") == "application/json"
        return common_settings(
            fields,
            output_limit=config.get("max_output_tokens"),
            effort=thinking.get("thinking_level"),
            thinking_budget=thinking.get("thinking_budget"),
            tool_choice=_TOOL_CHOICES.get(str(calling.get("mode") or "").upper(), "auto"),
            output_format=schema or (config["response_mime_type"] if is_json else None),
            output_schema=schema,
            is_strict=bool(schema and is_json),
            has_stop=bool(config.get("stop_sequences")),
            wants_media=any(each.upper() != "TEXT" for each in config.get("response_modalities") or ()),
            choices=config.get("candidate_count") or 1,
        )

    def read_tools(self, field: Raw) -> Iterator[Tool]:
        """Each entry is a group of functions, or one of Google's own tools under its name."""
        for group in decode_list(field) or [field]:
            for name, given in _decode_group(group).items():
                if _snake_name(name) == "function_declarations":
                    for raw in decode_list(given):
                        tool = _decode_declaration(raw)
                        schemas = (tool.parametersJsonSchema, tool.parameters_json_schema, tool.parameters)
                        yield Tool(tool.name, raw, next(filter(is_set, schemas), ABSENT))
                elif bytes(given) != b"null":
                    yield Tool(name, given, type=name, is_builtin=True, is_run_by_server=True)

    def new_turn(self, text: str, role: str = "user") -> Json:
        return {"role": role, "parts": [{"text": text}]}

    def with_text(self, turn: Json, text: str) -> Json:
        return turn | {"parts": [*_as_list(turn["parts"]), {"text": text}]}

    def with_text_in_result(self, turn: Json, text: str) -> Json | None:
        """A result is an object. The text goes at the end of its last text, or in a field of its own."""
        parts = list(_as_list(turn["parts"]))
        fields = ((index, name) for index, part in enumerate(parts) for name in part if part[name])
        *_, (last, name) = (each for each in fields if _snake_name(each[1]) == "function_response")

        result = parts[last][name].get("response") or {}
        field = next((key for key in reversed(result) if isinstance(result[key], str)), "_")
        extended = result | {field: result.get(field, "") + text}
        parts[last] = parts[last] | {name: parts[last][name] | {"response": extended}}
        return turn | {"parts": parts}

    def with_tool_choice(self, body: Json, choice: str) -> Json:
        config = {"functionCallingConfig": {"mode": choice.upper()}}
        return without(body, "tool_config") | {"toolConfig": config}

    def without_distortions(self, body: Json) -> Json:
        left_out = (*DISTORTING_FIELDS, *_OWN_FORM_FIELDS)
        config = self.options(body)
        return _with_config(
            body, without(config, *(name for name in config if _snake_name(name) in left_out))
        )

    def error_body(self, status: int, code: str, message: str) -> bytes:
        name = _STATUSES.get(status, "UNAVAILABLE" if status >= 500 else _STATUSES[400])
        details = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": code}]
        error = {"code": status, "message": message, "status": name, "details": details}
        return msgspec.json.encode({"error": error})

    def _with_query(self, base: str, path: str, query: str = "") -> str:
        parts = urlsplit(base)
        given = [each for each in parts.query.split("&") if not each.startswith("alt=")]
        root = parts._replace(
            path=_ENDPOINT.sub("", parts.path), query="&".join(filter(None, (*given, query)))
        )
        return self._below(root.geturl(), path)


@functools.lru_cache(maxsize=256)
def _snake_name(field: str) -> str:
    return _CAPITAL.sub("_", field).lower()


def _snake_case(fields: Json | None) -> Json:
    return {_snake_name(field): value for field, value in (fields or {}).items() if value is not None}


def _with_config(body: Json, config: Json) -> Json:
    return body | {"generation_config" if "generation_config" in body else "generationConfig": config}


def _as_list(value: Any) -> list[Any]:
    """The API takes a single object in place of a list."""
    return value if isinstance(value, list) else [value] if value else []


def _read_part(part: Json, turn: Turn) -> None:
    """Read one part of a request's turn."""
    is_thought, seal = part.get("thought"), part.get("thought_signature")
    turn.add_reasoning(
        part.get("text") if is_thought else "", seal, SealKind.THOUGHT_SIGNATURE if seal else None
    )

    if call := part.get("function_call"):
        turn.add_call(call["name"], call.get("args"), call.get("id"))
    elif result := part.get("function_response"):
        turn.add_result(as_text(result.get("response")))
        for inner in _as_list(result.get("parts")):
            _read_part(_snake_case(inner), turn)
    elif file := _snake_case(part.get("inline_data") or part.get("file_data")):
        kind = as_text(file.get("mime_type")).partition("/")[0]
        kind = kind if kind in ("image", "audio", "video") else "document"
        turn.media.append(Media(kind, as_text(file.get("data")), as_text(file.get("file_uri"))))
    elif not part.keys() <= {"text", "thought", "thought_signature"}:
        turn.add_other(part)
    elif not is_thought:
        turn.add_text(part.get("text"))


def _read(chunk: _Response, reply: Reply, *, has_counts: bool) -> None:
    reply.note_names(chunk.response_id, chunk.model_version)
    reply.note_error(read_error(chunk.error))
    _read_usage(chunk.usage_metadata, reply, has_counts=has_counts)
    if "blockReason" in fields_of(chunk.prompt_feedback):
        reply.note_finish("refusal")
    if not chunk.candidates:
        return

    candidate = chunk.candidates[0]
    reply.note_finish(candidate.finish_reason)
    reply.is_opaque |= is_set(candidate.grounding_metadata)
    for part in (candidate.content.parts if candidate.content else None) or ():
        if (call := part.function_call) and call.name and not call.will_continue:
            reply.begin_call(ToolCall(call.name or "", text_of(call.args), call.id or ""))
        elif part.text:
            (reply.add_thinking if part.thought else reply.add_text)(part.text)
        elif part.text is None and not part.thought:
            reply.is_opaque = True
            reply.other_size += len(part.inline_data)
        if part.thought_signature:
            reply.seal_thinking(SealKind.THOUGHT_SIGNATURE, part.thought_signature)


def _read_usage(field: Raw, reply: Reply, *, has_counts: bool) -> None:
    """Thoughts are counted beside the answer, and what a server-side tool read beside the prompt."""
    counts = _decode_counts(field)
    if counts.prompt_token_count is None:
        return

    usage = Usage(
        counts.prompt_token_count + (counts.tool_use_prompt_token_count or 0),
        (counts.candidates_token_count or 0) + (counts.thoughts_token_count or 0),
        counts.thoughts_token_count or 0,  # A count of zero is left out.
        counts.cached_content_token_count,
    )
    reply.note_usage(usage if has_counts else None, tuple(fields_of(field)))
    reply.service_tier = counts.service_tier or counts.traffic_type or reply.service_tier
