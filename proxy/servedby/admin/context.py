"""What every admin handler needs: the running proxy, the request's parameters, and a JSON reply.

A parameter that can't be read raises UserError.
"""

from collections.abc import Iterable
from datetime import UTC
from typing import TYPE_CHECKING, Protocol, TypeVar

import msgspec
from aiohttp import web

from servedby.alerts.health import Health
from servedby.audit.clock import Clock
from servedby.audit.operator import Operator
from servedby.audit.status import TargetView
from servedby.audit.status_cache import StatusCache
from servedby.bank.keeper import BankKeeper
from servedby.config.schema import Config
from servedby.config.values import Duration, parse_time, suggestion
from servedby.errors import UserError
from servedby.files import decode_json
from servedby.report.recorder import Recorder
from servedby.store.database import Database
from servedby.traffic.plane import DataPlane

if TYPE_CHECKING:
    from servedby.blind.front import BlindTests

DEFAULT_PERIOD = "7d"  # Of a target's timeline.
LARGEST_PAGE = 200
_LARGEST_CURSOR = 2**31 - 1

T = TypeVar("T")


class Proxy(Protocol):
    config: Config
    plane: DataPlane
    keeper: BankKeeper
    database: Database
    clock: Clock
    statuses: StatusCache
    recorder: Recorder
    health: Health
    operator: Operator
    blind: "BlindTests | None"

    def has_mismatch(self, target: str) -> bool: ...

    async def reload(self) -> None:
        """Raises UserError, and keeps the old configuration, if the new one is no good."""


PROXY = web.AppKey("proxy", Proxy)

# A name may hold slashes, and is matched whether or not they are escaped.
TARGET = "{target:.+}"


def admin_url(request: web.Request) -> str:
    """Where the reader reaches this port, for the commands that are printed."""
    return request.app[PROXY].config.admin.public_url or f"{request.scheme}://{request.host}"


def target_of(request: web.Request) -> TargetView:
    proxy, name = request.app[PROXY], request.match_info["target"]
    view = proxy.statuses.view(name)
    if view is None:
        raise no_such_target(name, proxy.statuses.settings)
    return view


def no_such_target(name: str, names: Iterable[str]) -> web.HTTPNotFound:
    return web.HTTPNotFound(text=f"no target {name[:200]!r}; {suggestion(name[:200], names)}")


def reply(document: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), status=status, content_type="application/json")


async def body_of(request: web.Request, kind: type[T]) -> T:
    return decode_json(await request.read(), kind, "the request body")


def paging(request: web.Request, default_limit: int = 50) -> tuple[int, int | None]:
    """The page's size and its cursor."""
    limit = _whole_number(request, "limit", 1, LARGEST_PAGE)
    return limit or default_limit, _whole_number(request, "cursor", 0, _LARGEST_CURSOR)


def period(request: web.Request) -> Duration:
    return duration("since", request.query.get("since", DEFAULT_PERIOD))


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
