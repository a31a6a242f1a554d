"""The simulated provider's replies, as each API puts them on the wire."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from servedby.dialects.base import Api, Json
from servedby.dialects.sse import encode_event, json_event, typed_event
from servedby.simulator.billing import Bill
from servedby.simulator.output import Call, Output, pieces
from servedby.simulator.switches import Host

# The prefix of each host's ids, where it is not the API's own, and the length of what follows.
_IDS = {Host.VENDOR: ("", 24), Host.CLOUD: ("cloud_", 32), Host.RELAY: ("gen-", 20)}


@dataclass
class Writer(ABC):
    """One reply. A stream is ``start``, ``think``, ``open_answer``, ``say``, ``call_tools`` and ``end``."""

    serial: int
    host: Host
    model: str
    system_fingerprint: str
    service_tier: str | None
    reply: Output
    usage: Bill | None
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
    def call_tools(self) -> Iterator[bytes]: ...

    @abstractmethod
    def end(self) -> bytes: ...

    @abstractmethod
    def fail(self, message: str) -> bytes: ...

    @abstractmethod
    def _counts(self, usage: Bill) -> Json: ...

    @property
    def _index(self) -> int:
        """Of the text, among the reply's items or blocks."""
        return int(self.reply.has_thought)

    @property
    def _calls(self) -> list[tuple[int, Call]]:
        """Each with its place among the reply's items or blocks."""
        return list(enumerate(self.reply.calls, self._index + bool(self.reply.text)))

    def _call_id(self, prefix: str, index: int) -> str:
        return f"{prefix}_{self.serial:022}{index:02}"

    def _thinking(self) -> Json:
        return {"type": "thinking", "thinking": self.reply.reasoning, "signature": self.reply.seal}

    def _usage(self) -> Json | None:
        if self.usage is None:
            return None
        cost = {} if self.usage.cost is None else {"cost": self.usage.cost}
        return self._counts(self.usage) | cost | ({"is_byok": False} if self.host is Host.RELAY else {})

    def _id(self, usual_prefix: str) -> str:
        prefix, length = _IDS[self.host]
        return f"{prefix or usual_prefix}{self.serial:0{length}}"

    def _tier(self, field: str = "service_tier") -> Json:
        return {field: self.service_tier} if self.service_tier else {}


