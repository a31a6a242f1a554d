"""Writes an archive from the database a segment at a time, so that a long period needs no more memory."""

from typing import IO
from urllib.parse import urlsplit

import msgspec
from sqlalchemy import Connection

from servedby import __version__
from servedby.audit.journal import METHODS, decode_entry
from servedby.audit.status import TargetView
from servedby.bank.bank import Bank
from servedby.config.schema import Config
from servedby.config.values import Duration
from servedby.errors import UserError
from servedby.evidence import contents
from servedby.evidence.archive import ArchiveWriter, new_zip, readable
from servedby.evidence.contents import Subject, Summary
from servedby.evidence.report import Findings, write_report
from servedby.store import journal, traffic


def export(
    connection: Connection,
    file: IO[bytes],
    config: Config,
    view: TargetView,
    bank: Bank | None,
    period: float,
) -> None:
    # Caught here, or a full disk would be taken for a fault of the database.
    try:
        with new_zip(file) as zip_file:
            _fill(ArchiveWriter(zip_file), connection, config, view, bank, period)
        file.flush()
    except OSError as error:
        raise UserError(f"cannot write the archive in {config.data_dir}: {error.strerror}") from error


def _fill(
    archive: ArchiveWriter,
    connection: Connection,
    config: Config,
    view: TargetView,
    bank: Bank | None,
    period: float,
) -> None:
    target, since = view.target, max(view.now - period, 0.0)
    findings = Findings(since)
    banks: set[str] = set()

    for state, documents in journal.segments(connection, target.name, since):
        entries = [decode_entry(text) for text in documents]
        findings.add(entries)
        banks.update(entry.bank for entry in entries if entry.bank)

        # The journal's own text goes in as it was stored, whichever release stored it.
        segment = {"state": msgspec.Raw(state), "entries": [msgspec.Raw(text) for text in documents]}
        archive.add(contents.journal_name(entries[0].position), msgspec.json.encode(segment))
        archive.add(contents.probes_name(entries[0].position), readable(contents.exchanges(entries)))

    if findings.last_round is None:
        raise UserError(f"{target.name} has no round in the last {Duration(period)}; choose a longer period")

    for digest in sorted(banks):
        snapshot = journal.read_bank(connection, digest)
        if snapshot is None:
            raise UserError(f"the database lacks bank {digest[:12]}, on which this period's verdicts rest")
        archive.add(contents.bank_name(digest), snapshot)

    model = findings.last_round.settings.model
    host = urlsplit(config.upstreams[target.upstream].url).netloc
    summary = Summary(
        subject=Subject(target.name, model, target.upstream, host, float(target.interval), target.reference),
        since=since,
        until=max(view.now, findings.latest[-1].at),
        rounds=findings.rounds,
        probes=dict(findings.outcomes),
        probe_input_tokens=findings.input_tokens,
        probe_output_tokens=findings.output_tokens,
        traffic=traffic.total_since(connection, target.upstream, model, since),
    )
    archive.add(contents.SUMMARY, readable(summary))
    archive.add(
        contents.REPORT, write_report(connection, view, bank, summary, findings, sorted(banks)).encode()
    )
    archive.seal(__version__, METHODS)
