"""Talks to a running proxy's JSON API."""

from http import HTTPStatus
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlencode

import msgspec

from servedby import __version__
from servedby.admin.documents import ErrorDocument, Page, TargetDocument
from servedby.cli.shared.calling import Caller, ErrorReply, Unavailable, read_token
from servedby.cli.shared.options import time_parameter
from servedby.cli.shared.terminal import printable
from servedby.config.loading import load_config
from servedby.config.schema import Admin
from servedby.errors import UserError
from servedby.files import decode_json
from servedby.record.documents import PeriodReport

TOKEN_VARIABLE = "SERVEDBY_ADMIN_TOKEN"
TIMEOUT_SECONDS = 60

T = TypeVar("T")


class AdminClient:
    def __init__(self, url: str | None, config: Path | None) -> None:
        admin = load_config(config).admin if config else Admin()
        self._caller = Caller("--admin", url, admin.listen, read_token(TOKEN_VARIABLE, admin.token))
        self.url = self._caller.url

    def target(self, name: str) -> TargetDocument:
        return self.call("GET", target_path(name), TargetDocument)

    def targets(self) -> list[TargetDocument]:
        found: list[TargetDocument] = []
        cursor: int | None = 0
        while cursor is not None:
            page = self.call("GET", f"/targets?limit=200&cursor={cursor}", Page[TargetDocument])
            found += page.items
            cursor = page.next
        return found

    def report(self, target: str | None, since: str) -> PeriodReport:
        query = {"since": time_parameter("--since", since)} | ({} if target is None else {"target": target})
        return self.call("GET", f"/report?{urlencode(query)}", PeriodReport)

    def call(self, method: str, path: str, kind: type[T], body: object = None) -> T:
        name = f"is {self.url} the admin port of servedby {__version__}? Its reply can't be read"
        return decode_json(self.fetch(method, path, body), kind, name)

    def fetch(self, method: str, path: str, body: object = None, timeout: float = TIMEOUT_SECONDS) -> bytes:
        try:
            return b"".join(self._caller.call(method, f"/api/v1{path}", body, timeout))
        except ErrorReply as error:
            raise self._refusal(error.status, error.body) from None

    def _refusal(self, status: int, body: bytes) -> UserError:
        try:
            message = printable(msgspec.json.decode(body, type=ErrorDocument).error)
        except msgspec.DecodeError:
            message = f"{self.url} answered HTTP {status}; is it the proxy's admin port?"

        if status == HTTPStatus.UNAUTHORIZED:
            message += f"; put it in {TOKEN_VARIABLE}"
        return Unavailable(message) if status >= HTTPStatus.INTERNAL_SERVER_ERROR else UserError(message)


def target_path(name: str, action: str = "") -> str:
    return f"/targets/{quote(name, safe='')}{action}"
