"""Every change to a target's stored state is made here, in one transaction that locks the target."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import structlog
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit.bookkeeping import note_entry
from servedby.audit.budget import Reservation
from servedby.audit.clock import Clock
from servedby.audit.history import changes_between
from servedby.audit.journal import Acceptance, BankChange, Cause, Entry, Restart, Round, apply, entry_of
from servedby.audit.schedule import NextRun, Trigger, turn_for
from servedby.audit.settings import TargetSettings
from servedby.audit.status import (
    FOLLOW_UP,
    AcceptedChange,
    JobStatus,
    StoredStatus,
    TargetView,
    decode_status,
)
from servedby.audit.status_cache import StatusCache
from servedby.bank.bank import Bank
from servedby.detectors import identity
from servedby.detectors.base import Policy, Want
from servedby.detectors.monitor import MonitorState, Step
from servedby.detectors.traffic.follow_ups import follow_up
from servedby.detectors.verdict import Event
from servedby.store import journal, leases, targets
from servedby.store.database import Database, StoreError
from servedby.store.spending import DaySpend

log = structlog.get_logger()

T = TypeVar("T")

# These findings stay in the verdict after they are accepted, so the status keeps the operator's reason.
_SHOWN_AS_ACCEPTED = {identity.DETECTOR.kind, follow_up.DETECTOR.kind}


class _Overtaken(Exception):
    """Another replica added to the journal while this one was scoring."""


class LockedTarget:
    """One target's status, locked for the length of a transaction."""

    def __init__(self, connection: Connection, settings: TargetSettings, clock: Clock) -> None:
        self.connection = connection
        self.settings = settings
        self.target = settings.target

        self.status = decode_status(targets.lock_status(connection, self.target.name))
        self.now = clock.now()
        self.written: list[Entry] = []
        self.events: list[Event] = []  # Those that belong to no entry.
        self._stored = self.status
        self._monitor: MonitorState | None = None

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)

    def update_job(self, name: str, job: JobStatus) -> None:
        self.update(jobs=self.status.jobs | {name: job})

    def view(self) -> TargetView:
        return TargetView(
            self.target, self.status, DaySpend(), self.now, self.status.is_ahead_of(self.reference())
        )

    def ask(self, turn: NextRun | None) -> None:
        self.update(schedule=self.status.schedule.asking(turn))

    def monitor(self) -> MonitorState:
        return read_monitor(self.connection, self.target.name)[1]

    def reference(self) -> StoredStatus | None:
        name = self.target.reference
        return decode_status(targets.read_status(self.connection, name)) if name else None

    def append(self, cause: Cause, step: Step, before: MonitorState, at: float, bank: Bank | None) -> None:
        name, entry = self.target.name, entry_of(step, self.status.entries, at, cause, bank)
        if bank is not None:
            journal.keep_bank(self.connection, bank.digest, bank.snapshot.to_bytes)
        # Other methods can't replay the entries before this one, so they need the state that they start from.
        is_upgraded = entry.methods != self.status.methods
        journal.append(self.connection, name, entry.point(), entry, before, starts_segment=is_upgraded)
        for event in entry.events:
            journal.add_event(self.connection, name, entry.position, event.at, event)

        self.update(entries=entry.position + 1, verdict=entry.verdict, methods=entry.methods)
        self.update(incidents=note_entry(self.connection, self.settings, self.status, entry, step, self.now))
        self.update(analysis=entry.analysis or self.status.analysis)
        if isinstance(cause, Acceptance) and not _SHOWN_AS_ACCEPTED.isdisjoint(cause.kinds):
            self.update(acceptance=AcceptedChange(cause.reason, at))
        self._monitor = step.state
        self.written.append(entry)

        turn = turn_for(step.wants, entry.verdict, self.target.interval, self.now)
        if turn and turn.trigger is Trigger.CONFIRMATION:
            turn = replace(turn, trigger=cause.trigger_of_doubt)
        self.ask(turn)

        # After a failure, a follow-up keeps the later time that it was given for its next try.
        job = self.status.job(FOLLOW_UP)
        if not job.failures and (Want.FOLLOW_UP in step.wants or (turn and turn.trigger is Trigger.TRAFFIC)):
            self.update_job(FOLLOW_UP, replace(job, due_at=self.now))

    def save(self) -> None:
        if self.status == self._stored:
            return
        targets.save(self.connection, self.target.name, self.status, self._monitor)

        old, new = (
            TargetView(self.target, each, DaySpend(), self.now) for each in (self._stored, self.status)
        )
        for event in changes_between(old, new):
            self.events.append(event)
            position = max(self.status.entries - 1, 0)
            journal.add_event(self.connection, self.target.name, position, event.at, event)


