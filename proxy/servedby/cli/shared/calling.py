"""Calling a running proxy: where it is, which token to offer, and one request.

This uses urllib, since importing aiohttp would double the time that `status` and `gate` take.
"""

import os
import urllib.request
from collections.abc import Iterator, Mapping
from http.client import HTTPException, IncompleteRead
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, urlsplit

import msgspec

from servedby.cli.shared.options import parsed
from servedby.config.values import Address, HttpUrl
from servedby.errors import UserError
from servedby.files import MIB
from servedby.secret import Secret, SecretSource

MOST_ERROR_BYTES = 1 * MIB


class Unavailable(UserError):
    """The proxy, or its database, does not answer."""


class ErrorReply(Exception):
    """A status that is no success. Each port words its refusals in its own way."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        self.body = body


class Caller:
    """``flag`` is the option that gave ``url``. Without one, the proxy is looked for where it listens."""

    def __init__(self, flag: str, url: str | None, listen: Address, token: Secret | None) -> None:
        url = url or str(Address("localhost", listen.port) if listen.is_wildcard else listen)
        self.url = parsed(flag, HttpUrl.parse, url if "://" in url else f"http://{url}").removesuffix("/v1")
        self._flag = flag
        self.token = token

    def call(
        self, method: str, path: str, body: object, timeout: float, headers: Mapping[str, str] | None = None
    ) -> Iterator[bytes]:
        """The reply's body, as it arrives. ``timeout`` limits silence. Raises ErrorReply or Unavailable."""
        data = None if body is None else msgspec.json.encode(body)
        parts = urlsplit(self.url)
        url = parts._replace(path=quote(parts.path, safe="/%")).geturl()
        all_headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(url + path, data, all_headers, method=method)
        if self.token is not None:
            # http.client encodes a header as Latin-1, and the proxy reads it as UTF-8.
            value = f"Bearer {self.token.reveal()}".encode().decode("latin-1")
            request.add_unredirected_header("Authorization", value)

        try:
            yield from _send(request, timeout)
        except (OSError, HTTPException, UnicodeError) as error:
            raise Unavailable(f"no proxy answers at {self.url} ({_cause(error)}); see {self._flag}") from None


class _RedirectsOfGet(urllib.request.HTTPRedirectHandler):
    """urllib would send a redirected POST again as a GET, which does nothing and may look like a success."""

    def redirect_request(self, req: urllib.request.Request, *rest: Any) -> urllib.request.Request | None:
        return super().redirect_request(req, *rest) if req.method == "GET" else None


def _send(request: urllib.request.Request, timeout: float) -> Iterator[bytes]:
    """The proxy is called directly, whatever `http_proxy` says."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _RedirectsOfGet)

    try:
        with opener.open(request, timeout=timeout) as reply:
            while piece := reply.read1():
                yield piece
            if reply.length:
                raise IncompleteRead(b"")
    except HTTPError as error:
        raise ErrorReply(error.code, error.read(MOST_ERROR_BYTES)) from None


def _cause(error: BaseException | str) -> str:
    """In the system's words or our own. The library's could quote the token, or what the server sent."""
    if isinstance(error, URLError):
        return _cause(error.reason)
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return "the reply broke off" if isinstance(error, IncompleteRead) else "no valid HTTP exchange"


def read_token(variable: str, configured: SecretSource) -> Secret | None:
    """The variable wins over the configuration."""
    return (SecretSource(variable) if os.environ.get(variable) else configured).read()
