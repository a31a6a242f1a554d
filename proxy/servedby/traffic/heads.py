"""The first line and headers of a forwarded message, rebuilt from the bytes that arrived.

aiohttp's own writer is not used, because it adds headers and drops bytes that are not UTF-8.
"""

from collections.abc import Iterable

from aiohttp import web
from multidict import CIMultiDictProxy

RawHeaders = Iterable[tuple[bytes, bytes]]

# RFC 9110, section 7.6.1. Trailers are not forwarded, so neither is their announcement.
_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"}
    | {b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
)
# A request keeps its framing. A reply gets the framing that its client can read.
_NOT_IN_REQUESTS = _HOP_BY_HOP | {b"host"}
_NOT_IN_REPLIES = _HOP_BY_HOP | {b"transfer-encoding"}

# A message that lost these would be read as two, so `Connection` may not name them.
_FRAMING = frozenset({b"content-length", b"transfer-encoding"})

UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"


def wants_websocket(headers: CIMultiDictProxy[str]) -> bool:
    return headers.get("Upgrade", "").lower() == "websocket" and b"upgrade" in _connection_options(headers)


def request_head(request: web.BaseRequest, target: str, own_lines: bytes) -> bytes:
    """``own_lines`` holds the upstream's Host, and whatever else belongs to the next hop."""
    first_line = _as_received(f"{request.method} {target} HTTP/1.1\r\n")
    lines = _end_to_end(request.raw_headers, request.headers, _NOT_IN_REQUESTS)
    return b"".join((first_line, own_lines, lines, b"\r\n"))


def reply_head(
    status: int, reason: str, raw_headers: RawHeaders, headers: CIMultiDictProxy[str], own_lines: bytes
) -> bytes:
    first_line = _as_received(f"HTTP/1.1 {status} {reason}\r\n")
    return b"".join((first_line, _end_to_end(raw_headers, headers, _NOT_IN_REPLIES), own_lines, b"\r\n"))


def _end_to_end(raw_headers: RawHeaders, headers: CIMultiDictProxy[str], dropped: frozenset[bytes]) -> bytes:
    if "Connection" in headers:
        dropped |= _connection_options(headers) - _FRAMING
    return b"".join([b"%b: %b\r\n" % header for header in raw_headers if header[0].lower() not in dropped])


def _connection_options(headers: CIMultiDictProxy[str]) -> set[bytes]:
    options = _as_received(",".join(headers.getall("Connection", ())))
    return {option.strip() for option in options.lower().split(b",")}


def _as_received(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
