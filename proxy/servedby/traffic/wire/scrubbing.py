"""Takes the spare's key out of its replies, because providers quote a key in their errors.

Each byte of the key becomes a star, so a reply keeps its length and stays valid JSON.
"""

import base64
import functools
import math
import re
from collections.abc import Iterable, Iterator

from aiohttp.http import RawResponseMessage
from multidict import CIMultiDict, CIMultiDictProxy

from servedby.files import KIB, MIB
from servedby.traffic.inflate import CORRUPT, Inflate, inflater, unchanged
from servedby.traffic.outcomes import Failure, RequestOutcome

# Any part of a key that is this long is hidden. It is sure to hold one of the key's blocks.
SHORTEST_PART = 11
_BLOCK = 6

# A masked key shows at least this many of its secret characters, as in sk-proj-****abcd.
FEWEST_SHOWN = 4

MOST_HELD_BYTES = 64 * KIB
MOST_INFLATED_BYTES = 32 * MIB  # From one piece of a reply.

# Such as sk-proj- and sk-ant-api03-. An answer may well mention these, and they give nothing away.
_PUBLIC_START = re.compile(rb"(?:[a-z]{1,8}\d{0,2}[-_]){0,3}")
_MASK = re.compile(rb"\*{2,}|\.{2,}|#{2,}|x{4,}|X{4,}|(?:\xe2\x80[\xa2\xa6]|\\u202[26])+")
_WORD = re.compile(rb"[\w-]*")
_SEPARATORS = (b" ", b"\n", b"\r", b'"', b"}", b">")  # No key holds one, so a piece may be cut after it.

Spans = Iterator[tuple[int, int]]


class Scrubber:
    """Serves one reply. Call ``head`` before ``body``."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = [_key(key) for key in keys]
        self._inflate: Inflate = unchanged
        self._held = b""

    def head(self, head: RawResponseMessage) -> RawResponseMessage:
        """A compressed reply is sent on inflated. Raises Failure if we can't read its encoding."""
        inflate = inflater(", ".join(head.headers.getall("Content-Encoding", ())))
        if inflate is None:
            raise _unreadable()
        self._inflate = inflate

        outdated = () if inflate is unchanged else (b"content-encoding", b"content-length")
        lines = tuple(
            (self._scrub(name), self._scrub(value))
            for name, value in head.raw_headers
            if name.lower() not in outdated
        )
        headers = CIMultiDict((name.decode("latin-1"), value.decode("latin-1")) for name, value in lines)
        reason = self._scrub(head.reason.encode(errors="surrogateescape")).decode(errors="surrogateescape")
        return RawResponseMessage(
            head.version, head.code, reason, CIMultiDictProxy(headers), lines, False, None, False, False
        )

    def body(self, piece: bytes, *, last: bool) -> bytes:
        """Holds an unfinished word back, because the next piece may make a key of it. Raises Failure."""
        try:
            plain = self._inflate(piece, MOST_INFLATED_BYTES) if piece else b""
        except CORRUPT:
            raise _unreadable() from None
        if len(plain) >= MOST_INFLATED_BYTES:
            raise _unreadable()

        text = self._held + plain
        end = len(text) if last else max(map(text.rfind, _SEPARATORS)) + 1
        if len(text) - end > MOST_HELD_BYTES:
            text, end = self._scrub(text), len(text) - MOST_HELD_BYTES // 2
        self._held = text[end:]
        return self._scrub(text[:end])

    def _scrub(self, text: bytes) -> bytes:
        scrubbed = bytearray(text)
        for key in self._keys:
            for start, end in key.spans_in(text):
                scrubbed[start:end] = b"*" * (end - start)
        return bytes(scrubbed)


class _Key:
    def __init__(self, key: bytes) -> None:
        public = _PUBLIC_START.match(key)
        self._key = key
        self._public = public.end() if public else 0
        self._whole = re.compile(b"".join(map(_in_any_escape, key)))
        self._forms = [(key, self._public), *_in_base64(key, self._public)]

    def spans_in(self, text: bytes) -> Spans:
        yield from (found.span() for found in self._whole.finditer(text))
        for form, public in self._forms:
            yield from _parts(form, public, text)
        yield from self._masked(text)

    def _masked(self, text: bytes) -> Spans:
        """The key's start and end around a mask, as in sk-abc...wxyz."""
        for mask in _MASK.finditer(text):
            before = _word(text[max(mask.start() - len(self._key), 0) : mask.start()][::-1])[::-1]
            after = _word(text[mask.end() : mask.end() + len(self._key)])

            shown_before = len(before) if self._key.startswith(before) else 0
            shown_after = len(after) if self._key.endswith(after) else 0
            shown = max(shown_before - self._public, 0) + shown_after
            if shown >= FEWEST_SHOWN or (shown and shown_before and shown_after):
                yield mask.start() - shown_before, mask.end() + shown_after


@functools.lru_cache(maxsize=64)  # Compiling the pattern takes milliseconds.
def _key(key: str) -> _Key:
    return _Key(key.encode())


def _parts(key: bytes, public: int, text: bytes) -> Spans:
    """The key's start and any long part of it, such as a server leaves when it cuts its message short."""
    blocks = [(at, key[at : at + _BLOCK]) for at in range(public, len(key) - _BLOCK + 1, _BLOCK)]
    opening = key[: max(public + FEWEST_SHOWN, _BLOCK + 1)]
    for place, block in (*blocks, (0, opening)):
        end = 0
        while (at := text.find(block, end)) >= 0:
            shift, start, end = place - at, at, at + len(block)
            while start > 0 and start + shift > public and text[start - 1] == key[start + shift - 1]:
                start -= 1
            while end < len(text) and end + shift < len(key) and text[end] == key[end + shift]:
                end += 1
            if end - start >= SHORTEST_PART or block is opening:
                yield start + (text[start - 1 : start] == b"\\"), end  # An escape must stay whole.


def _in_base64(key: bytes, public: int) -> Iterator[tuple[bytes, int]]:
    """Each form that the key can take inside a longer text in base64, with the length of its public start.

    A character at either end may also hold bits of the key's neighbours, so it is left out.
    """
    for before in range(3):
        first, last = math.ceil(before * 4 / 3), (before + len(key)) * 4 // 3
        if last - first >= SHORTEST_PART:
            yield base64.b64encode(bytes(before) + key)[first:last], math.ceil(public * 4 / 3)


def _word(text: bytes) -> bytes:
    found = _WORD.match(text)
    return found[0] if found else b""


def _in_any_escape(byte: int) -> bytes:
    """A pattern for this byte as it is, or as JSON, a URL or HTML writes it. Relays escape it repeatedly."""
    plain = re.escape(bytes([byte]))
    forms = rb"\\{1,8}u00%02x|%%(?:25){0,2}%02x|&(?:amp;){0,2}#(?:x0*%02x|0*%d);" % (byte, byte, byte, byte)
    return rb"(?:%b|(?i:%b))" % (plain if bytes([byte]).isalnum() else rb"\\{0,8}" + plain, forms)


def _unreadable() -> Failure:
    message = "the spare's reply can't be decompressed, so it could not be checked for the spare's key"
    return Failure(RequestOutcome.BROKEN, 502, "upstream_broken", message)
