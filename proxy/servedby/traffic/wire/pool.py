"""Connections to upstreams: how each is reached, and one pool for them all."""

import asyncio
import functools
import socket
import ssl
import time
from typing import cast

import aiohttp
from aiohttp.client_reqrep import ConnectionKey
from aiohttp.connector import Connection
from yarl import URL

from servedby.config.schema import Upstream
from servedby.errors import UserError
from servedby.http.client import connector, describe, trust
from servedby.traffic.outcomes import Failure, RequestOutcome
from servedby.traffic.wire.protocol import UpstreamProtocol

# Node, uvicorn and Apache close an idle connection after 5 s. A request sent just then would be lost.
IDLE_SECONDS = 4.0

# llama.cpp's server closes a connection just after a streamed reply, without saying so. It does so within
# milliseconds, and this leaves room for a busy machine.
SETTLE_SECONDS = 0.5

# Some NAT gateways forget a connection after four silent minutes, and models can reason for longer.
TCP_KEEPALIVE_SECONDS = 60


class _Template(aiohttp.ClientRequest):
    """Tells the connector where to connect, and is never sent. So its key in the pool never changes."""

    @functools.cached_property
    def connection_key(self) -> ConnectionKey:
        return super().connection_key


class Link:
    """How to reach one upstream."""

    def __init__(self, name: str, upstream: Upstream, tls: ssl.SSLContext | bool) -> None:
        origin = URL(upstream.url).origin()
        proxy = URL(upstream.proxy.reveal()) if upstream.proxy else None

        self.name = name
        self.read_timeout = upstream.read_timeout
        self.connect_timeout = aiohttp.ClientTimeout(connect=upstream.connect_timeout)
        self.template = _Template("GET", origin, proxy=proxy, ssl=tls)

        self.keeps_open_after_streams: bool | None = None  # None until we know. Once False, it stays so.

        self.target_prefix = ""
        self.own_lines = f"Host: {origin.host_port_subcomponent}\r\n".encode()

        # TLS goes through a tunnel that aiohttp opens. Plain HTTP is addressed to the proxy itself.
        if proxy and origin.scheme == "http":
            self.target_prefix = str(origin)
            if proxy.user:
                credentials = aiohttp.encode_basic_auth(proxy.user, proxy.password or "")
                self.own_lines += f"Proxy-Authorization: {credentials}\r\n".encode()

    @classmethod
    async def prepare(cls, name: str, upstream: Upstream) -> "Link":
        try:
            return cls(name, upstream, await trust(upstream.ca_file))
        except UserError as error:
            raise UserError(f"upstreams.{name}.ca_file: {error}") from None
        except ValueError:
            raise UserError(f"upstreams.{name}: its url or its proxy is not a valid URL") from None


class Pool:
    def __init__(self) -> None:
        self._connector = connector(UpstreamProtocol, keepalive_timeout=IDLE_SECONDS, socket_factory=_socket)

    async def connect(self, link: Link) -> Connection:
        """Skip pooled connections that have closed. This is safe, because nothing was written to them."""
        try:
            while True:
                connection = await self._connector.connect(link.template, [], link.connect_timeout)
                protocol = cast(UpstreamProtocol, connection.protocol)
                if not protocol.should_close:
                    protocol.used = True
                    return connection

                connection.close()
                if not protocol.used:
                    raise ConnectionResetError
        except TimeoutError:
            message = f"timed out connecting to upstream {link.name}"
            raise Failure(RequestOutcome.TIMEOUT, 504, "upstream_timeout", message) from None
        except (aiohttp.ClientError, OSError) as error:
            message = f"cannot reach upstream {link.name}: {describe(error)}"
            raise Failure(RequestOutcome.UNREACHABLE, 502, "upstream_unreachable", message) from None

    async def close(self) -> None:
        await self._connector.close()


def release_after_stream(link: Link, connection: Connection) -> None:
    """Reuse the connection at once only if this upstream is known to keep it open. Otherwise wait and see."""
    protocol = cast(UpstreamProtocol, connection.protocol)
    ended_at = time.monotonic()

    def note_close() -> None:
        if time.monotonic() - ended_at < SETTLE_SECONDS:
            link.keeps_open_after_streams = False

    def settle() -> None:
        if link.keeps_open_after_streams is None and not protocol.should_close:
            link.keeps_open_after_streams = True
        connection.release()

    protocol.on_closed_by_upstream = note_close
    if link.keeps_open_after_streams:
        connection.release()
    else:
        asyncio.get_running_loop().call_later(SETTLE_SECONDS, settle)


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, TCP_KEEPALIVE_SECONDS)
    return sock
