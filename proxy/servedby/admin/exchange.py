"""Reading an admin request's parameters and writing its reply. Bad input raises UserError."""

from datetime import UTC
from typing import TypeVar

import msgspec
from aiohttp import web

from servedby.config.values import Duration, parse_time
from servedby.errors import UserError
from servedby.files import decode_json

LARGEST_PAGE = 200
_LARGEST_CURSOR = 2**31 - 1

T = TypeVar("T")


def reply(document: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), status=status, content_type="application/json")


async def body_of(request: web.Request, kind: type[T]) -> T:
    return decode_json(await request.read(), kind, "the request body")


def paging(request: web.Request, default_limit: int = 50) -> tuple[int, int | None]:
    """The page's size and its cursor."""
    limit = _whole_number(request, "limit", 1, LARGEST_PAGE)
    return limit or default_limit, _whole_number(request, "cursor", 0, _LARGEST_CURSOR)


def period(request: web.Request, default: str = "7d") -> Duration:
    return duration("since", request.query.get("since", default))


def duration(name: str, text: str) -> Duration:
    try:
        return Duration.parse(text)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None


def time_of(request: web.Request, name: str, now: float, default: str = "") -> float:
    try:
        return parse_time(request.query.get(name, default), now, UTC)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None


def _whole_number(request: web.Request, name: str, least: int, most: int) -> int | None:
    text = request.query.get(name)
    if text is None:
        return None
    if not (text.isdecimal() and len(text) <= len(str(most)) and least <= int(text) <= most):
        raise UserError(f"{name}: expected a whole number from {least} to {most}")
    return int(text)
