"""aiohttp's end of a connection to an upstream, exact about how a reply ends and cheap for each event."""

import time
from collections.abc import Callable

from servedby.http.client import DrainingProtocol


class UpstreamProtocol(DrainingProtocol):
    """Ends a body that lost its connection, and says whether it is whole.

    aiohttp alone would discard the bytes that had arrived, wait for ever after a malformed chunk, and take
    a reset for the end of a body that has no length.
    """

    cut_short = False
    used = False
    has_paused = False
    on_data: Callable[[], None] | None = None  # Called once each packet has been parsed.
    on_closed_by_upstream: Callable[[], None] | None = None

    def connection_lost(self, exc: BaseException | None) -> None:
        if self.on_closed_by_upstream and self.transport:  # We let go of the transport when we close it.
            self.on_closed_by_upstream()

        self.on_data = None
        body = self._payload
        self.parse_the_rest()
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

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.on_data:
            self.on_data()

    def pause_reading(self) -> None:
        self.has_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp calls this after every read. Its parser can lag behind only once it has been paused."""
        if self.has_paused:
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
