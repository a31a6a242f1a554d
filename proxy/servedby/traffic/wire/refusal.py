"""Recovers the reply of an upstream that refuses an upload and closes.

That makes our next write fail, and a transport whose write has failed reads no more. The reply is still in
the kernel's buffer, where a second descriptor can reach it.
"""

import asyncio
import contextlib
import socket
import ssl
from typing import Any

from aiohttp.connector import _SSL_CONTEXT_VERIFIED

from servedby.traffic.wire.framing import READ_BUFFER


class _Tls(ssl.SSLObject):
    """Keeps the buffer through which it is fed, which the event loop does not show."""

    incoming: ssl.MemoryBIO

    @classmethod
    def _create(cls, incoming: ssl.MemoryBIO, *args: Any, **options: Any) -> "_Tls":
        tls: _Tls = super()._create(incoming, *args, **options)  # type: ignore[misc]
        tls.incoming = incoming
        return tls


def recoverable(tls: ssl.SSLContext | bool) -> ssl.SSLContext:
    """The context for aiohttp's ``ssl`` option, made to suit ``UnreadReply``."""
    context = tls if isinstance(tls, ssl.SSLContext) else _SSL_CONTEXT_VERIFIED
    context.sslobject_class = _Tls
    return context


class UnreadReply:
    """The connection stays open until this is closed too."""

    def __init__(self, transport: asyncio.BaseTransport) -> None:
        self._tls: _Tls | None = transport.get_extra_info("ssl_object")
        self._socket: socket.socket = transport.get_extra_info("socket").dup()

    def read(self) -> bytes:
        plain = b""
        with contextlib.suppress(OSError):  # Also how TLS says that there is no more.
            received = self._socket.recv(READ_BUFFER, socket.MSG_DONTWAIT)
            if self._tls is None:
                return received
            self._tls.incoming.write(received)
            while record := self._tls.read(READ_BUFFER):
                plain += record
        return plain

    def close(self) -> None:
        self._socket.close()
