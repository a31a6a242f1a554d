"""Saves the ledger's counts each second, and later joins those slices into long ones.

Short slices let an incident begin and end at any moment, also one that another replica reports late.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping

from sqlalchemy import Connection

from servedby.audit.bookkeeping import end_unaudited_spells
from servedby.audit.clock import Clock
from servedby.audit.status_cache import StatusCache
from servedby.incidents.tracker import CLOCK_TOLERANCE
from servedby.store import spans, spells, traffic
from servedby.store.database import Database, StoreError
from servedby.store.traffic import LONGEST_SLICE, Product, Slice
from servedby.totals import Totals

COUNT_SECONDS = 1.0  # How exactly a request is placed in time, and how much a crash can lose.
JOIN_SECONDS = 600.0  # A slice is joined once it is this old. Answers are recorded long before that.
MOST_UNSAVED = 600  # For each model. While the database is down, further slices are made longer.

# After the clock has jumped, counts are held for this long, since it often jumps back.
CLOCK_SETTLES_IN = 120.0


class Recorder:
    def __init__(
        self,
        database: Database,
        statuses: StatusCache,
        clock: Clock,
        take_totals: Callable[[], Mapping[Product, Totals]],
    ) -> None:
        self.started_at = clock.now()

        self._database = database
        self._statuses = statuses
        self._clock = clock
        self._take_totals = take_totals

        self._counted_at = self._trusted_at = clock.steady()
        self._offset = self.started_at - self._counted_at  # The date minus the steady clock.
        self._undated: list[Slice] = []  # Their times are still the steady clock's.
        self._unsaved: defaultdict[Product, list[Slice]] = defaultdict(list)

        self._saving = asyncio.Lock()  # A report waits for a write that is under way.
        self._heartbeat_at = 0.0
        self._configured = set(statuses.settings)  # The targets' names at the last heartbeat.

    async def count(self, *, is_last: bool = False) -> None:
        now = self._clock.steady()
        since, self._counted_at = max(self._counted_at, now - LONGEST_SLICE), now
        if counts := self._take_totals():
            prices = traffic.prices_of(self._statuses.config.targets)
            for key, totals in counts.items():
                self._undated.append(Slice(*key, since, now, traffic.price_text(prices.get(key)), totals))

        offset = self._clock.now() - now
        has_jumped = abs(offset - self._offset) > CLOCK_TOLERANCE
        if has_jumped and now - self._trusted_at < CLOCK_SETTLES_IN and not is_last:
            return

        self._offset, self._trusted_at = offset, now
        for each in self._undated:
            self._keep(each._replace(started_at=each.started_at + offset, ended_at=each.ended_at + offset))
        self._undated.clear()

    async def save(self, *, is_last: bool = False) -> None:
        async with self._saving:
            await self._save(is_last=is_last)

    async def _save(self, *, is_last: bool) -> None:
        now, configured = self._clock.steady(), set(self._statuses.settings)
        is_due = now - self._heartbeat_at >= spans.HEARTBEAT_SECONDS or configured != self._configured
        if not (self._unsaved or is_due or is_last):
            return

        slices = [each for waiting in self._unsaved.values() for each in waiting]
        self._unsaved.clear()

        def write(connection: Connection) -> None:
            replica, date = self._statuses.replica, self._clock.now()
            traffic.add(connection, slices)
            spans.note_running(connection, replica, self.started_at, date, is_stopped=is_last)
            if is_due:
                end_unaudited_spells(connection, configured, self._configured - configured, replica, date)

        try:
            await self._database.write(write)
        except BaseException:  # A cancelled write may be lost too, and writing a slice twice does no harm.
            for each in reversed(slices):
                self._unsaved[each.upstream, each.model].insert(0, each)
            raise
        if is_due:
            self._heartbeat_at, self._configured = now, configured

    async def save_latest(self) -> None:
        """Save this replica's traffic up to now, for a report. A full disk must not stop the report."""
        await self.count()
        with contextlib.suppress(StoreError):
            await self.save()

    async def stop(self) -> None:
        await self.count(is_last=True)
        await self.save(is_last=True)

    async def join(self) -> None:
        before = self._clock.now() - JOIN_SECONDS
        if not (waiting := await self._database.read(traffic.to_join, before)):
            return

        await self._statuses.refresh()
        edges: defaultdict[Product, set[float]] = defaultdict(set)
        for name, each in self._statuses.settings.items():
            edges[each.target.upstream, each.target.model] |= self._statuses.status(name).incidents.edges
        for upstream, model, since in waiting:
            await self._database.write(_join, upstream, model, since, before, edges[upstream, model])

    def _keep(self, new: Slice) -> None:
        waiting = self._unsaved[new.upstream, new.model]
        last = waiting[-1] if len(waiting) >= MOST_UNSAVED else None
        if last and last.price == new.price and 0 < new.ended_at - last.started_at < LONGEST_SLICE:
            new = traffic.joined([waiting.pop(), new])
        waiting.append(new)


def _join(
    connection: Connection, upstream: str, model: str, since: float, before: float, edges: set[float]
) -> None:
    cuts = edges | spells.edges(connection, upstream, model, since - LONGEST_SLICE)
    traffic.join(connection, upstream, model, since, before, cuts)
