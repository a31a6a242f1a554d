"""Google's generateContent, as the Gemini API and Vertex AI speak it."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from servedby.dialects.base import (
    MALFORMED,
    MODELS_PATH,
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
from servedby.dialects.content import Prompt, dig
from servedby.dialects.decoding import ABSENT, fields_of, text_or_none
from servedby.dialects.failures import read_error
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
_OPENAI_NAMES = {
    "contents": "messages",
    "system_instruction": "system",
    "cached_content": "conversation",
    "tool_config": "tool_choice",
    "candidate_count": "n",
    "response_mime_type": "response_format",
}


class _Part(msgspec.Struct, rename="camel", gc=False):
    text: str | None = None
    thought: bool | None = None
    function_call: Raw = ABSENT
    inline_data: Raw = ABSENT


class _Content(msgspec.Struct, gc=False):
    parts: list[_Part] | None = None


class _Candidate(msgspec.Struct, rename="camel", gc=False):
    content: _Content | None = None
    finish_reason: str | None = None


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


_decode_event = msgspec.json.Decoder(_Response).decode
_decode_reply = msgspec.json.Decoder(_Response | list[_Response]).decode
_decode_counts = msgspec.json.Decoder(_Counts, strict=False).decode


class Gemini(Dialect):
    api = Api.GEMINI
    title = "Gemini"
    batch_format = "gemini"
    path = ":generateContent"
    routes = MappingProxyType({})  # The model's name is part of the path.
    turns_field = "contents"
    has_blind_tests = False

    key_headers = ("x-goog-api-key",)
    sdk_header = "x-goog-api-client"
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

    def read_event(self, data: bytes) -> Update:
        try:
            chunk = _decode_event(data)
        except UNREADABLE:
            return not_json(data)

        update = _read([chunk])
        if chunk.candidates and update.finish is None:
            return replace(update, usage=None)  # Until the last chunk, the counts may be too high.
        return update

    def read_reply(self, data: bytes) -> Update:
        """Without ``alt=sse``, a stream comes as one array of its chunks."""
        try:
            reply = _decode_reply(data)
        except UNREADABLE:
            return MALFORMED

        chunks = reply if isinstance(reply, list) else [reply]
        update = _read(chunks or [_Response()])
        has_answer = update.finish is not None or any(chunk.candidates for chunk in chunks)
        return replace(update, end=True, no_answer=not has_answer)

    def prompt(self, request: Json) -> Prompt:
        request = _snake_case(request)
        config = _snake_case(request.get("generation_config"))
        thinking = _snake_case(config.get("thinking_config"))
        tools = [_snake_case(tool) for tool in _as_list(request.get("tools"))]
        turns = [request.get("system_instruction"), *_as_list(request.get("contents"))]
        return Prompt(
            parts=[_blocks(turn) for turn in turns],
            has_system=bool(turns[0]),
            tools=[each for tool in tools for each in tool.get("function_declarations") or ()],
            output_format=config.get("response_json_schema") or config.get("response_schema"),
            is_whole=not request.get("cached_content")
            and config.get("candidate_count", 1) == 1
            and all(tool.keys() <= {"function_declarations"} for tool in tools),
            effort=thinking.get("thinking_level") or thinking.get("thinking_budget"),
            tier=request.get("service_tier"),
        )

    def followed(self, request: Json, text: str, least_limit: int) -> Json | None:
        fields, turns = _snake_case(request), _as_list(request["contents"])
        config = _snake_case(fields.get("generation_config"))
        calling = _snake_case(_snake_case(fields.get("tool_config")).get("function_calling_config"))
        if (
            turns[-1].get("role", "user") != "user"
            or any("function_response" in _snake_case(part) for part in _as_list(turns[-1]["parts"]))
            or str(calling.get("mode")).upper() == "ANY"
            or self.prompt(request).output_format
            or any(each.upper() != "TEXT" for each in config.get("response_modalities") or ())
        ):
            return None

        body: Json = request | {"contents": [*turns, {"role": "user", "parts": [{"text": text}]}]}
        for name in {"generationConfig", "generation_config"} & body.keys():
            given = body[name] or {}
            body[name] = given | raised_limits(given, least_limit, "maxOutputTokens", "max_output_tokens")
        return body

    def output(self, documents: list[Json]) -> list[Any]:
        return [_blocks(dig(document, "candidates", 0, "content")) for document in documents]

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


def _snake_name(field: str) -> str:
    return _CAPITAL.sub("_", field).lower()


def _snake_case(fields: Json | None) -> Json:
    return {_snake_name(field): value for field, value in (fields or {}).items() if value is not None}


def _as_list(value: Any) -> list[Any]:
    """The API takes a single object in place of a list."""
    return value if isinstance(value, list) else [value] if value else []


def _blocks(turn: Json | None) -> list[Json]:
    """A turn's parts as Anthropic would spell them."""
    blocks = []
    for part in map(_snake_case, _as_list(dig(turn, "parts"))):
        if call := part.get("function_call") or part.get("function_response"):
            arguments = call.get("args") or call.get("response")
            block = {"name": call.get("name"), "input": arguments, "images": call.get("parts")}
        elif "text" in part:
            block = {"type": "thinking" if part.get("thought") else "text", "text": part["text"]}
        else:
            block = {"type": "other"}
        blocks.append(block | {"thought_signature": part.get("thought_signature")})
    return blocks


def _read(chunks: list[_Response]) -> Update:
    candidates = [chunk.candidates[0] for chunk in chunks if chunk.candidates]
    parts = [part for each in candidates if each.content for part in each.content.parts or ()]
    last = chunks[-1]

    finish = read_finish(candidates[-1].finish_reason) if candidates else None
    if "blockReason" in fields_of(last.prompt_feedback):
        finish = Finish.REFUSAL

    return replace(
        _read_usage(last.usage_metadata),
        text="".join(part.text or "" for part in parts if not part.thought),
        other_output=sum(
            len(part.text or "") if part.thought else len(part.function_call) + len(part.inline_data)
            for part in parts
        ),
        model=text_or_none(last.model_version),
        reply_id=text_or_none(last.response_id),
        finish=finish,
        error=read_error(last.error),
    )


def _read_usage(field: Raw) -> Update:
    """Thoughts are counted beside the answer, and what a server-side tool read beside the prompt."""
    try:
        counts = _decode_counts(field) if field else _Counts()
    except UNREADABLE:
        counts = _Counts()
    if counts.prompt_token_count is None:
        return Update()

    return Update(
        usage=Usage(
            counts.prompt_token_count + (counts.tool_use_prompt_token_count or 0),
            (counts.candidates_token_count or 0) + (counts.thoughts_token_count or 0),
            counts.thoughts_token_count or 0,  # A count of zero is left out.
            counts.cached_content_token_count,
        ),
        usage_fields=tuple(fields_of(field)),
        service_tier=counts.service_tier or counts.traffic_type,
    )
