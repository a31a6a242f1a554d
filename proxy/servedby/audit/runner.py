"""Runs one job from top to bottom: begin, charge, send, record.

Beginning takes the job's lease and charges the budget. Recording gives the lease up, and keeps the answers
only if it was still ours. A replica that dies in between has spent money, but leaves no half or doubled run.
"""

import asyncio
import contextlib
import secrets
from collections import Counter

import structlog
from msgspec.structs import replace

from servedby.audit import budget
from servedby.audit.budget import Reservation
from servedby.audit.jobs.base import Job
from servedby.audit.jobs.table import JOBS
from servedby.audit.schedule import LONGEST_PAUSE, NextRun, Trigger
from servedby.audit.status import ROUND, lease_of
from servedby.audit.status_writer import LockedTarget, StatusWriter
from servedby.errors import UserError
from servedby.probes.result import Outcome, ProbeResult
from servedby.store import leases
from servedby.store.database import StoreError
from servedby.units import DAY

log = structlog.get_logger()

RECORD_RETRY_SECONDS = 1.0
RATE_LIMIT_PAUSE = 60.0  # For a 429 that does not say how long to wait.


class Runner:
    _turn: NextRun  # These two are set once the job has begun.
    _paid: Reservation

    def __init__(self, writer: StatusWriter, job: Job) -> None:
        # The name under which the job's lease is held. The scheduler renews it.
        self.holder = secrets.token_hex(8)
        self._writer = writer
        self._job = job
        self._settings = job.settings
        self._target = job.target

    async def run(self) -> bool:
        """Run the job if it is still due and ours to run, and say whether it was."""
        try:
            if not await self._writer.edit(self._settings, self._begin):
                return False
            try:
                if results := await self._send():
                    await self._record(results)
            except Exception as error:
                # If it stayed due, it would be paid for again and again.
                await self._fail(f"unexpected {type(error).__name__}; see the log", is_refunded=False)
                raise
        except BaseException:
            await leases.hand_back(self._writer.database, self.holder)
            raise
        return True

    def _begin(self, state: LockedTarget) -> bool:
        job = self._job
        turn = job.next_turn(state.view()) if self._writer.adopt_settings(state) else None
        if turn is None or turn.at > state.now:
            return False
        lease = lease_of(self._target.name, job.name)
        if not leases.acquire(state.connection, lease, self.holder, state.now):
            return False

        self._turn = turn
        self._paid = unpaid = self._writer.reservation(self._settings, turn.trigger, self._runs_a_day())
        refusal = ""

        def pay(
            probes: int = 1, input_tokens: int = 0, cached_tokens: int = 0, *, is_urgent: bool = False
        ) -> int:
            nonlocal refusal
            sized = replace(
                unpaid, input_tokens=input_tokens, cached_tokens=cached_tokens, is_urgent=is_urgent
            )
            paid = sized.charge(state.connection, probes)
            if isinstance(paid, str):
                refusal = paid
                return 0
            self._paid = paid
            return paid.probes

        job.begin(state, turn, pay)
        if self._paid.probes or refusal:
            state.update_job(job.name, replace(state.status.job(job.name), started_at=state.now, due_at=None))
        if self._paid.probes:
            return True

        if refusal:
            job.refused(state, turn, refusal)
        leases.release(state.connection, self.holder)
        return False

    async def _send(self) -> tuple[ProbeResult, ...]:
        async def may_retry() -> bool:
            """The first attempt stays charged at the estimate."""
            with contextlib.suppress(StoreError):
                return not isinstance(await self._writer.database.write(self._paid.charge, 1), str)
            return False

        try:
            probes = await asyncio.to_thread(self._job.probes)
            async with await asyncio.to_thread(self._job.sender) as sender:
                return await sender.send(probes, may_retry=may_retry)
        except UserError as error:  # A key or a file could not be read, so nothing was sent.
            await self._fail(str(error), is_refunded=True)
            return ()

    async def _fail(self, cause: str, *, is_refunded: bool) -> None:
        def fail(state: LockedTarget) -> None:
            if is_refunded:
                self._paid.settle(state.connection, [])
            if self._is_still_ours(state):
                self._job.ended(state, self._turn, (), cause)

        log.warning(f"{self._job.name} not sent", target=self._target.name, cause=cause)
        await self._writer.edit(self._settings, fail)

    async def _record(self, results: tuple[ProbeResult, ...]) -> None:
        """The answers are paid for, so they are held until the database takes them, and keep their time."""
        writer, statuses, answered_at = self._writer, self._writer.statuses, self._writer.clock.now()
        while True:
            with contextlib.suppress(StoreError):
                bank = statuses.bank
                await writer.catch_up(self._settings, bank)
                policy = writer.policy(self._settings, bank)
                if self._turn.trigger is Trigger.INTERVAL:
                    rate = budget.rate_a_look(statuses.config, self._target, self._runs_a_day())
                    policy = replace(policy, false_alarm_rate=rate)

                cause = self._job.entry(results, policy)
                await writer.record(
                    self._settings, cause, bank, lambda state: self._finish(state, results), answered_at
                )
                break
            await asyncio.sleep(RECORD_RETRY_SECONDS)

        if self._turn.trigger is Trigger.INTERVAL:  # A round is logged with its verdict.
            outcomes = [each.outcome.value for each in results]
            log.info(self._job.name, target=self._target.name, outcomes=outcomes)

        view = statuses.view(self._target.name)
        if view and (needed := self._job.recorded(view)) and (other := statuses.settings.get(needed[0])):
            await writer.edit(other, lambda state: state.ask(needed[1]))

    def _finish(self, state: LockedTarget, results: tuple[ProbeResult, ...]) -> bool:
        """Settle the bill and the schedule, and say whether the answers still belong in the journal."""
        self._settle(state, results)
        if not self._is_still_ours(state):
            return False

        failure = next((each.failure for each in results if each.failure), None)
        self._job.ended(state, self._turn, results, failure)
        if seconds := max(map(self._wait_asked, results)):
            self._pause(state, seconds)
        return True

    def _settle(self, state: LockedTarget, results: tuple[ProbeResult, ...]) -> None:
        counters = state.status.counters
        bills = [each.bill for each in results if each.attempts]
        totals = replace(
            counters,
            probes=dict(Counter(counters.probes) + Counter(each.outcome.value for each in results)),
            input_tokens=counters.input_tokens + sum(each[0] for each in bills),
            output_tokens=counters.output_tokens + sum(each[1] for each in bills),
            cost=counters.cost + self._paid.settle(state.connection, bills).cost,
        )
        state.update(counters=totals)

    def _pause(self, state: LockedTarget, seconds: float) -> None:
        """A pause belongs to the key that got it. An app's key holds back only the job that borrowed it."""
        if self._job.uses_probe_key:
            state.update(schedule=replace(state.status.schedule, paused_at=state.now).told_to_wait(seconds))
        else:
            until = state.now + min(seconds, LONGEST_PAUSE)
            state.update_job(self._job.name, replace(state.status.job(self._job.name), paused_until=until))

    def _wait_asked(self, result: ProbeResult) -> float:
        is_limited = result.outcome is Outcome.RATE_LIMITED
        return result.retry_after or (min(RATE_LIMIT_PAUSE, self._target.interval) if is_limited else 0)

    def _is_still_ours(self, state: LockedTarget) -> bool:
        """Give up the lease. Another replica may have taken it over, or the settings may have changed."""
        return leases.release(state.connection, self.holder) and self._writer.adopt_settings(state)

    def _runs_a_day(self) -> float:
        """The most that the target's jobs, apart from its rounds, may send together."""
        plans = (job.plan(self._target) for job in JOBS if job.name != ROUND)
        return budget.EXTRA_RUNS_A_DAY + sum(DAY / plan.interval for plan in plans if plan)
