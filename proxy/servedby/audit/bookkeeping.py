"""What each journal entry adds to the report: the verdict's time, a spell, and lines of the statement."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit.journal import Acceptance, Entry, Restart, TrafficWindow, decode_entry, probes_of
from servedby.audit.settings import TargetSettings
from servedby.audit.status import StoredStatus, TargetView, decode_status
from servedby.config.schema import Target
from servedby.config.values import Duration
from servedby.detectors.alert import Severity
from servedby.detectors.base import Topic
from servedby.detectors.monitor import Step
from servedby.detectors.table import DETECTORS
from servedby.detectors.verdict import TrafficState, Verdict
from servedby.fingerprint.identity import IdentityState
from servedby.incidents.incident import save_spell
from servedby.incidents.spell import Ending
from servedby.incidents.tracker import TrackedEntry, Tracker, advance, end
from servedby.store import charges, journal, leases, spans, spells, targets
from servedby.store.charges import Kind
from servedby.store.spending import DaySpend
from servedby.totals import Totals


def note_entry(
    connection: Connection,
    settings: TargetSettings,
    status: StoredStatus,
    entry: Entry,
    step: Step,
    now: float,
) -> Tracker:
    """``status`` already holds the entry's verdict."""
    target = settings.target
    spans.note_verdict(connection, target.name, entry.position, _span(target, status, now))
    for kind, totals in _charges(entry, step):
        charges.add(connection, target, entry.at, kind, totals)

    after = advance(
        status.incidents, input_of(entry, now), step, target, has_own_route=settings.has_own_route
    )
    if after.spell and after.spell != status.incidents.spell:
        save_spell(connection, target.name, after.spell)
    return after


def input_of(entry: Entry, now: float) -> TrackedEntry:
    return TrackedEntry(
        at=entry.at,
        now=now,
        endpoint=next((each.endpoint for each in probes_of(entry) if each.endpoint), None),
        is_window=isinstance(entry.cause, TrafficWindow),
        is_acceptance=isinstance(entry.cause, Acceptance),
        is_restart=isinstance(entry.cause, Restart),
    )


def earlier_upstream(connection: Connection, target: str, restart: int) -> str:
    """The upstream that the target named before the restart at this position."""
    cause = decode_entry(journal.read_entry(connection, target, restart) or "").cause
    return cause.earlier_upstream if isinstance(cause, Restart) else ""


def removed_view(name: str, status: StoredStatus, now: float) -> TargetView | None:
    """A target that has a history and has left the configuration, as far as its status describes it."""
    if not (status.subject and status.entries):
        return None
    interval = Duration(status.incidents.interval or 0)
    target = Target(
        name=name, upstream=status.subject.upstream, model=status.subject.model, interval=interval
    )
    return TargetView(target, status, DaySpend(), now, is_removed=True)


def end_unaudited_spells(
    connection: Connection,
    configured: Collection[str],
    just_removed: Collection[str],
    replica: str,
    now: float,
) -> None:
    """End the open spells of targets that no running proxy has. They would go on collecting traffic."""
    for name in sorted(spells.unended(connection) - set(configured)):
        status = decode_status(targets.lock_status(connection, name))
        is_ours = status.owner == replica and name in just_removed
        is_orphan = leases.of_replica(status.owner) not in leases.held(connection, now)
        view = removed_view(name, status, now)
        if view and (is_ours or is_orphan):
            _, last_run = spans.read_runs(connection).get(status.owner or "", (0, now))
            stale_at = (status.verdict.answered_at or now) + view.fresh_for
            tracker = end(status.incidents, now if is_ours else min(last_run, stale_at), Ending.REMOVED)
            if tracker.spell:
                save_spell(connection, name, tracker.spell)
                targets.save(connection, name, replace(status, incidents=tracker))


def _span(target: Target, status: StoredStatus, now: float) -> spans.VerdictSpan:
    """It begins when the verdict is recorded, since that is when it took effect."""
    verdict, fresh_for = status.verdict, TargetView(target, status, DaySpend(), now).fresh_for
    is_verified = _probes_match(verdict)
    evidence_at = verdict.judged_at if is_verified else verdict.answered_at
    stale_at = evidence_at + fresh_for if evidence_at else now
    checked = verdict.checked if is_verified and verdict.traffic is TrafficState.VERIFIED else None
    return spans.VerdictSpan(now, stale_at, is_verified, checked.until if checked else 0.0)


def _probes_match(verdict: Verdict) -> bool:
    """A match, with no alert about the model and nothing against the traffic."""
    has_alert = any(
        DETECTORS[each.kind].topic is Topic.MODEL or each.severity is Severity.PAGE for each in verdict.alerts
    )
    diverges = verdict.traffic is TrafficState.DIVERGES
    return verdict.identity is IdentityState.MATCH and not has_alert and not diverges


def _charges(entry: Entry, step: Step) -> Iterator[tuple[Kind, Totals]]:
    for probe in probes_of(entry):
        if any(probe.billed_tokens):
            yield Kind.PROBES, Totals(1, *probe.bill)

    for each in step.disputed.values():
        yield Kind.PADDING, Totals(input_tokens=each.input_tokens, output_tokens=each.output_tokens)
        lost = each.uncached_tokens + each.rewritten_tokens
        yield Kind.LOST_CACHE, Totals(input_tokens=lost, cache_write_tokens=each.rewritten_tokens)
