"""Serves the record over a period, as JSON and as a page."""

from aiohttp import web

from servedby.admin import pages, queries
from servedby.admin.context import PROXY
from servedby.admin.exchange import reply, time_of
from servedby.audit.status import TargetView
from servedby.config.values import suggestion
from servedby.record.documents import PeriodReport
from servedby.record.report import removed_targets, report

DEFAULT_PERIOD = "30d"
INCIDENTS_SHOWN = 5  # Of each target, on the page for all of them.

routes = web.RouteTableDef()


@routes.get("/api/v1/report")
async def document(request: web.Request) -> web.StreamResponse:
    return reply(await _report(request))


@routes.get("/report")
async def page(request: web.Request) -> web.StreamResponse:
    only = request.query.get("target")
    return await pages.page(
        request,
        "report.html",
        report=await _report(request),
        status=queries.status(request.app[PROXY]),
        periods=pages.PERIODS,
        since=request.query.get("since", DEFAULT_PERIOD),
        only=only,
        most_incidents=None if only else INCIDENTS_SHOWN,
    )


async def recorded_targets(request: web.Request, name: str | None) -> list[TargetView]:
    """The named target, or all of them. A target that has left the configuration still has its record."""
    proxy = request.app[PROXY]
    await proxy.recorder.save_latest()
    await proxy.board.refresh()
    views = proxy.board.views()
    views += await proxy.database.read(removed_targets, list(proxy.board.settings), proxy.clock.now())

    chosen = [view for view in views if name in (None, view.target.name)]
    if name is not None and not chosen:
        hint = suggestion(name[:200], (view.target.name for view in views))
        raise web.HTTPNotFound(text=f"no target {name[:200]!r}; {hint}")
    return chosen


async def _report(request: web.Request) -> PeriodReport:
    proxy = request.app[PROXY]
    views = await recorded_targets(request, request.query.get("target"))
    now = proxy.clock.now()
    since = time_of(request, "since", now, DEFAULT_PERIOD)
    return await proxy.database.read(report, views, since, now, proxy.recorder.started_at)
