"""Announces each group of alerts once and resolves it once, through an outbox in the database.

One replica at a time holds the lease for this. It compares the groups that stand with those that were
announced, so a crash between a verdict and its notice loses nothing. A crash just after a delivery can repeat
that one notice.

Processes that share a database may have different targets and notifiers. So every one also announces its own
faults and the targets that it audits, and each notifier's queue has a lease of its own.

Processes with the same addresses are one deployment. An alert is resolved only by a process that has its
target, or whose deployment had the alert. Any other can't tell a solved problem from a stopped proxy.
"""

import asyncio
import contextlib
import functools
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.alerts.delivery import Delivery, Waiting
from servedby.alerts.groups import AlertGroup, page_covers, target_groups
from servedby.alerts.health import Health
from servedby.alerts.kinds import ProxyKind
from servedby.alerts.notices import notice_of, why_resolved
from servedby.alerts.notify import EVERY_NOTIFIER, Notice, identify
from servedby.audit.clock import Clock
from servedby.audit.status import TargetView
from servedby.audit.status_cache import StatusCache
from servedby.config.schema import Notifier
from servedby.store import leases, outbox
from servedby.store.database import Database, StoreError
from servedby.store.statements import serialise
from servedby.units import DAY, HOUR

TICK_SECONDS = 1.0
ABANDONED_SECONDS = 7 * DAY  # The alerts of a deployment that has not come back by then are resolved.
_CLAIM_SECONDS = HOUR

_LEASE = "dispatcher"
_ABOUT_THE_DATABASE = (ProxyKind.DATABASE_DOWN, ProxyKind.DATABASE_CORRUPT)

Notifiers = dict[str, Notifier]  # By the name that `identify` gives.
Queues = defaultdict[str, list[Waiting]]  # By notifier.
Standing = dict[str, tuple[AlertGroup, TargetView | None]]  # By key.
Addressed = Iterator[tuple[str, Notice]]  # Each with its notifier's name.


class Dispatcher:
    def __init__(self, database: Database, statuses: StatusCache, health: Health, clock: Clock) -> None:
        self._database = database
        self._statuses = statuses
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
            if self._statuses.config.notify:
                await leases.hand_back(self._database, self._holder)

    async def tick(self) -> bool:
        """Queue the notices that are due, and start their delivery. Returns whether any was under way."""
        async with self._ticking:
            notifiers = {identify(notifier): notifier for notifier in self._statuses.config.notify}
            for name in notifiers.keys() - self._deliveries.keys():
                self._deliveries[name] = Delivery(functools.partial(self._remove, name))

            # Check this before the outbox is read, or a delivery that ends meanwhile would be repeated.
            idle = [name for name in notifiers if not self._deliveries[name].is_busy]
            faults = self._health.groups()
            stored = Queues(list)
            if notifiers:
                with contextlib.suppress(StoreError):
                    await self._statuses.refresh()
                    stored = await self._database.write(self._reconcile, self._standing(faults), notifiers)
            for notice in self._outage_notices(faults):
                for name in _audience(notice, notifiers):
                    self._unstored[name].append(Waiting(notice))

            queues = {name: self._unstored[name] + stored[name] for name in notifiers}
            for name in idle:
                self._deliveries[name].start(notifiers[name], queues[name], self._clock.steady())
            self._health.undelivered_notices = sum(map(len, queues.values()))
            self._health.failed_notices = sum(len(self._deliveries[name].failures) for name in notifiers)
            return any(name not in idle or self._deliveries[name].is_busy for name in notifiers)

    def _standing(self, faults: list[AlertGroup]) -> Standing:
        found: Standing = {each.key: (each, None) for each in faults if each.key not in _ABOUT_THE_DATABASE}
        for view in self._statuses.views():
            if view.difference:  # This replica may have another URL for it, and so show no verdict.
                view = replace(view, status=self._statuses.status(view.target.name))
            found.update((group.key, (group, view)) for group in target_groups(view))
        return found

    def _reconcile(self, connection: Connection, standing: Standing, notifiers: Notifiers) -> Queues:
        now, queues = self._clock.now(), Queues(list)
        serialise(connection, _LEASE)
        own: Standing = {
            key: (group, view)
            for key, (group, view) in standing.items()
            if view is None or view.status.owner == self._statuses.replica
        }
        is_in_charge = leases.acquire(connection, _LEASE, self._holder, now)
        to_announce, deployment = standing if is_in_charge else own, self._deployment()
        standing_anywhere = _publish_keys(connection, self._holder, to_announce, now) | standing.keys()

        def may_resolve(key: str, notice: Notice) -> bool:
            has_target = self._statuses.config.target(key.partition(":")[2]) is not None
            is_abandoned = now - notice.stood_at > ABANDONED_SECONDS
            return deployment in notice.stood_in or (is_in_charge and (has_target or is_abandoned))

        notices = list(_resolve(connection, standing_anywhere, notifiers, may_resolve, self._statuses))
        admin_url = self._statuses.config.admin.url
        notices += _announce(connection, to_announce, notifiers, admin_url)
        _claim(connection, to_announce, deployment, now)
        for name, notice in notices:
            outbox.enqueue(connection, name, now, notice)

        ours = {name for name in notifiers if leases.acquire(connection, f"queue:{name}", self._holder, now)}
        for row in outbox.waiting(connection):
            _, name, document = row
            if name in ours:
                queues[name].append(Waiting(msgspec.json.decode(document, type=Notice), row))
        return queues

    def _deployment(self) -> str:
        """A name that replicas share and that outlasts a restart. Port 0 gives a new address each time."""
        config = self._statuses.config
        addresses = f"{config.admin.url} {config.admin.listen} {config.listen}"
        return (
            hashlib.sha256(addresses.encode()).hexdigest()[:16] if config.admin.listen.port else self._holder
        )

    def _outage_notices(self, faults: list[AlertGroup]) -> Iterator[Notice]:
        group = next((each for each in faults if each.key in _ABOUT_THE_DATABASE), None)
        if self._outage is None and group and group.is_due:
            self._outage = notice_of(group, self._statuses.config.admin.url)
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


