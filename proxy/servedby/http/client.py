"""The client for every request of our own: probes, blind tests, the bank and the heartbeat.

- Certificates: a ``ca_file`` replaces the system's roots. Nothing turns verification off.
- Proxies: a configured upstream is reached through its own ``proxy`` alone, so that probes and traffic go the
  same way. Any other URL takes ``environment_proxy``.
- No cookie is kept, ``.netrc`` is never read, and no request is sent twice.
"""

import asyncio
import os
import ssl
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp.http import HttpProcessingError

from servedby.errors import UserError
from servedby.files import KIB
from servedby.http.internals import ClientProtocol, never_resend, use_protocol
from servedby.http.resolver import Resolver
from servedby.secret import Secret

CHUNK_BYTES = 8 * KIB  # How much of a reply is handled before traffic gets the event loop back.
LONGEST_HEADER = 64 * KIB  # Gateways send long policies and cookies.

MALFORMED = HttpProcessingError  # Bytes that are not HTTP, in a request or a reply.

# OSError covers TimeoutError. aiohttp raises ValueError for a header or a host name that it cannot send.
BROKEN = (aiohttp.ClientError, MALFORMED, OSError, ValueError)


async def open_session(
    *,
    ca_file: Path | None = None,
    proxy: Secret | None = None,
    connect_timeout: float | None = None,
    read_timeout: float | None = None,
) -> aiohttp.ClientSession:
    """``read_timeout`` limits silence, not total time. Raises UserError for an unusable ``ca_file``.

    The User-Agent stays aiohttp's, which countless apps send. A missing one would make probes stand out.
    """
    session = aiohttp.ClientSession(
        connector=connector(_SingleUseProtocol, ssl=await trust(ca_file)),
        proxy=proxy.reveal() if proxy else None,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=connect_timeout, sock_read=read_timeout),
        max_field_size=LONGEST_HEADER,
    )
    never_resend(session)
    return session


def environment_proxy(url: str) -> Secret | None:
    """What ``https_proxy``, ``http_proxy`` and ``no_proxy`` say of this URL."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return Secret(proxy if "://" in proxy else f"http://{proxy}")


async def trust(ca_file: Path | None) -> ssl.SSLContext | bool:
    """aiohttp's ``ssl`` option. A bundle takes tens of milliseconds to load, so a thread does it."""
    if ca_file is None:
        return True
    try:
        context = await asyncio.to_thread(ssl.create_default_context, cafile=ca_file)
    except OSError as error:
        raise UserError(f"{ca_file}: cannot load certificates: {error.strerror}") from None
    context.set_alpn_protocols(["http/1.1"])
    return context


def describe(error: BaseException) -> str:
    """Describe one of BROKEN. aiohttp's own messages quote URLs, which may hold a key or a password."""
    match error:
        case aiohttp.ClientHttpProxyError():
            return f"the outbound proxy answered {error.status}"
        case aiohttp.ClientProxyConnectionError():
            return "no connection to the outbound proxy"
        case aiohttp.ClientConnectorCertificateError():
            return "its TLS certificate is not trusted"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientConnectorDNSError():
            return "the host name does not resolve"
        case aiohttp.ClientConnectorError(errno=int(number)) if number > 0:
            return f"the connection failed: {os.strerror(number)}"
    return next((words for kind, words in _OTHER_CAUSES if isinstance(error, kind)), "the connection failed")


_OTHER_CAUSES = (
    (aiohttp.ConnectionTimeoutError, "timed out while connecting"),
    (TimeoutError, "timed out waiting for a reply"),
    (aiohttp.ClientConnectorError, "the connection failed"),
    (aiohttp.TooManyRedirects, "too many redirects"),
    (aiohttp.ClientResponseError | MALFORMED, "not a valid HTTP reply"),
    (aiohttp.ClientPayloadError, "the reply broke off"),
    (aiohttp.ClientConnectionError | ConnectionError, "the server closed the connection"),
    (aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError, "the URL, or that of its proxy, is not valid"),
    (ValueError, "the host name or a header holds a character that can't be sent"),
)


class ReplyBody:
    """A reply's body, read in small pieces.

    After a malformed chunk, aiohttp closes the connection and does not tell the body. A reader that was
    waiting would then wait for ever, and one that came later would get a RuntimeError.
    """

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._content = response.content
        self._has_begun = False

        protocol = response.connection and response.connection.protocol
        if protocol is not None and (closed := protocol.closed):
            closed.add_done_callback(self._on_closed)

    @property
    def received(self) -> int:
        return self._content.total_bytes

    async def read(self) -> bytes:
        """The next bytes, or none at the end. Raises one of BROKEN."""
        if self._has_begun:
            await asyncio.sleep(0)  # Reading does not yield while bytes are waiting.
        self._has_begun = True

        try:
            return await self._content.read(CHUNK_BYTES)
        except RuntimeError:
            raise aiohttp.ClientPayloadError from None

    async def read_up_to(self, limit: int) -> bytes:
        """Read to the end, or to just past ``limit``."""
        data = bytearray()
        while len(data) <= limit and (chunk := await self.read()):
            data += chunk
        return bytes(data)

    def _on_closed(self, closed: asyncio.Future[None]) -> None:
        if not closed.cancelled():
            closed.exception()  # Otherwise asyncio would log that nobody retrieved it.
        if not (self._content.is_eof() or self._content.exception()):
            self._content.set_exception(aiohttp.ClientPayloadError())


class _SingleUseProtocol(ClientProtocol):
    """Our requests are too few to gain from reusing a connection, which the server may be about to close.

    aiohttp's own ``force_close`` would add ``Connection: close``, by which a relay could spot probes.
    """

    @property
    def should_close(self) -> bool:
        return True


def connector(protocol: type[ClientProtocol], **options: Any) -> aiohttp.TCPConnector:
    made = aiohttp.TCPConnector(resolver=Resolver(), limit=0, **options)
    use_protocol(made, protocol)
    return made
