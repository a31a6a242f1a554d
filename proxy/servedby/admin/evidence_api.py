"""Serves a target's evidence archive."""

import asyncio
import contextlib
import tempfile
from pathlib import Path
from typing import IO

from aiohttp import hdrs, web

from servedby.admin.access import require_operator
from servedby.admin.api import TARGET_PATH
from servedby.admin.context import PROXY, target_of
from servedby.admin.exchange import period
from servedby.errors import UserError
from servedby.evidence.archive import file_name
from servedby.evidence.export import export

# An export holds one of the database's few readers, which the verdicts and the page need too.
EXPORTING = web.AppKey("exporting", asyncio.Lock)

routes = web.RouteTableDef()


@routes.get(f"{TARGET_PATH}/evidence", allow_head=False)
async def evidence(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    proxy, length = request.app[PROXY], period(request)

    async with request.app[EXPORTING]:
        view = target_of(request)
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(await asyncio.to_thread(_scratch_file, proxy.config.data_dir))
            await proxy.database.read(export, file, proxy.config, view, proxy.keeper.bank, length)
            on_failure.pop_all()

    # aiohttp sends the file piece by piece, and closes it.
    file.seek(0)
    disposition = f'attachment; filename="{file_name(view.target.name, view.now)}"'
    return web.Response(
        body=file, content_type="application/zip", headers={hdrs.CONTENT_DISPOSITION: disposition}
    )


def _scratch_file(folder: Path) -> IO[bytes]:
    """A file with no name, which no crash can leave behind. A container may write nowhere else."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)
    except OSError as error:
        raise UserError(f"cannot write the archive in {folder}: {error.strerror}") from error
