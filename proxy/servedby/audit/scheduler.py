"""Starts each target's rounds when they are due, and takes the operator's requests."""

import asyncio
import contextlib
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

import msgspec
import structlog

from servedby.audit.board import Board
from servedby.audit.clock import Clock
from servedby.audit.context_check import ContextCheckRunner, context_check_due
from servedby.audit.follow_up import GATHER_SECONDS, FollowUpRunner, HeldRequests, follow_up_due
from servedby.audit.journal import Acceptance
from servedby.audit.pacing import MOST_PROBES_AT_ONCE, Pace
from servedby.audit.round import RoundRunner
from servedby.audit.schedule import Trigger, Turn
from servedby.audit.settings import TargetSettings
from servedby.audit.state import States, TargetState
from servedby.audit.status import TargetView
from servedby.bank.bank import Bank
from servedby.config.schema import Config, Target
from servedby.errors import UserError
from servedby.store import leases
from servedby.store.database import Database, StoreError

log = structlog.get_logger()

POLL_SECONDS = 1.0  # How soon a replica sees what another has written.
REST_PER_TARGET = 0.0002  # Each tick looks at every target, so a large fleet ticks less often.
REST_AFTER_FAULT = 30.0
CATCH_UPS_AT_ONCE = 8  # A new bank concerns every target, and must not fill the database's queue.

T = TypeVar("T")


class OverBudget(UserError):
    """A round that the operator asked for does not fit in the budget."""


class Traffic(Protocol):
    """What the scheduler asks of the data plane."""

    @property
    def recent_requests(self) -> HeldRequests: ...

    def rate_limited_at(self, upstream: str) -> float | None:
        """When an app last got a 429 there, on any clock."""


class _Job(msgspec.Struct, frozen=True):
    settings: TargetSettings
    task: asyncio.Task[None]
    probes: int = 0  # The most that it has in flight.
    holder: str | None = None