class ChatWriter(Writer):
    def whole(self) -> Json:
        message = {"role": "assistant", "content": None, self._field: self.reply.delivered_text}
        extras = {
            "reasoning_content": self.reply.reasoning,
            "thinking_blocks": self._thinking_blocks(),
            "tool_calls": [self._call(index, call, call.arguments) for index, call in self._calls],
        }
        present = {name: value for name, value in extras.items() if value}
        choice = {"index": 0, "message": message | present, "finish_reason": self._finish}
        return self._head("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def start(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def think(self, piece: str) -> bytes:
        return self._delta({"reasoning_content": piece})

    def open_answer(self) -> bytes:
        blocks = self._thinking_blocks()
        return self._delta({"thinking_blocks": blocks}) if blocks else b""

    def say(self, piece: str) -> bytes:
        return self._delta({self._field: piece})

    def call_tools(self) -> Iterator[bytes]:
        for number, (index, call) in enumerate(self._calls):
            yield self._delta({"tool_calls": [{"index": number} | self._call(index, call, "")]})
            for piece in pieces(call.arguments):
                yield self._delta({"tool_calls": [{"index": number, "function": {"arguments": piece}}]})

    def end(self) -> bytes:
        usage = self._chunk(choices=[], usage=self._usage()) if self.usage else b""
        return self._delta({}, self._finish) + usage + encode_event(b"[DONE]")

    def fail(self, message: str) -> bytes:
        return json_event({"error": {"message": message, "type": "server_error"}})

    @property
    def _field(self) -> str:
        return "refusal" if self.reply.is_refusal else "content"

    @property
    def _finish(self) -> str:
        return "length" if self.reply.is_at_limit else "tool_calls" if self.reply.calls else "stop"

    def _thinking_blocks(self) -> list[Json]:
        return [self._thinking()] if self.reply.is_claude else []

    def _call(self, index: int, call: Call, arguments: str) -> Json:
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._call_id("call", index), "type": "function", "function": function}

    def _head(self, kind: str) -> Json:
        head = {"id": self._id("chatcmpl-"), "object": kind, "created": self.created}
        return head | self._tier() | {"model": self.model, "system_fingerprint": self.system_fingerprint}

    def _chunk(self, **fields: object) -> bytes:
        return json_event(self._head("chat.completion.chunk") | fields)

    def _delta(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _counts(self, usage: Bill) -> Json:
        return {
            "prompt_tokens": usage.input,
            "prompt_tokens_details": _cache_details(usage),
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


class ResponsesWriter(Writer):
    _sequence_number = -1

    def whole(self) -> Json:
        output = [
            *([self._thought()] if self.reply.has_thought else []),
            *([self._message()] if self.reply.text else []),
            *(self._call(index, call, call.arguments) for index, call in self._calls),
        ]
        ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        response = self._response("completed", output) | {"usage": self._usage()}
        return response | ending if self.reply.is_at_limit else response

    def start(self) -> bytes:
        events = self._event("created", response=self._response("in_progress", []))
        if self.reply.has_thought:
            item = {"type": "reasoning", "id": f"rs_{self.serial}", "summary": []}
            events += self._event("output_item.added", output_index=0, item=item)
        return events

    def think(self, piece: str) -> bytes:
        place = {"item_id": f"rs_{self.serial}", "output_index": 0, "summary_index": 0}
        return self._event("reasoning_summary_text.delta", **place, delta=piece)

    def open_answer(self) -> bytes:
        events = self._done(0, self._thought()) if self.reply.has_thought else b""
        if self.reply.text:
            item = self._message() | {"status": "in_progress", "content": []}
            events += self._event("output_item.added", output_index=self._index, item=item)
            events += self._event("content_part.added", **self._place, part=self._part(""))
        return events

    def say(self, piece: str) -> bytes:
        if self.reply.is_refusal:
            return self._event("refusal.delta", **self._place, delta=piece)
        return self._event("output_text.delta", **self._place, delta=piece, logprobs=[])

    def call_tools(self) -> Iterator[bytes]:
        if self.reply.text:
            yield self._done(self._index, self._message())
        for index, call in self._calls:
            item = self._call(index, call, "") | {"status": "in_progress"}
            yield self._event("output_item.added", output_index=index, item=item)
            kind = "custom_tool_call_input" if call.is_free_text else "function_call_arguments"
            for piece in pieces(call.arguments):
                yield self._event(f"{kind}.delta", item_id=item["id"], output_index=index, delta=piece)
            yield self._done(index, self._call(index, call, call.arguments))

    def end(self) -> bytes:
        return self._event("incomplete" if self.reply.is_at_limit else "completed", response=self.whole())

    def fail(self, message: str) -> bytes:
        return typed_event("error", code="server_error", message=message, param=None, sequence_number=0)

    @property
    def _place(self) -> Json:
        return {"item_id": f"msg_{self.serial}", "output_index": self._index, "content_index": 0}

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence_number += 1
        return typed_event(f"response.{kind}", sequence_number=self._sequence_number, **fields)

    def _done(self, index: int, item: Json) -> bytes:
        return self._event("output_item.done", output_index=index, item=item)

    def _response(self, status: str, output: list[Json]) -> Json:
        head = {"id": self._id("resp_"), "object": "response", "created_at": self.created}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        state = {"model": self.model, "status": status, "output": output, "error": None}
        return head | tools | self._tier() | state

    def _thought(self) -> Json:
        summary = [{"type": "summary_text", "text": self.reply.reasoning}] if self.reply.reasoning else []
        item = {"type": "reasoning", "id": f"rs_{self.serial}", "summary": summary}
        return item | {"encrypted_content": self.reply.seal or None}

    def _message(self) -> Json:
        head = {"type": "message", "id": f"msg_{self.serial}", "role": "assistant", "status": "completed"}
        return head | {"content": [self._part(self.reply.delivered_text)]}

    def _part(self, text: str) -> Json:
        if self.reply.is_refusal:
            return {"type": "refusal", "refusal": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _call(self, index: int, call: Call, arguments: str) -> Json:
        kind, holder = ("custom_tool_call", "input") if call.is_free_text else ("function_call", "arguments")
        ids = {"id": self._call_id("fc", index), "call_id": self._call_id("call", index)}
        namespace = {"namespace": call.namespace} if call.namespace else {}
        return ids | namespace | {"type": kind, "status": "completed", "name": call.name, holder: arguments}

    def _counts(self, usage: Bill) -> Json:
        return {
            "input_tokens": usage.input,
            "input_tokens_details": _cache_details(usage),
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.input + usage.output,
        }


class MessagesWriter(Writer):
    def whole(self) -> Json:
        content = [
            *([self._thinking()] if self.reply.has_thought else []),
            *([{"type": "text", "text": self.reply.delivered_text}] if self.reply.text else []),
            *(self._call(index, call, call.parsed) for index, call in self._calls),
        ]
        return self._head() | self._stop() | {"content": content, "usage": self._usage()}

    def start(self) -> bytes:
        usage = self._usage()
        if usage:
            usage |= {"output_tokens": 1, "output_tokens_details": {"thinking_tokens": 0}}
        events = typed_event("message_start", message=self._head() | {"content": [], "usage": usage})
        if self.reply.has_thought:
            events += self._open(0, {"type": "thinking", "thinking": "", "signature": ""})
        return events

    def think(self, piece: str) -> bytes:
        return self._delta(0, "thinking_delta", thinking=piece)

    def open_answer(self) -> bytes:
        events = self._delta(0, "signature_delta", signature=self.reply.seal) if self.reply.seal else b""
        if self.reply.has_thought:
            events += typed_event("content_block_stop", index=0)
        return events + self._open(self._index, {"type": "text", "text": ""}) if self.reply.text else events

    def say(self, piece: str) -> bytes:
        return self._delta(self._index, "text_delta", text=piece)

    def call_tools(self) -> Iterator[bytes]:
        if self.reply.text:
            yield typed_event("content_block_stop", index=self._index)
        for index, call in self._calls:
            yield self._open(index, self._call(index, call, {}))
            for piece in pieces(call.arguments):
                yield self._delta(index, "input_json_delta", partial_json=piece)
            yield typed_event("content_block_stop", index=index)

    def end(self) -> bytes:
        return typed_event("message_delta", delta=self._stop(), usage=self._usage()) + typed_event(
            "message_stop"
        )

    def fail(self, message: str) -> bytes:
        return typed_event("error", error={"type": "overloaded_error", "message": message})

    def _head(self) -> Json:
        return {"id": self._id("msg_"), "type": "message", "role": "assistant", "model": self.model}

    def _open(self, index: int, block: Json) -> bytes:
        return typed_event("content_block_start", index=index, content_block=block)

    def _delta(self, index: int, kind: str, **fields: str) -> bytes:
        return typed_event("content_block_delta", index=index, delta={"type": kind, **fields})

    def _call(self, index: int, call: Call, arguments: object) -> Json:
        return {
            "type": "tool_use",
            "id": self._call_id("toolu", index),
            "name": call.name,
            "input": arguments,
        }

    def _stop(self) -> Json:
        reply = self.reply
        reasons = {"refusal": reply.is_refusal, "max_tokens": reply.is_at_limit, "tool_use": reply.calls}
        return {"stop_reason": next(filter(reasons.get, reasons), "end_turn"), "stop_sequence": None}

    def _counts(self, usage: Bill) -> Json:
        return self._tier() | {
            "input_tokens": usage.new_input,
            "cache_creation_input_tokens": usage.cache_write,
            "cache_read_input_tokens": usage.cache_read,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


class GeminiWriter(Writer):
    """A call whose arguments are not JSON is left out, and named as the reason to end."""

    def whole(self) -> Json:
        thoughts = [{"text": self.reply.reasoning, "thought": True}] if self.reply.reasoning else []
        texts = [{"text": self.reply.delivered_text}] if self.reply.text else []
        return self._last([*thoughts, *self._sealed([*texts, *self._call_parts()])])

    def start(self) -> bytes:
        return b""

    def think(self, piece: str) -> bytes:
        return json_event(self._chunk([{"text": piece, "thought": True}]))

    def say(self, piece: str) -> bytes:
        return json_event(self._chunk([{"text": piece}]))

    def call_tools(self) -> Iterator[bytes]:
        return iter(())  # They come whole, in the last event.

    def end(self) -> bytes:
        return json_event(self._last(self._sealed(self._call_parts())))

    def fail(self, message: str) -> bytes:
        error = {"code": 503, "message": message, "status": "UNAVAILABLE"}
        return json_event({"error": error})

    def _call_parts(self) -> list[Json]:
        calls = [{"name": call.name, "args": call.parsed} for call in self.reply.calls]
        return [{"functionCall": call} for call in calls if isinstance(call["args"], dict)]

    def _sealed(self, parts: list[Json]) -> list[Json]:
        *others, last = parts or [{"text": ""}]
        return [*others, last | {"thoughtSignature": self.reply.seal} if self.reply.seal else last]

    def _chunk(self, parts: list[Json], **ending: str) -> Json:
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **ending}
        return {"candidates": [candidate], "modelVersion": self.model, "responseId": self._id("")}

    def _last(self, parts: list[Json]) -> Json:
        reasons = {
            "SAFETY": self.reply.is_refusal,
            "MAX_TOKENS": self.reply.is_at_limit,
            "MALFORMED_FUNCTION_CALL": len(self._call_parts()) < len(self.reply.calls),
        }
        chunk = self._chunk(parts, finishReason=next(filter(reasons.get, reasons), "STOP"))
        return chunk | ({"usageMetadata": self._usage()} if self.usage else {})

    def _counts(self, usage: Bill) -> Json:
        counts = {
            "promptTokenCount": usage.input,
            "cachedContentTokenCount": usage.cache_read,
            "candidatesTokenCount": usage.visible_output,
            "thoughtsTokenCount": usage.reasoning,
            "totalTokenCount": usage.input + usage.output,
        }
        return {field: count for field, count in counts.items() if count} | self._tier("serviceTier")


WRITERS: dict[Api, type[Writer]] = {
    Api.CHAT: ChatWriter,
    Api.RESPONSES: ResponsesWriter,
    Api.MESSAGES: MessagesWriter,
    Api.GEMINI: GeminiWriter,
}


def _cache_details(usage: Bill) -> Json:
    return {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write}
