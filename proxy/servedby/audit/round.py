"""One round, from top to bottom: begin, send, record.

Beginning takes the target's lease and charges the budget. Recording gives the lease up, and keeps the
answers only if it was still ours. A replica that dies in between has spent money, but leaves no half or
doubled round.
"""

import asyncio
import contextlib
import random
import secrets

import msgspec
import structlog
from msgspec.structs import replace

from servedby.audit.budget import Reservation, bill
from servedby.audit.journal import Round, decode_entry
from servedby.audit.schedule import Trigger, Turn, turn_for
from servedby.audit.settings import TargetSettings, setup_digest
from servedby.audit.state import RECORD_RETRY_SECONDS, States, TargetState
from servedby.bank.bank import Bank
from servedby.detectors.base import Want
from servedby.detectors.monitor import frozen_wordings
from servedby.errors import UserError
from servedby.fingerprint.challenges import Challenge, ChallengePool, Wording
from servedby.probes.kinds.numbers import NumberProbe, load_challenges
from servedby.probes.result import Outcome, ProbeResult
from servedby.probes.sender import Sender, request_settings
from servedby.store import journal, leases
from servedby.store.database import StoreError

log = structlog.get_logger()

SEED_BITS = 48  # Exact in any reader of JSON.
RATE_LIMIT_PAUSE = 60.0  # For a 429 that does not say how long to wait.


class _Begun(msgspec.Struct, frozen=True):
    """A round that is paid for, and what it asks."""

    started_at: float
    reservation: Reservation
    challenges: tuple[Challenge, ...]
    setup: str
    wordings: tuple[Wording, ...]  # Given only if the setup is new.
    reference_round: int | None
    reference_probes: tuple[ProbeResult, ...]