class Scheduler:
    def __init__(
        self, database: Database, board: Board, clock: Clock, traffic: Traffic, rng: random.Random
    ) -> None:
        self.states = States(database, board, clock)

        self._board = board
        self._clock = clock
        self._traffic = traffic
        self._rng = rng
        self._may_probe = False
        self._jobs: dict[str, _Job] = {}
        self._refusals: dict[str, tuple[float | None, float | None]] = {}  # The plane's time, and ours.
        self._last_start: defaultdict[str, float] = defaultdict(float)

    def reconfigure(self, config: Config) -> None:
        self._board.reconfigure(config)
        for job in self._jobs.values():
            if self._board.settings.get(job.settings.target.name) != job.settings:
                job.task.cancel()
        self.states.news.set()

    def use_bank(self, bank: Bank) -> None:
        self._board.bank = bank
        self.states.news.set()

    def start_probing(self) -> None:
        self._may_probe = True
        self.states.news.set()

    async def request_round(self, target: Target) -> int:
        """Ask for a round now, from whichever replica is first. Returns the journal's length so far."""

        def request(state: TargetState) -> int:
            _, reason = self.states.reservation(state.settings, Trigger.OPERATOR).room(state.connection, 1)
            if reason is not None:
                raise OverBudget(f"no round was sent: {reason}")
            state.ask(Turn(Trigger.OPERATOR, state.now))
            return state.status.entries

        return await self._edit(target, request)

    async def accept(self, target: Target, reason: str) -> None:
        settings = await self._edit(target, lambda state: state.settings)
        await self.states.record(settings, Acceptance(reason=reason, policy=self.states.policy(settings)))

    async def suspend_guard(self, target: Target, seconds: float) -> None:
        """Zero ends a suspension. The operator's last word stands, so this also ends a block."""
        changes = {"blocked_until": 0.0} if seconds else {}
        await self._edit(
            target, lambda state: state.update(guard_suspended_until=state.now + seconds, **changes)
        )
        log.warning("guard suspended" if seconds else "guard resumed", target=target.name, seconds=seconds)

    async def block(self, target: Target, seconds: float) -> None:
        """Zero ends a block. The operator's last word stands, so this also ends a suspension."""
        changes = {"guard_suspended_until": 0.0} if seconds else {}
        await self._edit(target, lambda state: state.update(blocked_until=state.now + seconds, **changes))
        log.warning("blocked by hand" if seconds else "block ended", target=target.name, seconds=seconds)

    async def run(self) -> None:
        """Tick until cancelled. Rounds in flight are then dropped, with no retry and no late result."""
        renewing = asyncio.create_task(self._renew_leases())
        try:
            while True:
                self.states.news.clear()
                delay = POLL_SECONDS
                with contextlib.suppress(StoreError):
                    delay = await self.tick()

                await asyncio.sleep(REST_PER_TARGET * len(self._board.settings))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self.states.news.wait()
        finally:
            tasks = [renewing, *(job.task for job in self._jobs.values())]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await leases.hand_back(self.states.database, self._board.replica)

    async def tick(self) -> float:
        """Start all the work that is due. Returns how many seconds may pass before the next tick."""
        await self._board.refresh()

        by_upstream = defaultdict(list)
        room = CATCH_UPS_AT_ONCE - sum(not job.probes for job in self._jobs.values())
        views = self._board.views()
        for view in views:
            by_upstream[view.target.upstream].append(view)
            if room > 0 and self._is_idle(view) and self.states.is_behind(view.target.name):
                settings, room = self._board.settings[view.target.name], room - 1
                self._start(settings, self.states.catch_up(settings, self._board.bank))

        soon = (
            each
            for each in views
            if follow_up_due(each.target, each.status, each.now) < each.now + GATHER_SECONDS
        )
        self._traffic.recent_requests.hold_for({(each.target.upstream, each.target.model) for each in soon})

        waits = [self._start_rounds(*each) for each in by_upstream.items()] if self._may_probe else []
        return min([POLL_SECONDS, *waits])

    @property
    def busy_targets(self) -> set[str]:
        return set(self._jobs)

    def _is_idle(self, view: TargetView) -> bool:
        name = view.target.name
        return not (view.difference or name in self._jobs or self._board.is_being_probed(name))

    def _start_rounds(self, upstream: str, views: Sequence[TargetView]) -> float:
        """The most urgent first. Each upstream has its own limit, so a silent one holds up no other."""
        now, latest = views[0].now, self._traffic.rate_limited_at(upstream)
        if latest != self._refusals.setdefault(upstream, (None, None))[0]:
            self._refusals[upstream] = latest, now
        refused_at = self._refusals[upstream][1]
        pace = Pace(views, self._last_start[upstream], refused_at)

        ready = (
            view for view in views if self._is_idle(view) and not self.states.is_behind(view.target.name)
        )
        turns = sorted(((view.next_turn, view.target) for view in ready), key=lambda each: _urgency(each[0]))
        in_flight = sum(job.probes for job in self._jobs.values() if job.settings.target.upstream == upstream)

        wait = POLL_SECONDS
        for turn, target in turns:
            probes = min(turn.trigger.probes, target.parallel)
            if (earliest := pace.earliest(turn)) > now:
                wait = min(wait, earliest - now)
            elif in_flight + probes > MOST_PROBES_AT_ONCE and turn.trigger is not Trigger.OPERATOR:
                break  # The end of a round brings the next tick.
            else:
                runner = RoundRunner(self.states, self._board.settings[target.name], self._rng)
                self._start(self._board.settings[target.name], _run(runner), probes, runner.holder)
                in_flight, self._last_start[upstream] = in_flight + probes, now
                pace = Pace(views, now, refused_at)

        if in_flight < MOST_PROBES_AT_ONCE:
            self._start_context_check(views, pace)
            self._start_follow_up(views, pace)
        return wait

    def _start_follow_up(self, views: Sequence[TargetView], pace: Pace) -> None:
        """Raw probes that settle a doubt or learn a baseline come first."""
        requests = self._traffic.recent_requests
        for view in views:
            target, status, key = view.target, view.status, f"{Trigger.FOLLOW_UP}\0{view.target.name}"
            due = follow_up_due(target, status, view.now)
            if due > view.now or key in self._jobs or not requests.held(target.upstream, target.model):
                continue

            is_settled = status.verdict.answered_at and not status.failed_rounds and not view.difference
            waits = view.next_turn.trigger is not Trigger.SCHEDULE and view.next_turn.at <= view.now
            if is_settled and not waits and pace.earliest(Turn(Trigger.FOLLOW_UP, due)) <= view.now:
                settings = self._board.settings[target.name]
                self._start(
                    settings, FollowUpRunner(self.states, settings, requests, self._rng).run(), 1, key=key
                )
                return

    def _start_context_check(self, views: Sequence[TargetView], pace: Pace) -> None:
        """They are long, so an upstream gets one at a time."""
        key = f"{Trigger.CONTEXT_CHECK}\0{views[0].target.upstream}"  # No target's name holds a NUL.
        dues = ((context_check_due(view.target, view.status, view.now), view) for view in views)
        ready = ((due, view) for due, view in dues if due is not None and not view.difference)
        due, view = min(ready, key=lambda each: each[0], default=(math.inf, views[0]))

        if key not in self._jobs and pace.earliest(Turn(Trigger.CONTEXT_CHECK, due)) <= view.now:
            settings = self._board.settings[view.target.name]
            self._start(settings, ContextCheckRunner(self.states, settings, self._rng).run(), 1, key=key)

    def _start(
        self,
        settings: TargetSettings,
        work: Awaitable[None],
        probes: int = 0,
        holder: str | None = None,
        key: str = "",
    ) -> None:
        """Work with a ``key`` of its own runs beside the target's rounds."""
        name = settings.target.name
        key = key or name

        async def guarded() -> None:
            try:
                await work
            except StoreError:
                await asyncio.sleep(POLL_SECONDS)
            except Exception:
                log.exception("auditing failed unexpectedly", target=name)
                await asyncio.sleep(REST_AFTER_FAULT)

        def done(_: object) -> None:
            del self._jobs[key]
            self.states.news.set()

        self._jobs[key] = _Job(settings, asyncio.create_task(guarded()), probes, holder)
        self._jobs[key].task.add_done_callback(done)

    async def _edit(self, target: Target, change: Callable[[TargetState], T]) -> T:
        """The loop may not have seen this target yet, and would then start it over and undo the change."""

        def caught_up(state: TargetState) -> T:
            self.states.adopt_settings(state)
            return change(state)

        # As it is now: a reload may have come while the operator's request was being read.
        settings = self._board.settings.get(target.name)
        if settings is None:
            raise UserError(f"{target.name} is no longer a target")
        return await self.states.edit(settings, caught_up)

    async def _renew_leases(self) -> None:
        database, overdue = self.states.database, set[str]()
        for renewal in itertools.count():
            await asyncio.sleep(leases.RENEW_SECONDS)
            holders = [self._board.replica, *(job.holder for job in self._jobs.values() if job.holder)]
            try:
                await database.write(leases.renew, holders, self._clock.now())
                if renewal % leases.RENEWALS_A_SWEEP == 0:
                    overdue = await database.write(leases.sweep, self._clock.now(), overdue)
            except StoreError:
                overdue = set()


async def _run(runner: RoundRunner) -> None:
    try:
        if not await runner.run():
            await asyncio.sleep(POLL_SECONDS / 2)  # Another replica has it, or the budget said no.
    except StoreError:
        raise
    except Exception as error:
        # Left due, the round would be paid for again and again.
        await runner.skip(f"unexpected {type(error).__name__}; see the log")
        raise


def _urgency(turn: Turn) -> tuple[int, float]:
    return turn.trigger.rank, turn.at
