"""Starts each target's jobs when they are due, at a pace that leaves an upstream's rate limit to the apps."""

import asyncio
import contextlib
import itertools
import random
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Sequence
from typing import Protocol

import msgspec
import structlog

from servedby.audit.jobs.base import HeldRequests, Job, Tools
from servedby.audit.jobs.follow_up import Trials
from servedby.audit.jobs.table import JOBS
from servedby.audit.runner import Runner
from servedby.audit.schedule import NextRun, Trigger
from servedby.audit.settings import TargetSettings
from servedby.audit.status import ROUND, TargetView, Wait, WaitCause
from servedby.audit.status_writer import StatusWriter
from servedby.backoff import backoff
from servedby.bank.bank import Bank
from servedby.config.schema import Config
from servedby.store import leases
from servedby.store.database import StoreError

log = structlog.get_logger()

POLL_SECONDS = 1.0  # How soon a replica sees what another has written.
REST_PER_TARGET = 0.0002  # Each tick looks at every target, so a large fleet ticks less often.
REST_AFTER_FAULT = 30.0
CATCH_UPS_AT_ONCE = 8  # A new bank concerns every target, and must not fill the database's queue.

MOST_PROBES_AT_ONCE = 6  # At one upstream, for each replica.

# The gap between two runs grows with the upstream's targets, which spreads a fleet's first rounds.
GAP_A_TARGET = 0.02
LONGEST_GAP = 2.0
GAPS_SHARE = 0.5  # Of the shortest interval, so that the gaps always leave room for every scheduled round.

YIELD_SECONDS = 30.0  # Probes with an app's key wait this long after its 429, unless it was told longer.
LONGEST_YIELD = 600.0  # Otherwise an upstream could stop its own audit by refusing an app now and then.

FIRST_PROBE_GAP = 60.0  # While traffic fails, it asks for probes. The gap doubles up to the interval.

_Slot = tuple[str, str]  # A target and a job, by name. A slot has one task at a time.


class Traffic(Protocol):
    """What the scheduler asks of the data plane."""

    @property
    def recent_requests(self) -> HeldRequests: ...

    def take_rate_limit(self, upstream: str, *, of_probe_key: bool) -> float | None: ...

    def wants_probe(self, target: str) -> bool: ...


class _Task(msgspec.Struct, frozen=True):
    settings: TargetSettings
    task: asyncio.Task[None]
    probes: int  # The most that it has in flight.
    holder: str | None  # Of a lease.


class _Pace:
    """When one upstream may get its next probe from this replica."""

    def __init__(self) -> None:
        self.last_start = 0.0
        self._gap = 0.0
        # A pause belongs to the key that got it. These are for the probes' key, and for all others.
        self._probe_key_waits = self._app_key_waits = 0.0

    def look(self, views: Sequence[TargetView], traffic: Traffic) -> None:
        """``views`` are all of its targets."""
        now, upstream = views[0].now, views[0].target.upstream

        def after_429(until: float, *, of_probe_key: bool) -> float:
            wait = traffic.take_rate_limit(upstream, of_probe_key=of_probe_key)
            return until if wait is None else max(until, now + max(wait, YIELD_SECONDS))

        # A time that lies too far ahead may also have been noted before the clock was set back.
        self._probe_key_waits = min(after_429(self._probe_key_waits, of_probe_key=True), now + LONGEST_YIELD)
        self._app_key_waits = min(after_429(self._app_key_waits, of_probe_key=False), now + LONGEST_YIELD)
        self.last_start = min(self.last_start, now)

        shortest = min(view.target.interval for view in views)
        self._gap = min(GAP_A_TARGET * (len(views) - 1), LONGEST_GAP, GAPS_SHARE * shortest / len(views))

    def yields_until(self, turn: NextRun, job: Job) -> float:
        until = max(self._probe_key_waits, 0 if job.uses_probe_key else self._app_key_waits)
        return min(until, turn.at + LONGEST_YIELD)

    def earliest(self, turn: NextRun, job: Job, view: TargetView) -> float:
        """An operator's round waits for nothing, and a confirmation waits for no gap."""
        if turn.trigger is Trigger.OPERATOR:
            return turn.at
        gap_ends = 0 if turn.trigger is Trigger.CONFIRMATION else self.last_start + self._gap
        return max(turn.at, view.key_paused_until, self.yields_until(turn, job), gap_ends)


