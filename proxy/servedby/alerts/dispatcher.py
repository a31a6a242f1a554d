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
        self._unstored: Queues = defaultdict(list)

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
            stored: Queues = defaultdict(list)
            if notifiers:
                with contextlib.suppress(StoreError):
                    await self._board.refresh()
                    stored = await self._database.write(self._reconcile, self._standing(faults), notifiers)
            self._note_outage(faults, notifiers)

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

    def _reconcile(
        self, connection: Connection, standing: Standing, notifiers: dict[str, Notifier]
    ) -> Queues:
        now = self._clock.now()
        serialise(connection, _LEASE)
        is_in_charge = leases.acquire(connection, _LEASE, self._holder, now)
        announced = {
            key: msgspec.json.decode(text, type=Notice) for key, text in outbox.announced(connection).items()
        }

        def enqueue(about: Notice, notice: Notice) -> None:
            for name in (name for name, notifier in notifiers.items() if about.is_for(notifier)):
                outbox.enqueue(connection, name, now, notice)

        # A fault stands for as long as some replica that has it renews its lease.
        faults = [key for key, (_, view) in standing.items() if view is None]
        leases.release(connection, f"faults:{self._holder}")
        for key in faults:
            leases.acquire(connection, f"fault:{key}:{self._holder}", f"faults:{self._holder}", now)
        held = {name.split(":")[1] for name in leases.held(connection, now) if name.startswith("fault:")}

        for key, notice in list(announced.items()) if is_in_charge else ():
            if key in held or (key in standing and not notice.is_taken_over):
                continue
            if not page_covers(key, standing):
                outbox.forget(connection, key)
                enqueue(announced.pop(key), notice.resolved())
            elif not notice.is_taken_over:
                outbox.remember(connection, key, replace(notice, is_taken_over=True))

        for key, (group, view) in standing.items():
            if group.is_due and key not in announced and (is_in_charge or view is None):
                notice = notice_of(group, self._board.config.admin.url, view)
                outbox.remember(connection, key, notice)
                enqueue(notice, notice)

        queues: Queues = defaultdict(list)
        for notice_id, name, text in outbox.waiting(connection) if is_in_charge else ():
            queues[name].append(Waiting(msgspec.json.decode(text, type=Notice), (notice_id, name, text)))
        return queues

    def _note_outage(self, faults: list[AlertGroup], notifiers: dict[str, Notifier]) -> None:
        group = next((each for each in faults if each.key in _ABOUT_THE_DATABASE), None)
        if self._outage is None and group and group.is_due:
            about = notice = self._outage = notice_of(group, self._board.config.admin.url)
        elif self._outage and group is None:
            about, notice, self._outage = self._outage, self._outage.resolved(), None
        else:
            return

        for name in (name for name, notifier in notifiers.items() if about.is_for(notifier)):
            self._unstored[name].append(Waiting(notice))

    async def _remove(self, name: str, waiting: Waiting) -> None:
        if waiting.row is None:
            return self._unstored[name].remove(waiting)

        while True:
            with contextlib.suppress(StoreError):
                return await self._database.write(outbox.mark_delivered, *waiting.row)
            await asyncio.sleep(TICK_SECONDS)
