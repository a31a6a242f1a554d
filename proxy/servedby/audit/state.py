"""Every change to a target's stored state is made here, in one transaction that locks the target."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import structlog
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit.board import Board
from servedby.audit.budget import ProbeSize, Reservation, bill, expected_cost
from servedby.audit.clock import Clock
from servedby.audit.journal import Acceptance, BankChange, Cause, Entry, Restart, Round, apply, entry_of
from servedby.audit.record import note_entry
from servedby.audit.schedule import Trigger, Turn, turn_for
from servedby.audit.settings import TargetSettings, expectation
from servedby.audit.status import AcceptedChange, TargetStatus, decode_status
from servedby.bank.bank import Bank
from servedby.detectors.base import Policy, Want
from servedby.detectors.monitor import MonitorState, Step
from servedby.probes.result import ProbeResult
from servedby.probes.sender import Sender
from servedby.store import journal, leases, targets
from servedby.store.database import Database, StoreError

log = structlog.get_logger()

T = TypeVar("T")

RECORD_RETRY_SECONDS = 1.0


class _Overtaken(Exception):
    """Another replica added to the journal while this one was scoring."""


class TargetState:
    """One target's status, locked for the length of a transaction."""

    def __init__(self, connection: Connection, settings: TargetSettings, clock: Clock) -> None:
        self.connection = connection
        self.settings = settings
        self.target = settings.target

        self.status = decode_status(targets.lock_status(connection, self.target.name))
        self.now = clock.now()
        self.written: list[Entry] = []
        self._stored = self.status
        self._monitor: MonitorState | None = None

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)

    def ask(self, turn: Turn | None) -> None:
        self.update(schedule=self.status.schedule.asking(turn))

    def monitor(self) -> MonitorState:
        return read_monitor(self.connection, self.target.name)[1]

    def reference(self) -> TargetStatus | None:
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
        self.update(record=note_entry(self.connection, self.target, self.status, entry, step))
        self.update(analysis=entry.analysis or self.status.analysis)
        if isinstance(cause, Acceptance):
            self.update(acceptance=AcceptedChange(cause.reason, at))
        self._monitor = step.state
        self.written.append(entry)

        turn = turn_for(step.wants, entry.verdict, self.target.interval, self.now)
        if turn and turn.trigger is Trigger.CONFIRMATION:
            turn = replace(turn, trigger=cause.trigger_of_doubt)
        self.ask(turn)
        if Want.FOLLOW_UP in step.wants or (turn and turn.trigger is Trigger.TRAFFIC):
            self.update(follow_up_wanted_at=self.now)

    def pay(self, reservation: Reservation, probes: Sequence[ProbeResult]) -> None:
        """Settle the probes' bills, add them to the totals, and note the fields that were rejected."""
        counters, usual = self.status.counters, self.status.probe_size
        bills = [(*bill(each, usual), each.usage.cached_tokens or 0) for each in probes if each.attempts]
        totals = replace(
            counters,
            probes=dict(Counter(counters.probes) + Counter(probe.outcome.value for probe in probes)),
            input_tokens=counters.input_tokens + sum(read for read, _, _ in bills),
            output_tokens=counters.output_tokens + sum(written for _, written, _ in bills),
            cost=counters.cost + reservation.settle(self.connection, bills).cost,
        )
        rejected = self.status.rejected_fields.union(*(probe.rejected_fields for probe in probes))
        self.update(counters=totals, rejected_fields=rejected)

    def save(self) -> None:
        if self.status != self._stored:
            targets.save(self.connection, self.target.name, self.status, self._monitor)