class Scheduler:
    def __init__(self, writer: StatusWriter, traffic: Traffic, rng: random.Random) -> None:
        self._writer = writer
        self._statuses = writer.statuses
        self._traffic = traffic
        self._tools = Tools(writer.statuses, traffic.recent_requests, rng)
        self.trials = Trials(self._tools)

        self._may_probe = False
        self._tasks: dict[_Slot, _Task] = {}
        self._tried_at: dict[_Slot, float] = {}
        self._asked: dict[str, tuple[int, float]] = {}  # Probes for failing traffic: how many, and when.
        self._paces: defaultdict[str, _Pace] = defaultdict(_Pace)

    @property
    def busy_targets(self) -> set[str]:
        return {name for name, _ in self._tasks}

    def reconfigure(self, config: Config) -> None:
        self._statuses.reconfigure(config)
        self._tried_at.clear()
        for (name, _), each in self._tasks.items():
            if self._statuses.settings.get(name) != each.settings:
                each.task.cancel()
        self._writer.news.set()

    def use_bank(self, bank: Bank) -> None:
        self._statuses.bank = bank
        self._writer.news.set()

    def start_probing(self) -> None:
        self._may_probe = True
        self._writer.news.set()

    async def run(self) -> None:
        """Tick until cancelled. Probes in flight are then dropped, with no retry and no late result."""
        renewing = asyncio.create_task(self._renew_leases())
        try:
            while True:
                self._writer.news.clear()
                delay = POLL_SECONDS
                with contextlib.suppress(StoreError):
                    delay = await self.tick()

                await asyncio.sleep(REST_PER_TARGET * len(self._statuses.settings))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._writer.news.wait()
        finally:
            tasks = [renewing, *(each.task for each in self._tasks.values())]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await leases.hand_back(self._writer.database, self._statuses.replica)

    async def tick(self) -> float:
        """Start all the work that is due. Returns how many seconds may pass before the next tick."""
        await self._statuses.refresh()
        await self._probe_failing_traffic()
        views = self._statuses.views()
        self._tools.requests.hold_for(view.target.name for view in views if view.target.follow_up)
        self._start_catch_ups(views)

        by_upstream = defaultdict(list)
        for view in views if self._may_probe else ():
            by_upstream[view.target.upstream].append(view)
        self._statuses.waits = {}
        return min([POLL_SECONDS, *(self._start_jobs(*each) for each in by_upstream.items())])

    async def _probe_failing_traffic(self) -> None:
        """A probe shows whether the upstream fails for everyone. Failed probes retry by themselves."""
        now, statuses = self._writer.clock.steady(), self._statuses
        self._asked = {
            name: self._asked.get(name, (0, 0.0))
            for name in statuses.settings
            if self._traffic.wants_probe(name) and not statuses.status(name).failed_rounds
        }
        for name, (count, asked_at) in list(self._asked.items()):
            settings = statuses.settings.get(name)
            if settings and now - asked_at >= backoff(count, FIRST_PROBE_GAP, settings.target.interval):
                self._asked[name] = (count + 1, now)
                await self._writer.edit(settings, lambda state: state.ask(NextRun(Trigger.RETRY, state.now)))

    def _is_free(self, view: TargetView, job: str) -> bool:
        name = view.target.name
        return not (view.difference or (name, job) in self._tasks or self._statuses.is_running(name, job))

    def _start_catch_ups(self, views: Sequence[TargetView]) -> None:
        room = CATCH_UPS_AT_ONCE - sum(not each.probes for each in self._tasks.values())
        behind = (
            each for each in views if self._is_free(each, ROUND) and self._writer.is_behind(each.target.name)
        )
        for view in itertools.islice(behind, room):
            settings = self._statuses.settings[view.target.name]
            self._start(ROUND, settings, self._writer.catch_up(settings, self._statuses.bank))

    def _turns(self, views: Sequence[TargetView]) -> Iterator[tuple[NextRun, Job, TargetView]]:
        for view in views:
            settings = self._statuses.settings[view.target.name]
            for kind in () if self._writer.is_behind(view.target.name) else JOBS:
                if (plan := kind.plan(view.target)) and self._is_free(view, kind.name):
                    job = kind(settings, plan, self._tools)
                    if turn := job.next_turn(view):
                        yield turn, job, view

    def _place_in_line(self, entry: tuple[NextRun, Job, TargetView]) -> tuple[int, float]:
        """The most urgent goes first, and then the one that has waited longest since it last had a try."""
        turn, job, view = entry
        tried_at = min(self._tried_at.get((view.target.name, job.name), 0.0), view.now)
        return turn.trigger.rank, max(turn.at, tried_at)

    def _start_jobs(self, upstream: str, views: Sequence[TargetView]) -> float:
        """Each upstream has its own limits, so a silent one holds up no other."""
        now, pace, delay = views[0].now, self._paces[upstream], POLL_SECONDS
        pace.look(views, self._traffic)
        running = {
            slot: each for slot, each in self._tasks.items() if each.settings.target.upstream == upstream
        }
        in_flight, busy_jobs = sum(each.probes for each in running.values()), {job for _, job in running}

        is_full = False  # Then nothing overtakes the job that found no room.
        for turn, job, view in sorted(self._turns(views), key=self._place_in_line):
            probes, wait = min(turn.trigger.probes, view.target.parallel), None
            if (earliest := pace.earliest(turn, job, view)) > now:
                delay = min(delay, earliest - now)
                if pace.yields_until(turn, job) == earliest > turn.at:
                    wait = Wait(WaitCause.APPS_RATE_LIMITED, earliest)
            elif turn.trigger is Trigger.INTERVAL and job.name in busy_jobs:
                continue  # These may be long, so an upstream gets one of a kind at a time.
            elif turn.trigger is not Trigger.OPERATOR and (
                is_full or in_flight + probes > MOST_PROBES_AT_ONCE
            ):
                is_full, wait = True, Wait(WaitCause.QUEUED, now)
            else:
                runner = Runner(self._writer, job)
                self._start(job.name, job.settings, _run(runner), probes, runner.holder)
                self._tried_at[view.target.name, job.name] = pace.last_start = now
                in_flight += probes
                busy_jobs.add(job.name)

            if wait and job.name == ROUND:
                self._statuses.waits[view.target.name] = wait
        return delay

    def _start(
        self,
        job: str,
        settings: TargetSettings,
        work: Awaitable[None],
        probes: int = 0,
        holder: str | None = None,
    ) -> None:
        async def guarded() -> None:
            try:
                await work
            except StoreError:
                await asyncio.sleep(POLL_SECONDS)
            except Exception:
                log.exception("auditing failed unexpectedly", target=settings.target.name)
                await asyncio.sleep(REST_AFTER_FAULT)

        def done(_: object) -> None:
            del self._tasks[slot]
            self._writer.news.set()

        slot = (settings.target.name, job)
        self._tasks[slot] = _Task(settings, asyncio.create_task(guarded()), probes, holder)
        self._tasks[slot].task.add_done_callback(done)

    async def _renew_leases(self) -> None:
        database, clock, overdue = self._writer.database, self._writer.clock, set[str]()
        with contextlib.suppress(StoreError):
            await database.write(leases.release_others, database, self._statuses.replica)
            self._writer.news.set()

        for renewal in itertools.count():
            await asyncio.sleep(leases.RENEW_SECONDS)
            holders = [self._statuses.replica, *(each.holder for each in self._tasks.values() if each.holder)]
            try:
                await database.write(leases.renew, holders, clock.now())
                if renewal % leases.RENEWALS_A_SWEEP == 0:
                    overdue = await database.write(leases.sweep, clock.now(), overdue)
            except StoreError:
                overdue = set()


async def _run(runner: Runner) -> None:
    if not await runner.run():
        await asyncio.sleep(POLL_SECONDS / 2)  # Another replica has it, or the budget said no.
