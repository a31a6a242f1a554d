"""Talks to a running proxy's JSON API."""

import http.client
import os
import urllib.error
import urllib.request
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec

from servedby.admin.documents import ErrorDocument, Page, TargetDocument
from servedby.cli.options import parsed
from servedby.cli.terminal import printable
from servedby.config import Admin
from servedby.config_file import load_config
from servedby.errors import UserError
from servedby.files import decode_json
from servedby.secret import SecretSource
from servedby.values import HttpUrl

TOKEN_VARIABLE = "SERVEDBY_ADMIN_TOKEN"
TIMEOUT_SECONDS = 60

T = TypeVar("T")


class Unavailable(UserError):
    """The proxy, or its database, does not answer."""


class AdminClient:
    def __init__(self, url: str | None, config: Path | None) -> None:
        admin = load_config(config).admin if config else Admin()
        url = url or str(admin.listen).replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        self.url = parsed("--admin", HttpUrl.parse, url if "://" in url else f"http://{url}")
        self._token = (SecretSource(TOKEN_VARIABLE) if os.environ.get(TOKEN_VARIABLE) else admin.token).read()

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

    def call(self, method: str, path: str, kind: type[T], body: object = None) -> T:
        return decode_json(self.fetch(method, path, body), kind, f"the reply from {self.url}")

    def fetch(self, method: str, path: str, body: object = None, timeout: float = TIMEOUT_SECONDS) -> bytes:
        data = None if body is None else msgspec.json.encode(body)
        request = urllib.request.Request(f"{self.url}/api/v1{path}", data, method=method)
        request.add_header("Content-Type", "application/json")
        if self._token is not None:
            request.add_unredirected_header("Authorization", f"Bearer {self._token.reveal()}")

        directly = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with directly.open(request, timeout=timeout) as reply:
                return bytes(reply.read())
        except urllib.error.HTTPError as error:
            raise self._refusal(error.code, error.read()) from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise Unavailable(f"no proxy answers at {self.url} ({cause}); see --admin") from None

    def _refusal(self, status: int, body: bytes) -> UserError:
        try:
            message = printable(msgspec.json.decode(body, type=ErrorDocument).error)
        except msgspec.DecodeError:
            message = f"{self.url} answered HTTP {status}; is it the proxy's admin port?"

        if status == http.client.UNAUTHORIZED:
            message += f"; put it in {TOKEN_VARIABLE}"
        return Unavailable(message) if status >= http.client.INTERNAL_SERVER_ERROR else UserError(message)


def target_path(name: str, action: str = "") -> str:
    return f"/targets/{quote(name, safe='')}{action}"
