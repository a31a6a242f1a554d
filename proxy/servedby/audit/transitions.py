"""A target's history, told by comparing the monitor's state before and after a step."""

from collections.abc import Iterator

from servedby.audit.alarms import in_words
from servedby.audit.monitor_state import MonitorState
from servedby.audit.signals import SUMMARIES
from servedby.audit.verdicts import AlarmKind, Event, EventKind
from servedby.fingerprint.drift import DriftState

_ANNOUNCED_AS = {
    AlarmKind.BANK_CHANGED_VERDICT: EventKind.BANK_CHANGED_VERDICT,
    **dict.fromkeys(SUMMARIES, EventKind.SIGNAL),
}


def events_between(old: MonitorState, new: MonitorState, at: float) -> tuple[Event, ...]:
    return (
        *_attribution(old, new, at),
        *_identity(old, new, at),
        *_drift(old, new, at),
        *_alarms(old, new, at),
    )


def _attribution(old: MonitorState, new: MonitorState, at: float) -> Iterator[Event]:
    before, after = (state.track.attribution.label if state.track.attribution else "" for state in (old, new))
    if before == after:
        return

    if new.track.changes > old.track.changes:
        summary = f"The attribution changed from {in_words(before)} to {in_words(after)}."
        yield Event(EventKind.ATTRIBUTION_CHANGED, at, before, after, summary)
    elif before:
        summary = (
            f"The answers now read as {in_words(after)}, not {in_words(before)}. That counts as no change."
        )
        yield Event(EventKind.ATTRIBUTED, at, before, after, summary)
    else:
        yield Event(EventKind.ATTRIBUTED, at, before, after, f"Attributed to {in_words(after)}.")


def _identity(old: MonitorState, new: MonitorState, at: float) -> Iterator[Event]:
    before, after = old.claim.identity.state.value, new.claim.identity.state.value
    if before != after:
        yield Event(EventKind.IDENTITY_CHANGED, at, before, after, f"Identity went from {before} to {after}.")


def _drift(old: MonitorState, new: MonitorState, at: float) -> Iterator[Event]:
    before, after = old.yardstick.drift.state, new.yardstick.drift.state
    if before is after or after is DriftState.LEARNING:
        return

    if before is DriftState.LEARNING:
        summary = f"Drift is now tested against {len(new.yardstick.drift.baseline)} answers."
        yield Event(EventKind.BASELINE_LEARNED, at, summary=summary)
    if (before, after) != (DriftState.LEARNING, DriftState.STABLE):
        yield Event(
            EventKind.DRIFT_CHANGED, at, before.value, after.value, f"Drift went from {before} to {after}."
        )


def _alarms(old: MonitorState, new: MonitorState, at: float) -> Iterator[Event]:
    for alarm in new.alarms:
        earlier = old.alarm(alarm.kind)
        if alarm.kind in _ANNOUNCED_AS and (earlier is None or earlier.after != alarm.after):
            yield Event(_ANNOUNCED_AS[alarm.kind], at, alarm.before, alarm.after, alarm.summary)

    for alarm in old.alarms:
        if new.alarm(alarm.kind) is None:
            summary = f"The {alarm.severity} for {alarm.kind.replace('_', ' ')} no longer stands."
            yield Event(EventKind.RESOLVED, at, before=alarm.kind.value, summary=summary)
