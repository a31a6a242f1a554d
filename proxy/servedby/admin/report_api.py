"""Serves the report on a period as JSON and as a page, and its statement as CSV."""

from collections.abc import Sequence

from aiohttp import hdrs, web

from servedby.admin import pages, queries
from servedby.admin.context import PROXY, no_such_target, reply, time_of
from servedby.audit.status import TargetView
from servedby.incidents import sentences as incident_sentences
from servedby.report import sentences
from servedby.report.documents import PeriodReport
from servedby.report.period import removed_targets, report, with_money
from servedby.report.spreadsheet import as_csv

DEFAULT_PERIOD = "30d"
INCIDENTS_SHOWN = 5  # For each target, on the page that shows them all.
DAYS_SHOWN = 1000  # Lines of the statement on that page: a month of 30 models.

routes = web.RouteTableDef()


@routes.get("/api/v1/report")
async def document(request: web.Request) -> web.StreamResponse:
    return reply(await _whole_report(request))


@routes.get("/api/v1/statement.csv")
async def statement(request: web.Request) -> web.StreamResponse:
    found = await _whole_report(request)
    assert found.statement is not None
    headers = {hdrs.CONTENT_DISPOSITION: 'attachment; filename="statement.csv"'}
    return web.Response(
        text=as_csv(found.statement, found.currency), content_type="text/csv", headers=headers
    )


@routes.get("/report")
async def page(request: web.Request) -> web.StreamResponse:
    only = request.query.get("target")
    return await pages.page(
        request,
        "report.html",
        report=await _whole_report(request),
        say=sentences,
        tell=incident_sentences,
        status=queries.status(request.app[PROXY]),
        periods=pages.PERIODS,
        since=request.query.get("since", DEFAULT_PERIOD),
        only=only,
        most_days=DAYS_SHOWN,
        most_incidents=None if only else INCIDENTS_SHOWN,
    )


async def recorded_targets(request: web.Request, name: str | None) -> list[TargetView]:
    """The named target, or all of them. A target that has left the configuration still has its history."""
    proxy = request.app[PROXY]
    await proxy.recorder.save_latest()
    await proxy.statuses.refresh()
    views = proxy.statuses.views()
    views += await proxy.database.read(removed_targets, list(proxy.statuses.settings), proxy.clock.now())

    chosen = [view for view in views if name in (None, view.target.name)]
    if name is not None and not chosen:
        raise no_such_target(name, (view.target.name for view in views))
    return chosen


async def period_report(request: web.Request, views: Sequence[TargetView]) -> PeriodReport:
    proxy = request.app[PROXY]
    now = proxy.clock.now()
    since = time_of(request, "since", now, DEFAULT_PERIOD)
    return await proxy.database.read(report, views, since, now, proxy.recorder.started_at)


async def _whole_report(request: web.Request) -> PeriodReport:
    proxy, name = request.app[PROXY], request.query.get("target")
    views = await recorded_targets(request, name)
    found = await period_report(request, views)
    return await proxy.database.read(with_money, found, views, proxy.config, is_whole=name is None)
