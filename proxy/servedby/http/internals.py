"""Every use of a private name of aiohttp, each with its reason. Check this file when aiohttp is upgraded.

A test fails if another module uses such a name, and tests over real sockets pin what each one does.
"""

import asyncio
import functools
import time
from typing import TYPE_CHECKING, Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http_parser import HeadersParser, HttpRequestParserPy

if TYPE_CHECKING:  # Commands use the client alone, and the server is slow to import.
    from aiohttp import web


class ClientProtocol(ResponseHandler):
    """aiohttp's end of a connection to a server, which loses no bytes and sets few timers."""

    heard_at = 0.0  # When the server last sent something, on the monotonic clock.

    _is_lost = False
    _awaits_server = False
    _timer_ends_at = 0.0
    _silence_timer: asyncio.TimerHandle | None = None

    @property
    def body(self) -> aiohttp.StreamReader | None:
        """The body that is arriving. aiohttp gives it out only once, together with its head."""
        return self._payload

    def detach_body(self) -> aiohttp.StreamReader | None:
        """Keep aiohttp from setting an error on the body, which would hide the bytes that have arrived."""
        body, self._payload = self._payload, None
        return body

    def parse_the_rest(self) -> None:
        """aiohttp pauses its parser for a slow reader, and discards what it holds when the connection ends.

        TLS can deliver a reply's last bytes together with the close, so a whole reply would seem cut short.
        """
        self._is_lost = True
        if self.body is not None and not self.body.is_eof():
            self.data_received(b"")

    def pause_reading(self) -> None:
        if not self._is_lost:
            super().pause_reading()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.parse_the_rest()
        super().connection_lost(exc)
        if self._silence_timer:
            self._silence_timer.cancel()

    def _reschedule_timeout(self) -> None:
        """aiohttp would make a new timer for every packet. We keep one, and check the time when it ends."""
        self.heard_at, self._awaits_server = time.monotonic(), True
        timeout = self.read_timeout
        if timeout and (self._silence_timer is None or self.heard_at + timeout < self._timer_ends_at):
            self._set_timer(timeout)

    def _drop_timeout(self) -> None:
        """The timer goes on, so that the next request on this connection needs no new one."""
        self._awaits_server = False

    def _set_timer(self, seconds: float) -> None:
        if self._silence_timer:
            self._silence_timer.cancel()
        self._timer_ends_at = time.monotonic() + seconds
        self._silence_timer = asyncio.get_running_loop().call_later(seconds, self._check_silence)

    def _check_silence(self) -> None:
        self._silence_timer = None
        if self._awaits_server and self.read_timeout:
            if (left := self.heard_at + self.read_timeout - time.monotonic()) > 0:
                self._set_timer(left)
            else:
                self._on_read_timeout()


def use_protocol(connector: aiohttp.TCPConnector, protocol: type[ResponseHandler]) -> None:
    """A connector has no documented way to take another protocol."""
    connector._factory = functools.partial(protocol, loop=asyncio.get_running_loop())


def never_resend(session: aiohttp.ClientSession) -> None:
    """aiohttp sends some requests again when their connection fails, and has no option to stop that."""
    session._retry_connection = False


def has_unread(body: aiohttp.StreamReader) -> bool:
    """The documented way to find out is to read, which takes the bytes."""
    return bool(body._buffer)


def signal_end(body: aiohttp.StreamReader, future: asyncio.Future[None] | None) -> None:
    """Have the body's end, or its error, set this future. Unlike in ``wait_eof``, we may set it too."""
    body._eof_waiter = future


def has_requests(connection: "web.RequestHandler") -> bool:
    """Whether one is being served or waits for its turn. A shutdown waits for those."""
    return bool(connection._request_in_progress or connection._messages)


def has_malformed_body(connection: "web.RequestHandler") -> bool:
    """aiohttp queues a malformed chunk as if it were the next request, and leaves this one waiting."""
    request = connection._current_request
    return bool(connection._messages and request and not request.content.is_eof())


def swap_parser(connection: "web.RequestHandler", parser: Any) -> Any:
    """Return the parser that the connection had. It refuses repeated headers, which a proxy must pass on."""
    fast, connection._parser = connection._parser, parser
    return fast


def python_parser(connection: "web.RequestHandler", headers: HeadersParser, **options: Any) -> Any:
    """Only aiohttp's parser in Python can read headers in another way, and it has no option for that."""
    queue_size = connection._max_msg_queue_size
    parser = HttpRequestParserPy(
        connection, asyncio.get_running_loop(), max_msg_queue_size=queue_size, **options
    )
    parser._headers_parser = headers
    return parser
