"""Accepts apps' connections, and lets them finish at shutdown."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from servedby.traffic.faults import log_fault
from servedby.traffic.outcomes import Failure, Outcome
from servedby.traffic.wire.downstream import reset
from servedby.traffic.wire.framing import LONGEST_LINE, MOST_HEADERS, READ_BUFFER

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

BACKLOG = 4096  # Linux's own ceiling. The default of 100 would drop connections in a burst.
_DRAIN_POLL_SECONDS = 0.05


class _Connection(web.RequestHandler):
    @property
    def is_busy(self) -> bool:
        unsent = self.transport.get_write_buffer_size() if self.transport else 0
        return bool(self._request_in_progress or self._messages or unsent)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)

        # aiohttp queues a malformed chunk as if it were the next request, and leaves this one waiting.
        if self._messages and self._current_request and not self._current_request.content.is_eof():
            self.force_close()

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
            return Failure(Outcome.REJECTED, status, "invalid_request", problem).reply(request)

        self.log_exception(exc_info=exc)
        if request.writer.output_size:
            raise ConnectionError("a reply has begun")
        return Failure(Outcome.BROKEN, 502, "proxy_error", "internal error").reply(request)

    def log_exception(self, *args: Any, **kw: Any) -> None:
        # aiohttp also comes here when an app hangs up while the rest of its upload is being discarded.
        if self.connected and (error := kw.get("exc_info")):
            log_fault("serving a request", error)


class Listener:
    def __init__(self, server: web.Server) -> None:
        self._server = server
        self._accepting: asyncio.Server | None = None

    async def start(self, sock: socket.socket) -> None:
        self._accepting = await asyncio.get_running_loop().create_server(
            self._accept, sock=sock, backlog=BACKLOG
        )

    async def drain(self, timeout: float) -> None:
        """aiohttp's own shutdown stops reading at once, which would stall uploads and WebSockets."""
        if self._accepting:
            self._accepting.close()

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await asyncio.sleep(_DRAIN_POLL_SECONDS)  # For requests that are just arriving.
                while any(connection.is_busy for connection in self._connections):
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)

        for connection in self._connections:
            if connection.is_busy and connection.transport:
                reset(connection.transport)
            connection.force_close()
        await self._server.shutdown(_DRAIN_POLL_SECONDS)

    @property
    def _connections(self) -> list[_Connection]:
        return [connection for connection in self._server.connections if isinstance(connection, _Connection)]

    def _accept(self) -> _Connection:
        return _Connection(
            self._server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            read_bufsize=READ_BUFFER,
            max_line_size=LONGEST_LINE,
            max_field_size=LONGEST_LINE,
            max_headers=MOST_HEADERS,
        )
