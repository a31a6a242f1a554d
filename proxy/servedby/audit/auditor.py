"""The loop that runs each target's rounds when they are due, and the operator's ways to step in."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import structlog
from sqlalchemy import Connection

from servedby.audit import rounds
from servedby.audit.board import Board
from servedby.audit.challenge_file import load_challenges
from servedby.audit.clock import Clock
from servedby.audit.dossier import Dossier
from servedby.audit.entries import Acceptance, Entry, Round
from servedby.audit.probe import ProbeResult
from servedby.audit.prober import Prober
from servedby.audit.purse import Purse
from servedby.audit.rounds import Permit
from servedby.audit.schedule import Trigger
from servedby.bank.bank import Bank
from servedby.config import PROBES_PER_ROUND, Config, Target
from servedby.errors import UserError
from servedby.fingerprint.challenges import Challenge
from servedby.store import leases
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
        self._config = config
        self._database = database
        self._board = board
        self._clock = clock
        self._bank: Bank | None = None

        self._running: dict[str, tuple[Target, asyncio.Task[None]]] = {}
        self._holders: set[str] = set()
        self._behind = {target.name for target in config.targets}  # Yet to see this configuration and bank.
        self._claimed: set[str] = set()
        self._wake = asyncio.Event()

    def reconfigure(self, config: Config) -> None:
        self._config = config
        for name, (target, task) in self._running.items():
            if config.target(name) != target:
                task.cancel()
        self._review_all()

    def use_bank(self, bank: Bank) -> None:
        self._bank = bank
        self._review_all()

    def note_changed_claim(self, upstream: str, model: str, _claim: str) -> None:
        """Forwarded replies say something new about this model. That proves nothing, but is worth a round."""
        self._claimed.update(
            t.name for t in self._config.targets if (t.upstream, t.model) == (upstream, model)
        )
        self._wake.set()

    async def request_round(self, target: Target) -> int:
        """Ask for a round now, from whichever replica is first. Returns the journal's length so far."""
        purse = self._purse(target, Trigger.OPERATOR)

        def request(dossier: Dossier) -> int:
            if reason := purse.refusal(dossier.connection, PROBES_PER_ROUND):
                raise OverBudget(f"no round was sent: {reason}")
            dossier.ask_for_round(Trigger.OPERATOR)
            return dossier.status.entries

        return await self._edit(target, request)

    async def accept(self, target: Target, reason: str) -> None:
        await self._edit(target, lambda dossier: dossier.record(Acceptance(reason), None))

    async def suspend_guard(self, target: Target, seconds: float) -> None:
        await self._edit(target, lambda dossier: dossier.update(guard_suspended_until=dossier.now + seconds))
        log.warning("guard suspended" if seconds else "guard resumed", target=target.name, seconds=seconds)

    async def run(self) -> None:
        """Run until cancelled. Rounds in flight are then dropped, with no retry and no late result."""
        renewing = asyncio.create_task(self._renew_leases())
        try:
            while True:
                self._wake.clear()
                delay = POLL_SECONDS
                with contextlib.suppress(StoreError):
                    await self._board.refresh()
                    delay = self._start_due_work()

                await asyncio.sleep(REST_PER_TARGET * len(self._config.targets))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._wake.wait()
        finally:
            tasks = [renewing, *(task for _, task in self._running.values())]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _review_all(self) -> None:
        self._behind = {target.name for target in self._config.targets}
        self._wake.set()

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
            if is_due and not await self._run_round(target):
                await asyncio.sleep(POLL_SECONDS / 2)  # Another replica has it, or the budget said no.
        except StoreError:
            await asyncio.sleep(POLL_SECONDS)
        except Exception:
            log.exception("a round failed unexpectedly", target=target.name)
            await asyncio.sleep(REST_AFTER_FAULT)
        self._wake.set()

    async def _pass_on_news(self, target: Target) -> None:
        if target.name in self._behind:
            config, bank = self._config, self._bank
            await self._edit(target, lambda dossier: dossier.catch_up(bank))
            if config is self._config and bank is self._bank:
                self._behind.discard(target.name)

        if target.name in self._claimed:
            self._claimed.discard(target.name)
            await self._edit(target, lambda dossier: dossier.ask_for_round(Trigger.CLAIM))

    async def _run_round(self, target: Target) -> bool:
        async with contextlib.AsyncExitStack() as stack:
            try:
                prober, own_challenges = await asyncio.to_thread(self._prepare, target)
                await stack.enter_async_context(prober)
            except UserError as error:
                reason = str(error)
                log.warning("round not sent", target=target.name, cause=reason)
                await self._edit(target, lambda dossier: rounds.skip(dossier, reason))
                return False

            purse = self._purse(target)
            permit = await self._edit(
                target, lambda dossier: rounds.begin(dossier, self._bank, own_challenges, purse)
            )
            if permit is not None:
                async with self._holding(permit.holder):
                    await self._record(permit, await self._send(prober, permit))
            return permit is not None

    @contextlib.asynccontextmanager
    async def _holding(self, holder: str) -> AsyncIterator[None]:
        """Keep a lease alive, and hand it back if its round is never going to be recorded."""
        self._holders.add(holder)
        try:
            yield
        except BaseException:
            await leases.hand_back(self._database, holder)
            raise
        finally:
            self._holders.discard(holder)

    def _prepare(self, target: Target) -> tuple[Prober, tuple[Challenge, ...]]:
        """Read the key and the operator's challenges anew, so that both can change with no reload."""
        source = self._config.target(target.reference or target.name) or target
        own_challenges = load_challenges(source.challenges) if source.challenges else ()
        return Prober.for_target(self._config, target), own_challenges

    async def _send(self, prober: Prober, permit: Permit) -> tuple[ProbeResult, ...]:
        async def may_retry() -> bool:
            with contextlib.suppress(StoreError):
                return await self._database.write(permit.purse.charge, 1) is None
            return False

        return await prober.round(permit.questions.challenges, may_retry=may_retry)

    async def _record(self, permit: Permit, probes: tuple[ProbeResult, ...]) -> None:
        """The answers are paid for, so hold on to them until the database takes them."""

        def finish(dossier: Dossier) -> None:
            rounds.finish(dossier, self._bank, permit, probes)

        while True:
            with contextlib.suppress(StoreError):
                return await self._edit(permit.purse.target, finish)
            await asyncio.sleep(POLL_SECONDS)

    async def _edit(self, target: Target, change: Callable[[Dossier], T]) -> T:
        config = self._config

        def transaction(connection: Connection) -> tuple[T, list[Entry]]:
            with Dossier.open(connection, config, target, self._clock.now) as dossier:
                return change(dossier), dossier.written

        result, written = await self._database.write(transaction)
        for entry in written:
            _log(target, entry)

        with contextlib.suppress(StoreError):  # The change is made, whether or not we can read it back.
            await self._board.refresh(target.name)
        self._wake.set()
        return result

    async def _renew_leases(self) -> None:
        while True:
            await asyncio.sleep(leases.RENEW_SECONDS)
            if self._holders:
                with contextlib.suppress(StoreError):
                    await self._database.write(leases.renew, list(self._holders), self._clock.now())

    def _purse(self, target: Target, trigger: Trigger = Trigger.SCHEDULE) -> Purse:
        sharing = self._config.targets if self._config.budget.is_set else (target,)
        sizes = {each.name: self._board.status(each.name).probe_size for each in sharing}
        return Purse(self._config, target, self._clock.steady(), sizes, trigger)


def _log(target: Target, entry: Entry) -> None:
    if isinstance(entry.cause, Round):
        log.info(
            "round",
            target=target.name,
            trigger=entry.cause.trigger.value,
            outcomes=[probe.outcome.value for probe in entry.cause.probes],
            prediction=entry.analysis and entry.analysis.prediction,
            identity=entry.verdict.identity.value,
            drift=entry.verdict.drift.value,
        )
    for event in entry.events:
        log.info(event.kind.value, target=target.name, summary=event.summary)
