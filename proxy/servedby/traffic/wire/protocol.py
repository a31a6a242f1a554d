"""Our end of a connection to an upstream. It knows how a reply ended, and passes events on cheaply."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any, Protocol

from servedby.files import KIB
from servedby.http.internals import ClientProtocol, has_unread, signal_end
from servedby.traffic.wire.framing import READ_BUFFER, content_of, is_whole_chunks

MOST_UNNOTED_BYTES = 8 * KIB  # Some dozens of events, which cost far less to read together than one by one.

WriteChunk = Callable[[bytes], None]


class BodySink(Protocol):
    """Where a reply's body goes."""

    def send(self, piece: bytes) -> None: ...

    def chunk_writer(self) -> WriteChunk | None:
        """Return a function that sends chunks with the framing they came in, if that may be done now."""

    def note(self, piece: bytes) -> bool:
        """Called with all that was sent in either way, in order. Returns whether the app can take more."""


class UpstreamProtocol(ClientProtocol):
    """Ends a body that lost its connection, and says whether it is whole.

    aiohttp alone would discard the bytes that had arrived, wait for ever after a malformed chunk, and take
    a reset for the end of a body that has no length.
    """

    cut_short = False
    used = False
    on_closed_by_upstream: Callable[[], None] | None = None

    _second_socket: socket.socket | None = None  # During an upload.
    _has_paused = False  # During this reply.

    # While the body is being passed on.
    _receiver: BodySink | None = None
    _passing: asyncio.Future[None]
    _write_chunk: WriteChunk | None = None  # Only while the parser stands between two chunks.
    _unnoted: bytearray

    def begin_upload(self) -> None:
        """Keep a way to read the reply of an upstream that refuses the upload and closes.

        That makes our next write fail, and the transport then reads no more. The reply is still in the
        kernel's buffer, where a second descriptor can reach it. Over TLS we could not decrypt it.
        """
        if self.transport and self.is_connected() and not self.transport.get_extra_info("ssl_object"):
            with contextlib.suppress(OSError):  # With no descriptor to spare, the upload still goes.
                self._second_socket = self.transport.get_extra_info("socket").dup()

    def end_upload(self) -> None:
        if self._second_socket:
            self._second_socket.close()
            self._second_socket = None

    def connection_lost(self, exc: BaseException | None) -> None:
        if self.on_closed_by_upstream and self.transport:  # We let go of the transport when we close it.
            self.on_closed_by_upstream()

        self.parse_the_rest()
        if self._second_socket:
            with contextlib.suppress(OSError):
                self.data_received(self._second_socket.recv(READ_BUFFER, socket.MSG_DONTWAIT))
        self.end_upload()

        body = self.detach_body()
        was_open = body is not None and not body.is_eof()
        super().connection_lost(exc)

        if body is not None and was_open:
            self.cut_short = exc is not None or not body.is_eof()
            body.feed_eof()

    def eof_received(self) -> None:
        # TLS takes a moment more to close, and the pool must not hand this connection out meanwhile.
        self.force_close()
        super().eof_received()

    def set_response_params(self, **options: Any) -> None:
        self._has_paused = False
        super().set_response_params(**options)

    @property
    def may_pass_on(self) -> bool:
        body = self.body
        return body is not None and not (
            has_unread(body) or body.is_eof() or body.exception() or self._has_paused
        )

    async def pass_on_body(self, receiver: BodySink) -> None:
        """Give each piece but the last straight to ``receiver``, until it can take no more.

        Waking a task for each event of a stream would be most of what forwarding it costs.
        """
        body = self.body
        assert body is not None
        self._passing = asyncio.get_running_loop().create_future()
        signal_end(body, self._passing)
        self._receiver, self._unnoted = receiver, bytearray()
        try:
            await self._passing
        finally:
            self._receiver = self._write_chunk = None
            signal_end(body, None)
            if self._unnoted:
                receiver.note(bytes(self._unnoted))
                self._unnoted.clear()

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        if receiver is None or self._passing.done():
            super().data_received(data)
            return

        # Most packets of a stream are whole chunks. Once the parser has read a packet as just that, it
        # stands between two chunks, and would stand there again after each further one. So it can be skipped.
        try:
            if self._write_chunk and (content := content_of(data)):
                self._write_chunk(data)
                self.heard_at = time.monotonic()
                self._unnoted += content
                if len(self._unnoted) > MOST_UNNOTED_BYTES:
                    self._note(receiver)
            else:
                self._parse_for(receiver, data)
        except Exception as error:  # The event loop would log its message, which may quote the reply.
            self._passing.set_exception(error)

    def _parse_for(self, receiver: BodySink, data: bytes) -> None:
        body = self.body
        super().data_received(data)
        if self._passing.done():
            return
        if body is None or self._has_paused:
            self._passing.set_result(None)
            return

        piece = body.read_nowait()
        receiver.send(piece)
        self._unnoted += piece
        self._note(receiver)
        self._write_chunk = receiver.chunk_writer() if is_whole_chunks(data, piece) else None

    def _note(self, receiver: BodySink) -> None:
        piece, self._unnoted = bytes(self._unnoted), bytearray()
        if not receiver.note(piece):
            self._passing.set_result(None)

    def pause_reading(self) -> None:
        self._has_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp calls this after every read. Its parser can lag behind only once it has been paused."""
        if self._has_paused:
            super().resume_reading(resume_parser)
