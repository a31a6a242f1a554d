"""The JSON API."""

from aiohttp import web

from servedby.admin import queries
from servedby.admin.access import require_operator
from servedby.admin.context import PROXY, TARGET, admin_url, target_of
from servedby.admin.documents import AcceptRequest, GuardOrder, RoundRequested
from servedby.admin.exchange import body_of, paging, period, reply
from servedby.audit.operator import OverBudget
from servedby.config.values import Duration
from servedby.errors import UserError

TARGET_PATH = f"/api/v1/targets/{TARGET}"

routes = web.RouteTableDef()


@routes.get("/api/v1/status")
async def status(request: web.Request) -> web.StreamResponse:
    return reply(queries.status(request.app[PROXY]))


@routes.post("/api/v1/reload")
async def reload(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    await request.app[PROXY].reload()
    return await status(request)


@routes.get("/api/v1/targets")
async def targets(request: web.Request) -> web.StreamResponse:
    return reply(queries.targets(request.app[PROXY], admin_url(request), *paging(request)))


@routes.get(f"{TARGET_PATH}/timeline")
async def timeline(request: web.Request) -> web.StreamResponse:
    return reply(await queries.timeline(request.app[PROXY], target_of(request), period(request)))


@routes.get(f"{TARGET_PATH}/events")
async def events(request: web.Request) -> web.StreamResponse:
    return reply(await queries.events(request.app[PROXY], target_of(request), *paging(request)))


@routes.get(f"{TARGET_PATH}/rounds")
async def rounds(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    return reply(await queries.rounds(request.app[PROXY], target_of(request), *paging(request, 10)))


@routes.get(f"{TARGET_PATH}/fingerprint")
async def fingerprint(request: web.Request) -> web.StreamResponse:
    return reply(await queries.fingerprint(request.app[PROXY], target_of(request)))


@routes.post(f"{TARGET_PATH}/probe")
async def probe(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    try:
        position = await request.app[PROXY].operator.request_round(target_of(request).target)
    except OverBudget as error:
        raise web.HTTPConflict(text=str(error)) from None
    return reply(RoundRequested(position), status=202)


@routes.post(f"{TARGET_PATH}/accept")
async def accept(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    wish = await body_of(request, AcceptRequest)
    await request.app[PROXY].operator.accept(target_of(request).target, wish.reason.strip())
    return await target(request)


@routes.post(f"{TARGET_PATH}/suspension")
async def suspend_guard(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    await request.app[PROXY].operator.suspend_guard(target_of(request).target, await _seconds(request))
    return await target(request)


@routes.delete(f"{TARGET_PATH}/suspension")
async def resume_guard(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    await request.app[PROXY].operator.suspend_guard(target_of(request).target, 0)
    return await target(request)


@routes.post(f"{TARGET_PATH}/block")
async def block(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    await request.app[PROXY].operator.block(target_of(request).target, await _seconds(request))
    return await target(request)


@routes.delete(f"{TARGET_PATH}/block")
async def end_block(request: web.Request) -> web.StreamResponse:
    require_operator(request)
    await request.app[PROXY].operator.block(target_of(request).target, 0)
    return await target(request)


async def _seconds(request: web.Request) -> float:
    try:
        return float(Duration.parse((await body_of(request, GuardOrder)).duration))
    except ValueError as error:
        raise UserError(f"duration: {error}") from None


# Last, because its pattern would also match the paths above.
@routes.get(TARGET_PATH)
async def target(request: web.Request) -> web.StreamResponse:
    return reply(queries.target(request.app[PROXY], admin_url(request), target_of(request)))
