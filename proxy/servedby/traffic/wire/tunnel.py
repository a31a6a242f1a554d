"""Joins two connections after a WebSocket handshake.

Frames are never parsed, so subprotocols, extensions, pings, sizes and close codes all stay between the app
and the upstream.
"""

import asyncio
from collections.abc import Callable

from aiohttp import web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import StreamWriter
from aiohttp.streams import StreamReader

from servedby.traffic.wire.framing import READ_BUFFER
from servedby.traffic.wire.upstream import UpstreamCall


class _Pipe:
    """Carries bytes in one direction. It takes the place of aiohttp's WebSocket parser."""

    def __init__(self, source: BaseProtocol, sink: BaseProtocol, is_allowed: Callable[[], bool]) -> None:
        self.reader = StreamReader(source, READ_BUFFER)
        self._source = source
        self._sink = sink
        self._is_allowed = is_allowed

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.reader.feed_eof()

    async def run(self) -> None:
        writer = StreamWriter(self._sink, asyncio.get_running_loop())
        try:
            while self._source.connected and (data := await self.reader.readany()) and self._is_allowed():
                await writer.write(data)
        except OSError:
            return

    def close(self) -> None:
        """Pass on what is left, which is often the close frame."""
        transport = self._sink.transport
        if transport and not transport.is_closing():
            transport.write(self.reader.read_nowait() if self._is_allowed() else b"")
            transport.close()


async def splice(request: web.BaseRequest, call: UpstreamCall, may_send: Callable[[], bool]) -> None:
    """Return when either side closes, or when the app sends something while ``may_send`` says no."""
    app, upstream = request.protocol, call.protocol
    outward, inward = _Pipe(app, upstream, may_send), _Pipe(upstream, app, lambda: True)

    upstream.read_timeout = None  # A quiet WebSocket is not a fault, and its ends have pings.
    upstream.set_parser(inward, inward.reader)
    app.set_parser(outward)  # type: ignore[arg-type]

    tasks = [asyncio.create_task(pipe.run()) for pipe in (outward, inward)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outward.close()
        inward.close()
        upstream.close()  # Lets go of the transport, which still has the last bytes to flush.