class RoundRunner:
    def __init__(self, states: States, settings: TargetSettings, rng: random.Random) -> None:
        self.holder = secrets.token_hex(8)  # Of the target's lease, which the scheduler renews.
        self._states = states
        self._settings = settings
        self._target = settings.target
        self._config = states.board.config
        self._rng = rng

    async def run(self) -> bool:
        """Send the target's round if it is still due and ours to send, and say whether it was."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                sender, own_challenges = await asyncio.to_thread(self._prepare)
                await stack.enter_async_context(sender)
            except UserError as error:
                await self.skip(str(error))
                return False

            bank, system_prompt = self._states.board.bank, sender.settings.system_prompt
            try:
                begun = await self._states.edit(
                    self._settings, lambda state: self._begin(state, bank, own_challenges, system_prompt)
                )
                if begun is not None:
                    await self._record(begun, await self._send(sender, begun))
            except BaseException:
                await leases.hand_back(self._states.database, self.holder)
                raise
            return begun is not None

    async def skip(self, reason: str) -> None:
        """Count the round that is due as failed, with nothing sent, unless another replica has taken it."""

        def fail(state: TargetState) -> None:
            if turn := self._take_turn(state):
                leases.release(state.connection, self.holder)
                self._reschedule(state, turn.trigger, state.now, failure=reason, has_answer=False)

        log.warning("round not sent", target=self._target.name, cause=reason)
        await self._states.edit(self._settings, fail)

    # Begin

    def _prepare(self) -> tuple[Sender, tuple[Challenge, ...]]:
        """Read the key and the operator's files anew, so that they can change with no reload."""
        source = self._config.target(self._target.reference or self._target.name) or self._target
        own_challenges = load_challenges(source.challenges) if source.challenges else ()
        return self._states.sender(self._settings), own_challenges

    def _take_turn(self, state: TargetState) -> Turn | None:
        """Take the target's lease, if a round is due and nobody else is running it."""
        if not self._states.adopt_settings(state):
            return None

        is_behind = state.status.is_ahead_of(state.reference())
        turn = state.status.next_turn(self._target.interval, state.now, reference_is_behind=is_behind)
        lease = leases.of_target(self._target.name)
        is_ours = turn.at <= state.now and leases.acquire(state.connection, lease, self.holder, state.now)
        return turn if is_ours else None

    def _begin(
        self, state: TargetState, bank: Bank | None, own: tuple[Challenge, ...], system_prompt: str | None
    ) -> _Begun | None:
        turn = self._take_turn(state)
        if turn is None:
            return None

        reference_round, trusted = _unmatched_reference_probes(state)
        most = min(turn.trigger.probes, len(trusted)) if turn.awaits_reference else turn.trigger.probes
        paid = self._states.reservation(self._settings, turn.trigger).charge(state.connection, max(most, 1))
        if turn.trigger is Trigger.SCHEDULE:
            state.update(budget_refusal=paid if isinstance(paid, str) else None)
        if isinstance(paid, str):
            state.update(schedule=state.status.schedule.refused(turn, self._target.interval, state.now))
            leases.release(state.connection, self.holder)
            return None

        # Drift needs all probes to come from one pool, so a baseline keeps its wordings through any bank.
        monitor = state.monitor()
        for wordings in (frozen_wordings(monitor), bank.wordings if bank else monitor.wordings):
            pool = ChallengePool(wordings or (), own)
            setup = setup_digest(self._config, self._target, pool, system_prompt)
            if wordings is not None and setup == monitor.setup:
                break

        trusted = trusted[: paid.probes]
        challenges = (
            *(probe.challenge for probe in trusted),
            *pool.draw(self._rng, paid.probes - len(trusted)),
        )
        new_wordings = () if setup == monitor.setup else wordings or ()
        return _Begun(state.now, paid, challenges, setup, new_wordings, reference_round, trusted)

    # Send

    async def _send(self, sender: Sender, begun: _Begun) -> tuple[ProbeResult, ...]:
        async def may_retry() -> bool:
            """The first attempt stays charged at the estimate."""
            with contextlib.suppress(StoreError):
                return not isinstance(await self._states.database.write(begun.reservation.charge, 1), str)
            return False

        return await sender.send([NumberProbe(each) for each in begun.challenges], may_retry=may_retry)

    # Record

    async def _record(self, begun: _Begun, probes: tuple[ProbeResult, ...]) -> None:
        """The answers are paid for, so hold on to them until the database takes them."""
        while True:
            with contextlib.suppress(StoreError):
                bank = self._states.board.bank
                await self._states.catch_up(self._settings, bank)
                cause = Round(
                    trigger=begun.reservation.trigger,
                    settings=request_settings(self._target),
                    policy=self._states.policy(self._settings, bank, begun.setup),
                    seed=self._rng.getrandbits(SEED_BITS),
                    probes=probes,
                    reference_probes=begun.reference_probes,
                    wordings=begun.wordings,
                )
                wants = await self._states.record(
                    self._settings, cause, bank, lambda state: self._finish(state, begun, probes)
                )
                break
            await asyncio.sleep(RECORD_RETRY_SECONDS)

        if Want.PAIR in wants:
            await self._ask_reference()

    def _finish(self, state: TargetState, begun: _Begun, probes: tuple[ProbeResult, ...]) -> bool:
        """Settle the bill and the schedule, and say whether the answers still belong in the journal."""
        state.pay(begun.reservation, probes)
        if not (leases.release(state.connection, self.holder) and self._states.adopt_settings(state)):
            return False

        size = state.status.probe_size
        for probe in probes:
            if probe.accepted and not probe.most_output_tokens:
                size = size.including(*bill(probe, size))
        state.update(
            probe_size=size, counters=replace(state.status.counters, rounds=state.status.counters.rounds + 1)
        )

        has_answer = any(probe.accepted for probe in probes)
        if has_answer:
            longest = len(probes) * self._target.timeout  # The clock may have jumped meanwhile.
            state.update(
                latest_round=state.status.entries,
                reference_round=begun.reference_round,
                round_seconds=min(max(state.now - begun.started_at, 0), longest),
            )

        failure = next((probe.failure for probe in probes if probe.failure), None)
        self._reschedule(state, begun.reservation.trigger, begun.started_at, failure, has_answer=has_answer)
        if wait := max(_wait_asked(probe, self._target.interval) for probe in probes):
            state.update(schedule=state.status.schedule.told_to_wait(wait))
        return True

    def _reschedule(
        self,
        state: TargetState,
        trigger: Trigger,
        started_at: float,
        failure: str | None,
        *,
        has_answer: bool,
    ) -> None:
        schedule = state.status.schedule.after(trigger, started_at, state.now, self._rng)
        failed_rounds = 0 if has_answer else state.status.failed_rounds + 1
        if failed_rounds:
            has_answered = state.status.verdict.answered_at is not None
            schedule = schedule.failed(self._target.interval, failed_rounds, has_answered=has_answered)
        state.update(schedule=schedule, failed_rounds=failed_rounds, last_failure=failure)

    async def _ask_reference(self) -> None:
        """More answers prove nothing about drift until the reference has given its own."""
        view = self._states.board.view(self._target.name)
        reference = self._states.board.settings.get(self._target.reference or "")
        if view and reference and view.reference_is_behind:
            turn = turn_for(Want.PAIR, view.status.verdict, view.target.interval, view.now)
            await self._states.edit(reference, lambda state: state.ask(turn and Turn(turn.trigger, turn.at)))


def _unmatched_reference_probes(state: TargetState) -> tuple[int | None, tuple[ProbeResult, ...]]:
    """The reference's latest round, and its answers if they are new to this target."""
    reference = state.reference()
    if reference is None or reference.latest_round is None or state.status.is_ahead_of(reference):
        return state.status.reference_round, ()

    text = journal.read_entry(state.connection, state.target.reference or "", reference.latest_round)
    cause = decode_entry(text).cause if text else None
    probes = cause.reread().probes if isinstance(cause, Round) else ()
    return reference.latest_round, tuple(probe for probe in probes if probe.numbers)


def _wait_asked(probe: ProbeResult, interval: float) -> float:
    return probe.retry_after or (
        min(RATE_LIMIT_PAUSE, interval) if probe.outcome is Outcome.RATE_LIMITED else 0
    )
