"""Adds the blind model to an upstream's list of models."""

import contextlib

import msgspec
from aiohttp import web

from servedby.blind.documents import MODEL
from servedby.config import Config
from servedby.dialects.base import UNREADABLE, Json
from servedby.dialects.request import MODELS_PATH
from servedby.files import MIB
from servedby.traffic.body import RequestBody
from servedby.traffic.inflate import CORRUPT, inflater
from servedby.traffic.outcomes import Failure
from servedby.traffic.routing import VERSION_PATH, Destination, Router
from servedby.traffic.wire.downstream import Reply
from servedby.traffic.wire.pool import Link, Pool
from servedby.traffic.wire.upstream import Exchange, ReplyHead

MOST_LIST_BYTES = 8 * MIB

# OpenAI's fields and Anthropic's together. Each SDK ignores the other's.
ENTRY = {
    "id": MODEL,
    "object": "model",
    "created": 0,
    "owned_by": "servedby",
    "type": "model",
    "display_name": "Blind test",
    "created_at": "1970-01-01T00:00:00Z",
}
LIST_OF_ONE = {"object": "list", "data": [ENTRY], "has_more": False, "first_id": MODEL, "last_id": MODEL}

_NO_SUCH_ROUTE = (404, 405, 501)
_CURSORS = ("after", "after_id", "before_id")

# These headers are about the upstream's body or connection, and not true of ours.
_OUTDATED = {"content-length", "content-encoding", "content-digest", "etag"} | {
    "transfer-encoding",
    "connection",
    "keep-alive",
}


class Catalogue:
    def __init__(self, config: Config) -> None:
        self._upstreams = config.upstreams
        self._router = Router(config.upstreams)

        prefixes = {""} | {upstream.prefix for upstream in config.upstreams.values()}
        self.list_paths = {
            prefix + version + MODELS_PATH for prefix in prefixes for version in ("", VERSION_PATH)
        }
        self.entry_paths = {f"{path}/{MODEL}" for path in self.list_paths}

    def lists_models(self, request: web.BaseRequest) -> bool:
        """Only the first page gains the model, so that a client that reads them all meets it once."""
        return request.path in self.list_paths and not any(cursor in request.query for cursor in _CURSORS)

    async def extended(self, request: web.BaseRequest) -> web.StreamResponse:
        """Forward the request as it came. A reply that is not a list goes back as it came. Raises Failure."""
        try:
            destination = self._router.locate(request.method, request.raw_path)
        except Failure:
            return web.json_response(LIST_OF_ONE)

        link = await Link.prepare(destination.upstream, self._upstreams[destination.upstream])
        pool = Pool()
        try:
            with contextlib.closing(Exchange(link, await pool.connect(link))) as exchange:
                return await _ask(request, destination, exchange)
        finally:
            await pool.close()


async def _ask(request: web.BaseRequest, destination: Destination, exchange: Exchange) -> web.StreamResponse:
    exchange.send(request, destination.target, RequestBody.of(request), upgrade=False)
    while (head := await exchange.read_head()).code < 200:
        pass
    if head.code in _NO_SUCH_ROUTE:
        return web.json_response(LIST_OF_ONE)

    body = bytearray()
    while not exchange.is_complete and len(body) <= MOST_LIST_BYTES:
        body += await exchange.read()

    data = bytes(body)
    if head.code == 200 and exchange.is_complete and (longer := _with_entry(head, data)):
        headers = [(name, value) for name, value in head.headers.items() if name.lower() not in _OUTDATED]
        return web.Response(body=longer, headers=headers)

    reply = Reply(request)
    reply.begin(head, b"", close=False)
    try:
        reply.send(data, last=exchange.is_complete)
        while not exchange.is_complete:
            await reply.wait_for_reader()
            reply.send(await exchange.read(), last=exchange.is_complete)
    except (Failure, ConnectionError):
        reply.break_off()
    return reply


def _with_entry(head: ReplyHead, body: bytes) -> bytes | None:
    inflate = inflater(head.headers.get("Content-Encoding", ""))
    if inflate is None:
        return None
    try:
        listing = msgspec.json.decode(inflate(body, MOST_LIST_BYTES), type=Json)
    except (*CORRUPT, *UNREADABLE):
        return None

    models = listing.get("data")
    if not isinstance(models, list):
        return None
    # Last, because some clients take the first model as their default. Cursors stay the upstream's own.
    return msgspec.json.encode(listing | {"data": [*models, ENTRY]})
