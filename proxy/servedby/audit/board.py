"""This replica's copy of every target's status. Readers never wait, and the last copy outlives an outage."""

import asyncio
from collections.abc import Mapping

import msgspec
from sqlalchemy import Connection

from servedby.audit.clock import Clock
from servedby.audit.status import TargetStatus, TargetView, decode_status
from servedby.config.schema import Config
from servedby.store import spending, targets
from servedby.store.database import Database
from servedby.store.spending import DaySpend

SPENDING_MAX_AGE = 30.0  # Spending also changes with no write, as it ages out of the 24 hours.


class _Row(msgspec.Struct, frozen=True):
    revision: int = 0
    status: TargetStatus = msgspec.field(default_factory=TargetStatus)


_BLANK = _Row()


class Board:
    def __init__(self, config: Config, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._rows: dict[str, _Row] = {}
        self._spent: dict[str, DaySpend] = {}
        self._spent_at = 0.0
        self._refreshing = asyncio.Lock()

        self.loaded = asyncio.Event()  # Until then, a blank status means "not read yet", not "no alarm".
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._targets = {target.name: target for target in config.targets}
        self._rows = {name: self._rows.get(name, _BLANK) for name in self._targets}

    def view(self, name: str) -> TargetView | None:
        return self._view(name, self._clock.now()) if name in self._targets else None

    def views(self) -> list[TargetView]:
        now = self._clock.now()
        return [self._view(name, now) for name in self._targets]

    def status(self, name: str) -> TargetStatus:
        return self._rows.get(name, _BLANK).status

    async def refresh(self, only: str | None = None) -> None:
        async with self._refreshing:
            now = self._clock.steady()
            known = {name: self._rows.get(name, _BLANK).revision for name in ([only] if only else self._rows)}
            with_all_spending = now - self._spent_at > SPENDING_MAX_AGE

            rows, spent = await self._database.read(_read, known, now, with_all_spending)
            self._rows.update((name, row) for name, row in rows.items() if name in self._targets)
            if with_all_spending:
                self._spent, self._spent_at = spent, now
            else:
                self._spent.update(spent)

            if only is None:
                self.loaded.set()

    def _view(self, name: str, now: float) -> TargetView:
        target = self._targets[name]
        return TargetView(
            target, self._rows[name].status.about(target), self._spent.get(name, DaySpend()), now
        )


def _read(
    connection: Connection, known: Mapping[str, int], now: float, with_all_spending: bool
) -> tuple[dict[str, _Row], dict[str, DaySpend]]:
    changed = targets.changed_since(connection, known)
    rows = {name: _Row(revision, decode_status(text)) for name, (revision, text) in changed.items()}
    spenders = known if len(known) == 1 else changed  # A charge alone changes no status.
    return rows, spending.last_day(connection, now, None if with_all_spending else spenders)
