"""Starts each target's rounds, follow-ups and context checks when they are due."""

import asyncio
import contextlib
import itertools
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

import msgspec
import structlog

from servedby.audit.context_check import ContextCheckRunner, context_check_due
from servedby.audit.follow_up import FollowUpRunner, HeldRequests, follow_up_ready_at, models_to_hold
from servedby.audit.pacing import MOST_PROBES_AT_ONCE, Pace
from servedby.audit.round import RoundRunner
from servedby.audit.schedule import Trigger, Turn
from servedby.audit.settings import TargetSettings
from servedby.audit.state import States
from servedby.audit.status import TargetView
from servedby.bank.bank import Bank
from servedby.config.schema import Config
from servedby.store import leases
from servedby.store.database import StoreError

log = structlog.get_logger()

POLL_SECONDS = 1.0  # How soon a replica sees what another has written.
REST_PER_TARGET = 0.0002  # Each tick looks at every target, so a large fleet ticks less often.
REST_AFTER_FAULT = 30.0
CATCH_UPS_AT_ONCE = 8  # A new bank concerns every target, and must not fill the database's queue.

# What has one job at a time: a target by its name, or an upstream's long probes of one kind.
_Slot = str | tuple[str, Trigger]


class Traffic(Protocol):
    """What the scheduler asks of the data plane."""

    @property
    def recent_requests(self) -> HeldRequests: ...

    def take_rate_limit(self, upstream: str) -> float | None: ...


class _Job(msgspec.Struct, frozen=True):
    settings: TargetSettings
    task: asyncio.Task[None]
    probes: int  # The most that it has in flight.
    holder: str | None  # Of a lease.


