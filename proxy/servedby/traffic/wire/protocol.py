"""aiohttp's end of a connection to an upstream, exact about how a reply ends and cheap for each event."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from servedby.http.client import DrainingProtocol
from servedby.traffic.wire.framing import only_chunk
from servedby.traffic.wire.refusal import UnreadReply


class UpstreamProtocol(DrainingProtocol):
    """Ends a body that lost its connection, and says whether it is whole.

    aiohttp alone would discard the bytes that had arrived, wait for ever after a malformed chunk, and take
    a reset for the end of a body that has no length.
    """

    cut_short = False
    used = False
    on_closed_by_upstream: Callable[[], None] | None = None

    _unread: UnreadReply | None = None  # During an upload.
    _has_paused = False  # During this reply.
    _pass_on: Callable[[bytes], bool] | None = None
    _passing: asyncio.Future[None]
    _is_between_chunks = False

    def begin_upload(self) -> None:
        if self.transport and self.is_connected():
            with contextlib.suppress(OSError):  # With no descriptor to spare, the upload still goes.
                self._unread = UnreadReply(self.transport)

    def end_upload(self) -> None:
        if self._unread:
            self._unread.close()
            self._unread = None

    def connection_lost(self, exc: BaseException | None) -> None:
        if self.on_closed_by_upstream and self.transport:  # We let go of the transport when we close it.
            self.on_closed_by_upstream()

        self.parse_the_rest()
        if self._unread and (unread := self._unread.read()):
            self.data_received(unread)
        self.end_upload()

        body = self._payload
        self._payload = None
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
        self._has_paused = self._is_between_chunks = False
        super().set_response_params(**options)

    @property
    def may_pass_on(self) -> bool:
        body = self._payload
        return body is not None and not (
            body._buffer or body.is_eof() or body.exception() or self._has_paused
        )

    async def pass_on_body(self, pass_on: Callable[[bytes], bool]) -> None:
        """Give each piece but the last straight to ``pass_on``, until it returns that it can take no more.

        Waking a task for each event of a stream would be most of what forwarding it costs.
        """
        body = self._payload
        assert body is not None
        self._passing = body._eof_waiter = self._loop.create_future()  # Also told of the end, or an error.
        self._pass_on = pass_on
        try:
            await self._passing
        finally:
            self._pass_on = body._eof_waiter = None

    def data_received(self, data: bytes) -> None:
        if self._pass_on is None or self._passing.done():
            self._is_between_chunks = False
            super().data_received(data)
            return

        # Most packets of a stream are one whole chunk. Once the parser has read a packet as just that, it
        # stands between two chunks, and would stand there again after each further one. So it can be skipped.
        piece = only_chunk(data)
        if piece and self._is_between_chunks:
            self._heard_at = time.monotonic()
        else:
            self._is_between_chunks, body = False, self._payload
            super().data_received(data)
            if self._passing.done():
                return
            if body is None or self._has_paused:
                self._passing.set_result(None)
                return
            parsed = body.read_nowait()
            piece, self._is_between_chunks = parsed, bool(piece) and parsed == piece

        try:
            if not self._pass_on(piece):
                self._passing.set_result(None)
        except Exception as error:  # Or the event loop would log its words, which may quote the reply.
            self._passing.set_exception(error)

    def pause_reading(self) -> None:
        self._has_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp calls this after every read. Its parser can lag behind only once it has been paused."""
        if self._has_paused:
            super().resume_reading(resume_parser)

    def _reschedule_timeout(self) -> None:
        """aiohttp would make a new timer for every packet. We keep one, and ask the time when it rings."""
        self._heard_at = time.monotonic()
        if self._read_timeout_handle is None:
            super()._reschedule_timeout()

    def _on_read_timeout(self) -> None:
        left = self._heard_at + (self._read_timeout or 0) - time.monotonic()
        if left > 0:
            self._read_timeout_handle = self._loop.call_later(left, self._on_read_timeout)
        else:
            super()._on_read_timeout()
