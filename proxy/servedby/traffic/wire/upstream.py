"""One request and its reply, on a connection to an upstream."""

import asyncio
from typing import cast

from aiohttp import ClientError, EofStream
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from servedby.traffic import heads
from servedby.traffic.body import RequestBody
from servedby.traffic.outcomes import Failure, RequestOutcome
from servedby.traffic.wire.framing import LONGEST_LINE, MOST_HEADERS, READ_BUFFER, as_chunk
from servedby.traffic.wire.pool import Link, release_after_stream
from servedby.traffic.wire.protocol import BodySink, UpstreamProtocol

ReplyHead = RawResponseMessage

CONTINUE = 100
SWITCHING_PROTOCOLS = 101

_LOST = (ClientError, HttpProcessingError, EofStream, OSError)


class UpstreamCall:
    """Whatever goes wrong on the upstream's side is raised as a Failure."""

    def __init__(self, link: Link, connection: Connection) -> None:
        self.protocol = cast(UpstreamProtocol, connection.protocol)

        self._link = link
        self._connection = connection
        self._transport = cast(asyncio.Transport, connection.transport)
        self._reply: StreamReader = EMPTY_PAYLOAD
        self._upload: asyncio.Task[None] | None = None
        self._chunked = False
        self._may_upgrade = False
        self._sent = False
        self._answered = False
        self._is_streamed = False

    def send(self, request: heads.RequestHead, body: RequestBody, *, upgrade: bool) -> None:
        """Write what is here, which is usually everything. The rest follows while we wait for the reply."""
        self.protocol.set_response_params(
            skip_payload=request.method == "HEAD",
            read_until_eof=True,
            auto_decompress=False,
            read_timeout=self._link.read_timeout,
            read_bufsize=READ_BUFFER,
            max_line_size=LONGEST_LINE,
            max_field_size=LONGEST_LINE,
            max_headers=MOST_HEADERS,
        )
        own_lines = self._link.own_lines + heads.UPGRADE if upgrade else self._link.own_lines
        head = request.encode(self._link.target_prefix, own_lines)

        self._may_upgrade = upgrade
        self._chunked = "Transfer-Encoding" in request.headers
        first = body.read_nowait()
        if not body.exhausted or len(first) > READ_BUFFER:  # More than one write to the socket.
            self.protocol.begin_upload()
        self._write(head, first, last=body.exhausted)
        if not self._sent:
            self._upload = asyncio.create_task(self._send_rest(body))

    async def read_head(self) -> ReplyHead:
        """The next head, which may be an interim one such as ``100 Continue``."""
        try:
            head, self._reply = await self.protocol.read()
        except _LOST as error:
            raise self._failure(error) from None

        if head.code == SWITCHING_PROTOCOLS and not (self._may_upgrade and head.upgrade):
            raise self._failure(HttpProcessingError())

        self.protocol.on_closed_by_upstream = None
        self._answered, self._is_streamed = head.code >= 200, bool(head.chunked)
        if not self._answered and self.protocol.connected:
            self.protocol.start_timeout()  # aiohttp stops it after any head that has no body.
        elif self._sent and head.code < 300:
            self.protocol.end_upload()  # Otherwise a long stream would hold a third descriptor.
        return head

    def read_nowait(self) -> bytes:
        try:
            return self._reply.read_nowait()
        except _LOST as error:
            raise self._failure(error) from None

    async def read(self, receiver: BodySink) -> bytes:
        """The next bytes of the reply's body, which may be none. Meanwhile, some may go to ``receiver``."""
        try:
            if self.protocol.may_pass_on:
                await self.protocol.pass_on_body(receiver)
                chunk = self._reply.read_nowait()
            else:
                chunk = await self._reply.readany()
        except _LOST as error:
            raise self._failure(error) from None

        if not chunk and self.protocol.cut_short:
            raise self._failure(ConnectionResetError())
        return chunk

    @property
    def is_complete(self) -> bool:
        """The whole reply has been read."""
        return self._reply.at_eof() and not self.protocol.cut_short

    def close(self) -> None:
        """Keep the connection only after a whole request and a whole reply. Otherwise, drop it at once."""
        if self._upload:
            self._upload.cancel()
        self.protocol.end_upload()

        if not (self._sent and self._answered and self.is_complete) or self.protocol.writing_paused:
            self.protocol.abort()
            self._connection.close()
        elif self._is_streamed and not self.protocol.should_close:
            release_after_stream(self._link, self._connection)
        else:
            self._connection.release()

    def _write(self, head: bytes, data: bytes, *, last: bool) -> None:
        self._transport.write(head + (as_chunk(data, last=last) if self._chunked else data))
        self._sent = last

        # The timeout is for silence in both directions. Once a reply has begun, only its own bytes count.
        if not self._answered:
            self.protocol.start_timeout()

    async def _send_rest(self, body: RequestBody) -> None:
        writer = StreamWriter(self.protocol, asyncio.get_running_loop())
        try:
            while not self._sent:
                await writer.drain()
                data = await body.read()
                if not self.protocol.is_connected():
                    return
                self._write(b"", data, last=body.exhausted)
        except _LOST:
            # The client's loss cancels the handler. The upstream's shows in its reply, if it had sent one.
            return

    def _failure(self, error: Exception) -> Failure:
        name = self._link.name
        if isinstance(error, TimeoutError):
            message = f"upstream {name} was silent for {self._link.read_timeout}"
            return Failure(RequestOutcome.TIMEOUT, 504, "upstream_timeout", message)

        problem = "sent invalid HTTP" if isinstance(error, HttpProcessingError) else "closed the connection"
        return Failure(RequestOutcome.BROKEN, 502, "upstream_broken", f"upstream {name} {problem}")
