"""Finds the top-level ``model`` of a JSON request that arrives in pieces, wherever it stands."""

import codecs
import re

import msgspec

from servedby.dialects.base import UNREADABLE
from servedby.files import KIB, MIB
from servedby.traffic.memory import Hold

# msgspec reads a whole document six times as fast as we scan it, so one of a usual size is kept until then.
MOST_DEFERRED_BYTES = 1 * MIB

_START_BYTES = 256  # Where clients that write `model` early have written it.
_STEP_BYTES = 8 * KIB  # So that little is scanned past the model.
_LONGEST_FIELD = 2 * KIB  # The key and its value. A longer one names no target.
_MOST_NESTED_FIELDS = 20_000  # Each costs microseconds. No honest request comes near.

_MAY_BE_OBJECT = re.compile(rb"(?:%b)?\s*(?:\{|$)" % codecs.BOM_UTF8)
_KEY = b"".join(b"(?:%c|\\\\u(?i:%04x))" % (letter, letter) for letter in b"model")
_FIELD = re.compile(rb'"%b"\s*:\s*("[^"]*")' % _KEY)


class _NamesModel(msgspec.Struct):
    model: str = ""


_decode_request = msgspec.json.Decoder(_NamesModel).decode
_decode_name = msgspec.json.Decoder(str).decode


class ModelScanner:
    """Keeps only the depth of brackets and whether it is inside a string, so any size takes little memory."""

    def __init__(self) -> None:
        self.model = ""
        self.span: tuple[int, int] | None = None  # Of the name with its quotes, in the whole document.
        self.is_done = False

        self._rest = b""  # Not yet passed, because a field or an escape may go on in the next piece.
        self._passed = 0
        self._depth = 0
        self._in_string = False
        self._nested_fields = 0

    def feed(self, data: bytes | bytearray) -> None:
        for start in range(0, len(data), _STEP_BYTES):
            if self.is_done:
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
                self._settle(text, *field.span(1))
                return
            self._nested_fields += 1

        end = max(position, len(text) - _LONGEST_FIELD)
        if masked[end - 1 : end + 1] == b"__":  # An escape must not be cut in two.
            end -= (end - len(text[:end].rstrip(b"\\"))) % 2
        self._pass(masked[position:end])
        self._rest, self._passed = text[end:], self._passed + end
        self.is_done = self._nested_fields > _MOST_NESTED_FIELDS

    def _pass(self, masked: bytes) -> None:
        parts = masked.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        self._depth += outside.count(b"{") + outside.count(b"[") - outside.count(b"}") - outside.count(b"]")

    def _settle(self, text: bytes, start: int, end: int) -> None:
        self.is_done = True
        try:
            self.model = _decode_name(text[start:end])
        except UNREADABLE:
            return
        self.span = (self._passed + start, self._passed + end)


class ModelFinder:
    """Takes the quick way while ``hold`` has room for it, and gives the same answer when it has none."""

    def __init__(self, hold: Hold) -> None:
        self.model = ""
        self.is_done = False

        self._hold = hold
        self._deferred = bytearray()
        self._scanner: ModelScanner | None = None

    def feed(self, data: bytes, *, last: bool) -> None:
        if self._scanner:
            self._scan(self._scanner, data, last=last)
            return

        is_first = not self._deferred
        self._deferred += data
        if (is_first and not _MAY_BE_OBJECT.match(data)) or (last and self._read_whole()):
            self.is_done = True
        elif last or (is_first and b'"model"' in data[:_START_BYTES]) or not self._may_defer():
            self._scanner, deferred, self._deferred = ModelScanner(), self._deferred, bytearray()
            self._hold.release()
            self._scan(self._scanner, deferred, last=last)

    def _may_defer(self) -> bool:
        return len(self._deferred) <= MOST_DEFERRED_BYTES and self._hold.resize(len(self._deferred))

    def _read_whole(self) -> bool:
        """False for what only a lenient server reads, such as NaN. The scanner reads that too."""
        try:
            self.model = _decode_request(self._deferred).model
        except UNREADABLE:
            return False
        return True

    def _scan(self, scanner: ModelScanner, data: bytes | bytearray, *, last: bool) -> None:
        scanner.feed(data)
        self.model, self.is_done = scanner.model, scanner.is_done or last
