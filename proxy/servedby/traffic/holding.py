"""While the guard acts at an upstream, holds each request until every model that it names is known.

Servers disagree on which name counts when a request has several, so the guard is given them all.
"""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import unquote, unquote_to_bytes

from aiohttp import web

from servedby.traffic.body import MOST_SEARCHED_BYTES, RequestBody, TooLarge
from servedby.traffic.heads import wants_websocket
from servedby.traffic.inflate import CORRUPT, inflater
from servedby.traffic.model_finder import MAY_BE_OBJECT, ModelScanner
from servedby.traffic.outcomes import Failure, RequestOutcome
from servedby.traffic.routing import Destination

# One thread, so that only one body at a time is inflated and parsed.
_WORKER = ThreadPoolExecutor(1, "guard")

_UPLOAD = re.compile(r"/(?:files|uploads)(?:/[\w-]+)*$")  # These store a file, and call no model.

# As in Bedrock's /model/NAME/converse and Vertex's /models/NAME:rawPredict. A name may hold a slash.
_BEFORE_NAME = re.compile(r"/(?:models?|deployments|engines)/(.{1,300})")
_AFTER_NAME = re.compile(r"/|:[A-Za-z]+$|$")

# Both start with plain letters. Any other pattern would hold the interpreter for long on a large body.
_MODEL_PART = re.compile(
    rb'model(?:(?<=(?i:name)=model)|(?<=(?i:name)="model)")(?:;.{0,300})?\r?\n'  # The part's name,
    rb"(?:[^\r\n]{1,300}\r?\n){0,8}\r?\n(.{0,300})"  # its other headers, and its value.
)
_MODEL_PARAMETER = re.compile(rb"model=(?<![^&]model=)([^&]{0,900})")

T = TypeVar("T")


async def off_the_loop(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_WORKER, work)


async def named_models(request: web.BaseRequest, destination: Destination) -> list[str]:
    """Raises Failure for a request that may call a model, and does not let us know which."""
    path = unquote(destination.target.partition("?")[0])
    if wants_websocket(request.headers):
        if names := websocket_models(request, destination):
            return names
        # On a 426, Codex sends its requests over HTTP, where they can be checked and can fail over.
        raise _unknown("a WebSocket's messages are not read; use HTTP", 426)

    if request.method != "POST" and not request.body_exists:
        return []
    if destination.model_in_path:
        return [destination.model_in_path]
    if destination.dialect is None and _UPLOAD.search(path):
        return []

    body = RequestBody.of(request)
    pieces = await body.peek_all(request)
    in_body = await off_the_loop(lambda: _in_body(inflated(pieces, body.encoding), request.content_type))
    body.model = in_body[-1] if in_body else ""  # Most servers take the last.
    if destination.dialect and not destination.model(body.model):
        raise _unknown("it names none, or is not valid JSON")
    return [*in_body, *_in_address(request, path)]


def websocket_models(request: web.BaseRequest, destination: Destination) -> list[str]:
    """Empty if its messages can name the model."""
    path = unquote(destination.target.partition("?")[0])
    return [] if path.rstrip("/").endswith("/responses") else _in_address(request, path)


def inflated(pieces: list[bytes], encoding: str) -> bytes:
    """Raises Failure."""
    inflate = inflater(encoding)
    if inflate is None:
        raise _unknown("its Content-Encoding is not supported")
    try:
        plain = inflate(b"".join(pieces), MOST_SEARCHED_BYTES + 1)
    except CORRUPT:
        raise _unknown("its body can't be decompressed") from None
    if len(plain) > MOST_SEARCHED_BYTES:
        raise TooLarge
    return plain


def _in_address(request: web.BaseRequest, path: str) -> list[str]:
    names = [*request.query.getall("model", ()), *request.query.getall("deployment", ())]
    if found := _BEFORE_NAME.search(path):
        names += [found[1][: end.start()] for end in _AFTER_NAME.finditer(found[1])]
    return list(filter(None, names))


def _in_body(plain: bytes, content_type: str) -> list[str]:
    if content_type.startswith("multipart/"):
        return [name.strip().decode(errors="replace") for name in set(_MODEL_PART.findall(plain))]
    if not MAY_BE_OBJECT.match(plain):  # curl sends JSON under a form's content type, so we go by the bytes.
        names = {unquote_to_bytes(name.replace(b"+", b" ")) for name in _MODEL_PARAMETER.findall(plain)}
        return [name.decode(errors="replace") for name in names]

    scanner = ModelScanner()
    scanner.feed(plain)
    if scanner.gave_up:
        raise _unknown("it has too many fields named `model`")
    return scanner.names


def _unknown(cause: str, status: int = 403) -> Failure:
    message = f"a model is blocked at this upstream, and this request's model can't be told: {cause}"
    return Failure(RequestOutcome.BLOCKED, status, "model_unknown", message)