class Scheduler:
    def __init__(self, states: States, traffic: Traffic, rng: random.Random) -> None:
        self._states = states
        self._board = states.board
        self._traffic = traffic
        self._rng = rng

        self._may_probe = False
        self._jobs: dict[_Slot, _Job] = {}
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)

    @property
    def busy_targets(self) -> set[str]:
        return {job.settings.target.name for job in self._jobs.values()}

    def reconfigure(self, config: Config) -> None:
        self._board.reconfigure(config)
        for job in self._jobs.values():
            if self._board.settings.get(job.settings.target.name) != job.settings:
                job.task.cancel()
        self._states.news.set()

    def use_bank(self, bank: Bank) -> None:
        self._board.bank = bank
        self._states.news.set()

    def start_probing(self) -> None:
        self._may_probe = True
        self._states.news.set()

    async def run(self) -> None:
        """Tick until cancelled. Probes in flight are then dropped, with no retry and no late result."""
        renewing = asyncio.create_task(self._renew_leases())
        try:
            while True:
                self._states.news.clear()
                delay = POLL_SECONDS
                with contextlib.suppress(StoreError):
                    delay = await self.tick()

                await asyncio.sleep(REST_PER_TARGET * len(self._board.settings))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._states.news.wait()
        finally:
            tasks = [renewing, *(job.task for job in self._jobs.values())]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await leases.hand_back(self._states.database, self._board.replica)

    async def tick(self) -> float:
        """Start all the work that is due. Returns how many seconds may pass before the next tick."""
        await self._board.refresh()
        views = self._board.views()
        following = {
            job.settings.target.name
            for slot, job in self._jobs.items()
            if slot == (job.settings.target.upstream, Trigger.FOLLOW_UP)
        }
        self._traffic.recent_requests.hold_for(models_to_hold(views, following))
        self._start_catch_ups(views)

        by_upstream = defaultdict(list)
        for view in views if self._may_probe else ():
            by_upstream[view.target.upstream].append(view)
        return min([POLL_SECONDS, *(self._start_probes(*each) for each in by_upstream.items())])

    def _is_idle(self, view: TargetView) -> bool:
        name = view.target.name
        return not (view.difference or name in self._jobs or self._board.is_being_probed(name))

    def _start_catch_ups(self, views: Sequence[TargetView]) -> None:
        room = CATCH_UPS_AT_ONCE - sum(not job.probes for job in self._jobs.values())
        behind = (each for each in views if self._is_idle(each) and self._states.is_behind(each.target.name))
        for view in itertools.islice(behind, room):
            settings = self._board.settings[view.target.name]
            self._start(view.target.name, settings, self._states.catch_up(settings, self._board.bank))

    def _start_probes(self, upstream: str, views: Sequence[TargetView]) -> float:
        """The most urgent first. Each upstream has its own limit, so a silent one holds up no other."""
        now, pace, wait = views[0].now, self._paces[upstream], POLL_SECONDS
        pace.look(views, self._traffic.take_rate_limit(upstream))
        in_flight = sum(job.probes for job in self._jobs.values() if job.settings.target.upstream == upstream)

        ready = (
            each for each in views if self._is_idle(each) and not self._states.is_behind(each.target.name)
        )
        turns = [(view.next_turn, view.target) for view in ready]
        for turn, target in sorted(turns, key=lambda each: (each[0].trigger.rank, each[0].at)):
            probes = min(turn.trigger.probes, target.parallel)
            if (earliest := pace.earliest(turn)) > now:
                wait = min(wait, earliest - now)
            elif in_flight + probes > MOST_PROBES_AT_ONCE and turn.trigger is not Trigger.OPERATOR:
                return wait  # The end of a round brings the next tick.
            else:
                settings = self._board.settings[target.name]
                runner = RoundRunner(self._states, settings, self._rng)
                self._start(target.name, settings, _run_round(runner), probes, runner.holder)
                in_flight, pace.last_start = in_flight + probes, now

        if in_flight < MOST_PROBES_AT_ONCE:
            requests = self._traffic.recent_requests
            self._start_long_probe(
                Trigger.FOLLOW_UP,
                views,
                lambda view: follow_up_ready_at(view, requests),
                lambda settings: FollowUpRunner(self._states, settings, requests, self._rng).run(),
            )
            self._start_long_probe(
                Trigger.CONTEXT_CHECK,
                views,
                lambda view: context_check_due(view.target, view.status, view.now),
                lambda settings: ContextCheckRunner(self._states, settings, self._rng).run(),
            )
        return wait

    def _start_long_probe(
        self,
        trigger: Trigger,
        views: Sequence[TargetView],
        due: Callable[[TargetView], float],
        run: Callable[[TargetSettings], Awaitable[None]],
    ) -> None:
        """The most overdue. It runs beside the target's rounds, so that it delays none of them."""
        view = min((each for each in views if not each.difference), key=due, default=None)
        if view is None or (slot := (view.target.upstream, trigger)) in self._jobs:
            return

        if self._paces[view.target.upstream].earliest(Turn(trigger, due(view))) <= view.now:
            settings = self._board.settings[view.target.name]
            self._start(slot, settings, run(settings), probes=1)

    def _start(
        self,
        slot: _Slot,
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
            del self._jobs[slot]
            self._states.news.set()

        self._jobs[slot] = _Job(settings, asyncio.create_task(guarded()), probes, holder)
        self._jobs[slot].task.add_done_callback(done)

    async def _renew_leases(self) -> None:
        database, clock, overdue = self._states.database, self._states.clock, set[str]()
        for renewal in itertools.count():
            await asyncio.sleep(leases.RENEW_SECONDS)
            holders = [self._board.replica, *(job.holder for job in self._jobs.values() if job.holder)]
            try:
                await database.write(leases.renew, holders, clock.now())
                if renewal % leases.RENEWALS_A_SWEEP == 0:
                    overdue = await database.write(leases.sweep, clock.now(), overdue)
            except StoreError:
                overdue = set()


async def _run_round(runner: RoundRunner) -> None:
    try:
        if not await runner.run():
            await asyncio.sleep(POLL_SECONDS / 2)  # Another replica has it, or the budget said no.
    except StoreError:
        raise
    except Exception as error:
        # Left due, the round would be paid for again and again.
        await runner.skip(f"unexpected {type(error).__name__}; see the log")
        raise
