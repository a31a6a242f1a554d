"""A reply on its way to an app."""

import asyncio
import socket
import struct

from aiohttp import HttpVersion11, web

from servedby.traffic import heads
from servedby.traffic.wire.framing import as_chunk
from servedby.traffic.wire.protocol import WriteChunk
from servedby.traffic.wire.scrubbing import Scrubber
from servedby.traffic.wire.upstream import ReplyHead

_NO_BODY = (204, 304)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class DownstreamReply(web.StreamResponse):
    """Writes itself to the transport, so aiohttp has nothing left to do when the handler returns it."""

    started = False
    scrubber: Scrubber | None = None  # Set it before the first head.

    _head = b""
    _in_chunks = False
    _ends_with_connection = False
    _reusable = False

    def __init__(self, request: web.BaseRequest) -> None:
        super().__init__()
        self._request = request
        self._connection = request.protocol

    def interim(self, head: ReplyHead) -> None:
        """Drop it if the app has stopped reading. If we waited, aiohttp would queue them without limit."""
        if self._request.version >= HttpVersion11 and not self._connection.writing_paused:
            self._send(_encode(self.scrubber.head(head) if self.scrubber else head, b""))

    def upgrade(self, head: ReplyHead, own_lines: bytes) -> None:
        self.started = True
        self._send(_encode(head, own_lines + heads.UPGRADE))

    def begin(self, head: ReplyHead, own_lines: bytes, *, close: bool) -> None:
        """Choose the framing. The head goes out with the first call of ``send``, in one packet."""
        request, head = self._request, self.scrubber.head(head) if self.scrubber else head
        is_modern = request.version >= HttpVersion11

        if not ("Content-Length" in head.headers or head.code in _NO_BODY or request.method == "HEAD"):
            self._in_chunks, self._ends_with_connection = is_modern, not is_modern
            if self._in_chunks:
                own_lines += b"Transfer-Encoding: chunked\r\n"

        self._reusable = _may_be_followed(request) and not (close or self._ends_with_connection)
        if not self._reusable:
            own_lines += b"Connection: close\r\n"
        elif not is_modern:
            own_lines += b"Connection: keep-alive\r\n"

        self._head = _encode(head, own_lines)

    def send(self, data: bytes, *, last: bool) -> None:
        if self.scrubber:
            data = self.scrubber.body(data, last=last)
        self._send(self._head + (as_chunk(data, last=last) if self._in_chunks else data))
        self._head, self.started = b"", True

    def chunk_writer(self) -> WriteChunk | None:
        """For use between the first call of ``send`` and the last. None unless chunks go out unchanged."""
        transport = self._connection.transport
        may_write = self._in_chunks and not self.scrubber
        return transport.write if may_write and transport and not transport.is_closing() else None

    @property
    def keeps_up(self) -> bool:
        return not self._connection.writing_paused

    async def wait_for_reader(self) -> None:
        await self._request.writer.drain()

    def break_off(self) -> None:
        """End the reply so that no client can take it for whole."""
        self._reusable = False
        if self._ends_with_connection and self._request.transport:
            reset(self._request.transport)

    def _send(self, data: bytes) -> None:
        transport = self._connection.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        transport.write(data)

    @property
    def keep_alive(self) -> bool:
        return self._reusable

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        # A client that sends requests and reads no replies must not make them pile up here.
        await self.wait_for_reader()


def reset(transport: asyncio.Transport) -> None:
    """Close with a TCP reset, since an orderly close is how a reply with no length ends well."""
    if not transport.is_closing():
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    transport.abort()


def _may_be_followed(request: web.BaseRequest) -> bool:
    """Whether another request could be read safely from the same connection.

    After an early reply, nobody knows whether the rest of the body is still coming. After a chunked body,
    aiohttp's parser would give its last trailer to the next request as a header.
    """
    return request.keep_alive and request.content.is_eof() and "Transfer-Encoding" not in request.headers


def _encode(head: ReplyHead, own_lines: bytes) -> bytes:
    return heads.reply_head(head.code, head.reason, head.raw_headers, head.headers, own_lines)
