"""Joins two connections after a WebSocket handshake.

Frames are never parsed, so subprotocols, extensions, pings, sizes and close codes all stay between the app
and the upstream.
"""

import asyncio

from aiohttp import web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import StreamWriter
from aiohttp.streams import StreamReader

from servedby.traffic.wire.framing import READ_BUFFER
from servedby.traffic.wire.upstream import Exchange


class _Pipe:
    """One direction. It stands where aiohttp expects a WebSocket parser."""

    def __init__(self, source: BaseProtocol, sink: BaseProtocol) -> None:
        self.reader = StreamReader(source, READ_BUFFER)
        self._source = source
        self._sink = sink

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.reader.feed_eof()

    async def run(self) -> None:
        writer = StreamWriter(self._sink, asyncio.get_running_loop())
        try:
            while self._source.connected and (data := await self.reader.readany()):
                await writer.write(data)
        except OSError:
            return

    def close(self) -> None:
        """Pass on what is left, which is often the close frame."""
        transport = self._sink.transport
        if transport and not transport.is_closing():
            transport.write(self.reader.read_nowait())
            transport.close()


async def splice(request: web.BaseRequest, exchange: Exchange) -> None:
    """Return when either side closes."""
    app, upstream = request.protocol, exchange.protocol
    outward, inward = _Pipe(app, upstream), _Pipe(upstream, app)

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
