"""Readdresses a blocked request to its target's spare, or says why it can't go there."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import quote, unquote_plus

import msgspec
from aiohttp import web
from yarl import URL

from servedby.config.schema import Config, Target
from servedby.dialects.base import UNREADABLE, Json, RequestSettings
from servedby.dialects.request import ACCOUNT_HEADERS, KEY_PARAMETERS, key_headers
from servedby.dialects.stored_state import stored_state
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.secret import Secret
from servedby.traffic.body import MOST_SEARCHED_BYTES, RequestBody
from servedby.traffic.guard import Block, Guard
from servedby.traffic.heads import RequestHead, wants_websocket
from servedby.traffic.inflate import inflate_whole
from servedby.traffic.keys import key_header_names, offered_keys
from servedby.traffic.model_finder import ModelScanner
from servedby.traffic.routing import Destination

_KEY_NAME = re.compile("key|auth|token|secret", re.IGNORECASE)  # Among the headers that a gateway is sent.
_BODY_HEADERS = frozenset({"content-encoding", "content-md5", "content-digest", "digest"})

_SHORTEST_REAL_KEY = 8  # A placeholder such as "x" turns up inside values that have nothing to do with it.

_NO_ROOM = "the proxy has no room to hold the whole request"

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
        dialect = DIALECTS[spare.api]
        if wants_websocket(request.headers):
            raise _Stays("the proxy does not read or change a WebSocket's messages")
        if destination.route != spare.api:
            raise _Stays(f"it takes only {dialect.title} requests")

        offered = offered_keys(request.headers, self._key_headers)
        offered += [key for name in KEY_PARAMETERS for key in request.query.getall(name, ()) if key]
        lent = await _off_the_loop(lambda: self._lent_key(target, spare, offered))

        body = RequestBody.of(request)
        sent = await body.peek_all(request)
        if sent is None:
            raise _Stays(_NO_ROOM)
        path = self._path(spare, destination)
        name = None if dialect.model_in_path(path) else spare.model
        if not body.replace(await _off_the_loop(lambda: _readdressed_body(bytes(sent), body.encoding, name))):
            raise _Stays(_NO_ROOM)

        if not self._guard.may_stand_in(spare):
            raise _Stays("that target has a mismatch or a block of its own")

        query = self._query(spare, request.rel_url.raw_query_string, offered)
        headers = self._headers(request, target, spare, lent, offered)
        return RequestHead.of(request.method, f"{path}?{query}" if query else path, headers)

    def _lent_key(self, target: Target, spare: Target, offered: list[str]) -> Secret | None:
        """The traffic port has no authentication, so without this anyone could spend the spare's key."""
        try:
            named = [key for source in self._config.failover_keys(target) if (key := source.read())]
            lent = self._config.probe_key(spare).read()
        except UserError:
            raise _Stays("a key can't be read; `servedby config check` says which") from None

        has_nothing_to_protect = not (named or lent or spare.headers)
        if not (has_nothing_to_protect or any(key.matches(each) for key in named for each in offered)):
            raise _Stays("the request does not carry a key that may fail over; see `failover_keys`")
        return lent

    def _path(self, spare: Target, destination: Destination) -> str:
        """That of the spare's probes, which works whatever the first upstream's paths look like."""
        is_stream = "streamGenerateContent" in destination.target  # Only Gemini says so in the path.
        settings = RequestSettings(api=spare.api, model=spare.model, stream=is_stream)
        return URL(DIALECTS[spare.api].url(self._config.upstreams[spare.upstream].url, settings)).raw_path

    def _query(self, spare: Target, given: str, keys: list[str]) -> str:
        own = URL(self._config.upstreams[spare.upstream].url)
        kept = []
        for parameter in given.split("&"):
            name, _, value = map(unquote_plus, parameter.partition("="))
            if not (name in KEY_PARAMETERS or name in own.query or _holds_any(value, keys)):
                kept.append(parameter)
        return "&".join(filter(None, (*kept, own.raw_query_string)))

    def _headers(
        self, request: web.BaseRequest, target: Target, spare: Target, lent: Secret | None, keys: list[str]
    ) -> list[tuple[str, str]]:
        dropped = {*self._key_headers, *ACCOUNT_HEADERS, *_BODY_HEADERS}
        dropped.update(name.lower() for name in target.headers if _KEY_NAME.search(name))
        length = RequestBody.of(request).size
        headers = [
            (name, str(length) if name.lower() == "content-length" else value)
            for name, value in RequestHead.decoded(request.raw_headers)
            if name.lower() not in dropped and not _holds_any(value, keys)
        ]

        upstream = self._config.upstreams[spare.upstream]
        own = key_headers(upstream.url, spare.api, lent.reveal(), upstream.api_key_header) if lent else {}
        own |= {name: value.reveal() for name, value in spare.headers.items()}  # Gateways take keys there.
        present = {name.lower() for name, _ in headers}
        return headers + [(name, value) for name, value in own.items() if name.lower() not in present]


def reply_header(spare: Target) -> bytes:
    return b"X-Servedby-Failover: %b\r\n" % quote(spare.name, safe="/:@ ").encode()


async def _off_the_loop(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_WORKER, work)


def _holds_any(value: str, keys: list[str]) -> bool:
    return any(key in value if len(key) >= _SHORTEST_REAL_KEY else key == value for key in keys)


def _readdressed_body(sent: bytes, encoding: str, model: str | None) -> bytes:
    """Inflated, with ``model`` as its model and every other byte as it was."""
    plain = inflate_whole(sent, encoding, MOST_SEARCHED_BYTES) or b""
    try:
        fields = msgspec.json.decode(plain, type=Json)
    except UNREADABLE:
        raise _Stays("the request's body can't be read") from None

    if state := stored_state(fields):
        raise _Stays(f"the request depends on {state}, which is stored at the first upstream")
    if model is None or fields.get("model") == model:
        return plain

    scanner, name = ModelScanner(), msgspec.json.encode(model)
    scanner.feed(plain)
    if scanner.span:
        start, end = scanner.span
        return b"".join((plain[:start], name, plain[end:]))
    return msgspec.json.encode(fields | {"model": model})  # Azure's clients may name it in the path alone.
