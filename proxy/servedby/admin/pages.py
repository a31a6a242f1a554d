"""The status page. It presents the documents of ``queries``, as the JSON API does, and changes nothing."""

import asyncio
from http import HTTPStatus
from urllib.parse import quote

import msgspec
from aiohttp import web

from servedby.admin import blind_api, queries
from servedby.admin.access import is_operator, require_operator
from servedby.admin.context import DEFAULT_PERIOD, PROXY, TARGET, admin_url, paging, period, target_of
from servedby.admin.documents import Page
from servedby.audit.histogram import Fingerprint
from servedby.audit.journal import Entry, RecordedEvent
from servedby.audit.status import TargetView
from servedby.store.database import StoreError
from servedby.web.habits import HabitPlot, habits
from servedby.web.markup import render, stylesheet
from servedby.web.timeline import Timeline, timeline
from servedby.web.twins import Twins

PERIODS = ("24h", "7d", "30d", "1y")
EVENTS_A_PAGE = 15
ROUNDS_A_PAGE = 10
RELOAD_SECONDS = 30

_ERROR_HEADINGS: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: "This address has a mistake",
    HTTPStatus.UNAUTHORIZED: "You are not signed in",
    HTTPStatus.NOT_FOUND: "There is no such page",
    HTTPStatus.SERVICE_UNAVAILABLE: "This can't be shown right now",
}

routes = web.RouteTableDef()


class _Past(msgspec.Struct, frozen=True):
    """The part of a target's page that comes from the database."""

    timeline: Timeline | None
    fingerprint: Fingerprint
    habits: list[HabitPlot]
    events: Page[RecordedEvent]
    rounds: Page[Entry] | None  # None for a visitor who may not read answers.


@routes.get("/")
async def overview(request: web.Request) -> web.StreamResponse:
    proxy = request.app[PROXY]
    limit, cursor = paging(request)
    targets = queries.targets(proxy, admin_url(request), limit, cursor, urgent_first=True)
    return await page(
        request,
        "overview.html",
        reload=_reload(request),
        status=queries.status(proxy),
        targets=targets if proxy.statuses.loaded.is_set() else None,
        start=cursor or 0,
        limit=limit,
        has_blind_tests=proxy.blind is not None,
        ratings=await blind_api.ratings_if_available(proxy),
    )


@routes.get(f"/targets/{TARGET}")
async def target(request: web.Request) -> web.StreamResponse:
    proxy, view = request.app[PROXY], target_of(request)
    bank, analysis = proxy.keeper.bank, view.status.analysis
    twins = Twins(bank.scorer.twins if bank else lambda _: (), view.status.verdict.expected)
    past, failure = None, None
    try:
        past = await _past(request, view, twins)
    except StoreError as error:
        failure = str(error)  # The verdict is in memory, and is still worth showing.

    return await page(
        request,
        "target.html",
        reload=None if "older" in request.query else _reload(request),  # A reload closes an open round.
        status=queries.status(proxy),
        target=queries.target(proxy, admin_url(request), view),
        ranking=twins.ranking(analysis.results if analysis else ()),
        past=past,
        failure=failure,
        periods=PERIODS,
        since=request.query.get("since", DEFAULT_PERIOD),
        older=request.query.get("older"),
    )


@routes.get("/sign-in")
async def sign_in(request: web.Request) -> web.StreamResponse:
    """This path is at the top of the site, so that the browser then sends the token with every page."""
    require_operator(request)
    name = request.query.get("target")
    raise web.HTTPSeeOther(f"{target_path(name)}#rounds" if name else "./")


@routes.get("/style.css")
async def style(_request: web.Request) -> web.StreamResponse:
    return web.Response(text=stylesheet(), content_type="text/css")


@routes.get("/icon.svg")
async def icon(_request: web.Request) -> web.StreamResponse:
    return web.Response(text=render(__package__, "icon.svg"), content_type="image/svg+xml")


async def error_page(request: web.Request, status: int, message: str, heading: str = "") -> web.Response:
    """A ``heading`` says that the address itself is right, so the page does not offer to drop its query."""
    phrase = HTTPStatus(status).phrase
    response = await page(
        request,
        "error.html",
        status=None,
        heading=heading or _ERROR_HEADINGS.get(status, phrase),
        message="" if message == f"{status}: {phrase}" else message,  # aiohttp's own says nothing more.
        can_drop_query=status == HTTPStatus.BAD_REQUEST and bool(request.query) and not heading,
    )
    response.set_status(status)
    return response


async def _past(request: web.Request, view: TargetView, twins: Twins) -> _Past:
    """Read a target's history.

    The cursor applies to the list that ``older`` names, and the other starts at its newest.
    """
    proxy = request.app[PROXY]
    cursors = {request.query.get("older"): paging(request)[1]}

    points = await queries.timeline(proxy, view, period(request))
    fingerprint = await queries.fingerprint(proxy, view)
    events = await queries.events(proxy, view, EVENTS_A_PAGE, cursors.get("events"))
    rounds = None
    if is_operator(request):
        rounds = await queries.rounds(proxy, view, ROUNDS_A_PAGE, cursors.get("rounds"))

    def draw() -> Timeline | None:
        expected = twins.expected and twins.name(twins.expected)
        return timeline([*map(twins.point, points)], view.now, view.fresh_for, expected)

    plot = await asyncio.to_thread(draw)
    return _Past(plot, fingerprint, habits(fingerprint.observed, fingerprint.expected), events, rounds)


async def page(request: web.Request, template: str, **values: object) -> web.Response:
    # Links are relative, so that the page also works below a path of an ingress.
    root = "../" * (request.rel_url.raw_path.count("/") - 1) or "./"
    shared = {"root": root, "path_of": target_path}
    text = await asyncio.to_thread(render, __package__, template, **shared, **values)
    return web.Response(text=text, content_type="text/html")


def _reload(request: web.Request) -> str:
    """The refresh names the page's address. Without it, a browser at an anchor would only scroll."""
    here = "./" + request.rel_url.raw_path_qs.removeprefix(request.rel_url.raw_path.rpartition("/")[0] + "/")
    return f"{RELOAD_SECONDS}; url={here}"


def target_path(name: str) -> str:
    return f"targets/{quote(name, safe='', errors='replace')}"
