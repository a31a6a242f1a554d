"""Calling a running proxy: where it is, which token to offer, and one request."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from http import HTTPStatus

import msgspec
from yarl import URL

from servedby.cli.shared.options import parsed
from servedby.config.values import Address, HttpUrl
from servedby.errors import UserError
from servedby.files import MIB
from servedby.http.client import BROKEN, ReplyBody, describe, open_session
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
        self._token = token

    def call(
        self, method: str, path: str, body: object, timeout: float, headers: Mapping[str, str] | None = None
    ) -> Iterator[bytes]:
        """The reply's body, as it arrives. ``timeout`` limits silence. Raises ErrorReply or Unavailable."""
        pieces = self._call(
            method, path, body, timeout, {"Content-Type": "application/json", **(headers or {})}
        )

        async def next_piece() -> bytes:
            return await anext(pieces, b"")

        with asyncio.Runner() as runner:  # Closing it also closes `pieces`, and with that the connection.
            try:
                while piece := runner.run(next_piece()):
                    yield piece
            except BROKEN as error:
                message = f"no proxy answers at {self.url} ({describe(error)}); see {self._flag}"
                raise Unavailable(message) from None

    async def _call(
        self, method: str, path: str, body: object, timeout: float, headers: dict[str, str]
    ) -> AsyncIterator[bytes]:
        if self._token is not None:
            headers["Authorization"] = f"Bearer {self._token.reveal()}"
        data = None if body is None else msgspec.json.encode(body)
        url = URL(str(URL(self.url)).rstrip("/") + path, encoded=True)  # A target's name is already quoted.

        async with (
            await open_session(connect_timeout=timeout, read_timeout=timeout) as session,
            session.request(
                method, url, data=data, headers=headers, allow_redirects=method == "GET"
            ) as reply,
        ):
            content = ReplyBody(reply)
            if reply.status >= HTTPStatus.MULTIPLE_CHOICES:
                raise ErrorReply(reply.status, await content.read_up_to(MOST_ERROR_BYTES))
            while piece := await content.read():
                yield piece


def read_token(variable: str, configured: SecretSource) -> Secret | None:
    """The variable wins over the configuration."""
    return (SecretSource(variable) if os.environ.get(variable) else configured).read()