class StatusWriter:
    """Commits changes, logs what they wrote, and brings the cache up to date."""

    def __init__(self, database: Database, statuses: StatusCache, clock: Clock) -> None:
        self.database = database
        self.statuses = statuses
        self.clock = clock
        self.news = asyncio.Event()  # It is set after each change, since a round may now be due.

        self._recording: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._scoring = ThreadPoolExecutor(1, "scoring")  # More would only take the processor from traffic.

    async def edit(self, settings: TargetSettings, change: Callable[[LockedTarget], T]) -> T:
        """Make a change that needs no scoring."""

        def transaction(connection: Connection) -> tuple[T, LockedTarget]:
            state = LockedTarget(connection, settings, self.clock)
            result = change(state)
            state.save()
            return result, state

        result, state = await self.database.write(transaction)
        _log(state)

        with contextlib.suppress(StoreError):  # The change is made, whether or not we can read it back.
            await self.statuses.refresh(settings.target.name)
        self.news.set()
        return result

    async def record(
        self,
        settings: TargetSettings,
        cause: Cause,
        bank: Bank | None = None,
        first: Callable[[LockedTarget], bool] = lambda state: True,
        at: float | None = None,
    ) -> None:
        """Step the monitor outside the database's lock, and journal the result unless ``first`` says no.

        ``at`` is when the cause happened. The database may take it much later.
        """
        at = at or self.clock.now()
        name, loop = settings.target.name, asyncio.get_running_loop()

        def commit(state: LockedTarget) -> None:
            if state.status.entries != position:
                raise _Overtaken
            if first(state):
                state.append(cause, step, before, at, bank)

        async with self._recording[name]:
            while True:
                position, before = await self.database.read(read_monitor, name)
                step = await loop.run_in_executor(self._scoring, apply, before, cause, at, bank)
                for kind, error in step.errors.items():
                    log.error("a detector failed", target=name, detector=kind, exc_info=error)
                with contextlib.suppress(_Overtaken):
                    return await self.edit(settings, commit)

    def is_behind(self, name: str) -> bool:
        """Whether this replica has settings or a bank that the target has yet to see."""
        status, bank = self.statuses.status(name), self.statuses.bank
        return status.settings != self.statuses.settings[name].digest or bool(
            bank and bank.digest != status.bank
        )

    async def catch_up(self, settings: TargetSettings, bank: Bank | None) -> None:
        """Put these settings and this bank in force, unless those of another running replica are."""

        def adopt_bank(state: LockedTarget) -> bool:
            """Adopt the bank, and say whether there are answers for it to judge."""
            if bank is None or bank.digest == state.status.bank or not self.adopt_settings(state):
                return False
            state.update(bank=bank.digest)
            return state.status.verdict.answered_at is not None

        if self.statuses.status(settings.target.name).settings != settings.digest:
            await self.edit(settings, self.adopt_settings)
        if bank and bank.digest != self.statuses.status(settings.target.name).bank:
            await self.record(settings, BankChange(policy=self.policy(settings, bank)), bank, adopt_bank)

    def adopt_settings(self, state: LockedTarget) -> bool:
        """Say whether this replica may audit the target. If so, its settings are now in force."""
        settings, replica = state.settings, self.statuses.replica
        if self.statuses.settings.get(state.target.name) != settings:
            return False  # A reload has come since.

        held = leases.held(state.connection, state.now)
        if self.statuses.difference(state.target.name, state.status, held):
            return False

        if (earlier := state.status.subject) != settings.subject:
            state.status = replace(state.status.started_over(), subject=settings.subject, since=state.now)
            if state.status.entries:
                before, cause = state.monitor(), Restart(earlier_upstream=earlier.upstream if earlier else "")
                state.append(cause, apply(before, cause, state.now, None), before, state.now, None)
                state.ask(NextRun(Trigger.CONFIGURATION, state.now))
        elif state.status.settings != settings.digest:
            # The change may be the remedy, so an earlier failure is no reason to wait or to omit a field.
            schedule = replace(state.status.schedule, pause=state.status.schedule.key_pause)
            for name, job in state.status.jobs.items():
                state.update_job(name, replace(job, due_at=state.now) if job.failures else job)
            state.update(schedule=schedule, rejected_fields=frozenset(), effort_is_refused=False)

        if leases.of_replica(state.status.owner) not in held or state.status.bank is None:
            state.update(owner=replica)
        state.update(settings=settings.digest)
        leases.acquire(state.connection, leases.of_replica(replica), replica, state.now)
        return True

    def policy(self, settings: TargetSettings, bank: Bank | None = None) -> Policy:
        # Without a bank the name can't be resolved, which is no reason to forget what it resolved to.
        status = self.statuses.status(settings.target.name)
        expect = bank.expectation(settings.target).model if bank else status.verdict.expected
        return settings.policy(expect, status.effort)

    def reservation(self, settings: TargetSettings, trigger: Trigger, runs_a_day: float = 0) -> Reservation:
        """A reservation for a probe of the usual size, with nothing charged yet."""
        config, target = self.statuses.config, settings.target
        sharing = (*config.targets, target) if config.budget.is_set else (target,)
        sizes = {each.name: self.statuses.status(each.name).probe_size for each in sharing}
        return Reservation(config, target, trigger, self.clock.steady(), sizes, runs_a_day)


def read_monitor(connection: Connection, name: str) -> tuple[int, MonitorState]:
    """The length of the journal, and the monitor's state at its end."""
    status, memory = targets.read(connection, name)
    monitor = MonitorState() if memory is None else msgspec.json.decode(memory, type=MonitorState)
    return decode_status(status).entries, monitor


def _log(state: LockedTarget) -> None:
    target = state.target.name
    for entry in state.written:
        if isinstance(entry.cause, Round):
            log.info(
                "round",
                target=target,
                trigger=entry.cause.trigger.value,
                outcomes=[probe.outcome.value for probe in entry.cause.probes],
                prediction=entry.analysis and entry.analysis.prediction,
                identity=entry.verdict.identity.value,
                drift=entry.verdict.drift.value,
            )
    for event in (*(each for entry in state.written for each in entry.events), *state.events):
        log.info(event.kind.value, target=target, summary=event.summary)
