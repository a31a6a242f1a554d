"""Decompresses a copy of a body, piece by piece, never making much more than the caller has room for."""

import contextlib
import zlib
from collections.abc import Callable

import brotli
import zstandard

from servedby.files import MIB

# Takes the next piece and the room that is left. Once it has filled that room, it must not be called again.
Inflate = Callable[[bytes, int], bytes]

CORRUPT = (zlib.error, brotli.error, zstandard.ZstdError)

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_LARGEST_ZSTD_WINDOW = 8 * MIB  # What RFC 9659 allows in HTTP.


def inflater(content_encoding: str) -> Inflate | None:
    """None for an encoding that we can't read."""
    match content_encoding.lower():
        case "" | "identity":
            return _unchanged
        case "gzip" | "x-gzip" | "deflate":
            return _Gzip().inflate
        case "br":
            decompressor = brotli.Decompressor()
            return lambda data, room: decompressor.process(data, output_buffer_limit=room)
        case "zstd":
            return _Zstd().inflate
    return None


def _unchanged(data: bytes, room: int) -> bytes:
    return data


class _Gzip:
    def __init__(self) -> None:
        self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)

    def inflate(self, data: bytes, room: int) -> bytes:
        inflated = self._decompressor.decompress(data, room)
        if self._decompressor.unused_data:  # zlib would keep all that follows, without limit.
            raise zlib.error("more data after the end")
        return inflated


class _Zstd:
    """zstandard has no limit on its output, but it stops when the file that it writes to raises."""

    def __init__(self) -> None:
        self._output = _Output()
        decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_ZSTD_WINDOW)
        self._writer = decompressor.stream_writer(self._output)  # type: ignore[arg-type]

    def inflate(self, data: bytes, room: int) -> bytes:
        self._output.room = room
        with contextlib.suppress(OverflowError):
            self._writer.write(data)

        inflated = b"".join(self._output.pieces)
        self._output.pieces.clear()
        return inflated


class _Output:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.room = 0

    def write(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.room -= len(piece)
        if self.room <= 0:
            raise OverflowError
