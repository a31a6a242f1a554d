"""``servedby probe``"""

import time

import typer

from servedby.admin.documents import Page, RoundRequested, StatusDocument
from servedby.admin.target_document import TargetDocument
from servedby.alerts.kinds import ProxyKind
from servedby.audit.journal import Entry, probes_of
from servedby.audit.schedule import Trigger
from servedby.cli.shared.admin_client import AdminClient, target_path
from servedby.cli.shared.options import AdminOption, JsonOption, ProxyConfigOption, TargetArgument
from servedby.cli.shared.ranking import percent
from servedby.cli.shared.target_view import print_target
from servedby.cli.shared.terminal import err, print_json, print_result, printable
from servedby.errors import UserError

POLL_SECONDS = 0.5
ROUNDS_SEARCHED = 50
MODELS_SHOWN = 3

app = typer.Typer()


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
    latest = client.call("GET", target_path(target, f"/rounds?limit={ROUNDS_SEARCHED}"), Page[Entry]).items
    asked = (each for each in latest if getattr(each.cause, "trigger", None) is Trigger.OPERATOR)
    if (entry := next(asked, None)) is None or entry.position < request.position:
        raise UserError(f"no round was sent: {state.last_failure or 'the budget did not allow it'}")

    probes = probes_of(entry)
    if as_json:
        print_json({"round": entry, "target": state})
    else:
        for number, each in enumerate(probes, start=1):
            print_result(f"probe {number}: {each.outcome} {each.detail}".rstrip())
        if (analysis := entry.analysis) and analysis.results:
            nearest = analysis.results[:MODELS_SHOWN]
            leaders = ", ".join(f"{each.model} {percent(each.probability)}" for each in nearest)
            print_result(f"the latest answers: {analysis.decision}; nearest: {leaders}\n")
        print_target(state)

    if not any(each.accepted for each in probes):
        raise typer.Exit(1)


def _wait_for_round(client: AdminClient, target: str) -> TargetDocument:
    while (state := client.target(target, TargetDocument)).round_requested:
        for fault in client.call("GET", "/status", StatusDocument).faults:
            if fault.kind in (ProxyKind.DATABASE_DOWN, ProxyKind.DATABASE_CORRUPT):
                raise UserError(f"the round can't end until the database is back. {printable(fault.summary)}")
        time.sleep(POLL_SECONDS)
    return state