def _publish_keys(connection: Connection, replica: str, own: Iterable[str], now: float) -> set[str]:
    """Return the keys that stand at any replica. Each is a lease, so that it ends with its replica."""
    leases.release(connection, f"stands:{replica}")
    for key in own:
        leases.acquire(connection, f"stands:{replica}:{key}", f"stands:{replica}", now)
    return {name.split(":", 2)[2] for name in leases.held(connection, now) if name.startswith("stands:")}


def _claim(connection: Connection, standing: Standing, deployment: str, now: float) -> None:
    """Note that this deployment has these alerts, which lets it resolve them later."""
    for key, notice in _announced(connection).items():
        if key in standing and (
            deployment not in notice.stood_in or abs(now - notice.stood_at) > _CLAIM_SECONDS
        ):
            outbox.remember(
                connection, key, replace(notice, stood_in=notice.stood_in | {deployment}, stood_at=now)
            )


def _resolve(
    connection: Connection,
    standing: set[str],
    notifiers: Notifiers,
    may_resolve: Callable[[str, Notice], bool],
    statuses: StatusCache,
) -> Addressed:
    for key, notice in _announced(connection).items():
        if (key in standing and not notice.is_taken_over) or not may_resolve(key, notice):
            continue

        if not page_covers(key, standing):
            outbox.forget(connection, key)
            told = _audience(notice, notifiers) if EVERY_NOTIFIER in notice.told else notice.told
            resolution = notice.resolved(why_resolved(key, statuses.view(key.partition(":")[2])))
            yield from ((name, resolution) for name in told)
        elif not notice.is_taken_over:
            outbox.remember(connection, key, replace(notice, is_taken_over=True))


def _announce(connection: Connection, standing: Standing, notifiers: Notifiers, admin_url: str) -> Addressed:
    """A notifier that is added, or whose URL is mended, hears of what stands by then."""
    announced = _announced(connection)
    for key, (group, view) in standing.items():
        if not group.is_due:
            continue

        notice = notice_of(group, admin_url, view)
        first = announced.get(key) or notice
        if EVERY_NOTIFIER not in first.told and (untold := _audience(notice, notifiers) - first.told):
            outbox.remember(connection, key, replace(first, told=first.told | untold))
            yield from ((name, replace(notice, key=first.key)) for name in untold)


def _announced(connection: Connection) -> dict[str, Notice]:
    return {key: msgspec.json.decode(text, type=Notice) for key, text in outbox.announced(connection).items()}


def _audience(notice: Notice, notifiers: Notifiers) -> frozenset[str]:
    return frozenset(name for name, notifier in notifiers.items() if notice.is_for(notifier))
