"""The results of blind tests. Taking part in one happens on the traffic port, with the blind token."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from aiohttp import web

from servedby.admin.access import require_operator
from servedby.admin.context import PROXY, Proxy, paging, reply
from servedby.admin.documents import Page
from servedby.store import blind as store
from servedby.store.database import StoreError

if TYPE_CHECKING:
    from servedby.blind.documents import Ratings
    from servedby.blind.front import BlindTests

PAGE_WAIT_SECONDS = 2.0

routes = web.RouteTableDef()


@routes.get("/api/v1/blind/ratings")
async def ratings(request: web.Request) -> web.StreamResponse:
    return reply(await _blind_tests(request).ratings())


@routes.get("/api/v1/blind/notes")
async def notes(request: web.Request) -> web.StreamResponse:
    """For operators, because a note may quote its conversation."""
    require_operator(request)
    _blind_tests(request)

    limit, cursor = paging(request)
    start = cursor or 0
    found = await request.app[PROXY].database.read(store.notes, limit + 1, start)
    return reply(Page(found[:limit], start + limit if len(found) > limit else None))


async def ratings_if_available(proxy: Proxy) -> "Ratings | None":
    """For the status page, which must load while the database is away."""
    if proxy.blind is not None:
        with contextlib.suppress(StoreError, TimeoutError):
            return await asyncio.wait_for(proxy.blind.ratings(), PAGE_WAIT_SECONDS)
    return None


def _blind_tests(request: web.Request) -> "BlindTests":
    blind = request.app[PROXY].blind
    if blind is None:
        raise web.HTTPNotFound(text="blind tests are off: the configuration has no `blind` section")
    return blind
