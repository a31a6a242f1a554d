"""Talks to a running proxy's JSON API."""

import secrets
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from servedby import __version__
from servedby.admin.documents import ErrorDocument, Page, TokenHint
from servedby.admin.token import CHALLENGE_HEADER, hinted_token
from servedby.cli.shared.calling import Caller, ErrorReply, Unavailable, read_token
from servedby.cli.shared.terminal import printable
from servedby.config.schema import Admin
from servedby.config.values import Address
from servedby.errors import UserError
from servedby.files import decode_json

TOKEN_VARIABLE = "SERVEDBY_ADMIN_TOKEN"
TIMEOUT_SECONDS = 60

T = TypeVar("T")


class AdminClient:
    def __init__(self, url: str | None, config: Path | None) -> None:
        admin = Admin()
        if config:
            from servedby.config.loading import load_config  # Most calls have no file, and start sooner.

            admin = load_config(config).admin

        self._caller = Caller("--admin", url, admin.listen, read_token(TOKEN_VARIABLE, admin.token))
        self.url = self._caller.url
        self._is_local = url is None or Address(urlsplit(self.url).hostname or "", 0).is_loopback

    def target(self, name: str, kind: type[T]) -> T:
        return self.call("GET", target_path(name), kind)

    def targets(self, kind: type[T]) -> list[T]:
        found: list[T] = []
        cursor: int | None = 0
        while cursor is not None:
            page = self.call("GET", f"/targets?limit=200&cursor={cursor}", Page[kind])  # type: ignore[valid-type]
            found += page.items
            cursor = page.next
        return found

    def call(self, method: str, path: str, kind: type[T], body: object = None) -> T:
        name = f"is {self.url} the admin port of servedby {__version__}? Its reply can't be read"
        return decode_json(self.fetch(method, path, body), kind, name)

    def fetch(self, method: str, path: str, body: object = None, timeout: float = TIMEOUT_SECONDS) -> bytes:
        challenge = secrets.token_urlsafe()
        try:
            headers = {CHALLENGE_HEADER: challenge}
            return b"".join(self._caller.call(method, f"/api/v1{path}", body, timeout, headers))
        except ErrorReply as error:
            status, refusal = error.status, self._read_refusal(error)

        if refusal.token_hint and self._is_local and self._take_local_token(refusal.token_hint, challenge):
            return self.fetch(method, path, body, timeout)

        message = printable(refusal.error)
        if status == HTTPStatus.UNAUTHORIZED:
            message += f"; put it in {TOKEN_VARIABLE}"
        raise Unavailable(message) if status >= HTTPStatus.INTERNAL_SERVER_ERROR else UserError(message)

    def _read_refusal(self, error: ErrorReply) -> ErrorDocument:
        try:
            return msgspec.json.decode(error.body, type=ErrorDocument)
        except msgspec.DecodeError:
            return ErrorDocument(f"{self.url} answered HTTP {error.status}; is it the proxy's admin port?")

    def _take_local_token(self, hint: TokenHint, challenge: str) -> bool:
        """Say whether a new token was found. Later calls then go straight to the proxy that generated it."""
        address = Address(hint.host, urlsplit(self.url).port or 80)
        try:
            token = hinted_token(hint, address, challenge)
        except UserError as error:
            advice = f"run this as the proxy's user, or put the token in {TOKEN_VARIABLE}"
            raise UserError(f"this call needs the admin token ({printable(str(error))}); {advice}") from None

        if token is None or token == self._caller.token:
            return False
        self._caller.url, self._caller.token = f"http://{address}", token
        return True


def target_path(name: str, action: str = "") -> str:
    return f"/targets/{quote(name, safe='')}{action}"
