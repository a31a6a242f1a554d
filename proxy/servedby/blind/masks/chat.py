"""The mask for Chat Completions."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from servedby.blind.documents import MODEL
from servedby.blind.masks.base import Mask, new_call_id
from servedby.dialects.base import Json
from servedby.dialects.reply import Reply
from servedby.dialects.sse import encode_event, json_event

# Any other reason is some provider's own word for `stop`.
_FINISH_REASONS = {
    "length": "length",
    "max_tokens": "length",
    "content_filter": "content_filter",
    "refusal": "content_filter",
}

MOST_CHOICES = 128  # The API's own limit on `n`.


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None
    input: str | None = None  # What a custom tool has for arguments.


class _Call(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    custom: _Function | None = None


class _KeptText(msgspec.Struct):
    type: str | None = None
    text: str | None = None


class _KeptTurn(msgspec.Struct):
    content: str | list[_KeptText] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text or "" for part in self.content if part.type == "text")
        return self.content or ""


class _KeptChoice(msgspec.Struct):
    index: int | None = None
    message: _KeptTurn | None = None
    delta: _KeptTurn | None = None
    finish_reason: str | None = None


class _KeptCompletion(msgspec.Struct):
    choices: list[_KeptChoice] | None = None


_decode = msgspec.json.Decoder(_KeptCompletion).decode


class _Progress:
    """What one choice of a stream has sent so far."""

    def __init__(self) -> None:
        self.has_begun = False
        self.calls = 0
        self._open: dict[int | None, tuple[str | None, int]] = {}

    def piece_of(self, call: _Call) -> Json:
        """Some servers give every call the same index, or none, so a new id also starts a new call."""
        known = self._open.get(call.index)
        if known and (not call.id or call.id == known[0]):
            kind, payload = _payload(call)
            return {"index": known[1], kind: payload}

        self._open[call.index] = (call.id, self.calls)
        self.calls += 1
        return {"index": self.calls - 1, **_new_call(call)}


class ChatMask(Mask):
    def __init__(self, request: Json, reply: Reply) -> None:
        super().__init__(request, reply)
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)

    def reply(self, data: bytes) -> Json:
        choices = [_whole_choice(index, choice) for index, choice in enumerate(_choices(data))]
        if not choices:
            raise ValueError("no choices")
        return self._envelope("chat.completion", choices=choices, usage=self._usage())

    def events(self, data: bytes) -> Iterator[bytes]:
        for choice in _choices(data):
            index, message = choice.index or 0, choice.delta or _KeptTurn()
            progress = self._progress[index]
            if not progress.has_begun:
                progress.has_begun = True
                yield self._delta(index, {"role": "assistant", "content": ""})

            calls = [progress.piece_of(call) for call in message.tool_calls or []]
            fields = {"content": message.text, "refusal": message.refusal, "tool_calls": calls}
            if delta := {name: value for name, value in fields.items() if value}:
                yield self._delta(index, delta)

            if choice.finish_reason:
                self.is_whole = True
                yield self._delta(index, {}, _finish_reason(choice, has_calls=progress.calls > 0))

    def ending(self) -> Iterator[bytes]:
        # Providers differ in where they put the usage, and in whether they wait to be asked for it.
        options = self._request.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            yield self._chunk(choices=[], usage=self._usage())
        yield encode_event(b"[DONE]")

    def error_event(self, error_body: bytes) -> bytes:
        return encode_event(error_body)

    def _delta(self, index: int, delta: Json, finish_reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: object) -> bytes:
        return json_event(self._envelope("chat.completion.chunk", **fields))

    def _envelope(self, kind: str, **fields: object) -> Json:
        head = {"id": f"chatcmpl-{self._id}", "object": kind, "created": self._created, "model": MODEL}
        return head | fields

    def _usage(self) -> Json:
        read, written = self._tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _choices(data: bytes) -> list[_KeptChoice]:
    return (_decode(data).choices or [])[:MOST_CHOICES]


def _whole_choice(index: int, choice: _KeptChoice) -> Json:
    said = choice.message or _KeptTurn()
    message: Json = {"role": "assistant", "content": said.text, "refusal": said.refusal or None}
    if said.tool_calls:
        message |= {"content": said.text or None, "tool_calls": [_new_call(call) for call in said.tool_calls]}

    reason = _finish_reason(choice, has_calls=bool(said.tool_calls))
    return {"index": index, "message": message, "finish_reason": reason}


def _finish_reason(choice: _KeptChoice, *, has_calls: bool) -> str:
    return _FINISH_REASONS.get(choice.finish_reason or "", "tool_calls" if has_calls else "stop")


def _new_call(call: _Call) -> Json:
    kind, payload = _payload(call)
    return {"id": new_call_id(), "type": kind, kind: payload}


def _payload(call: _Call) -> tuple[str, Json]:
    tool = call.custom or call.function or _Function()
    name = {"name": tool.name} if tool.name else {}
    if call.custom:
        return "custom", name | {"input": tool.input or ""}
    return "function", name | {"arguments": tool.arguments or ""}
