"""Readdresses a blocked request to its target's spare, or says why it can't go there."""

import itertools
import json
import re
from urllib.parse import quote, unquote_plus

import msgspec
from aiohttp import web
from yarl import URL

from servedby.config.schema import Config, Target
from servedby.dialects.base import UNREADABLE, RequestSettings
from servedby.dialects.credentials import SHORTEST_KEY, is_credential
from servedby.dialects.decoding import has_more_values
from servedby.dialects.request import key_headers
from servedby.dialects.server_state import stored_state
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.files import MIB
from servedby.secret import Secret
from servedby.traffic.body import MOST_SEARCHED_BYTES, RequestBody, TooLarge
from servedby.traffic.guard import Guard
from servedby.traffic.heads import RequestHead, wants_websocket
from servedby.traffic.holding import inflated, off_the_loop
from servedby.traffic.keys import key_header_names, offered_keys
from servedby.traffic.model_finder import ModelScanner
from servedby.traffic.results import FailoverResult
from servedby.traffic.routing import Destination
from servedby.traffic.wire.scrubbing import Scrubber

# More than a context of a million tokens holds. Parsing more would stall all other requests.
MOST_VALUES = 500_000

# The body is sent whole and inflated, so these no longer describe it.
_BODY_HEADERS = frozenset(
    {"content-length", "transfer-encoding", "content-encoding", "content-md5", "content-digest", "digest"}
)

# A gateway may take its key under any name. Versions and options, which replies may mention, are shorter
# or have no run of letters and digits this long.
_LOOKS_RANDOM = re.compile(r"[^/]*[A-Za-z0-9]{16}.*")


class Stays(Exception):
    """The request can't go to the spare. The message is a clause that follows "because"."""

    def __init__(self, result: FailoverResult, cause: str) -> None:
        super().__init__(cause)
        self.result = result


class Readdressed(msgspec.Struct, frozen=True):
    head: RequestHead
    scrubber: Scrubber


class Failover:
    def __init__(self, config: Config, guard: Guard) -> None:
        self._config = config
        self._guard = guard
        self._key_headers = key_header_names(config.upstreams.values())

    async def readdress(
        self, request: web.BaseRequest, destination: Destination, target: Target, spare: Target
    ) -> Readdressed:
        """The request's body is changed in place. Raises Stays, or Failure if it can't be held."""
        if wants_websocket(request.headers):
            raise Stays(FailoverResult.OTHER_API, "the proxy does not read or change a WebSocket's messages")
        path = self._path(spare, destination)

        offered = offered_keys(request.headers, self._key_headers, request.raw_path)
        allowed, lent = await self._keys(target, spare, offered)

        body = RequestBody.of(request)
        name = None if DIALECTS[spare.api].model_in_path(path) else spare.model
        try:
            pieces = await body.peek_all(request)
            if body.encoding:
                await body.reserve(await off_the_loop(lambda: len(inflated(pieces, body.encoding))))
        except TooLarge:
            cause = f"the request's body is over {MOST_SEARCHED_BYTES // MIB} MiB"
            raise Stays(FailoverResult.UNFIT_BODY, cause) from None
        body.replace(await off_the_loop(lambda: _readdressed(inflated(pieces, body.encoding), name, allowed)))

        if not self._guard.may_stand_in(spare):
            raise Stays(FailoverResult.SPARE_DOUBTED, "that target has a mismatch or a block of its own")

        keys = allowed + [key for key in offered if len(key) >= SHORTEST_KEY]
        query = self._query(spare, request.rel_url.raw_query_string, keys)
        headers = [*self._headers(request, spare, lent, keys), ("Content-Length", str(body.size))]
        head = RequestHead.of(request.method, f"{path}?{query}" if query else path, headers)
        return Readdressed(head, Scrubber(self._secrets(spare, lent)))

    async def _keys(
        self, target: Target, spare: Target, offered: list[str]
    ) -> tuple[list[str], Secret | None]:
        """Return the offered keys that may borrow the spare's key, and that key."""

        def read() -> tuple[list[Secret], Secret | None]:
            named = [key for source in self._config.failover_keys(target) if (key := source.read())]
            return named, self._config.probe_key(spare).read()

        try:
            named, lent = await off_the_loop(read)
        except UserError:
            cause = "a key can't be read; `servedby config check` says which"
            raise Stays(FailoverResult.KEY_UNREADABLE, cause) from None

        allowed = [each for each in offered if any(key.matches(each) for key in named)]
        if not allowed and (named or lent or spare.headers):  # Two local servers may have no keys at all.
            cause = "the request does not carry a key that may fail over; name its key in `failover_keys`"
            raise Stays(FailoverResult.KEY_NOT_ALLOWED, cause)
        return allowed, lent

    def _secrets(self, spare: Target, lent: Secret | None) -> list[str]:
        """All that we add to the request and the app must not see."""
        own = [(name, value.reveal()) for name, value in spare.headers.items()]
        own += URL(self._config.upstreams[spare.upstream].url).query.items()
        found = [lent.reveal()] if lent else []
        found += [
            value.rpartition(" ")[2]  # Without a scheme, such as "Bearer".
            for name, value in own
            if is_credential(name) or _LOOKS_RANDOM.fullmatch(value)
        ]
        return [key for key in found if len(key) >= SHORTEST_KEY]

    def _path(self, spare: Target, destination: Destination) -> str:
        """Use the path of the spare's probes, which works whatever the first upstream's paths look like."""
        dialect, asked = DIALECTS[spare.api], destination.target.partition("?")[0]
        companion = next((each for each in dialect.companions if asked.endswith(dialect.path + each)), "")
        if destination.route != spare.api and not companion:
            raise Stays(FailoverResult.OTHER_API, f"it takes only {dialect.title} requests")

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
        dropped = {*_BODY_HEADERS, *self._key_headers, "accept-encoding"}  # We have to read the reply.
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


def reply_header(spare: Target) -> dict[str, str]:
    return {"X-Servedby-Failover": quote(spare.name, safe="/:@ ")}


def _readdressed(plain: bytes, model: str | None, keys: list[str]) -> bytes:
    """The body with ``model`` as its model, and every other byte as it was."""
    if has_more_values(plain, MOST_VALUES):
        raise Stays(FailoverResult.UNFIT_BODY, f"the request's body has more than {MOST_VALUES:,} values")
    try:
        fields = {**json.loads(plain)}  # Unlike msgspec, it takes NaN and half an emoji, as many servers do.
    except (*UNREADABLE, TypeError):
        raise Stays(FailoverResult.UNFIT_BODY, "the request's body can't be read") from None

    if state := stored_state(fields):
        raise Stays(
            FailoverResult.STORED_STATE,
            f"the request depends on {state}, which is stored at the first upstream",
        )

    usual_spelling = json.dumps(fields).encode() if b"\\" in plain else plain  # Any letter may be escaped.
    if any(key.encode() in usual_spelling for key in keys if len(key) >= SHORTEST_KEY):
        raise Stays(
            FailoverResult.UNFIT_BODY, "the request's body holds its key, which must not reach the spare"
        )
    if model is None:
        return plain

    scanner = ModelScanner()
    scanner.feed(plain)
    if scanner.gave_up or not isinstance(fields.get("model"), str):
        return json.dumps(
            fields | {"model": model}
        ).encode()  # Azure's clients may name it in the path alone.
    edges = [0, *itertools.chain(*scanner.spans), len(plain)]
    return (
        json.dumps(model)
        .encode()
        .join(plain[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    )
