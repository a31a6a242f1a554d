"""The JSON API."""

from aiohttp import web
from msgspec.structs import asdict

from servedby.admin import gate, queries, report_api, sentences
from servedby.admin.access import require_operator
from servedby.admin.context import (
    PROXY,
    TARGET,
    admin_url,
    body_of,
    duration,
    paging,
    period,
    reply,
    target_of,
)
from servedby.admin.documents import AcceptRequest, GuardOrder, RoundRequested
from servedby.audit.operator import OverBudget
from servedby.config.values import suggestion
from servedby.detectors.table import DETECTORS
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


@routes.get(f"{TARGET_PATH}/gate")
async def gate_result(request: web.Request) -> web.StreamResponse:
    view = target_of(request)
    max_age = duration("max_age", request.query["max_age"]) if "max_age" in request.query else None
    result = gate.judge(queries.target(request.app[PROXY], admin_url(request), view), max_age)
    if "since" in request.query:
        views = await report_api.recorded_targets(request, view.target.name)
        result = gate.judge_period(await report_api.period_report(request, views), result)
    return reply(result)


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
    acceptance = await body_of(request, AcceptRequest)
    if acceptance.kind is not None and acceptance.kind not in DETECTORS:
        raise UserError(
            f"no kind of alarm is called {acceptance.kind!r}; {suggestion(acceptance.kind, DETECTORS)}"
        )

    proxy, before = request.app[PROXY], target_of(request)
    reached = await proxy.operator.accept(before.target, acceptance.reason.strip(), acceptance.kind)
    document = queries.target(proxy, admin_url(request), target_of(request))
    return reply(asdict(document) | {"outcome": sentences.accepted(before.status.verdict, reached)})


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
    return float(duration("duration", (await body_of(request, GuardOrder)).duration))


# Last, because its pattern would also match the paths above.
@routes.get(TARGET_PATH)
async def target(request: web.Request) -> web.StreamResponse:
    return reply(queries.target(request.app[PROXY], admin_url(request), target_of(request)))
