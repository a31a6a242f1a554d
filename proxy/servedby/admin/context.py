"""What the admin port needs of the running proxy."""

from typing import TYPE_CHECKING, Protocol

from aiohttp import web

from servedby.alerts.health import Health
from servedby.audit.clock import Clock
from servedby.audit.operator import Operator
from servedby.audit.status import TargetView
from servedby.audit.status_cache import StatusCache
from servedby.bank.keeper import BankKeeper
from servedby.config.schema import Config
from servedby.config.values import suggestion
from servedby.report.recorder import Recorder
from servedby.store.database import Database
from servedby.traffic.plane import DataPlane

if TYPE_CHECKING:
    from servedby.blind.front import BlindTests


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
        names = [target.name for target in proxy.config.targets]
        raise web.HTTPNotFound(text=f"no target {name[:200]!r}; {suggestion(name[:200], names)}")
    return view
