"""This replica's copy of every target's status. Readers never wait, and the last copy outlives an outage."""

import asyncio
import secrets
from collections.abc import Collection, Mapping

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit.clock import Clock
from servedby.audit.schedule import CLOCK_TOLERANCE
from servedby.audit.settings import settings_of
from servedby.audit.status import (
    ROUND,
    Difference,
    StoredStatus,
    TargetView,
    Wait,
    WaitCause,
    decode_status,
    lease_of,
)
from servedby.bank.bank import Bank
from servedby.config.schema import Config, OnMismatch
from servedby.secret import SecretSource
from servedby.store import leases, spending, targets
from servedby.store.database import Database
from servedby.store.spending import DaySpend

SPENDING_MAX_AGE = 30.0  # Spending also changes with no write, as it ages out of the 24 hours.


class _Row(msgspec.Struct, frozen=True):
    revision: int = 0
    status: StoredStatus = StoredStatus()


_BLANK = _Row()


class StatusCache:
    def __init__(self, config: Config, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._rows: dict[str, _Row] = {}
        self._spent: dict[str, DaySpend] = {}
        self._spent_at = 0.0
        self._leases: Collection[str] = ()
        self._refreshing = asyncio.Lock()

        self.replica = secrets.token_hex(8)  # This process's name in the database.
        self.bank: Bank | None = None
        self.waits: dict[str, Wait] = {}  # The rounds that this replica's scheduler is holding back.
        self.loaded = asyncio.Event()  # Until then, a blank status means "not read yet", not "no alert".
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self.config = config
        self.settings = settings_of(config)
        self._rows = {name: self._rows.get(name, _BLANK) for name in self.settings}
        self._find_pauses_and_guards()

    def view(self, name: str) -> TargetView | None:
        return self._view(name, self._clock.now()) if name in self.settings else None

    def views(self) -> list[TargetView]:
        now = self._clock.now()
        return [self._view(name, now) for name in self.settings]

    def status(self, name: str) -> StoredStatus:
        """The status as it is stored, even if the target's subject has changed since."""
        return self._rows.get(name, _BLANK).status

    def is_running(self, name: str, job: str) -> bool:
        """Whether any replica is running this job."""
        return lease_of(name, job) in self._leases

    def difference(self, name: str, status: StoredStatus, held: Collection[str]) -> Difference | None:
        """How this replica differs from the target's owner, which stays the owner for as long as it runs."""
        if status.owner == self.replica or leases.of_replica(status.owner) not in held:
            return None
        if status.settings != self.settings[name].digest:
            return Difference.SETTINGS
        return None if status.bank in (None, self.bank and self.bank.digest) else Difference.BANK

    async def refresh(self, only: str | None = None) -> None:
        async with self._refreshing:
            now = self._clock.steady()
            known = {name: self._rows.get(name, _BLANK).revision for name in ([only] if only else self._rows)}
            with_all_spending = now - self._spent_at > SPENDING_MAX_AGE

            rows, spent, self._leases = await self._database.read(self._read, known, now, with_all_spending)
            self._rows.update((name, row) for name, row in rows.items() if name in self.settings)
            self._find_pauses_and_guards()
            if with_all_spending:
                self._spent, self._spent_at = spent, now
            else:
                self._spent.update(spent)

            if only is None:
                self.loaded.set()

    def _find_pauses_and_guards(self) -> None:
        """Find the paused keys and the guards that may be acting, so that no reader has to look at all."""
        now = self._clock.now()
        self._pauses: dict[tuple[str, SecretSource], Wait] = {}
        for name, row in self._rows.items():
            schedule, key = row.status.schedule, self.settings[name].key
            until = schedule.paused_at + schedule.key_pause
            is_paused = schedule.key_pause and schedule.paused_at < now + CLOCK_TOLERANCE
            if is_paused and (key not in self._pauses or self._pauses[key].until < until):
                self._pauses[key] = Wait(WaitCause.RATE_LIMITED, until, name)

        self.guarded = [
            name
            for name, row in self._rows.items()
            if row.status.blocked_until > now
            or (
                row.status.verdict.calls_for_guard
                and self.settings[name].target.on_mismatch is not OnMismatch.OBSERVE
            )
        ]

    def _view(self, name: str, now: float) -> TargetView:
        settings, status = self.settings[name], self.status(name)
        difference = self.difference(name, status, self._leases)

        # A verdict belongs to one endpoint. A replica that differs only in `expect` follows the other.
        subject = settings.subject
        if difference and status.subject:
            subject = replace(subject, expect=status.subject.expect)
        if status.subject != subject:
            status = status.started_over()

        reference = settings.target.reference
        spent = self._spent.get(name, DaySpend())
        pause = self._pauses.get(settings.key)

        wait = pause if pause and pause.until > now else self.waits.get(name)
        if self.is_running(name, ROUND):
            wait = Wait(
                WaitCause.PROBE_RUNNING, (status.job(ROUND).started_at or now) + settings.target.timeout
            )
        return TargetView(
            settings.target,
            status.aged(now),
            spent,
            now,
            status.is_ahead_of(self.status(reference) if reference else None),
            difference,
            key_paused_until=pause.until if pause else 0.0,
            wait=wait,
            reference_is_silent=reference is not None and self._view(reference, now).is_silent,
        )

    def _read(
        self, connection: Connection, known: Mapping[str, int], now: float, with_all_spending: bool
    ) -> tuple[dict[str, _Row], dict[str, DaySpend], Collection[str]]:
        changed = targets.changed_since(connection, known)
        rows = {name: _Row(revision, decode_status(text)) for name, (revision, text) in changed.items()}
        spenders = known if len(known) == 1 else changed  # A charge alone changes no status.
        spent = spending.last_day(connection, now, None if with_all_spending else spenders)
        return rows, spent, leases.held(connection, self._clock.now())
