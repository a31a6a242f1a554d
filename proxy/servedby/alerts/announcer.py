"""Announces each incident once and resolves it once, through an outbox in the database.

One replica at a time holds the lease for this. It compares the incidents that should be open with those that
were announced, so a crash between a verdict and its notice loses nothing. A crash just after a delivery can
repeat that one notice.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterable

import msgspec
import structlog
from sqlalchemy import Connection

from servedby.alerts.incidents import Incident, target_incidents
from servedby.alerts.notify import Notice, deliver, identify, wants
from servedby.audit.board import Board
from servedby.audit.clock import Clock
from servedby.config.schema import Config, Notifier
from servedby.detectors.alert import Severity
from servedby.store import leases, outbox
from servedby.store.database import Database, StoreError

log = structlog.get_logger()

TICK_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 300.0
OUTAGE_GRACE_SECONDS = 120.0  # A database that restarts is not worth a notice.


class Announcer:
    def __init__(
        self,
        config: Config,
        database: Database,
        board: Board,
        clock: Clock,
        faults: Callable[[], Iterable[Incident]],
    ) -> None:
        self._config = config
        self._database = database
        self._board = board
        self._clock = clock
        self._faults = faults

        self._holder = secrets.token_hex(8)
        self._deliveries: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, int] = {}
        self._last_contact = clock.steady()
        self._outage: Incident | None = None

        self.undelivered = 0

    def reconfigure(self, config: Config) -> None:
        self._config = config

    async def run(self) -> None:
        try:
            while True:
                await self._tick()
                await asyncio.sleep(TICK_SECONDS)
        finally:
            for task in self._deliveries.values():
                task.cancel()
            if self._config.notify:
                await leases.hand_back(self._database, self._holder)

    async def _tick(self) -> None:
        if self._config.notify:
            with contextlib.suppress(StoreError):
                await self._announce()
        if not self._config.notify or self._database.error is None:
            self._last_contact = self._clock.steady()
        await self._report_outage()

    async def _announce(self) -> None:
        config, now = self._config, self._clock.now()
        await self._board.refresh()
        current = [*self._faults(), *target_incidents(self._board.views(), config.admin.url)]

        # Before the outbox is read, or a delivery that ends meanwhile would get its notice again.
        self._deliveries = {name: task for name, task in self._deliveries.items() if not task.done()}
        waiting = await self._database.write(_reconcile, self._holder, config.notify, current, now)

        notifiers = {identify(notifier): notifier for notifier in config.notify}
        self.undelivered = sum(name in notifiers for _, name, _ in waiting)
        for notice_id, name, document in waiting:
            if name in notifiers and name not in self._deliveries:
                self._deliveries[name] = asyncio.create_task(
                    self._deliver(notifiers[name], notice_id, document)
                )

    async def _deliver(self, notifier: Notifier, notice_id: int, document: str) -> None:
        """A notifier has one delivery at a time, which keeps its notices in order and holds up no other."""
        name, notice = identify(notifier), msgspec.json.decode(document, type=Notice)
        if not await deliver(notifier, notice):
            self._failures[name] = self._failures.get(name, 0) + 1
            log.warning("notice not delivered; will retry", notifier=name, title=notice.title)
            await asyncio.sleep(min(2 ** self._failures[name], LONGEST_RETRY_SECONDS))
            return None

        self._failures.pop(name, None)
        log.info("notice delivered", notifier=name, title=notice.title)
        while True:
            with contextlib.suppress(StoreError):
                return await self._database.write(outbox.mark_delivered, notice_id, name, document)
            await asyncio.sleep(TICK_SECONDS)

    async def _report_outage(self) -> None:
        """Without the database there is no outbox and no lease, so each replica says so itself."""
        is_out = self._clock.steady() - self._last_contact > OUTAGE_GRACE_SECONDS
        if is_out == (self._outage is not None):
            return

        detail = f"Traffic flows, but nothing is audited: {self._database.error}"
        incident = self._outage or Incident("database", Severity.TICKET, "Database unavailable", detail)
        notice = Notice.opening(incident) if is_out else Notice.resolving(incident)
        self._outage = incident if is_out else None

        notifiers = [notifier for notifier in self._config.notify if wants(notifier, incident.severity)]
        await asyncio.gather(*(deliver(notifier, notice) for notifier in notifiers))


def _reconcile(
    connection: Connection, holder: str, notifiers: Iterable[Notifier], current: list[Incident], now: float
) -> list[tuple[int, str, str]]:
    if not leases.acquire(connection, "announcer", holder, now):
        return []

    def enqueue(incident: Incident, notice: Notice) -> None:
        for name in {identify(notifier) for notifier in notifiers if wants(notifier, incident.severity)}:
            outbox.enqueue(connection, name, now, notice)

    announced = outbox.open_incidents(connection)
    for key in sorted(announced.keys() - {incident.key for incident in current}):
        over = msgspec.json.decode(announced[key], type=Incident)
        outbox.close_incident(connection, key)
        enqueue(over, Notice.resolving(over))

    for incident in current:
        if incident.ripe and incident.key not in announced:
            outbox.open_incident(connection, incident.key, incident)
            enqueue(incident, Notice.opening(incident))
    return outbox.waiting(connection)
