"""Decompresses a copy of a body, piece by piece, never making much more than the caller has room for."""

import zlib
from collections.abc import Callable

import brotli
import zstandard

from servedby.files import KIB, MIB

# Takes the next piece and the room that is left. After it has filled that room, an empty piece gets more.
Inflate = Callable[[bytes, int], bytes]

CORRUPT = (zlib.error, brotli.error, zstandard.ZstdError)

# The most of its own output that a decompressor keeps. zstd's is what RFC 9659 allows in HTTP.
WINDOW_BYTES = {"br": 16 * MIB, "zstd": 8 * MIB, "gzip": 32 * KIB}

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32

# zstandard has no limit on its output, so we limit its input. Four bytes can make 128 KiB, and these 2 MiB.
_ZSTD_STEP = 64


def inflater(content_encoding: str) -> Inflate | None:
    """None for an encoding that we can't read."""
    match content_encoding.lower():
        case "" | "identity":
            return unchanged
        case "gzip" | "x-gzip" | "deflate":
            return _Gzip().inflate
        case "br":
            decompressor = brotli.Decompressor()
            return lambda data, room: decompressor.process(data, output_buffer_limit=room)
        case "zstd":
            return _Zstd().inflate
    return None


def inflate_whole(data: bytes, content_encoding: str, limit: int) -> bytes | None:
    """None if it can't be read, or is larger than ``limit``."""
    inflate = inflater(content_encoding)
    try:
        plain = inflate(data, limit + 1) if inflate else None
    except CORRUPT:
        return None
    return plain if plain is not None and len(plain) <= limit else None


def unchanged(data: bytes, room: int) -> bytes:
    return data


class _Gzip:
    def __init__(self) -> None:
        self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)

    def inflate(self, data: bytes, room: int) -> bytes:
        inflated = self._decompressor.decompress(self._decompressor.unconsumed_tail + data, room)
        if self._decompressor.unused_data:  # zlib would keep all that follows, without limit.
            raise zlib.error("more data after the end")
        return inflated


class _Zstd:
    def __init__(self) -> None:
        decompressor = zstandard.ZstdDecompressor(max_window_size=WINDOW_BYTES["zstd"])
        self._decompress = decompressor.decompressobj(read_across_frames=True).decompress
        self._unread = bytearray()

    def inflate(self, data: bytes, room: int) -> bytes:
        self._unread += data
        inflated = bytearray()
        while self._unread and len(inflated) < room:
            inflated += self._decompress(self._unread[:_ZSTD_STEP])
            del self._unread[:_ZSTD_STEP]
        return bytes(inflated)
