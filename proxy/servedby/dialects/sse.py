"""Server-sent events, read incrementally, in time linear in the stream and in bounded memory."""

import codecs
import re

import msgspec

# A Responses stream repeats the whole reply in its last event, so events can be large.
MOST_EVENT_BYTES = 4 * 1024 * 1024

_DATA = re.compile(rb"\ndata: ?(.*)")
_EVENT = re.compile(_DATA.pattern + rb"((?:\n.+)*+)")  # Its first line of data, and the lines after that.


class EventTooLarge(ValueError):
    """The parser that raised this can't go on."""


class SseParser:
    """Yields each event's data. Names, ids and comments are dropped: every dialect types the data itself."""

    __slots__ = ("_after_carriage_return", "_limit", "_unfinished")

    def __init__(self, limit: int = MOST_EVENT_BYTES) -> None:
        self._limit = limit
        self._unfinished = bytearray()  # What has come since the last blank line.
        self._after_carriage_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of the events that this chunk completes. It may be cut at any byte."""
        if not chunk:
            return []
        if self._after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_carriage_return = chunk[-1:] == b"\r"

        held, events = self._unfinished, []
        searched = max(len(held) - 1, 0)
        held += _with_line_feeds(chunk)
        if (end := held.rfind(b"\n\n", searched)) >= 0:
            events = events_of(bytes(held[:end]))
            del held[: end + 2]

        if len(held) > self._limit:
            raise EventTooLarge(f"a stream event is larger than {self._limit} bytes")
        return events

    def finish(self) -> list[bytes]:
        """Return a last event that lacks its blank line, as some servers send it."""
        return self.feed(b"\n\n\n")


def events_of(stream: bytes) -> list[bytes]:
    """The data of each event in a whole stream."""
    found = _EVENT.findall(b"\n" + _with_line_feeds(stream.removeprefix(codecs.BOM_UTF8)))
    events = (b"\n".join([first, *_DATA.findall(rest)]) if rest else first for first, rest in found)
    return [*filter(None, events)]


def _with_line_feeds(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def encode_event(data: bytes, name: str | None = None) -> bytes:
    """Write one event whose data is a single line, as compact JSON is."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + data + b"\n\n"


def json_event(document: object, name: str | None = None) -> bytes:
    return encode_event(msgspec.json.encode(document), name)


def typed_event(kind: str, **fields: object) -> bytes:
    """An event that has its name in its data too, as in Messages and Responses."""
    return json_event({"type": kind, **fields}, kind)
