"""Calling a running proxy: where it is, which token to offer, and one request."""

import contextlib
import http.client
import os
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping

import msgspec

from servedby.cli.options import parsed
from servedby.config.values import Address, HttpUrl
from servedby.errors import UserError
from servedby.secret import Secret, SecretSource


class Unavailable(UserError):
    """The proxy, or its database, does not answer."""


class Caller:
    """``flag`` is the option that gave ``url``. Without one, the proxy is looked for where it listens."""

    def __init__(self, flag: str, url: str | None, listen: Address, token: Secret | None) -> None:
        url = url or str(Address("localhost", listen.port) if listen.is_wildcard else listen)
        self.url = parsed(flag, HttpUrl.parse, url if "://" in url else f"http://{url}").removesuffix("/v1")
        self._flag = flag
        self._token = token

    @contextlib.contextmanager
    def open(
        self, method: str, path: str, body: object, timeout: float, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Raises urllib's HTTPError for a refusal, which each port words in its own way."""
        data = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        if self._token is not None:
            token = self._token.reveal().encode().decode("latin-1")  # So that urllib sends it as UTF-8.
            request.add_unredirected_header("Authorization", f"Bearer {token}")

        directly = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with directly.open(request, timeout=timeout) as reply:
                yield reply
        except urllib.error.HTTPError:
            raise
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise Unavailable(f"no proxy answers at {self.url} ({cause}); see {self._flag}") from None


def read_token(variable: str, configured: SecretSource) -> Secret | None:
    """The variable wins over the configuration."""
    return (SecretSource(variable) if os.environ.get(variable) else configured).read()
