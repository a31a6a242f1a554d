"""Where probes go and with which secrets, and how to keep those secrets out of what comes back."""

import re
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import aiohttp
import msgspec
from multidict import CIMultiDict

from servedby.config.schema import Config, Target
from servedby.dialects.base import RequestSettings
from servedby.dialects.request import key_headers, request_headers
from servedby.http.client import open_session
from servedby.secret import Secret

# Local servers take placeholder keys such as "x" or "123". Scrubbing those would only damage answers.
SHORTEST_SECRET = 6

MOST_DETAIL_CHARACTERS = 300
MOST_NAME_CHARACTERS = 200

# PostgreSQL refuses NUL, and UTF-8 has no lone surrogates.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class Endpoint(msgspec.Struct, frozen=True, kw_only=True):
    url: str  # A base URL, or a dialect's whole endpoint.
    key: Secret | None = None
    key_header: str | None = None
    headers: dict[str, Secret] = msgspec.field(default_factory=dict)
    ca_file: Path | None = None
    proxy: Secret | None = None
    connect_timeout: float | None = None

    @classmethod
    def for_target(cls, config: Config, target: Target) -> "Endpoint":
        """Reads the key now, so that a rotated one is picked up. Raises UserError if it is gone."""
        upstream = config.upstreams[target.upstream]
        return cls(
            url=upstream.url,
            key=config.probe_key(target).read(),
            key_header=upstream.api_key_header,
            headers=target.headers,
            ca_file=upstream.ca_file,
            proxy=upstream.proxy,
            connect_timeout=upstream.connect_timeout,
        )

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def address(self) -> str:
        """The URL without its query, which may hold a key."""
        return self.scrub(urlsplit(self.url)._replace(query="").geturl())

    async def open_session(self) -> aiohttp.ClientSession:
        return await open_session(
            ca_file=self.ca_file, proxy=self.proxy, connect_timeout=self.connect_timeout
        )

    def request_headers(self, settings: RequestSettings) -> dict[str, str]:
        headers = CIMultiDict(request_headers(settings))
        if self.key is not None:
            headers.update(key_headers(self.url, settings.api, self.key.reveal(), self.key_header))
        headers.update({name: value.reveal() for name, value in self.headers.items()})
        return dict(headers)

    def scrub(self, text: str) -> str:
        """Remove secrets, and characters that can't be stored, from an upstream's text."""
        for secret in self._secrets():
            text = secret.scrub(text)
        return _UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", text)

    def one_line(self, text: str, limit: int = MOST_DETAIL_CHARACTERS) -> str:
        """Scrub, and only then shorten: a cut could leave half of a key behind."""
        line = " ".join(self.scrub(text)[:limit].split())
        return "".join(character for character in line if character.isprintable())

    def name(self, text: str | None) -> str | None:
        """A model's name or an id that the upstream gave, made safe to store."""
        return self.one_line(text or "", MOST_NAME_CHARACTERS) or None

    def _secrets(self) -> list[Secret]:
        values = [secret.reveal() for secret in (self.key, self.proxy, *self.headers.values()) if secret]
        values += [value.split()[-1] for value in values if value.strip()]  # The token of "Bearer token".
        values += [value for name, value in parse_qsl(urlsplit(self.url).query) if name != "api-version"]
        if self.proxy is not None:
            values.append(urlsplit(self.proxy.reveal()).password or "")

        return [
            Secret(value) for value in sorted(values, key=len, reverse=True) if len(value) >= SHORTEST_SECRET
        ]
