"""Server-sent events, read incrementally, in time linear in the stream and in bounded memory."""

import codecs

import msgspec

# A Responses stream repeats the whole reply in its last event, so events can be large.
MOST_EVENT_BYTES = 4 * 1024 * 1024


class EventTooLarge(ValueError):
    """The parser that raised this can't go on."""


class SseParser:
    """Yields each event's data. Names, ids and comments are dropped: every dialect types the data itself."""

    __slots__ = ("_after_carriage_return", "_at_start", "_data", "_limit", "_line")

    def __init__(self, limit: int = MOST_EVENT_BYTES) -> None:
        self._limit = limit
        self._line = bytearray()
        self._data: bytes | bytearray | None = None
        self._after_carriage_return = False
        self._at_start = True

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of the events that this chunk completes. It may be cut at any byte."""
        events = []
        data = self._data

        for line in self._complete_lines(chunk):
            if line[:5] == b"data:":
                value = line[6:] if line[5:6] == b" " else line[5:]
                data = value if data is None else _with_line(data, value)
            elif not line:
                if data:
                    events.append(bytes(data))
                data = None

        self._data = data
        if len(self._line) + len(data or b"") > self._limit:
            raise EventTooLarge(f"a stream event is larger than {self._limit} bytes")
        return events

    def finish(self) -> list[bytes]:
        """Return a last event that lacks its blank line, as some servers send it."""
        return self.feed(b"\n\n\n")

    def _complete_lines(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []

        if self._after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_carriage_return = chunk[-1:] == b"\r"
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

        lines = chunk.split(b"\n")
        unfinished = lines.pop()
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += unfinished

        if lines and self._at_start:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            self._at_start = False
        return lines


def events_of(stream: bytes) -> list[bytes]:
    """The data of each event in a whole stream."""
    parser = SseParser(len(stream))
    return parser.feed(stream) + parser.finish()


def _with_line(data: bytes | bytearray, value: bytes) -> bytearray:
    """Nearly every event is one line and stays bytes. A longer one grows in place."""
    grown = data if isinstance(data, bytearray) else bytearray(data)
    grown += b"\n" + value
    return grown


def encode_event(data: bytes, name: str | None = None) -> bytes:
    """Write one event whose data is a single line, as compact JSON is."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + data + b"\n\n"


def json_event(document: object, name: str | None = None) -> bytes:
    return encode_event(msgspec.json.encode(document), name)


def typed_event(kind: str, **fields: object) -> bytes:
    """An event that has its name in its data too, as in Messages and Responses."""
    return json_event({"type": kind, **fields}, kind)
