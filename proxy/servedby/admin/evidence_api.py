"""Serves a target's evidence archive."""

import asyncio
import contextlib
import tempfile
from http import HTTPStatus
from pathlib import Path
from typing import IO

from aiohttp import hdrs, web

from servedby.admin import pages
from servedby.admin.access import require_operator
from servedby.admin.api import TARGET_PATH
from servedby.admin.context import PROXY, time_of
from servedby.admin.report_api import recorded_targets
from servedby.audit.status import TargetView
from servedby.config.values import Duration
from servedby.errors import UserError
from servedby.evidence.archive import file_name
from servedby.evidence.export import NoEvidence, export, period_of
from servedby.web.markup import moment

DEFAULT_PERIOD = Duration.parse("7d")

# An export holds one of the database's few readers, which the verdicts and the page need too.
EXPORTING = web.AppKey("exporting", asyncio.Lock)

routes = web.RouteTableDef()


@routes.get(f"{TARGET_PATH}/evidence", allow_head=False)
async def evidence(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    try:
        async with request.app[EXPORTING]:
            return await _archive(request)
    except NoEvidence as error:
        if "text/html" not in request.headers.get(hdrs.ACCEPT, ""):
            raise
        heading = "There is no evidence to download"
        return await pages.error_page(request, HTTPStatus.BAD_REQUEST, str(error), heading)


async def _archive(request: web.Request) -> web.Response:
    proxy = request.app[PROXY]
    (view,) = await recorded_targets(request, request.match_info["target"])
    since, until = await _period(request, view)

    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(await asyncio.to_thread(_scratch_file, proxy.config.data_dir))
        await proxy.database.read_at_length(
            export, file, view, proxy.keeper.bank, proxy.config.currency, since, until
        )
        on_failure.pop_all()

    # aiohttp sends the file piece by piece, and closes it.
    file.seek(0)
    disposition = f'attachment; filename="{file_name(view.target.name, view.now)}"'
    return web.Response(
        body=file, content_type="application/zip", headers={hdrs.CONTENT_DISPOSITION: disposition}
    )


async def _period(request: web.Request, view: TargetView) -> tuple[float, float]:
    query = request.query
    if "incident" in query:
        if "since" in query or "until" in query:
            raise UserError("give either an incident or a period, not both")
        return await request.app[PROXY].database.read(period_of, view, query["incident"])

    until = time_of(request, "until", view.now) if "until" in query else view.now
    since = time_of(request, "since", view.now) if "since" in query else max(until - DEFAULT_PERIOD, 0)
    if since > until:
        raise UserError(f"the period would end ({moment(until)} UTC) before it begins ({moment(since)} UTC)")
    return since, until


def _scratch_file(folder: Path) -> IO[bytes]:
    """A file with no name, which no crash can leave behind. A container may write nowhere else."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)
    except OSError as error:
        raise UserError(f"cannot write the archive in {folder}: {error.strerror}") from error
