"""OpenAI's Chat Completions, as OpenAI and the many servers that copy it speak it."""

import msgspec
from msgspec import Raw

from servedby.dialects.base import (
    MALFORMED,
    UNREADABLE,
    Api,
    Finish,
    Json,
    RequestSettings,
    Update,
    is_chosen,
    not_json,
)
from servedby.dialects.decoding import ABSENT, is_set, text_or_none
from servedby.dialects.failures import NO_MESSAGE, openai_error_body, read_error
from servedby.dialects.usage import read_usage

_FINISHES = {
    "stop": Finish.STOP,
    "length": Finish.LENGTH,
    "content_filter": Finish.REFUSAL,
    # Relays pass on the reason of the server behind them.
    "end_turn": Finish.STOP,
    "eos": Finish.STOP,
    "completed": Finish.STOP,
    "max_tokens": Finish.LENGTH,
    "refusal": Finish.REFUSAL,
}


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
    text: Raw = ABSENT  # The older /completions, which is only ever observed.
    finish_reason: str | None = None
    error: Raw = ABSENT


class _Completion(msgspec.Struct, gc=False):
    """A chunk, or a whole completion."""

    id: Raw = ABSENT
    model: Raw = ABSENT
    system_fingerprint: Raw = ABSENT
    choices: list[_Choice] | None = None
    usage: Raw = ABSENT
    error: Raw = ABSENT


_decode = msgspec.json.Decoder(_Completion, strict=False).decode
_NO_CHOICE = _Choice()
_SILENCE = _Message()


class Chat:
    api = Api.CHAT
    path = "/chat/completions"
    key_headers: tuple[str, ...] = ("Authorization",)

    def headers(self, settings: RequestSettings) -> dict[str, str]:
        return {}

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

    def error_body(self, status: int, code: str, message: str) -> bytes:
        return openai_error_body(status, code, message)


def _read(completion: _Completion, *, whole: bool) -> Update:
    choice = completion.choices[0] if completion.choices else _NO_CHOICE
    message = (choice.message if whole else choice.delta) or _SILENCE

    # This runs for every event, and most have neither field.
    error = None
    if completion.error or choice.error:
        error = read_error(completion.error) or read_error(choice.error)

    content = message.content or ""
    if not isinstance(content, str):
        content = "".join(part.text or "" for part in content if part.type == "text")

    if message.refusal:
        finish: Finish | None = Finish.REFUSAL
    else:
        finish = _FINISHES.get(choice.finish_reason, Finish.OTHER) if choice.finish_reason else None

    other_output = len(message.refusal or "")
    if message.reasoning_content or message.reasoning:  # Some servers send the same under both names.
        other_output += _size(message.reasoning_content) or _size(message.reasoning)
    if message.tool_calls or choice.text:
        other_output += _size(message.tool_calls) + _size(choice.text)

    return Update(
        text=content,
        other_output=other_output,
        usage=read_usage(completion.usage),
        model=text_or_none(completion.model),
        system_fingerprint=text_or_none(completion.system_fingerprint),
        reply_id=text_or_none(completion.id),
        finish=finish,
        end=whole,
        error=error or (NO_MESSAGE if choice.finish_reason == "error" else None),
    )


def _size(value: Raw) -> int:
    """The length of a JSON value without its quotes or brackets."""
    return max(len(value) - 2, 0) if is_set(value) else 0
