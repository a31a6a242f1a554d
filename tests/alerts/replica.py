"""A replica's alerting alone, on a real database. Tests write verdicts, and nothing happens between ticks."""

from types import SimpleNamespace

import yaml
from msgspec.structs import replace

from servedby.alerts.dispatcher import Dispatcher
from servedby.alerts.health import Health
from servedby.audit.status import StoredStatus
from servedby.audit.status_cache import StatusCache
from servedby.config.loading import load_config
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.verdict import Verdict
from servedby.store import leases, targets
from servedby.store.database import Database
from tests.support.rig import MovableClock
from tests.support.waiting import eventually

ADMIN = "http://status.test"


def ticket(kind):
    return Alert(kind, Severity.TICKET, 0, summary=f"A ticket for {kind}.")


def page(kind):
    return Alert(kind, Severity.PAGE, 0, summary=f"A page for {kind}.")


class Replica:
    def __init__(self, folder, *urls, clock=None, url="http://127.0.0.1:9/v1", admin=ADMIN, **target):
        self.clock = clock or MovableClock()
        self._file = folder / "servedby.yaml"
        self._settings = {
            "admin": {"public_url": admin},
            "data_dir": str(folder),
            "upstreams": {"main": {"url": url}},
            "targets": [
                {"name": "flagship", "model": "pro", "interval": "7d", **target},
                {"name": "spare", "model": "pro-2", "interval": "7d"},
            ],
        }

        config = self.config(*urls)
        self.database = Database(None, folder)
        self.statuses = StatusCache(config, self.database, self.clock)
        self.statuses.bank = SimpleNamespace(digest="the bank")
        keeper = SimpleNamespace(bank=self.statuses.bank, checked_at=None, error=None)
        self.health = Health(self.database, self.statuses, keeper, self.clock)
        self.dispatcher = Dispatcher(self.database, self.statuses, self.health, self.clock)

    def config(self, *urls):
        self._file.write_text(yaml.safe_dump(self._settings | {"notify": [{"url": url} for url in urls]}))
        return load_config(self._file)

    async def raises(self, *alerts, name="flagship", verdict=None, **status):
        """Store a verdict as this replica's audit would, and announce it."""
        settings, now = self.statuses.settings[name], self.clock.now()
        found = replace(verdict or Verdict(), alerts=alerts, answered_at=now, judged_at=now)
        stored = StoredStatus(
            subject=settings.subject,
            settings=settings.digest,
            bank=self.statuses.bank.digest,
            owner=self.statuses.replica,
            verdict=found,
            **status,
        )
        await self.database.write(targets.save, name, stored)
        await self.tick()

    async def tick(self, seconds=0):
        self.clock.passed += seconds
        replica = self.statuses.replica
        if self.database.error is None:
            await self.database.write(leases.acquire, leases.of_replica(replica), replica, self.clock.now())

        async def is_done():
            return not await self.dispatcher.tick()

        await eventually(is_done)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.database.close()
