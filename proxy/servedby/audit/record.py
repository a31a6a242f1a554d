"""Writes what the report is made of: verdicts' times, spells, this replica's time, and traffic."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping

from sqlalchemy import Connection

from servedby.audit.board import Board
from servedby.audit.clock import Clock
from servedby.audit.incidents import Record, is_verified, record_after
from servedby.audit.journal import Entry
from servedby.audit.status import TargetStatus, TargetView
from servedby.config.schema import Target
from servedby.detectors.monitor import Step
from servedby.store import record, traffic
from servedby.store.database import Database, StoreError
from servedby.store.spending import DaySpend
from servedby.store.traffic import LONGEST_SLICE, Slice, TrafficTotal

COUNT_SECONDS = 1.0  # How exactly a request is placed before or after an answer.
COUNTS_HELD = 3  # Before they go in a slice, since an answer may be another replica's, and known late.

_Totals = Mapping[tuple[str, str], TrafficTotal]


def note_entry(
    connection: Connection, target: Target, status: TargetStatus, entry: Entry, step: Step
) -> Record:
    """``status`` already holds the entry's verdict."""
    verdict, fresh_for = entry.verdict, TargetView(target, status, DaySpend(), entry.at).fresh_for
    evidence_at = verdict.judged_at if is_verified(verdict) else verdict.answered_at
    stale_at = evidence_at + fresh_for if evidence_at else entry.at
    record.note_verdict(connection, target.name, entry.position, entry.at, stale_at, is_verified(verdict))

    after = record_after(status.record, entry, step, target)
    if after.spell and after.spell != status.record.spell:
        record.save_spell(connection, target.name, after.spell)
    return after


class Recorder:
    """Adds the apps' traffic up in slices that end at each hour and at each answer, as an incident does."""

    def __init__(
        self, database: Database, board: Board, clock: Clock, take_totals: Callable[[], _Totals]
    ) -> None:
        self.started_at = self._counted_at = clock.now()

        self._database = database
        self._board = board
        self._clock = clock
        self._take_totals = take_totals
        self._counts: deque[tuple[float, float, _Totals]] = deque()
        self._answers: dict[tuple[str, str], list[float]] = {}  # The times of the latest few.
        self._unsaved: dict[Slice, tuple[float, TrafficTotal]] = {}

    async def count(self, held: int = COUNTS_HELD) -> None:
        now = self._clock.now()
        self._counts.append((min(self._counted_at, now), now, self._take_totals()))
        self._counted_at = now

        for name, each in self._board.settings.items():
            answers = self._answers.setdefault((each.target.upstream, each.target.model), [])
            if (at := self._board.status(name).record.dated_at) not in answers:
                answers[:] = sorted([*answers, at])[-COUNTS_HELD - 2 :]

        while len(self._counts) > held:
            since, until, totals = self._counts.popleft()
            for key, total in totals.items():
                cuts = (
                    since - since % LONGEST_SLICE,
                    *(at for at in self._answers.get(key, ()) if at < until),
                )
                self._keep(Slice(*key, min(max(cuts), since)), until, total)

    async def save(self) -> None:
        slices, self._unsaved = self._unsaved, {}

        def write(connection: Connection) -> None:
            traffic.add(connection, slices)
            record.note_running(connection, self._board.replica, self.started_at, self._clock.now())

        try:
            await self._database.write(write)
        except StoreError:
            for key, (end, total) in slices.items():
                self._keep(key, end, total)
            raise

    async def save_latest(self) -> None:
        """So that a report has this replica's traffic up to now. A full disk must not stop the report."""
        await self.count(held=0)
        with contextlib.suppress(StoreError):
            if self._unsaved:
                await self.save()

    def _keep(self, key: Slice, end: float, total: TrafficTotal) -> None:
        earlier_end, earlier = self._unsaved.get(key, (end, TrafficTotal()))
        self._unsaved[key] = max(end, earlier_end), earlier + total
