"""An app's connection to the traffic port."""

import asyncio
import socket
from collections.abc import Iterable
from typing import Any, cast

from aiohttp import web

from servedby.traffic.faults import log_fault
from servedby.traffic.outcomes import Failure, RequestOutcome
from servedby.traffic.wire.framing import LONGEST_LINE, MOST_HEADERS, READ_BUFFER
from servedby.traffic.wire.parsing import RequestParser

_START_OF_HEAD = b"H"
_FIRST_CHECK_SECONDS = 0.01  # For a reset. The pause doubles, up to a second.


class AppConnection(web.RequestHandler):
    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            read_bufsize=READ_BUFFER,
            max_line_size=LONGEST_LINE,
            max_field_size=LONGEST_LINE,
            max_headers=MOST_HEADERS,
        )
        self._requests = RequestParser(self)
        self._parser = cast(Any, self._requests)
        self._answered = 0
        self._is_half_closed = False

        self.harmless_byte = _START_OF_HEAD  # One that may be sent before the rest is known, if there is one.

    @property
    def is_busy(self) -> bool:
        unsent = self.transport.get_write_buffer_size() if self.transport else 0
        return bool(self._request_in_progress or self._messages or unsent)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)

        # aiohttp queues a malformed chunk as if it were the next request, and leaves this one waiting.
        if self._messages and self._current_request and not self._current_request.content.is_eof():
            self.force_close()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Whether to stay open. An app that has only finished sending looks the same as one that has gone.

        The second must stop the upstream at once, so we send a byte: a closed socket answers with a reset.
        """
        transport, request = self.transport, self._current_request
        is_waiting = self._answered < self._request_count and self._requests.last_body.is_eof()
        is_written_by_aiohttp = request is not None and request.writer.output_size
        if not (transport and is_waiting) or self._upgraded or is_written_by_aiohttp:
            return False

        if not self._is_half_closed:
            self._is_half_closed = True
            transport.write(self.harmless_byte)
            if self.harmless_byte == _START_OF_HEAD:
                self.transport = cast(asyncio.Transport, _AfterFirstByte(transport))
            self._abort_if_reset(_FIRST_CHECK_SECONDS)
        return True

    def _abort_if_reset(self, pause: float) -> None:
        """The event loop no longer watches a socket that has ended."""
        if self.transport is None or self.transport.is_closing():
            return
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        else:
            self._loop.call_later(pause, self._abort_if_reset, min(2 * pause, 1))

    async def finish_response(self, *args: Any) -> tuple[web.StreamResponse, bool]:
        self.harmless_byte = b""
        finished = await super().finish_response(*args)
        self.harmless_byte, self._answered = _START_OF_HEAD, self._answered + 1

        if self._is_half_closed and self._answered == self._request_count:
            self.close()
        return finished

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own error pages and logs quote the offending line, which may be the one with the key."""
        if status < 500:
            problem = "the request is not valid HTTP/1.1, or its headers are too large"
            return Failure(RequestOutcome.REJECTED, status, "invalid_request", problem).reply(request)

        self.log_exception(exc_info=exc)
        if request.writer.output_size:
            raise ConnectionError("a reply has begun")
        return Failure(RequestOutcome.BROKEN, 502, "proxy_error", "internal error").reply(request)

    def log_exception(self, *args: Any, **kw: Any) -> None:
        # aiohttp also comes here when an app hangs up while the rest of its upload is being discarded.
        if self.connected and (error := kw.get("exc_info")):
            log_fault("serving a request", error)


class _AfterFirstByte:
    """Stands in for a transport on which the first byte of the next write has already been sent."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._skipped = 1

    def write(self, data: bytes) -> None:
        if data:
            self._transport.write(data[self._skipped :])
            self._skipped = 0

    def writelines(self, pieces: Iterable[bytes]) -> None:
        self.write(b"".join(pieces))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
