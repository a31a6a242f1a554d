"""Adds the blind model to an upstream's list of models."""

import msgspec
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from servedby.blind.documents import MODEL
from servedby.config.schema import Config
from servedby.dialects.base import MODELS_PATH, UNREADABLE
from servedby.files import MIB
from servedby.traffic.inflate import CORRUPT, inflater
from servedby.traffic.outcomes import Failure
from servedby.traffic.routing import VERSION_PATH, Router
from servedby.traffic.wire.downstream import DownstreamReply
from servedby.traffic.wire.upstream import ReplyHead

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

# These headers are about the upstream's body, and not true of ours.
_OUTDATED = (b"content-length", b"content-type", b"content-encoding", b"content-digest", b"etag")


class ModelList:
    def __init__(self, config: Config) -> None:
        self._router = Router(config.upstreams)

        prefixes = {""} | {upstream.prefix for upstream in config.upstreams.values()}
        self.list_paths = {
            prefix + version + MODELS_PATH for prefix in prefixes for version in ("", VERSION_PATH)
        }
        self.entry_paths = {f"{path}/{MODEL}" for path in self.list_paths}

    def lists_models(self, request: web.BaseRequest) -> bool:
        """Only the first page gains the model, so that a client that reads them all meets it once."""
        is_list = request.method == "GET" and request.path in self.list_paths
        return is_list and not any(cursor in request.query for cursor in _CURSORS)

    def has_upstream(self, request: web.BaseRequest) -> bool:
        try:
            self._router.locate(request.method, request.raw_path)
        except Failure:
            return False
        return True


class ListReply(DownstreamReply):
    """Holds an upstream's reply back until it is whole. One that is not a list goes on as it came."""

    _held: bytearray | None = None

    def begin(self, head: ReplyHead, own_lines: bytes, *, close: bool) -> None:
        self._held = bytearray()
        self._beginning = head, own_lines, close

    def send(self, data: bytes, *, last: bool) -> None:
        if self._held is not None:
            self._held += data
            if not last and len(self._held) <= MOST_LIST_BYTES:
                return

            head, own_lines, close = self._beginning
            data, self._held = bytes(self._held), None
            if last and (listing := _listing(head, data)):
                head, data = _head_of(listing, head), listing
            super().begin(head, own_lines, close=close)

        super().send(data, last=last)


def _listing(head: ReplyHead, body: bytes) -> bytes | None:
    if head.code in _NO_SUCH_ROUTE:
        return msgspec.json.encode(LIST_OF_ONE)

    inflate = inflater(head.headers.get("Content-Encoding", ""))
    if head.code != 200 or inflate is None or len(body) > MOST_LIST_BYTES:
        return None
    try:
        listing = msgspec.json.decode(inflate(body, MOST_LIST_BYTES), type=dict[str, msgspec.Raw])
    except (*CORRUPT, *UNREADABLE):
        return None

    # The models stay undecoded, because a relay's list can hold megabytes of them.
    models = bytes(listing.get("data", b""))
    if not models.startswith(b"["):
        return None

    # Last, because some clients take the first model as their default. Cursors stay the upstream's own.
    entries = filter(None, (models[1:-1].strip(), msgspec.json.encode(ENTRY)))
    return msgspec.json.encode(listing | {"data": msgspec.Raw(b"[%b]" % b",".join(entries))})


def _head_of(listing: bytes, head: ReplyHead) -> ReplyHead:
    lines = [line for line in head.raw_headers if line[0].lower() not in _OUTDATED]
    lines += [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(listing))]
    headers = CIMultiDict((name.decode("latin-1"), value.decode("latin-1")) for name, value in lines)
    return ReplyHead(
        head.version, 200, "OK", CIMultiDictProxy(headers), tuple(lines), False, None, False, False
    )
