"""``servedby probe``"""

import time

import msgspec
import typer

from servedby.admin.documents import Page, RoundRequested, StatusDocument, TargetSummary
from servedby.cli.shared.admin_client import AdminClient, target_path
from servedby.cli.shared.options import AdminOption, JsonOption, ProxyConfigOption, TargetArgument
from servedby.cli.shared.target_view import print_target
from servedby.cli.shared.terminal import err, percent, print_json, print_result, printable
from servedby.errors import UserError
from servedby.files import decode_json
from servedby.fingerprint.scoring import Analysis
from servedby.probes.result import ProbeResult

POLL_SECONDS = 0.5
ROUNDS_SEARCHED = 50
MODELS_SHOWN = 3

app = typer.Typer()


class _Cause(msgspec.Struct):
    probes: tuple[ProbeResult, ...]
    trigger: str = ""


class _Entry(msgspec.Struct):
    """The part of a journal entry that is printed. The whole type would import all the detectors."""

    position: int
    cause: _Cause
    analysis: Analysis | None


@app.command()
def probe(
    target: TargetArgument,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Have a running proxy probe a target now, within its budget. Exits 1 if no answer was usable."""
    client = AdminClient(admin, config)
    request = client.call("POST", target_path(target, "/probe"), RoundRequested)
    with err.status("Probing"):
        state = _wait_for_round(client, target)

    # Rounds that confirm it may have followed already.
    path = target_path(target, f"/rounds?limit={ROUNDS_SEARCHED}")
    for document in client.call("GET", path, Page[msgspec.Raw]).items:
        entry = decode_json(bytes(document), _Entry, f"a round from {client.url}")
        if entry.cause.trigger == "operator" and entry.position >= request.position:
            break
    else:
        raise UserError(f"no round was sent: {state.last_failure or 'the budget did not allow it'}")

    if as_json:
        print_json({"round": document, "target": client.target(target, msgspec.Raw)})
    else:
        _print_round(entry)
        print_target(state)

    if not any(each.accepted for each in entry.cause.probes):
        raise typer.Exit(1)


def _wait_for_round(client: AdminClient, target: str) -> TargetSummary:
    while (state := client.target(target, TargetSummary)).round_requested:
        for fault in client.call("GET", "/status", StatusDocument).faults:
            if fault.kind.startswith("database_"):
                raise UserError(f"the round can't end until the database is back. {printable(fault.summary)}")
        time.sleep(POLL_SECONDS)
    return state


def _print_round(entry: _Entry) -> None:
    for number, each in enumerate(entry.cause.probes, start=1):
        print_result(f"probe {number}: {each.outcome} {each.detail}".rstrip())

    if (analysis := entry.analysis) and analysis.results:
        nearest = analysis.results[:MODELS_SHOWN]
        leaders = ", ".join(f"{each.model} {percent(each.probability)}" for each in nearest)
        print_result(f"the latest answers: {analysis.decision}; nearest: {leaders}\n")
