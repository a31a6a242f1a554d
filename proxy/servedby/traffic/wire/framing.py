"""Limits and framing that both sides of the proxy share."""

from servedby.files import KIB

LONGEST_LINE = 64 * KIB  # A request line or one header. Large bearer tokens reach 16 KB.
MOST_HEADERS = 256

# aiohttp stops reading a socket at twice this, which is how a slow reader slows the other side.
READ_BUFFER = 64 * KIB


def as_chunk(data: bytes, *, last: bool) -> bytes:
    """Frame bytes for ``Transfer-Encoding: chunked``, where an empty chunk would end the message."""
    chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return chunk + b"0\r\n\r\n" if last else chunk


def only_chunk(packet: bytes) -> bytes:
    """The content of a packet that has the form of exactly one chunk. Otherwise, nothing."""
    size, _, rest = packet.partition(b"\r\n")
    is_chunk = rest[-2:] == b"\r\n" and size.lower() == b"%x" % (len(rest) - 2)

    # If the content starts with the size, the end of one chunk and the start of the next can read the same.
    return rest[:-2] if is_chunk and not rest.startswith(size) else b""
