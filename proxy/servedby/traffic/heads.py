"""The first line and headers of a forwarded message, rebuilt from the bytes that arrived.

aiohttp's own writer is not used, because it adds headers and drops bytes that are not UTF-8.
"""

from collections.abc import Iterable

import msgspec
from multidict import CIMultiDict, CIMultiDictProxy

RawHeaders = Iterable[tuple[bytes, bytes]]

# RFC 9110, section 7.6.1. Trailers are not forwarded, so neither is their announcement.
_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"}
    | {b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
)
# A request keeps its framing. A reply gets the framing that its client can read.
_NOT_IN_REQUESTS = _HOP_BY_HOP | {b"host"}
_NOT_IN_REPLIES = _HOP_BY_HOP | {b"transfer-encoding"}

# Without these a message would be read as two, so they stay even if `Connection` names them.
_FRAMING = frozenset({b"content-length", b"transfer-encoding"})

UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"


def wants_websocket(headers: CIMultiDictProxy[str]) -> bool:
    return headers.get("Upgrade", "").lower() == "websocket" and b"upgrade" in _connection_options(headers)


class RequestHead(msgspec.Struct, frozen=True):
    """A request as its upstream gets it, before the headers of the app's own hop are taken out."""

    method: str
    target: str  # The path and query.
    headers: CIMultiDictProxy[str]
    raw_headers: RawHeaders

    @classmethod
    def of(cls, method: str, target: str, headers: list[tuple[str, str]]) -> "RequestHead":
        raw_headers = [(_as_received(name), _as_received(value)) for name, value in headers]
        return cls(method, target, CIMultiDictProxy(CIMultiDict(headers)), raw_headers)

    @staticmethod
    def decoded(raw_headers: RawHeaders) -> list[tuple[str, str]]:
        """In the app's own spelling, which aiohttp's parsed headers don't keep."""
        return [(name.decode(), value.decode(errors="surrogateescape")) for name, value in raw_headers]

    def encode(self, target_prefix: str, own_lines: bytes) -> bytes:
        """``own_lines`` holds the upstream's Host, and whatever else belongs to the next hop."""
        first_line = _as_received(f"{self.method} {target_prefix}{self.target} HTTP/1.1\r\n")
        lines = _end_to_end(self.raw_headers, self.headers, _NOT_IN_REQUESTS)
        return b"".join((first_line, own_lines, lines, b"\r\n"))


def reply_head(
    status: int, reason: str, raw_headers: RawHeaders, headers: CIMultiDictProxy[str], own_lines: bytes
) -> bytes:
    first_line = _as_received(f"HTTP/1.1 {status} {reason}\r\n")
    return b"".join((first_line, _end_to_end(raw_headers, headers, _NOT_IN_REPLIES), own_lines, b"\r\n"))


def lines_of(own_headers: dict[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in own_headers.items()).encode()


def _end_to_end(raw_headers: RawHeaders, headers: CIMultiDictProxy[str], dropped: frozenset[bytes]) -> bytes:
    if "Connection" in headers:
        dropped |= _connection_options(headers) - _FRAMING
    lines = [b": ".join(header) for header in raw_headers if header[0].lower() not in dropped]
    return b"\r\n".join([*lines, b""])


def _connection_options(headers: CIMultiDictProxy[str]) -> set[bytes]:
    options = _as_received(",".join(headers.getall("Connection", ())))
    return {option.strip() for option in options.lower().split(b",")}


def _as_received(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
