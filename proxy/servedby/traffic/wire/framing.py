"""Limits and framing that both sides of the proxy share."""

import functools
import re

from servedby.files import KIB

LONGEST_LINE = 64 * KIB  # A request line or one header. Large bearer tokens reach 16 KB.
MOST_HEADERS = 256

# aiohttp stops reading a socket at twice this, which is how a slow reader slows the other side.
READ_BUFFER = 64 * KIB

_SIZE_LINE = re.compile(rb"[0-9a-fA-F]+\r\n")
_LONGEST_SIZE_LINE = 10


def as_chunk(data: bytes, *, last: bool) -> bytes:
    """Frame bytes for ``Transfer-Encoding: chunked``, where an empty chunk would end the message."""
    chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return chunk + b"0\r\n\r\n" if last else chunk


def content_of(packet: bytes) -> bytes:
    """Return no bytes unless the packet has the form of whole chunks, none of which is the last."""
    size_line = _size_line_for(len(packet))
    if size_line and packet.startswith(size_line) and packet.endswith(b"\r\n"):  # One chunk, as is usual.
        return packet[len(size_line) : -2]

    content, at = [], 0
    while at < len(packet):
        start = packet.find(b"\n", at, at + _LONGEST_SIZE_LINE) + 1
        end = start + _size(packet[at:start])
        at = end + 2
        if end == start or packet[end:at] != b"\r\n":
            return b""
        content.append(packet[start:end])
    return b"".join(content)


def is_whole_chunks(packet: bytes, parsed: bytes) -> bool:
    """Whether a parser that made ``parsed`` of this packet now stands between two chunks."""
    size, _, rest = packet.partition(b"\r\n")

    # If the content starts with the size, the end of one chunk and the start of the next can read the same.
    return parsed == content_of(packet) != b"" and not rest.startswith(size)


@functools.lru_cache(maxsize=4096)
def _size_line_for(length: int) -> bytes:
    """The first line of a chunk that has this length in all. Empty if none has."""
    lines = ((size, b"%x\r\n" % size) for size in range(max(length - _LONGEST_SIZE_LINE, 1), length))
    return next((line for size, line in lines if len(line) + size + 2 == length), b"")


@functools.lru_cache(maxsize=4096)
def _size(line: bytes) -> int:
    return int(line, 16) if _SIZE_LINE.fullmatch(line) else 0
