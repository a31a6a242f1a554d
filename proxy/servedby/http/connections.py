"""Outbound connections that lose no byte of a reply when they close."""

import asyncio
import functools
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler


class DrainingProtocol(ResponseHandler):
    """Parses all that has arrived before it lets a closed connection go.

    aiohttp pauses its parser for a slow reader, and discards what the parser holds when the connection is
    lost. TLS can deliver a reply's last bytes together with the close, so a whole reply would seem cut short.
    """

    _is_lost = False

    def pause_reading(self) -> None:
        if not self._is_lost:
            super().pause_reading()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.parse_the_rest()
        super().connection_lost(exc)

    def parse_the_rest(self) -> None:
        self._is_lost = True
        if self._payload is not None and not self._payload.is_eof():
            self.data_received(b"")


def connector(protocol: type[ResponseHandler] = DrainingProtocol, **options: Any) -> aiohttp.TCPConnector:
    """aiohttp's connector, which has no documented way to take another protocol."""
    made = aiohttp.TCPConnector(**options)
    made._factory = functools.partial(protocol, loop=asyncio.get_running_loop())
    return made
