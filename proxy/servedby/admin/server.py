"""Assembles the admin application, with its health checks and its scrape."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from itertools import chain

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest

from servedby.admin import api, blind_api, evidence_api, pages, report_api, runbooks
from servedby.admin.access import NoToken, admin_token
from servedby.admin.context import PROXY, Proxy, reply
from servedby.admin.documents import ErrorDocument
from servedby.admin.metrics import alert_metrics, proxy_metrics, target_metrics
from servedby.admin.traffic_metrics import traffic_metrics
from servedby.errors import UserError
from servedby.files import KIB
from servedby.http.client import MALFORMED
from servedby.store.database import StoreError
from servedby.traffic.faults import log_fault

log = structlog.get_logger()

MAX_REQUEST_BYTES = 64 * KIB
LONGEST_HEADER = 64 * KIB  # A browser sends the cookies of every other service on the same host.
FIRST_READ_SECONDS = 3.0
DRAIN_SECONDS = 1.0

_CLIENTS_FAULTS = (MALFORMED, web.RequestPayloadError, ConnectionError)

_SAFETY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class AdminPort:
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        errors = logging.Logger(__name__)
        errors.addFilter(_log_without_quoting)
        self._runner = web.AppRunner(
            _application(proxy),
            logger=errors,
            access_log=None,
            max_field_size=LONGEST_HEADER,
            shutdown_timeout=DRAIN_SECONDS,
        )

    async def start(self, sock: socket.socket) -> None:
        try:
            admin_token(self._proxy.config)  # It is generated now, so that a script finds its file.
        except UserError as error:
            log.warning("operator calls will be refused until there is an admin token", cause=str(error))

        await self._runner.setup()
        await web.SockSite(self._runner, sock).start()

    async def stop(self) -> None:
        await self._runner.cleanup()


def _log_without_quoting(record: logging.LogRecord) -> bool:
    """aiohttp's own record of a malformed request quotes the offending line, which may hold the token."""
    error = record.exc_info[1] if record.exc_info else None
    if error and record.levelno >= logging.ERROR and not isinstance(error, _CLIENTS_FAULTS):
        log_fault("serving the admin port", error)
    return False


def _application(proxy: Proxy) -> web.Application:
    application = web.Application(middlewares=[_explain_errors], client_max_size=MAX_REQUEST_BYTES)
    application[PROXY] = proxy
    application[evidence_api.EXPORTING] = asyncio.Lock()
    application.on_response_prepare.append(_add_safety_headers)

    application.add_routes(
        [web.get("/healthz", _alive), web.get("/readyz", _ready), web.get("/metrics", _scrape)]
    )
    for part in (blind_api, evidence_api, report_api, api, pages, runbooks):
        application.add_routes(part.routes)
    return application


async def _alive(_request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _ready(request: web.Request) -> web.Response:
    if request.app[PROXY].plane.ready:
        return web.Response(text="ok\n")
    return web.Response(text="not taking traffic\n", status=503)


async def _scrape(request: web.Request) -> web.Response:
    proxy = request.app[PROXY]
    views = proxy.statuses.views() if await _has_verdicts(proxy) else []

    # What changes on this loop is read here. The rest is generated on the thread, as it is joined.
    families = chain(
        list(proxy_metrics(proxy)),
        target_metrics(proxy.config, views, proxy.keeper.bank),
        alert_metrics(proxy.health.groups(), views),
        traffic_metrics(proxy.plane.ledger),
        [generate_latest(PROCESS_COLLECTOR).decode()],
    )
    body = await asyncio.to_thread(lambda: "".join(families).encode(errors="replace"))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def _has_verdicts(proxy: Proxy) -> bool:
    """Until the stored verdicts are read, blank ones would look like alarms that had cleared."""
    if not proxy.statuses.loaded.is_set() and proxy.database.error is None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(proxy.statuses.loaded.wait(), FIRST_READ_SECONDS)
    return proxy.statuses.loaded.is_set()


@web.middleware
async def _explain_errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    headers, hint = {}, None
    try:
        if "/targets" in request.path and not await _has_verdicts(request.app[PROXY]):
            raise StoreError(request.app[PROXY].database.error or "the database has not answered yet")
        return await handler(request)
    except web.HTTPError as error:
        status, message = error.status, error.text or error.reason
        hint = error.hint if isinstance(error, NoToken) else None
        headers = {
            name: error.headers[name] for name in ("WWW-Authenticate", "Allow") if name in error.headers
        }
    except StoreError as error:
        status, message = 503, str(error)
    except UserError as error:
        status, message = 400, str(error)

    if request.path.startswith("/api/"):
        response = reply(ErrorDocument(message, hint), status)
    else:
        response = await pages.error_page(request, status, message)
    response.headers.update(headers)
    return response


async def _add_safety_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SAFETY_HEADERS)
