"""The mask for Messages."""

from collections.abc import Iterator
from typing import Any

import msgspec

from servedby.blind.documents import MODEL
from servedby.blind.masks.base import Gaps, Mask, new_call_id
from servedby.dialects.base import Json
from servedby.dialects.reply import Reply
from servedby.dialects.sse import typed_event

# Any other reason is some provider's own word for `end_turn`.
_STOP_REASONS = {reason: reason for reason in ("max_tokens", "stop_sequence", "tool_use", "refusal")}
_STOP_REASONS["model_context_window_exceeded"] = "max_tokens"


class _KeptBlock(msgspec.Struct):
    """A content block, or a delta of a block or of the message."""

    type: str | None = None
    text: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _KeptMessage(_KeptBlock, kw_only=True):
    content: list[_KeptBlock]


class _KeptMessagesEvent(msgspec.Struct):
    type: str | None = None
    index: int = 0
    content_block: _KeptBlock | None = None
    delta: _KeptBlock | None = None


_decode_message = msgspec.json.Decoder(_KeptMessage).decode
_decode_event = msgspec.json.Decoder(_KeptMessagesEvent).decode


class MessagesMask(Mask):
    def __init__(self, request: Json, reply: Reply) -> None:
        super().__init__(request, reply)
        self._gaps = Gaps()

    def reply(self, data: bytes) -> Json:
        message = _decode_message(data)
        content = list(filter(None, map(_block, message.content)))
        return self._message() | _stop(message) | {"content": content}

    def events(self, data: bytes) -> Iterator[bytes]:
        event = _decode_event(data)
        delta, index = event.delta or _KeptBlock(), self._gaps.position(event.index)

        match event.type:
            case "message_start":
                yield typed_event(event.type, message=self._message())
            case "message_delta" if delta.stop_reason:
                self.is_whole = True
                yield typed_event(event.type, delta=_stop(delta), usage=self._usage())
            case "content_block_start":
                if block := _block(event.content_block or _KeptBlock()):
                    yield typed_event(event.type, index=index, content_block=block)
                else:
                    self._gaps.leave_out(event.index)
            case "content_block_delta" if index is not None and (piece := _piece(delta)):
                yield typed_event(event.type, index=index, delta=piece)
            case "content_block_stop" if index is not None:
                yield typed_event(event.type, index=index)

    def ending(self) -> Iterator[bytes]:
        yield typed_event("message_stop")

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        read, written = self._tokens
        return {"input_tokens": read, "output_tokens": written}


def _block(block: _KeptBlock) -> Json | None:
    if block.type == "text":
        return {"type": "text", "text": block.text or ""}
    if block.type == "tool_use":
        return {"type": "tool_use", "id": new_call_id(), "name": block.name, "input": block.input or {}}
    return None


def _piece(delta: _KeptBlock) -> Json | None:
    if delta.type == "text_delta":
        return {"type": delta.type, "text": delta.text or ""}
    if delta.type == "input_json_delta":
        return {"type": delta.type, "partial_json": delta.partial_json or ""}
    return None


def _stop(ending: _KeptBlock) -> Json:
    reason = _STOP_REASONS.get(ending.stop_reason or "", "end_turn")
    sequence = ending.stop_sequence if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": sequence}
