"""The mask for Responses."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from servedby.blind.documents import MODEL
from servedby.blind.masks.base import Gaps, Mask, new_call_id
from servedby.dialects.base import Json
from servedby.dialects.reply import Reply
from servedby.dialects.sse import typed_event

# The calls that a client runs itself, each with the field that holds what it is called with.
_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
_PARTS = {"output_text": "text", "refusal": "refusal"}

# The events that carry text, each with the field that holds it.
_TEXT_EVENTS = {
    f"response.{subject}.{stage}": field if stage == "done" else "delta"
    for subject, field in (
        *_PARTS.items(),
        ("function_call_arguments", "arguments"),
        ("custom_tool_call_input", "input"),
    )
    for stage in ("delta", "done")
}

# Taken from the request, because a provider's echo holds its own defaults.
_ECHOED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}


class _KeptPart(msgspec.Struct):
    type: str = ""
    text: str | None = None
    refusal: str | None = None


class _KeptItem(msgspec.Struct):
    type: str = ""
    content: list[_KeptPart] | str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None  # Not text in some of the items that are left out.
    input: Any = None

    @property
    def is_kept(self) -> bool:
        return self.type == "message" or self.type in _CALLS


class _KeptIncompleteDetails(msgspec.Struct):
    reason: str | None = None


class _KeptResponse(msgspec.Struct):
    status: str | None = None
    output: list[_KeptItem] | None = None
    incomplete_details: _KeptIncompleteDetails | None = None


class _KeptEvent(msgspec.Struct):
    type: str = ""
    output_index: int = 0
    content_index: int = 0
    response: _KeptResponse | None = None
    item: _KeptItem | None = None
    part: _KeptPart | None = None
    delta: Any = None
    text: Any = None
    refusal: Any = None
    arguments: Any = None
    input: Any = None


_decode_response = msgspec.json.Decoder(_KeptResponse).decode
_decode_event = msgspec.json.Decoder(_KeptEvent).decode


class ResponsesMask(Mask):
    def __init__(self, request: Json, reply: Reply) -> None:
        super().__init__(request, reply)
        self._gaps = Gaps()
        self._call_ids: defaultdict[int, str] = defaultdict(new_call_id)
        self._sequence = itertools.count()

    def reply(self, data: bytes) -> Json:
        response = _decode_response(data)
        if response.output is None:
            raise ValueError("no output")
        return self._response(response, "incomplete" if response.status == "incomplete" else "completed")

    def events(self, data: bytes) -> Iterator[bytes]:
        event = _decode_event(data)
        if event.item and not event.item.is_kept:
            self._gaps.leave_out(event.output_index)

        if event.type == "response.created":
            for kind in (event.type, "response.in_progress"):
                yield self._event(kind, response=self._response(_KeptResponse(), "in_progress"))
        elif event.type in ("response.completed", "response.incomplete"):
            self.is_whole = True
            status = event.type.removeprefix("response.")
            yield self._event(event.type, response=self._response(event.response or _KeptResponse(), status))
        elif (position := self._gaps.position(event.output_index)) is not None and (
            fields := self._about_item(event, position)
        ):
            yield self._event(event.type, output_index=position, **fields)

    def error_event(self, error_body: bytes) -> bytes:
        """The API documents the error's fields at the top, and the SDK raises only for an `error` object."""
        error = msgspec.json.decode(error_body)["error"]
        return self._event("error", code=error["code"], message=error["message"], param=None, error=error)

    def _about_item(self, event: _KeptEvent, position: int) -> Json | None:
        if event.item and event.type in ("response.output_item.added", "response.output_item.done"):
            status = "completed" if event.type.endswith(".done") else "in_progress"
            return {"item": self._item(event.item, position, status)}

        place: Json = {"item_id": self._item_id(position)}
        if event.part and event.type in ("response.content_part.added", "response.content_part.done"):
            part = _part(event.part)
            return part and place | {"content_index": event.content_index, "part": part}

        if field := _TEXT_EVENTS.get(event.type):
            subject = event.type.split(".")[1]
            if subject in _PARTS:
                place["content_index"] = event.content_index
            if subject == "output_text":
                place["logprobs"] = []
            return place | {field: _text(event, field)}
        return None

    def _item(self, item: _KeptItem, position: int, status: str) -> Json:
        head = {"id": self._item_id(position), "type": item.type, "status": status}
        if field := _CALLS.get(item.type):
            call = {"call_id": self._call_ids[position], "name": item.name, field: _text(item, field)}
            return head | call | ({"namespace": item.namespace} if item.namespace else {})

        parts = (
            [_KeptPart("output_text", item.content)] if isinstance(item.content, str) else item.content or []
        )
        return head | {"role": "assistant", "content": list(filter(None, map(_part, parts)))}

    def _item_id(self, position: int) -> str:
        return f"item_{self._id}{position}"

    def _response(self, response: _KeptResponse, status: str) -> Json:
        kept = [item for item in response.output or [] if item.is_kept]
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": MODEL,
            "status": status,
            "error": None,
            "incomplete_details": _why_incomplete(response) if status == "incomplete" else None,
            "output": [self._item(item, position, status) for position, item in enumerate(kept)],
            "usage": None if status == "in_progress" else self._usage(),
            **{field: self._request.get(field, default) for field, default in _ECHOED.items()},
        }

    def _usage(self) -> Json:
        read, written = self._tokens
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        }

    def _event(self, kind: str, **fields: object) -> bytes:
        return typed_event(kind, sequence_number=next(self._sequence), **fields)


def _part(part: _KeptPart) -> Json | None:
    if part.type == "output_text":
        return {"type": part.type, "text": part.text or "", "annotations": []}
    return {"type": part.type, "refusal": part.refusal or ""} if part.type == "refusal" else None


def _text(holder: _KeptEvent | _KeptItem, field: str) -> str:
    return msgspec.convert(getattr(holder, field) or "", str)


def _why_incomplete(response: _KeptResponse) -> Json:
    details = response.incomplete_details or _KeptIncompleteDetails()
    return {"reason": "content_filter" if details.reason == "content_filter" else "max_output_tokens"}
