"""Records a follow-up or a context check. Neither holds the target's lease, as a round does."""

import asyncio
import contextlib

from msgspec.structs import replace

from servedby.audit.budget import Reservation
from servedby.audit.journal import ContextCheck, FollowUpSent
from servedby.audit.settings import TargetSettings
from servedby.audit.state import RECORD_RETRY_SECONDS, States, TargetState
from servedby.bank.bank import Bank
from servedby.store.database import StoreError


async def record_long_probe(
    states: States,
    settings: TargetSettings,
    reservation: Reservation,
    cause: FollowUpSent | ContextCheck,
    bank: Bank | None = None,
) -> None:
    """The answer is paid for, so hold on to it until the database takes it."""
    [result] = cause.probes

    def finish(state: TargetState) -> bool:
        # An error about a long prompt may name the output limit, which short probes must keep.
        state.pay(reservation, [replace(result, rejected_fields=())])
        if isinstance(cause, FollowUpSent):
            state.update(follow_up_failure=result.failure)
        else:
            state.update(context_failure=result.failure)

        if result.retry_after:
            schedule = replace(state.status.schedule, paused_at=state.now)
            state.update(schedule=schedule.told_to_wait(result.retry_after))
        return states.adopt_settings(state)

    while True:
        with contextlib.suppress(StoreError):
            await states.record(settings, cause, bank, finish)
            return
        await asyncio.sleep(RECORD_RETRY_SECONDS)
