"""Readdresses a blocked request to its target's spare, or says why it can't go there."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import quote, unquote_plus

from aiohttp import web
from yarl import URL

from servedby.config.schema import Config, Target
from servedby.dialects.base import UNREADABLE, RequestSettings
from servedby.dialects.decoding import has_more_values
from servedby.dialects.request import key_headers
from servedby.dialects.stored_state import stored_state
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.files import MIB
from servedby.secret import Secret
from servedby.traffic.body import MOST_SEARCHED_BYTES, RequestBody
from servedby.traffic.guard import Block, Guard
from servedby.traffic.heads import RequestHead, wants_websocket
from servedby.traffic.inflate import inflate_whole
from servedby.traffic.keys import SHORTEST_KEY, is_credential, key_header_names, offered_keys
from servedby.traffic.model_finder import ModelScanner
from servedby.traffic.outcomes import Failure
from servedby.traffic.routing import Destination

# More than a context of a million tokens holds. Parsing keeps the interpreter from all other requests.
MOST_VALUES = 500_000

# The body is sent whole and inflated, so these no longer describe it.
_BODY_HEADERS = frozenset(
    {"content-length", "transfer-encoding", "content-encoding", "content-md5", "content-digest", "digest"}
)

# Reads key files and parses bodies. One thread, so that only one body is inflated and parsed at a time.
_WORKER = ThreadPoolExecutor(1, "failover")

T = TypeVar("T")


class _Stays(Exception):
    """Its words follow "because"."""


class Failover:
    def __init__(self, config: Config, guard: Guard) -> None:
        self._config = config
        self._guard = guard
        self._key_headers = key_header_names(config.upstreams.values())

    async def readdress(
        self, request: web.BaseRequest, destination: Destination, block: Block, spare: Target
    ) -> RequestHead:
        """The head to send the spare. The request's body is changed in place. Raises Failure."""
        try:
            return await self._readdress(request, destination, block.target, spare)
        except _Stays as cause:
            raise block.refusal(str(cause)) from None

    async def _readdress(
        self, request: web.BaseRequest, destination: Destination, target: Target, spare: Target
    ) -> RequestHead:
        if wants_websocket(request.headers):
            raise _Stays("the proxy does not read or change a WebSocket's messages")
        path = self._path(spare, destination)

        offered = offered_keys(request.headers, self._key_headers, request.raw_path)
        named, lent = await _off_the_loop(lambda: self._keys(target, spare, offered))

        body = RequestBody.of(request)
        sent = await body.peek_all(request)
        if body.size > MOST_SEARCHED_BYTES:
            raise _Stays(f"the request's body is over {MOST_SEARCHED_BYTES // MIB} MiB")
        if sent is None:
            raise Failure.busy()
        name = None if DIALECTS[spare.api].model_in_path(path) else spare.model
        plain = await _off_the_loop(lambda: _readdressed_body(bytes(sent), body.encoding, name, named))
        if not body.replace(plain):
            raise Failure.busy()

        if not self._guard.may_stand_in(spare):
            raise _Stays("that target has a mismatch or a block of its own")

        keys = named + [key for key in offered if len(key) >= SHORTEST_KEY]
        query = self._query(spare, request.rel_url.raw_query_string, keys)
        headers = [*self._headers(request, spare, lent, keys), ("Content-Length", str(body.size))]
        return RequestHead.of(request.method, f"{path}?{query}" if query else path, headers)

    def _keys(self, target: Target, spare: Target, offered: list[str]) -> tuple[list[str], Secret | None]:
        """The offered keys that the operator has named, and the spare's, which is lent to no others."""
        try:
            allowed = [key for source in self._config.failover_keys(target) if (key := source.read())]
            lent = self._config.probe_key(spare).read()
        except UserError:
            raise _Stays("a key can't be read; `servedby config check` says which") from None

        named = [each for each in offered if any(key.matches(each) for key in allowed)]
        if not named and (allowed or lent or spare.headers):  # Two local servers may have no keys at all.
            raise _Stays("the request does not carry a key that may fail over; see `failover_keys`")
        return named, lent

    def _path(self, spare: Target, destination: Destination) -> str:
        """That of the spare's probes, which works whatever the first upstream's paths look like."""
        dialect, asked = DIALECTS[spare.api], destination.target.partition("?")[0]
        companion = next((each for each in dialect.companions if asked.endswith(dialect.path + each)), "")
        if destination.route != spare.api and not companion:
            raise _Stays(f"it takes only {dialect.title} requests")

        is_stream = asked.endswith("streamGenerateContent")  # Only Gemini says so in the path.
        settings = RequestSettings(api=spare.api, model=spare.model, stream=is_stream)
        return URL(dialect.url(self._config.upstreams[spare.upstream].url, settings)).raw_path + companion

    def _query(self, spare: Target, given: str, keys: list[str]) -> str:
        own = URL(self._config.upstreams[spare.upstream].url)
        kept = []
        for parameter in given.split("&"):
            name = unquote_plus(parameter.partition("=")[0])
            if not (name in own.query or is_credential(name, parameter, keys)):
                kept.append(parameter)
        return "&".join(filter(None, (*kept, own.raw_query_string)))

    def _headers(
        self, request: web.BaseRequest, spare: Target, lent: Secret | None, keys: list[str]
    ) -> list[tuple[str, str]]:
        dropped = _BODY_HEADERS.union(self._key_headers)
        headers = [
            (name, value)
            for name, value in RequestHead.decoded(request.raw_headers)
            if name.lower() not in dropped and not is_credential(name, value, keys)
        ]

        upstream = self._config.upstreams[spare.upstream]
        own = key_headers(upstream.url, spare.api, lent.reveal(), upstream.api_key_header) if lent else {}
        own |= {name: value.reveal() for name, value in spare.headers.items()}  # Gateways take keys there.
        present = {name.lower() for name, _ in headers}
        return headers + [(name, value) for name, value in own.items() if name.lower() not in present]


def reply_header(spare: Target | None) -> dict[str, str]:
    return {"X-Servedby-Failover": quote(spare.name, safe="/:@ ")} if spare else {}


async def _off_the_loop(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_WORKER, work)


def _readdressed_body(sent: bytes, encoding: str, model: str | None, keys: list[str]) -> bytes:
    """Inflated, with ``model`` as its model and every other byte as it was."""
    plain = inflate_whole(sent, encoding, MOST_SEARCHED_BYTES) or b""
    if has_more_values(plain, MOST_VALUES):
        raise _Stays(f"the request's body has more than {MOST_VALUES:,} values")
    try:
        fields = {**json.loads(plain)}  # Unlike msgspec, it takes NaN and half an emoji, as many servers do.
    except (*UNREADABLE, TypeError):
        raise _Stays("the request's body can't be read") from None

    if state := stored_state(fields):
        raise _Stays(f"the request depends on {state}, which is stored at the first upstream")

    usual_spelling = json.dumps(fields).encode() if b"\\" in plain else plain  # Any letter may be escaped.
    if any(key.encode() in usual_spelling for key in keys if len(key) >= SHORTEST_KEY):
        raise _Stays("the request's body holds its key, which must not reach the spare")
    if model is None or fields.get("model") == model:
        return plain

    scanner = ModelScanner()
    scanner.feed(plain)
    if scanner.span:
        start, end = scanner.span
        return b"".join((plain[:start], json.dumps(model).encode(), plain[end:]))
    return json.dumps(fields | {"model": model}).encode()  # Azure's clients may name it in the path alone.
