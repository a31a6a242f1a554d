"""The simulated provider's replies, as each dialect puts them on the wire."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import msgspec

from servedby.dialects.base import Api, Json
from servedby.dialects.sse import encode_event
from servedby.dialects.usage import Usage


@dataclass
class Writer(ABC):
    """One reply. A stream is ``start``, ``think``, ``open_answer``, any number of ``say``, and ``end``."""

    serial: int
    model: str
    system_fingerprint: str
    text: str
    reasoning: str
    usage: Usage | None
    refused: bool
    created: int = field(default_factory=lambda: int(time.time()))

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def start(self) -> bytes: ...

    @abstractmethod
    def think(self, piece: str) -> bytes: ...

    def open_answer(self) -> bytes:
        return b""

    @abstractmethod
    def say(self, piece: str) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes: ...

    @abstractmethod
    def fail(self, message: str) -> bytes: ...


class ChatWriter(Writer):
    def whole(self) -> Json:
        message = {"role": "assistant", "content": None, self._field: self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return self._head("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def start(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def think(self, piece: str) -> bytes:
        return self._delta({"reasoning_content": piece})

    def say(self, piece: str) -> bytes:
        return self._delta({self._field: piece})

    def end(self) -> bytes:
        usage = self._chunk(choices=[], usage=self._usage()) if self.usage else b""
        return self._delta({}, "stop") + usage + encode_event(b"[DONE]")

    def fail(self, message: str) -> bytes:
        return encode_event(msgspec.json.encode({"error": {"message": message, "type": "server_error"}}))

    @property
    def _field(self) -> str:
        return "refusal" if self.refused else "content"

    def _head(self, kind: str) -> Json:
        head = {"id": f"chatcmpl-{self.serial}", "object": kind, "created": self.created}
        return head | {"model": self.model, "system_fingerprint": self.system_fingerprint}

    def _chunk(self, **fields: object) -> bytes:
        return encode_event(msgspec.json.encode(self._head("chat.completion.chunk") | fields))

    def _delta(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _usage(self) -> Json | None:
        if self.usage is None:
            return None
        return {
            "prompt_tokens": self.usage.input_tokens,
            "completion_tokens": self.usage.output_tokens,
            "total_tokens": _total(self.usage),
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
        }


class ResponsesWriter(Writer):
    _sequence_number = -1

    def whole(self) -> Json:
        return self._response("completed", [*self._thoughts(self.reasoning), self._message(self.text)]) | {
            "usage": self._usage()
        }

    def start(self) -> bytes:
        events = self._event("created", response=self._response("in_progress", []))
        for item in self._thoughts(""):
            events += self._event("output_item.added", output_index=0, item=item)
        return events

    def think(self, piece: str) -> bytes:
        place = {"item_id": f"rs_{self.serial}", "output_index": 0, "summary_index": 0}
        return self._event("reasoning_summary_text.delta", **place, delta=piece)

    def open_answer(self) -> bytes:
        item = self._message("") | {"status": "in_progress", "content": []}
        return self._event("output_item.added", output_index=self._index, item=item) + self._event(
            "content_part.added", **self._place, part=self._part("")
        )

    def say(self, piece: str) -> bytes:
        if self.refused:
            return self._event("refusal.delta", **self._place, delta=piece)
        return self._event("output_text.delta", **self._place, delta=piece, logprobs=[])

    def end(self) -> bytes:
        done = self._event("output_item.done", output_index=self._index, item=self._message(self.text))
        return done + self._event("completed", response=self.whole())

    def fail(self, message: str) -> bytes:
        return _typed_event("error", code="server_error", message=message, param=None, sequence_number=0)

    @property
    def _index(self) -> int:
        return 1 if self.reasoning else 0

    @property
    def _place(self) -> Json:
        return {"item_id": f"msg_{self.serial}", "output_index": self._index, "content_index": 0}

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence_number += 1
        return _typed_event(f"response.{kind}", sequence_number=self._sequence_number, **fields)

    def _response(self, status: str, output: list[Json]) -> Json:
        head = {"id": f"resp_{self.serial}", "object": "response", "created_at": self.created}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return head | tools | {"model": self.model, "status": status, "output": output, "error": None}

    def _thoughts(self, text: str) -> list[Json]:
        summary = [{"type": "summary_text", "text": text}]
        return (
            [{"type": "reasoning", "id": f"rs_{self.serial}", "summary": summary}] if self.reasoning else []
        )

    def _message(self, text: str) -> Json:
        head = {"type": "message", "id": f"msg_{self.serial}", "role": "assistant", "status": "completed"}
        return head | {"content": [self._part(text)]}

    def _part(self, text: str) -> Json:
        if self.refused:
            return {"type": "refusal", "refusal": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _usage(self) -> Json | None:
        if self.usage is None:
            return None
        return {
            "input_tokens": self.usage.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": self.usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
            "total_tokens": _total(self.usage),
        }


class MessagesWriter(Writer):
    def whole(self) -> Json:
        content = [*self._thoughts(self.reasoning), {"type": "text", "text": self.text}]
        return self._head() | self._stop() | {"content": content, "usage": self._usage()}

    def start(self) -> bytes:
        usage = self.usage and {"input_tokens": self.usage.input_tokens, "output_tokens": 1}
        events = _typed_event("message_start", message=self._head() | {"content": [], "usage": usage})
        for block in self._thoughts(""):
            events += _typed_event("content_block_start", index=0, content_block=block)
        return events

    def think(self, piece: str) -> bytes:
        return _typed_event(
            "content_block_delta", index=0, delta={"type": "thinking_delta", "thinking": piece}
        )

    def open_answer(self) -> bytes:
        stop = _typed_event("content_block_stop", index=0) if self.reasoning else b""
        block = {"type": "text", "text": ""}
        return stop + _typed_event("content_block_start", index=self._index, content_block=block)

    def say(self, piece: str) -> bytes:
        return _typed_event(
            "content_block_delta", index=self._index, delta={"type": "text_delta", "text": piece}
        )

    def end(self) -> bytes:
        return (
            _typed_event("content_block_stop", index=self._index)
            + _typed_event("message_delta", delta=self._stop(), usage=self._usage())
            + _typed_event("message_stop")
        )

    def fail(self, message: str) -> bytes:
        return _typed_event("error", error={"type": "overloaded_error", "message": message})

    @property
    def _index(self) -> int:
        return 1 if self.reasoning else 0

    def _head(self) -> Json:
        return {"id": f"msg_{self.serial}", "type": "message", "role": "assistant", "model": self.model}

    def _stop(self) -> Json:
        return {"stop_reason": "refusal" if self.refused else "end_turn", "stop_sequence": None}

    def _thoughts(self, text: str) -> list[Json]:
        return [{"type": "thinking", "thinking": text, "signature": "simulated"}] if self.reasoning else []

    def _usage(self) -> Json | None:
        if self.usage is None:
            return None
        return {
            "input_tokens": self.usage.input_tokens,
            "output_tokens": self.usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": self.usage.reasoning_tokens},
        }


WRITERS: dict[Api, type[Writer]] = {
    Api.CHAT: ChatWriter,
    Api.RESPONSES: ResponsesWriter,
    Api.MESSAGES: MessagesWriter,
}


def _typed_event(kind: str, **fields: object) -> bytes:
    return encode_event(msgspec.json.encode({"type": kind, **fields}), kind)


def _total(usage: Usage) -> int:
    return (usage.input_tokens or 0) + (usage.output_tokens or 0)
