"""``servedby evidence``"""

import hashlib
import os
import shlex
import time
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import typer

from servedby.audit.journal import METHODS
from servedby.cli.shared.admin_client import AdminClient, target_path
from servedby.cli.shared.options import TIME_HELP, AdminOption, ProxyConfigOption, time_parameter
from servedby.cli.shared.terminal import err, print_result, printable
from servedby.errors import UserError
from servedby.evidence.archive import Archive, Manifest, file_name
from servedby.evidence.contents import SUMMARY, ArchiveSummary, earlier_evidence
from servedby.evidence.replay import Replay
from servedby.evidence.report import CANNOT_SHOW
from servedby.evidence.verify import Verification, verify
from servedby.files import MIB, write_atomically
from servedby.web.markup import counted, moment

EXPORT_SECONDS = 600
LONGEST_LINE = 600
MOST_LISTED = 10
NOT_RECOMPUTED = 4  # As `gate` says that it can't tell.

app = typer.Typer()


@app.command()
def evidence(
    target: Annotated[str, typer.Argument(metavar="TARGET|verify", help="A target's name, or `verify`.")],
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="The archive to verify.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help=TIME_HELP, show_default="7d before the end")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The period's end.", show_default="now")
    ] = None,
    incident: Annotated[
        str | None, typer.Option(metavar="NUMBER", help="As `report` numbers them, or `latest`.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Or a folder.", show_default="evidence-TARGET-TIME.zip"
        ),
    ] = None,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
) -> None:
    """Export a target's evidence from a running proxy, or check an archive offline with `verify FILE`.

    `verify` exits 0 if every verdict recomputes, 1 if not, and 4 if a detector had failed or has changed.
    """
    times = {"since": since, "until": until}
    query = {key: time_parameter(f"--{key}", text) for key, text in times.items() if text is not None}
    query |= {} if incident is None else {"incident": incident}

    # The options tell a target named `verify` from the word.
    if target == "verify" and not query and output is None:
        if file is None:
            raise UserError("verify: give the archive, as in `servedby evidence verify FILE`")
        _verify(file)
    elif file is None:
        _export(AdminClient(admin, config), target, urlencode(query), output or "./")
    else:
        raise UserError("give either `TARGET [--since TIME] [--output FILE]` or `verify FILE`")


def _export(client: AdminClient, target: str, query: str, output: str) -> None:
    path = Path(output)
    if output.endswith("/") or os.path.isdir(path):  # noqa: PTH112 (Path.is_dir can raise)
        path /= file_name(target, time.time())

    with err.status("Exporting"):
        data = client.fetch("GET", target_path(target, f"/evidence?{query}"), timeout=EXPORT_SECONDS)
    if not data.startswith(b"PK"):
        raise UserError(f"{client.url} sent no archive; is it the proxy's admin port?")
    write_atomically(path, data)

    print_result(f"Wrote {path} ({len(data) / MIB:.1f} MiB). Start with the report.html in it.")
    summary = Archive(data).decode(SUMMARY, ArchiveSummary)
    _say_subject(summary)
    if summary.follows_restart:
        print_result(
            f"It begins where the target was reconfigured. {earlier_evidence(summary.since)}", "yellow"
        )
    print_result(f"SHA-256 {hashlib.sha256(data).hexdigest()}")
    print_result(f"Anyone can check it with: servedby evidence verify {shlex.quote(str(path))}")


def _verify(path: Path) -> None:
    with err.status("Checking the digests") as status:
        try:
            result = verify(
                path, lambda done, total: status.update(f"Recomputing verdicts: {done / total:.0%}")
            )
        except UserError as error:
            raise UserError(_one_line(str(error))) from error

    _say_subject(result.summary)
    print_result("")
    if result.replay is None:
        _explain_other_method(result)
        raise typer.Exit(NOT_RECOMPUTED)
    if result.replay.skipped or result.replay.changed or result.replay.failed:
        _explain_gaps(result.replay, result.manifest)
        _describe(result.replay)
        raise typer.Exit(NOT_RECOMPUTED)

    print_result(
        f"Verified: all {len(result.manifest.sha256):,} digests match, and every verdict recomputes.", "green"
    )
    _describe(result.replay)
    print_result("\nThis does not prove:")
    for limit in (
        *CANNOT_SHOW,
        "The report, its incidents, the token totals and the lists in requests/, beyond their digests.",
    ):
        print_result(f"- {limit}")


def _say_subject(summary: ArchiveSummary) -> None:
    subject = summary.subject
    print_result(
        _one_line(f"{subject.target}: {subject.model} at {subject.host or 'an unrecorded host'}"), "bold"
    )
    print_result(f"From {moment(summary.since)} to {moment(summary.until)} UTC.")


def _explain_other_method(result: Verification) -> None:
    manifest = result.manifest
    print_result(f"All {len(manifest.sha256):,} digests match, but no verdict was recomputed.", "yellow")
    print_result(
        f"The verdicts were made by another method ({manifest.methods}) than this release's ({METHODS}). "
        f"To recompute them, verify with servedby {_one_line(manifest.servedby)}. "
        "Digests alone do not show an edit whose author also rewrote the manifest."
    )


def _explain_gaps(replay: Replay, manifest: Manifest) -> None:
    is_older = replay.changed or replay.skipped
    gap = "some verdicts are from before an upgrade" if is_older else "a detector had failed in the proxy"
    print_result(f"All {len(manifest.sha256):,} digests match, but {gap}.", "yellow")
    if same := sorted(replay.recomputed - replay.changed.keys() - replay.failed.keys()):
        print_result(f"These detectors recompute, and agree: {', '.join(same)}.")
    for kind, count in sorted(replay.failed.items()):
        records = counted(count, "journal record")
        print_result(f"{kind} had failed on {records}, so it has no result there. Its other results agree.")
    if replay.changed:
        records = counted(max(replay.changed.values()), "journal record")
        kinds = _one_line(", ".join(sorted(replay.changed)))
        print_result(f"These have changed since, and were not recomputed for {records}: {kinds}.")
    if replay.skipped:
        print_result(f"No detector could be recomputed for {counted(replay.skipped, 'journal record')}.")
    if manifest.methods != METHODS:
        print_result(f"To recompute the others, verify with servedby {_one_line(manifest.servedby)}.")


def _describe(replay: Replay) -> None:
    verdict = replay.last.verdict
    print_result(
        f"Replayed {counted(replay.entries, 'journal record')} with {counted(len(replay.banks), 'bank')}."
    )
    print_result(
        f"The last verdict, of {moment(replay.last.at)} UTC: identity {verdict.identity}, "
        f"traffic {verdict.traffic}, drift {verdict.drift}, "
        f"attribution {verdict.attribution or 'not confirmed'}, "
        f"expected {verdict.expected or 'none'}."
    )
    if replay.trusted_states:
        positions = ", ".join(map(str, replay.trusted_states[:MOST_LISTED]))
        positions += " and more" * (len(replay.trusted_states) > MOST_LISTED)
        print_result(
            f"The state at position {positions} is taken on trust: what came before was not replayed."
        )


def _one_line(text: str) -> str:
    """An archive is someone else's file, and its text must not pass for lines of ours."""
    return printable(" ".join(text[:LONGEST_LINE].split()))
