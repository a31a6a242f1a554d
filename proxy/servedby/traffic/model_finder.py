"""Finds the top-level ``model`` of a JSON request that arrives in pieces, wherever it stands."""

import codecs
import contextlib
import re

import msgspec

from servedby.dialects.base import UNREADABLE
from servedby.files import KIB, MIB
from servedby.traffic.memory import Hold

# msgspec reads a whole document six times as fast as we scan it, so one of a usual size is kept until then.
MOST_DEFERRED_BYTES = 1 * MIB

_START_BYTES = 256  # Clients that write `model` early have written it by here.
_STEP_BYTES = 8 * KIB  # Small steps mean that little is scanned past the model.
_LONGEST_FIELD = 2 * KIB  # The key and its value. A longer one names no target.
_MOST_FIELDS = 20_000  # Named `model`, at any depth. Each costs microseconds.

MAY_BE_OBJECT = re.compile(rb"(?:%b)?\s*(?:\{|$)" % codecs.BOM_UTF8)

# Servers that are written in Go take the key in any case.
_KEY = b"".join(b"(?:%c|\\\\u(?:%04x|%04x))" % (letter, letter, letter - 32) for letter in b"model")
_FIELD = re.compile(rb'"(?i:%b)"\s*:\s*("[^"]*")' % _KEY)
_FIRST_FIELD = re.compile(rb'\{\s*"model"\s*:\s*"([ !#-\[\]-~]*)"')


class _NamesModel(msgspec.Struct):
    model: str = ""


_decode_request = msgspec.json.Decoder(_NamesModel).decode
_decode_name = msgspec.json.Decoder(str).decode


class ModelScanner:
    """Keeps only the depth of brackets and whether it is inside a string, so any size takes little memory."""

    def __init__(self) -> None:
        self.names: list[str] = []  # JSON allows a key to be repeated.
        self.spans: list[tuple[int, int]] = []  # Of each name with its quotes, in the whole document.
        self.gave_up = False

        self._rest = b""  # Not yet passed, because a field or an escape may go on in the next piece.
        self._passed = 0
        self._depth = 0
        self._in_string = False
        self._fields = 0

    def feed(self, data: bytes, *, stops_at_first: bool = False) -> None:
        for start in range(0, len(data), _STEP_BYTES):
            if self.gave_up or (stops_at_first and self.names):
                return
            self._scan(self._rest + data[start : start + _STEP_BYTES])

    def _scan(self, text: bytes) -> None:
        # With these two escapes blanked out, each quote opens or closes a string.
        masked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
        position = 0
        for field in _FIELD.finditer(masked):
            self._pass(masked[position : field.start()])
            position = field.start()
            if self._depth == 1 and not self._in_string:
                self._note(text, *field.span(1))
                position = field.end()
            self._fields += 1

        end = max(position, len(text) - _LONGEST_FIELD)
        if masked[end - 1 : end + 1] == b"__":  # An escape must not be cut in two.
            end -= (end - len(text[:end].rstrip(b"\\"))) % 2
        self._pass(masked[position:end])
        self._rest, self._passed = text[end:], self._passed + end
        self.gave_up = self._fields > _MOST_FIELDS

    def _pass(self, masked: bytes) -> None:
        parts = masked.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        self._depth += outside.count(b"{") + outside.count(b"[") - outside.count(b"}") - outside.count(b"]")

    def _note(self, text: bytes, start: int, end: int) -> None:
        with contextlib.suppress(*UNREADABLE):
            self.names.append(_decode_name(text[start:end]))
            self.spans.append((self._passed + start, self._passed + end))


def model_of(document: bytes) -> str:
    """The model of a whole request, or an empty string."""
    if not MAY_BE_OBJECT.match(document):
        return ""
    if first := _FIRST_FIELD.match(document):
        return first[1].decode()

    # SDKs write the model after the conversation. If the rest reads as an object, the field is at the top.
    if (at := document.rfind(b'"model":')) > 0 and document[at - 1] in b", ":
        with contextlib.suppress(*UNREADABLE):
            return _decode_request(b"{" + document[at:]).model
    try:
        return _decode_request(document).model
    except UNREADABLE:  # The scanner also reads what only a lenient server would, such as NaN.
        scanner = ModelScanner()
        scanner.feed(document, stops_at_first=True)
        return next(iter(scanner.names), "")


class ModelFinder:
    """Keeps the pieces for ``model_of`` while ``hold`` has room for them. Otherwise it scans them."""

    def __init__(self, hold: Hold) -> None:
        self.model = ""
        self.is_done = False

        self._hold = hold
        self._deferred: list[bytes] = []
        self._scanner: ModelScanner | None = None

    def feed(self, data: bytes, *, last: bool) -> None:
        if self._scanner is None:
            is_first = not self._hold.size
            self._deferred.append(data)
            if last or (is_first and (not MAY_BE_OBJECT.match(data) or _FIRST_FIELD.match(data))):
                self.model, self.is_done = model_of(b"".join(self._deferred)), True
                return

            size, is_early = self._hold.size + len(data), is_first and b'"model"' in data[:_START_BYTES]
            if not is_early and size <= MOST_DEFERRED_BYTES and self._hold.resize(size):
                return
            self._scanner, data, self._deferred = ModelScanner(), b"".join(self._deferred), []
            self._hold.release()

        self._scanner.feed(data, stops_at_first=True)
        self.model = next(iter(self._scanner.names), "")
        self.is_done = last or self._scanner.gave_up or bool(self._scanner.names)
