"""Writes an archive from the database a segment at a time, so that a long period needs no more memory."""

from typing import IO

import msgspec
from sqlalchemy import Connection

from servedby import __version__
from servedby.audit.bookkeeping import earlier_upstream
from servedby.audit.journal import METHODS, Entry, decode_entry
from servedby.audit.status import TargetView
from servedby.bank.bank import Bank
from servedby.config.values import Duration
from servedby.errors import UserError
from servedby.evidence import contents
from servedby.evidence.archive import ArchiveWriter, new_zip, readable
from servedby.evidence.contents import ArchiveSubject, ArchiveSummary
from servedby.evidence.report import ReportFacts, write_report
from servedby.evidence.requests import has_traffic_alert, requests_csv
from servedby.incidents.documents import Incident
from servedby.incidents.incident import evidence_period, incidents_since
from servedby.report.statement import Books
from servedby.store import journal, traffic
from servedby.units import DAY
from servedby.web.markup import moment


class NoEvidence(UserError):
    """The period or the incident has none."""


class _Scope(msgspec.Struct, frozen=True):
    """The part of a period in which the target was one endpoint and one model."""

    since: float
    until: float
    positions: range
    restart: int | None  # The position at which the target became this endpoint, unless it is the first.
    was_cut: bool  # The period that was asked for begins earlier.
    upstream: str


def period_of(connection: Connection, view: TargetView, incident: str) -> tuple[float, float]:
    name = view.target.name
    found = incidents_since(connection, [view.target], 0, view.now)[name]
    if not found:
        raise NoEvidence(f"{name} has had no incident")

    chosen = ({str(each.id): each for each in found} | {"latest": found[-1]}).get(
        incident.lower().lstrip("#")
    )
    if chosen is None:
        raise NoEvidence(
            f"{name} has no incident {incident[:40]!r}; give a number up to {found[-1].id}, or `latest`"
        )

    # An incident that follow-ups found may lie between two rounds. The one before shows what the probes got.
    since, until = evidence_period(chosen.spells, view.now)
    return journal.round_before(connection, name, since), until


def export(
    connection: Connection,
    file: IO[bytes],
    view: TargetView,
    bank: Bank | None,
    currency: str | None,
    since: float,
    until: float,
) -> None:
    # Caught here, or a full disk would be taken for a fault of the database.
    try:
        with new_zip(file) as zip_file:
            _fill(
                ArchiveWriter(zip_file),
                connection,
                view,
                bank,
                currency,
                _scope(connection, view, since, until),
            )
        file.flush()
    except OSError as error:
        raise UserError(f"cannot write the archive in data_dir: {error.strerror}") from error


def _scope(connection: Connection, view: TargetView, since: float, until: float) -> _Scope:
    name, upstream = view.target.name, view.target.upstream
    restarts = journal.restarts(connection, name)
    start, started_at = max((each for each in restarts if each[1] < until), default=(None, 0.0))
    positions = journal.positions(connection, name, max(since, started_at), until)
    first, stop = max(positions.start, start or 0), positions.stop

    if later := [position for position, _ in restarts if start is None or position > start]:
        upstream, stop = earlier_upstream(connection, name, later[0]), min(stop, later[0])
    return _Scope(max(since, started_at), until, range(first, stop), start, started_at > since, upstream)


def _fill(
    archive: ArchiveWriter,
    connection: Connection,
    view: TargetView,
    bank: Bank | None,
    currency: str | None,
    scope: _Scope,
) -> None:
    target = view.target
    incidents = _incidents_in(connection, view, scope)
    facts = ReportFacts(scope.since, incidents)
    _add_journal(archive, connection, target.name, scope, facts)
    if facts.totals.last_round is None:
        raise NoEvidence(_why_empty(view, scope))

    for digest in sorted(facts.banks):
        snapshot = journal.read_bank(connection, digest)
        if snapshot is None:
            raise UserError(f"the database lacks bank {digest[:12]}, on which this period's verdicts rest")
        archive.add(contents.bank_name(digest), snapshot)

    totals, model = facts.totals, facts.totals.last_round.settings.model
    host, reference = (
        min(totals.endpoints, default=""),
        target.reference if scope.upstream == target.upstream else None,
    )
    summary = ArchiveSummary(
        subject=ArchiveSubject(target.name, model, scope.upstream, host, float(target.interval), reference),
        since=scope.since,
        until=scope.until,
        rounds=totals.rounds,
        probes=dict(totals.outcomes),
        probe_input_tokens=totals.input_tokens,
        probe_output_tokens=totals.output_tokens,
        traffic=traffic.total(connection, scope.upstream, model, scope.since, scope.until),
        follows_restart=scope.was_cut,
        incidents=incidents,
    )
    points = journal.timeline(connection, target.name, scope.since, last=scope.positions[-1])
    product = scope.upstream, model
    books = Books(connection, [target], {}, scope.since - scope.since % DAY, [product])
    disputed = books.disputed(product, scope.until)
    report = write_report(summary, facts, points, view.fresh_for, bank, currency, disputed)
    archive.add(contents.SUMMARY, readable(summary))
    archive.add(contents.REPORT, report.encode())
    archive.seal(__version__, METHODS)


def _incidents_in(connection: Connection, view: TargetView, scope: _Scope) -> list[Incident]:
    found = incidents_since(connection, [view.target], scope.since, view.now)[view.target.name]
    return [each for each in found if each.first_bad_at <= scope.until]


def _add_journal(
    archive: ArchiveWriter, connection: Connection, name: str, scope: _Scope, facts: ReportFacts
) -> None:
    unlisted: list[Entry] = []  # The last segment's entries, unless its requests are in the archive.
    for state, documents in journal.segments(connection, name, scope.positions):
        entries = [decode_entry(text) for text in documents]

        # A restart needs no earlier state, so nothing that another endpoint answered has to come along.
        if scope.restart is not None and (earlier := scope.restart - entries[0].position) >= 0:
            state, documents, entries = "{}", documents[earlier:], entries[earlier:]
        facts.add(entries)

        # The journal's own text goes in as it was stored, whichever release stored it.
        segment = {"state": msgspec.Raw(state), "entries": [msgspec.Raw(text) for text in documents]}
        archive.add(contents.journal_name(entries[0].position), msgspec.json.encode(segment))
        archive.add(contents.probes_name(entries[0].position), readable(contents.probe_copies(entries)))

        # An alarm also rests on the requests from just before it was raised.
        has_alert = has_traffic_alert(entries)
        if has_alert and (listed := requests_csv(unlisted + entries)):
            archive.add(contents.requests_name(entries[0].position), listed)
            facts.has_requests = True
        unlisted = [] if has_alert else entries


def _why_empty(view: TargetView, scope: _Scope) -> str:
    name = view.target.name
    if scope.was_cut:
        return f"{name} has no round since it was reconfigured. {contents.earlier_evidence(scope.since)}"
    if scope.until >= view.now:
        return (
            f"{name} has no round in the last {Duration(scope.until - scope.since)}; choose a longer period"
        )
    return (
        f"{name} has no round from {moment(scope.since)} to {moment(scope.until)} UTC; choose another period"
    )
