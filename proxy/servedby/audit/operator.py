"""What an operator can do to a target. Each takes effect in the database, and so for every replica."""

from collections.abc import Callable
from typing import TypeVar

import structlog

from servedby.audit.journal import Acceptance
from servedby.audit.schedule import NextRun, Trigger
from servedby.audit.status_writer import LockedTarget, StatusWriter
from servedby.config.schema import Target
from servedby.detectors.monitor import covered_by_acceptance
from servedby.errors import UserError

log = structlog.get_logger()

T = TypeVar("T")


class OverBudget(UserError):
    """A round that the operator asked for does not fit in the budget."""


class Operator:
    def __init__(self, writer: StatusWriter) -> None:
        self._writer = writer

    async def request_round(self, target: Target) -> int:
        """Ask for a round now, from whichever replica is first. Returns the journal's length so far."""

        def request(state: LockedTarget) -> int:
            _, reason = self._writer.reservation(state.settings, Trigger.OPERATOR).room(state.connection, 1)
            if reason is not None:
                raise OverBudget(f"no round was sent: {reason}")
            state.ask(NextRun(Trigger.OPERATOR, state.now))
            return state.status.entries

        return await self._edit(target, request)

    async def accept(self, target: Target, reason: str, kind: str | None = None) -> tuple[str, ...]:
        """Accept one kind of alert, or all that stand. Returns the detectors that this reached."""
        settings, verdict = await self._edit(target, lambda state: (state.settings, state.status.verdict))
        kinds = covered_by_acceptance(verdict, kind)
        if kind is not None and kind not in kinds:
            standing = ", ".join(each.kind for each in verdict.alerts) or "none"
            raise UserError(f"{target.name} has no {kind} alarm to accept; its alarms are: {standing}")

        cause = Acceptance(reason=reason, kinds=kinds, policy=self._writer.policy(settings))
        await self._writer.record(settings, cause)
        return kinds

    async def suspend_guard(self, target: Target, seconds: float) -> None:
        """Zero seconds end a suspension. A new suspension also ends a block."""
        ended = {"blocked_until": 0.0} if seconds else {}
        await self._edit(
            target, lambda state: state.update(guard_suspended_until=state.now + seconds, **ended)
        )
        log.warning("guard suspended" if seconds else "guard resumed", target=target.name, seconds=seconds)

    async def block(self, target: Target, seconds: float) -> None:
        """Zero seconds end a block. A new block also ends a suspension."""
        ended = {"guard_suspended_until": 0.0} if seconds else {}
        await self._edit(target, lambda state: state.update(blocked_until=state.now + seconds, **ended))
        log.warning("blocked by hand" if seconds else "block ended", target=target.name, seconds=seconds)

    async def _edit(self, target: Target, change: Callable[[LockedTarget], T]) -> T:
        """Adopt the settings first.

        Otherwise the scheduler might start a new target over, and undo the change.
        """

        def caught_up(state: LockedTarget) -> T:
            self._writer.adopt_settings(state)
            return change(state)

        # Look the settings up again, because a reload may have come while the operator's request was being
        # read.
        settings = self._writer.statuses.settings.get(target.name)
        if settings is None:
            raise UserError(f"{target.name} is no longer a target")
        return await self._writer.edit(settings, caught_up)
