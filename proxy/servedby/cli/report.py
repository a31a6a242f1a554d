"""``servedby report``"""

from collections.abc import Iterable
from typing import Annotated

import typer
from msgspec.structs import astuple
from rich.cells import cell_len, set_cell_size

from servedby.cli.shared.admin_client import AdminClient
from servedby.cli.shared.options import TIME_HELP, AdminOption, JsonOption, ProxyConfigOption
from servedby.cli.shared.terminal import print_json, print_result
from servedby.record import sentences
from servedby.record.documents import PeriodReport, TargetReport, TimeSplit

COLUMN_WIDTH = 11

Row = tuple[str, TimeSplit, int, str]  # A label, its shares, its incidents and a remark.

app = typer.Typer()


@app.command()
def report(
    target: Annotated[str | None, typer.Argument(metavar="TARGET", help="Show this target alone.")] = None,
    since: Annotated[str, typer.Option(metavar="TIME", help=TIME_HELP)] = "30d",
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each target's incidents, and its shares of time verified, doubted, wrong and unwatched."""
    found = AdminClient(admin, config).report(target, since)
    if as_json:
        print_json(found)
        return

    print_result(sentences.period(found))
    if not found.targets:
        print_result("No targets: nothing was audited in this period.")
        return

    _print_shares("Target", [_target_row(each, found) for each in found.targets])
    for model in found.models:
        offers = [
            (f"{each.upstream} ({each.target})", each.shares, each.incidents, "") for each in model.offers
        ]
        _print_shares(f"{model.model}, by upstream", offers)

    troubled = [each for each in found.targets if each.incidents]
    for each in troubled:
        _print_incidents(each)
    if troubled:
        print_result("\nFor an incident's evidence, run `servedby evidence TARGET --incident NUMBER`.")


def _target_row(target: TargetReport, found: PeriodReport) -> Row:
    return target.name, target.shares, len(target.incidents), sentences.remark(target, found)


def _print_shares(title: str, rows: list[Row]) -> None:
    """Not a table of rich's, which would cut a name short to fit a pipe's 80 columns."""
    width = max(map(cell_len, [title, *(row[0] for row in rows)]))
    headings = (*TimeSplit.__struct_fields__, "incidents")

    def line(label: str, cells: Iterable[str]) -> str:
        return set_cell_size(label, width) + "".join(f"{cell:>{COLUMN_WIDTH}}" for cell in cells)

    print_result(f"\n{line(title, headings)}", "bold")
    for label, shares, incidents, remark in rows:
        print_result(line(label, [*map(sentences.share, astuple(shares)), str(incidents)]))
        if remark:
            print_result(f"  {remark}", "dim")


def _print_incidents(target: TargetReport) -> None:
    print_result(f"\n{target.name}: {target.model} at {target.upstream}", "bold")
    if hours := sentences.hours(target):
        print_result(f"  {hours}")

    for incident in target.incidents:
        colour = "yellow" if incident.ended_at else "red"
        print_result(f"  Incident {incident.id}: {sentences.served(incident)}", colour)
        facts = {"Endpoint": incident.endpoint or "Not recorded."} | sentences.facts(incident)
        for label, text in facts.items():
            print_result(f"    {label:9} {text}")
