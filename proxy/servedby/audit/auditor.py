"""The loop that runs each target's rounds when they are due, and the operator's ways to step in."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

import structlog

from servedby.audit import rounds
from servedby.audit.board import Board
from servedby.audit.clerk import Clerk
from servedby.audit.clock import Clock
from servedby.audit.dossier import Dossier
from servedby.audit.entries import Acceptance
from servedby.audit.runner import Runner
from servedby.audit.schedule import Trigger
from servedby.bank.bank import Bank
from servedby.config.schema import PROBES_PER_ROUND, Config, Target
from servedby.errors import UserError
from servedby.store.database import Database, StoreError

log = structlog.get_logger()

POLL_SECONDS = 1.0  # How soon a replica sees what another has written.
ROUNDS_AT_ONCE = 32  # A fleet's first rounds all fall due together; this keeps them from crowding traffic.
REST_PER_TARGET = 0.0002  # Each turn of the loop looks at every target, so a large fleet turns less often.
REST_AFTER_FAULT = 30.0

T = TypeVar("T")


class OverBudget(UserError):
    """A round that the operator asked for does not fit in the budget."""


class Auditor:
    def __init__(self, config: Config, database: Database, board: Board, clock: Clock) -> None:
        self._board = board
        self._clock = clock
        self._clerk = Clerk(config, database, board, clock)
        self._runner = Runner(self._clerk, database, clock)

        self._running: dict[str, tuple[Target, asyncio.Task[None]]] = {}
        self._behind = {target.name for target in config.targets}  # Yet to see this configuration and bank.
        self._claimed: set[str] = set()

    def reconfigure(self, config: Config) -> None:
        old, self._clerk.config = self._clerk.config, config
        moved = {
            name for name, each in config.upstreams.items() if each.url != old.upstreams.get(name, each).url
        }
        for name, (target, task) in self._running.items():
            if config.target(name) != target or target.upstream in moved:
                task.cancel()
        self._review_all()

    def use_bank(self, bank: Bank) -> None:
        self._clerk.bank = bank
        self._review_all()

    def note_changed_claim(self, upstream: str, model: str, _claim: str) -> None:
        """Forwarded replies say something new about this model. That proves nothing, but is worth a round."""
        self._claimed.update(
            t.name for t in self._clerk.config.targets if (t.upstream, t.model) == (upstream, model)
        )
        self._clerk.news.set()

    async def request_round(self, target: Target) -> int:
        """Ask for a round now, from whichever replica is first. Returns the journal's length so far."""
        purse = self._clerk.purse(target, Trigger.OPERATOR)

        def request(dossier: Dossier) -> int:
            if reason := purse.refusal(dossier.connection, PROBES_PER_ROUND):
                raise OverBudget(f"no round was sent: {reason}")
            dossier.ask_for_round(Trigger.OPERATOR)
            return dossier.status.entries

        return await self._step_in(target, request)

    async def accept(self, target: Target, reason: str) -> None:
        await self._step_in(target, lambda dossier: dossier.record(Acceptance(reason), None))

    async def suspend_guard(self, target: Target, seconds: float) -> None:
        await self._step_in(
            target, lambda dossier: dossier.update(guard_suspended_until=dossier.now + seconds)
        )
        log.warning("guard suspended" if seconds else "guard resumed", target=target.name, seconds=seconds)

    async def run(self) -> None:
        """Run until cancelled. Rounds in flight are then dropped, with no retry and no late result."""
        renewing = asyncio.create_task(self._runner.renew_leases())
        try:
            while True:
                self._clerk.news.clear()
                delay = POLL_SECONDS
                with contextlib.suppress(StoreError):
                    await self._board.refresh()
                    delay = self._start_due_work()

                await asyncio.sleep(REST_PER_TARGET * len(self._clerk.config.targets))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._clerk.news.wait()
        finally:
            tasks = [renewing, *(task for _, task in self._running.values())]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _step_in(self, target: Target, change: Callable[[Dossier], T]) -> T:
        """The loop may not have seen this target yet, and would then start it over and undo the change."""

        def caught_up(dossier: Dossier) -> T:
            dossier.catch_up(None)
            return change(dossier)

        # As it is now: a reload may have come while the operator's request was being read.
        current = self._clerk.config.target(target.name)
        if current is None:
            raise UserError(f"{target.name} is no longer a target")
        return await self._clerk.edit(current, caught_up)

    def _review_all(self) -> None:
        self._behind = {target.name for target in self._clerk.config.targets}
        self._clerk.news.set()

    def _start_due_work(self) -> float:
        """Start a task for each target that needs one, most overdue first. Returns how long to sleep."""
        now = self._clock.now()
        views = {view.target.name: view for view in self._board.views()}

        waiting = []
        for name, view in views.items():
            if name not in self._running:
                reference = views[view.target.reference].status if view.target.reference else None
                waiting.append((rounds.due_at(view.target, view.status, reference, now), name))

        for due, name in sorted(waiting):
            has_news = name in self._behind or name in self._claimed
            if (due <= now or has_news) and len(self._running) < ROUNDS_AT_ONCE:
                task = asyncio.create_task(self._attend(views[name].target, is_due=due <= now))
                task.add_done_callback(lambda _, name=name: self._running.pop(name))  # type: ignore[misc]
                self._running[name] = (views[name].target, task)
        return min([POLL_SECONDS, *(due - now for due, _ in waiting if due > now)])

    async def _attend(self, target: Target, *, is_due: bool) -> None:
        try:
            await self._pass_on_news(target)
            if is_due and not await self._runner.run(target):
                await asyncio.sleep(POLL_SECONDS / 2)  # Another replica has it, or the budget said no.
        except StoreError:
            await asyncio.sleep(POLL_SECONDS)
        except Exception as error:
            log.exception("a round failed unexpectedly", target=target.name)
            reason = f"unexpected {type(error).__name__}; see the log"
            with contextlib.suppress(Exception):  # Left due, the round would be paid for again and again.
                await self._clerk.edit(target, lambda dossier: rounds.skip(dossier, reason))
            await asyncio.sleep(REST_AFTER_FAULT)
        self._clerk.news.set()

    async def _pass_on_news(self, target: Target) -> None:
        if target.name in self._behind:
            config, bank = self._clerk.config, self._clerk.bank
            await self._clerk.edit(target, lambda dossier: dossier.catch_up(bank))
            if config is self._clerk.config and bank is self._clerk.bank:
                self._behind.discard(target.name)

        if target.name in self._claimed:
            await self._clerk.edit(target, lambda dossier: dossier.ask_for_round(Trigger.CLAIM))
            self._claimed.discard(target.name)