class States:
    """Commits changes, logs what they wrote, and brings the board up to date."""

    def __init__(self, database: Database, board: Board, clock: Clock) -> None:
        self.database = database
        self.board = board
        self.clock = clock
        self.news = asyncio.Event()  # Set by whatever may have made a round due.

        self._recording: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._scoring = ThreadPoolExecutor(1, "scoring")  # More would only take the processor from traffic.

    async def edit(self, settings: TargetSettings, change: Callable[[TargetState], T]) -> T:
        """For changes that need no scoring."""

        def transaction(connection: Connection) -> tuple[T, list[Entry]]:
            state = TargetState(connection, settings, self.clock)
            result = change(state)
            state.save()
            return result, state.written

        result, written = await self.database.write(transaction)
        for entry in written:
            _log(settings.target.name, entry)

        with contextlib.suppress(StoreError):  # The change is made, whether or not we can read it back.
            await self.board.refresh(settings.target.name)
        self.news.set()
        return result

    async def record(
        self,
        settings: TargetSettings,
        cause: Cause,
        bank: Bank | None = None,
        first: Callable[[TargetState], bool] = lambda state: True,
    ) -> Want:
        """Step the monitor outside the database's lock, and journal the result unless ``first`` says no."""
        name, loop = settings.target.name, asyncio.get_running_loop()

        def commit(state: TargetState) -> Want:
            if state.status.entries != position:
                raise _Overtaken
            if not first(state):
                return Want.NOTHING
            state.append(cause, step, before, at, bank)
            return step.wants

        async with self._recording[name]:
            while True:
                position, before = await self.database.read(read_monitor, name)
                at = self.clock.now()
                step = await loop.run_in_executor(self._scoring, apply, before, cause, at, bank)
                with contextlib.suppress(_Overtaken):
                    return await self.edit(settings, commit)

    def is_behind(self, name: str) -> bool:
        """Whether this replica has settings or a bank that the target has yet to see."""
        status, bank = self.board.status(name), self.board.bank
        return status.settings != self.board.settings[name].digest or bool(
            bank and bank.digest != status.bank
        )

    async def catch_up(self, settings: TargetSettings, bank: Bank | None) -> None:
        """Put these settings and this bank in force, unless those of another running replica are."""

        def adopt_bank(state: TargetState) -> bool:
            """And say whether there are answers for it to judge."""
            if bank is None or bank.digest == state.status.bank or not self.adopt_settings(state):
                return False
            state.update(bank=bank.digest)
            return state.status.verdict.answered_at is not None

        if self.board.status(settings.target.name).settings != settings.digest:
            await self.edit(settings, self.adopt_settings)
        if bank and bank.digest != self.board.status(settings.target.name).bank:
            await self.record(settings, BankChange(policy=self.policy(settings, bank)), bank, adopt_bank)

    def adopt_settings(self, state: TargetState) -> bool:
        """Say whether this replica may audit the target. If so, its settings are now in force."""
        settings, replica = state.settings, self.board.replica
        if self.board.settings.get(state.target.name) != settings:
            return False  # A reload has come since.

        held = leases.held(state.connection, state.now)
        if self.board.difference(state.target.name, state.status, held):
            return False

        if (earlier := state.status.subject) != settings.subject:
            state.status = replace(state.status.started_over(), subject=settings.subject, since=state.now)
            if state.status.entries:
                before, cause = state.monitor(), Restart(earlier_upstream=earlier.upstream if earlier else "")
                state.append(cause, apply(before, cause, state.now, None), before, state.now, None)
                state.ask(Turn(Trigger.CONFIGURATION, state.now))
        elif state.status.settings != settings.digest:
            # The change may be the remedy, so an earlier failure is no reason to wait or to omit a field.
            schedule = replace(state.status.schedule, pause=state.status.schedule.upstream_pause)
            state.update(schedule=schedule, rejected_fields=frozenset())

        if leases.of_replica(state.status.owner) not in held or state.status.bank is None:
            state.update(owner=replica)
        state.update(settings=settings.digest)
        leases.acquire(state.connection, leases.of_replica(replica), replica, state.now)
        return True

    def policy(self, settings: TargetSettings, bank: Bank | None = None, setup: str = "") -> Policy:
        # Without a bank the name can't be resolved, which is no reason to forget what it resolved to.
        known = self.board.status(settings.target.name).verdict.expected
        return settings.policy(expectation(settings.target, bank).model if bank else known, setup)

    def sender(self, settings: TargetSettings) -> Sender:
        """It reads the key and the system prompt anew, so call it in a thread."""
        rejected = self.board.status(settings.target.name).rejected_fields
        return Sender.for_target(self.board.config, settings.target, rejected)

    def reservation(self, settings: TargetSettings, trigger: Trigger) -> Reservation:
        """One for a number list, with nothing charged yet."""
        config, target = self.board.config, settings.target
        sharing = (*config.targets, target) if config.budget.is_set else (target,)
        sizes: dict[str, ProbeSize] = {each.name: self.board.status(each.name).probe_size for each in sharing}
        estimate = expected_cost(target, sizes[target.name])
        return Reservation(config, target, trigger, self.clock.steady(), sizes, estimate)


def read_monitor(connection: Connection, name: str) -> tuple[int, MonitorState]:
    """The length of the journal, and the monitor's state at its end."""
    status, memory = targets.read(connection, name)
    monitor = MonitorState() if memory is None else msgspec.json.decode(memory, type=MonitorState)
    return decode_status(status).entries, monitor


def _log(target: str, entry: Entry) -> None:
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
    for event in entry.events:
        log.info(event.kind.value, target=target, summary=event.summary)
