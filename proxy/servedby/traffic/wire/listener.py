"""Accepts apps' connections, and lets them finish at shutdown."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from aiohttp import web

from servedby.traffic.wire.connection import AppConnection
from servedby.traffic.wire.downstream import reset

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

BACKLOG = 4096  # Linux's own ceiling. The default of 100 would drop connections in a burst.
_DRAIN_POLL_SECONDS = 0.05


class Listener:
    def __init__(self, server: web.Server) -> None:
        self._server = server
        self._accepting: asyncio.Server | None = None

    async def start(self, sock: socket.socket) -> None:
        self._accepting = await asyncio.get_running_loop().create_server(
            lambda: AppConnection(self._server), sock=sock, backlog=BACKLOG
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
    def _connections(self) -> list[AppConnection]:
        return [each for each in self._server.connections if isinstance(each, AppConnection)]
