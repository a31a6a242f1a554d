"""The lines of a target's history that no detector writes: what its guard did, and when its probes failed."""

from collections.abc import Iterator

from servedby.audit.status import FAILING_AFTER_ROUNDS, TargetView
from servedby.config.schema import OnMismatch
from servedby.config.values import Duration
from servedby.detectors.verdict import Event, EventKind


def changes_between(old: TargetView, new: TargetView) -> Iterator[Event]:
    """Both views must be of the same moment. No event is written when a block or a suspension runs out."""
    yield from _guard_changes(old, new)

    was_failing, is_failing = (each.status.failed_rounds >= FAILING_AFTER_ROUNDS for each in (old, new))
    if is_failing and not was_failing:
        summary = f"{new.status.failed_rounds} rounds in a row failed ({new.status.last_failure})."
        yield Event(EventKind.PROBES_FAILING, new.now, summary=summary)
    elif was_failing and not is_failing and new.status.subject == old.status.subject:
        summary = f"Probes are answered again, after {old.status.failed_rounds:,} failed rounds."
        yield Event(EventKind.PROBES_RECOVERED, new.now, summary=summary)


def _guard_changes(old: TargetView, new: TargetView) -> Iterator[Event]:
    def event(kind: EventKind, summary: str) -> Event:
        return Event(kind, new.now, old.guard_action.value, new.guard_action.value, summary)

    def left(until: float) -> Duration:
        return Duration(round(until - new.now))

    before, after, action = old.status, new.status, _action(new)
    if new.guard_is_suspended and after.guard_suspended_until != before.guard_suspended_until:
        summary = f"An operator suspended the guard for {left(after.guard_suspended_until)}."
        yield event(EventKind.GUARD_SUSPENDED, summary)
    elif new.is_blocked_by_hand and after.blocked_until != before.blocked_until:
        yield event(
            EventKind.GUARD_CHANGED, f"An operator set a block for {left(after.blocked_until)}. {action}"
        )
    elif old.guard_is_suspended and not new.guard_is_suspended:
        yield event(EventKind.GUARD_CHANGED, f"An operator ended the suspension. {action}")
    elif old.is_blocked_by_hand and not new.is_blocked_by_hand:
        yield event(EventKind.GUARD_CHANGED, f"An operator ended the block. {action}")
    elif old.guard_action is not new.guard_action:
        yield event(EventKind.GUARD_CHANGED, action)


def _action(view: TargetView) -> str:
    match view.guard_action:
        case OnMismatch.OBSERVE:
            return "The guard now lets requests pass."
        case OnMismatch.HEADER:
            return "The guard now marks replies as a mismatch."
        case OnMismatch.BLOCK:
            return "The guard now blocks requests."
        case OnMismatch.FAILOVER:
            return f"The guard now fails over to the spare, {view.target.failover}."
