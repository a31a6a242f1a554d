"""Announces each group of alerts once and resolves it once, through an outbox in the database.

One replica at a time holds the lease for this. It compares the groups that stand with those that were
announced, so a crash between a verdict and its notice loses nothing. A crash just after a delivery can repeat
that one notice. Every replica announces its own faults, through the same outbox.
"""

import asyncio
import contextlib
import functools
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.alerts.delivery import Delivery, Waiting
from servedby.alerts.groups import AlertGroup, page_covers, target_groups
from servedby.alerts.health import Health
from servedby.alerts.kinds import ProxyKind
from servedby.alerts.notices import Notice, notice_of
from servedby.alerts.notify import identify
from servedby.audit.board import Board
from servedby.audit.clock import Clock
from servedby.audit.status import TargetView
from servedby.config.schema import Notifier
from servedby.store import leases, outbox
from servedby.store.database import Database, StoreError
from servedby.store.statements import serialise

TICK_SECONDS = 1.0

_LEASE = "dispatcher"
_ABOUT_THE_DATABASE = (ProxyKind.DATABASE_DOWN, ProxyKind.DATABASE_CORRUPT)

Notifiers = dict[str, Notifier]  # By the name that `identify` gives.
Queues = defaultdict[str, list[Waiting]]  # By notifier.
Standing = dict[str, tuple[AlertGroup, TargetView | None]]  # By key.


class Dispatcher:
    def __init__(self, database: Database, board: Board, health: Health, clock: Clock) -> None:
        self._database = database
        self._board = board
        self._health = health
        self._clock = clock

        self._holder = secrets.token_hex(8)
        self._ticking = asyncio.Lock()
        self._deliveries: dict[str, Delivery] = {}

        # Without the database there is no outbox and no lease, so each replica announces that itself.
        self._outage: Notice | None = None
        self._unstored = Queues(list)

    async def run(self) -> None:
        try:
            while True:
                await self.tick()
                await asyncio.sleep(TICK_SECONDS)
        finally:
            for delivery in self._deliveries.values():
                delivery.cancel()
            if self._board.config.notify:
                await leases.hand_back(self._database, self._holder)

    async def tick(self) -> bool:
        """Queue the notices that are due, and start their delivery. Returns whether any was under way."""
        async with self._ticking:
            notifiers = {identify(notifier): notifier for notifier in self._board.config.notify}
            for name in notifiers.keys() - self._deliveries.keys():
                self._deliveries[name] = Delivery(functools.partial(self._remove, name))

            # Before the outbox is read, or a delivery that ends meanwhile would get its notice again.
            idle = [name for name in notifiers if not self._deliveries[name].is_busy]
            faults = self._health.groups()
            stored = Queues(list)
            if notifiers:
                with contextlib.suppress(StoreError):
                    await self._board.refresh()
                    stored = await self._database.write(self._reconcile, self._standing(faults), notifiers)
            for name, notice in _addressed(self._outage_news(faults), notifiers):
                self._unstored[name].append(Waiting(notice))

            queues = {name: self._unstored[name] + stored[name] for name in notifiers}
            for name in idle:
                self._deliveries[name].start(notifiers[name], queues[name], self._clock.steady())
            self._health.undelivered_notices = sum(map(len, queues.values()))
            self._health.failed_notices = sum(len(self._deliveries[name].failures) for name in notifiers)
            return any(name not in idle or self._deliveries[name].is_busy for name in notifiers)

    def _standing(self, faults: list[AlertGroup]) -> Standing:
        found: Standing = {each.key: (each, None) for each in faults if each.key not in _ABOUT_THE_DATABASE}
        for view in self._board.views():
            if view.difference:  # This replica may have another URL for it, and so show no verdict.
                view = replace(view, status=self._board.status(view.target.name))
            found.update((group.key, (group, view)) for group in target_groups(view))
        return found

    def _reconcile(self, connection: Connection, standing: Standing, notifiers: Notifiers) -> Queues:
        now, queues = self._clock.now(), Queues(list)
        serialise(connection, _LEASE)
        faults: Standing = {key: (group, view) for key, (group, view) in standing.items() if view is None}
        anyones_faults = _share_faults(connection, self._holder, faults, now)
        is_in_charge = leases.acquire(connection, _LEASE, self._holder, now)

        news = list(_resolve(connection, standing, anyones_faults)) if is_in_charge else []
        news += _announce(connection, standing if is_in_charge else faults, self._board.config.admin.url)
        for name, notice in _addressed(news, notifiers):
            outbox.enqueue(connection, name, now, notice)

        for row in outbox.waiting(connection) if is_in_charge else ():
            _, name, document = row
            queues[name].append(Waiting(msgspec.json.decode(document, type=Notice), row))
        return queues

    def _outage_news(self, faults: list[AlertGroup]) -> Iterator[Notice]:
        group = next((each for each in faults if each.key in _ABOUT_THE_DATABASE), None)
        if self._outage is None and group and group.is_due:
            self._outage = notice_of(group, self._board.config.admin.url)
            yield self._outage
        elif self._outage and group is None:
            yield self._outage.resolved()
            self._outage = None

    async def _remove(self, name: str, waiting: Waiting) -> None:
        if waiting.row is None:
            return self._unstored[name].remove(waiting)

        while True:
            with contextlib.suppress(StoreError):
                return await self._database.write(outbox.mark_delivered, *waiting.row)
            await asyncio.sleep(TICK_SECONDS)


def _share_faults(connection: Connection, replica: str, own: Iterable[str], now: float) -> set[str]:
    """Every replica's faults. Each is a lease, so that it ends with the replica that has it."""
    leases.release(connection, f"faults:{replica}")
    for key in own:
        leases.acquire(connection, f"fault:{key}:{replica}", f"faults:{replica}", now)
    return {name.split(":")[1] for name in leases.held(connection, now) if name.startswith("fault:")}


def _resolve(connection: Connection, standing: Standing, faults: set[str]) -> Iterator[Notice]:
    for key, document in outbox.announced(connection).items():
        notice = msgspec.json.decode(document, type=Notice)
        if key in faults or (key in standing and not notice.is_taken_over):
            continue

        if not page_covers(key, standing):
            outbox.forget(connection, key)
            yield notice.resolved()
        elif not notice.is_taken_over:
            outbox.remember(connection, key, replace(notice, is_taken_over=True))


def _announce(connection: Connection, standing: Standing, admin_url: str) -> Iterator[Notice]:
    announced = outbox.announced(connection)
    for key, (group, view) in standing.items():
        if group.is_due and key not in announced:
            notice = notice_of(group, admin_url, view)
            outbox.remember(connection, key, notice)
            yield notice


def _addressed(news: Iterable[Notice], notifiers: Notifiers) -> list[tuple[str, Notice]]:
    return [(name, notice) for notice in news for name, each in notifiers.items() if notice.is_for(each)]
