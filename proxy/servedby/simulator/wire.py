"""The simulated provider's replies, as each dialect puts them on the wire."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from servedby.dialects.base import Api, Json
from servedby.dialects.sse import encode_event, json_event, typed_event
from servedby.dialects.usage import Usage
from servedby.simulator.switches import Host

# The prefix of each host's ids, where it is not the dialect's own, and the length of what follows.
_IDS = {Host.VENDOR: ("", 24), Host.CLOUD: ("cloud_", 32), Host.RELAY: ("gen-", 20)}


@dataclass
class Writer(ABC):
    """One reply. A stream is ``start``, ``think``, ``open_answer``, any number of ``say``, and ``end``."""

    serial: int
    host: Host
    model: str
    system_fingerprint: str
    service_tier: str | None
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

    @abstractmethod
    def _counts(self, usage: Usage) -> Json: ...

    @property
    def _index(self) -> int:
        """Of the answer, among the reply's items or blocks."""
        return 1 if self.reasoning else 0

    def _usage(self) -> Json | None:
        if self.usage is None:
            return None
        return self._counts(self.usage) | ({"cost": 0} if self.host is Host.RELAY else {})

    def _id(self, usual_prefix: str) -> str:
        prefix, length = _IDS[self.host]
        return f"{prefix or usual_prefix}{self.serial:0{length}}"

    def _tier(self, field: str = "service_tier") -> Json:
        return {field: self.service_tier} if self.service_tier else {}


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
        return json_event({"error": {"message": message, "type": "server_error"}})

    @property
    def _field(self) -> str:
        return "refusal" if self.refused else "content"

    def _head(self, kind: str) -> Json:
        head = {"id": self._id("chatcmpl-"), "object": kind, "created": self.created}
        return head | self._tier() | {"model": self.model, "system_fingerprint": self.system_fingerprint}

    def _chunk(self, **fields: object) -> bytes:
        return json_event(self._head("chat.completion.chunk") | fields)

    def _delta(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _counts(self, usage: Usage) -> Json:
        return {
            "prompt_tokens": usage.input_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens": usage.output_tokens,
            "total_tokens": _total(usage),
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


class ResponsesWriter(Writer):
    _sequence_number = -1

    def whole(self) -> Json:
        output = [*self._thoughts(self.reasoning), self._message(self.text)]
        return self._response("completed", output) | {"usage": self._usage()}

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
        return typed_event("error", code="server_error", message=message, param=None, sequence_number=0)

    @property
    def _place(self) -> Json:
        return {"item_id": f"msg_{self.serial}", "output_index": self._index, "content_index": 0}

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence_number += 1
        return typed_event(f"response.{kind}", sequence_number=self._sequence_number, **fields)

    def _response(self, status: str, output: list[Json]) -> Json:
        head = {"id": self._id("resp_"), "object": "response", "created_at": self.created}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        state = {"model": self.model, "status": status, "output": output, "error": None}
        return head | tools | self._tier() | state

    def _thoughts(self, text: str) -> list[Json]:
        summary = [{"type": "summary_text", "text": text}]
        item: Json = {"type": "reasoning", "id": f"rs_{self.serial}", "summary": summary}
        return [item] if self.reasoning else []

    def _message(self, text: str) -> Json:
        head = {"type": "message", "id": f"msg_{self.serial}", "role": "assistant", "status": "completed"}
        return head | {"content": [self._part(text)]}

    def _part(self, text: str) -> Json:
        if self.refused:
            return {"type": "refusal", "refusal": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _counts(self, usage: Usage) -> Json:
        return {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": _total(usage),
        }


class MessagesWriter(Writer):
    def whole(self) -> Json:
        content = [*self._thoughts(self.reasoning), {"type": "text", "text": self.text}]
        return self._head() | self._stop() | {"content": content, "usage": self._usage()}

    def start(self) -> bytes:
        usage = self._usage()
        if usage:
            usage |= {"output_tokens": 1, "output_tokens_details": {"thinking_tokens": 0}}
        events = typed_event("message_start", message=self._head() | {"content": [], "usage": usage})
        for block in self._thoughts(""):
            events += typed_event("content_block_start", index=0, content_block=block)
        return events

    def think(self, piece: str) -> bytes:
        delta = {"type": "thinking_delta", "thinking": piece}
        return typed_event("content_block_delta", index=0, delta=delta)

    def open_answer(self) -> bytes:
        stop = typed_event("content_block_stop", index=0) if self.reasoning else b""
        block = {"type": "text", "text": ""}
        return stop + typed_event("content_block_start", index=self._index, content_block=block)

    def say(self, piece: str) -> bytes:
        delta = {"type": "text_delta", "text": piece}
        return typed_event("content_block_delta", index=self._index, delta=delta)

    def end(self) -> bytes:
        return (
            typed_event("content_block_stop", index=self._index)
            + typed_event("message_delta", delta=self._stop(), usage=self._usage())
            + typed_event("message_stop")
        )

    def fail(self, message: str) -> bytes:
        return typed_event("error", error={"type": "overloaded_error", "message": message})

    def _head(self) -> Json:
        return {"id": self._id("msg_"), "type": "message", "role": "assistant", "model": self.model}

    def _stop(self) -> Json:
        return {"stop_reason": "refusal" if self.refused else "end_turn", "stop_sequence": None}

    def _thoughts(self, text: str) -> list[Json]:
        return [{"type": "thinking", "thinking": text, "signature": "simulated"}] if self.reasoning else []

    def _counts(self, usage: Usage) -> Json:
        return self._tier() | {
            "input_tokens": (usage.input_tokens or 0) - (usage.cached_tokens or 0),
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


class GeminiWriter(Writer):
    def whole(self) -> Json:
        thoughts = [{"text": self.reasoning, "thought": True}] if self.reasoning else []
        return self._last([*thoughts, {"text": self.text}])

    def start(self) -> bytes:
        return b""

    def think(self, piece: str) -> bytes:
        return json_event(self._chunk([{"text": piece, "thought": True}]))

    def say(self, piece: str) -> bytes:
        return json_event(self._chunk([{"text": piece}]))

    def end(self) -> bytes:
        return json_event(self._last([{"text": ""}]))

    def fail(self, message: str) -> bytes:
        error = {"code": 503, "message": message, "status": "UNAVAILABLE"}
        return json_event({"error": error})

    def _chunk(self, parts: list[Json], **ending: str) -> Json:
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **ending}
        return {"candidates": [candidate], "modelVersion": self.model, "responseId": self._id("")}

    def _last(self, parts: list[Json]) -> Json:
        chunk = self._chunk(parts, finishReason="SAFETY" if self.refused else "STOP")
        return chunk | ({"usageMetadata": self._usage()} if self.usage else {})

    def _counts(self, usage: Usage) -> Json:
        counts = {
            "promptTokenCount": usage.input_tokens,
            "cachedContentTokenCount": usage.cached_tokens,
            "candidatesTokenCount": (usage.output_tokens or 0) - (usage.reasoning_tokens or 0),
            "thoughtsTokenCount": usage.reasoning_tokens,
            "totalTokenCount": _total(usage),
        }
        return {field: count for field, count in counts.items() if count} | self._tier("serviceTier")


WRITERS: dict[Api, type[Writer]] = {
    Api.CHAT: ChatWriter,
    Api.RESPONSES: ResponsesWriter,
    Api.MESSAGES: MessagesWriter,
    Api.GEMINI: GeminiWriter,
}


def _total(usage: Usage) -> int:
    return (usage.input_tokens or 0) + (usage.output_tokens or 0)
