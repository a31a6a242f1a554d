"""One context check, from top to bottom: begin, send, record.

It runs beside the target's rounds, so that a slow one delays none of them. It needs no lease: beginning
moves the time of the next check, and so no other replica sends the same one.
"""

import asyncio
import math
import random

import structlog
from msgspec.structs import replace

from servedby.audit.budget import Reservation, context_check_cost
from servedby.audit.journal import ContextCheck
from servedby.audit.long_probe import record_long_probe
from servedby.audit.schedule import CLOCK_TOLERANCE, Trigger
from servedby.audit.settings import TargetSettings
from servedby.audit.state import States, TargetState
from servedby.audit.status import TargetStatus
from servedby.config.schema import Target
from servedby.errors import UserError
from servedby.probes.kinds.context import ContextProbe
from servedby.probes.result import ProbeResult
from servedby.probes.sender import Sender

log = structlog.get_logger()

RECHECK_SECONDS = 3600.0  # After a check that could not be sent.


def context_check_due(target: Target, status: TargetStatus, now: float) -> float:
    """When the next check may go. Never, while even the short probes bring no answer."""
    if target.context_check is None or status.verdict.answered_at is None or status.failed_rounds:
        return math.inf
    if status.context_checked_at is None or status.context_checked_at > now + CLOCK_TOLERANCE:
        return status.verdict.answered_at
    return status.context_checked_at + target.context_check.interval


class ContextCheckRunner:
    def __init__(self, states: States, settings: TargetSettings, rng: random.Random) -> None:
        assert settings.target.context_check is not None
        self._states = states
        self._settings = settings
        self._target = settings.target
        self._check = settings.target.context_check
        self._rng = rng

    async def run(self) -> None:
        reservation = await self._states.edit(self._settings, self._begin)
        if reservation is None:
            return

        try:
            sender, probe = await asyncio.to_thread(self._prepare)
            async with sender:
                [result] = await sender.send([probe])
        except UserError:  # The next round reports it.
            await self._states.database.write(reservation.settle, [])
        else:
            await self._record(reservation, result)

    def _begin(self, state: TargetState) -> Reservation | None:
        due = context_check_due(self._target, state.status, state.now)
        if due > state.now or not self._states.adopt_settings(state):
            return None

        estimate = context_check_cost(self._target, state.status.probe_size)
        unpaid = replace(self._states.reservation(self._settings, Trigger.CONTEXT_CHECK), estimate=estimate)
        paid = unpaid.charge(state.connection, 1)
        if not isinstance(paid, str):
            state.update(context_checked_at=state.now)
            return paid

        log.warning("context check not sent", target=self._target.name, cause=paid)
        earlier = max(self._check.interval - RECHECK_SECONDS, 0)
        state.update(context_checked_at=state.now - earlier, context_failure=f"not sent: {paid}")
        return None

    def _prepare(self) -> tuple[Sender, ContextProbe]:
        sender = self._states.sender(self._settings)
        return sender, ContextProbe(self._check.tokens, random.Random(self._rng.random()))

    async def _record(self, reservation: Reservation, result: ProbeResult) -> None:
        log.info(
            "context check",
            target=self._target.name,
            outcome=result.outcome.value,
            recalled=sum(result.recalled),
        )
        policy = self._states.policy(self._settings)
        cause = ContextCheck(tokens=self._check.tokens, probes=(result,), policy=policy)
        await record_long_probe(self._states, self._settings, reservation, cause)
