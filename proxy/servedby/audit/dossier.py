"""One target's stored state, locked for the length of a transaction. Every change to it is made here."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit.budget import false_alarm_rate
from servedby.audit.entries import BankChange, Cause, Entry, Restart, apply, entry_of
from servedby.audit.monitor import MonitorState, Policy
from servedby.audit.schedule import Trigger
from servedby.audit.status import Subject, decode_status, expectation
from servedby.audit.verdicts import Severity
from servedby.bank.bank import Bank
from servedby.config.schema import Config, Target
from servedby.fingerprint.challenges import Wording
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.scoring import Decision
from servedby.store import journal, targets


class Memory(msgspec.Struct, frozen=True):
    monitor: MonitorState = msgspec.field(default_factory=MonitorState)
    setup: str = ""  # As in the latest round's policy.
    wordings: tuple[Wording, ...] = ()  # The bank's, as they were when the baseline began.


class Dossier:
    def __init__(
        self, connection: Connection, config: Config, target: Target, clock: Callable[[], float]
    ) -> None:
        self.connection = connection
        self.config = config
        self.target = target

        self.status = decode_status(targets.lock_status(connection, target.name))
        self.now = clock()  # Under the lock, so that the journal's times are in order.
        self.written: list[Entry] = []
        self._memory: Memory | None = None
        self._memory_changed = False

    @property
    def memory(self) -> Memory:
        if self._memory is None:
            text = targets.read_memory(self.connection, self.target.name)
            self._memory = Memory() if text is None else msgspec.json.decode(text, type=Memory)
        return self._memory

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)

    def remember(self, **changes: Any) -> None:
        self._memory = replace(self.memory, **changes)
        self._memory_changed = True

    def ask_for_round(self, trigger: Trigger) -> None:
        self.update(schedule=self.status.schedule.asking(trigger, self.now))

    def policy(self, bank: Bank | None, setup: str) -> Policy:
        # Without a bank the name can't be resolved, which is no reason to forget what it resolved to.
        return Policy(
            expect=expectation(self.target, bank).model if bank else self.status.verdict.expected,
            false_alarm_rate=false_alarm_rate(self.config, self.target),
            setup=setup,
            has_reference=self.target.reference is not None,
        )

    def catch_up(self, bank: Bank | None) -> None:
        """Account for a reconfigured target and for a new bank, before anything else is concluded."""
        subject = Subject.of(self.target)
        if self.status.subject != subject:
            self.status = replace(self.status.about(self.target), subject=subject, since=self.now)
            if self.status.entries:
                self.record(Restart(), None)
                self.update(schedule=self.status.schedule.redirected(self.now))

        url_digest = hashlib.sha256(self.config.upstreams[self.target.upstream].url.encode()).hexdigest()[:16]
        if self.status.url_digest not in (None, url_digest):
            is_mismatch = self.status.verdict.identity is IdentityState.MISMATCH
            self.update(mismatch_is_inherited=is_mismatch, schedule=self.status.schedule.redirected(self.now))
        self.update(url_digest=url_digest)

        if bank is not None and bank.digest != self.status.bank:
            if self.status.last_round_at is not None:
                self.record(BankChange(self.policy(bank, self.memory.setup)), bank)
                # Only a first bank reads the rounds that had none. An older verdict gets no fresher.
                self.update(last_judged_at=self.status.last_judged_at or self.status.last_round_at)
            self.update(bank=bank.digest)

    def record(self, cause: Cause, bank: Bank | None) -> Entry:
        """Step the monitor, and journal the input with its result."""
        name, before = self.target.name, self.memory.monitor
        step = apply(before, cause, self.now, bank.scorer if bank else None)
        entry = entry_of(step, self.status.entries, self.now, cause, bank.digest if bank else None)

        if bank is not None:
            journal.keep_bank(self.connection, bank.digest, bank.snapshot)
        journal.append(self.connection, name, entry.point(), entry, before)
        for event in entry.events:
            journal.add_event(self.connection, name, entry.position, event.at, event)

        has_ranking = entry.analysis is not None and entry.analysis.decision is not Decision.UNSCORABLE
        self.update(
            entries=entry.position + 1,
            verdict=entry.verdict,
            analysis=entry.analysis if has_ranking else self.status.analysis,
        )
        self.remember(monitor=step.state)
        if entry.verdict.severity is Severity.PAGE:
            self.update(last_paged=entry.position)
        if step.wants_round:
            self.ask_for_round(Trigger.CONFIRMATION)

        self.written.append(entry)
        return entry

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, connection: Connection, config: Config, target: Target, clock: Callable[[], float]
    ) -> Iterator["Dossier"]:
        dossier = cls(connection, config, target, clock)
        before = dossier.status
        yield dossier

        if dossier._memory_changed or dossier.status != before:
            targets.save(connection, target.name, dossier.status, dossier._memory)
