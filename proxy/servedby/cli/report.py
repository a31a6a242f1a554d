"""``servedby report``"""

import sys
from collections.abc import Sequence
from typing import Annotated
from urllib.parse import urlencode

import typer
from rich.cells import cell_len, set_cell_size

from servedby.cli.shared.admin_client import AdminClient
from servedby.cli.shared.options import TIME_HELP, AdminOption, JsonOption, ProxyConfigOption, time_parameter
from servedby.cli.shared.terminal import print_json, print_result
from servedby.errors import UserError
from servedby.incidents import sentences as tell
from servedby.report import sentences as say
from servedby.report.documents import (
    EarlierEndpoint,
    Offer,
    PeriodReport,
    Statement,
    StatementLine,
    TargetReport,
)
from servedby.report.spreadsheet import as_csv
from servedby.web.markup import exactly, moment, money

MOST_DAYS_LISTED = 100  # Lines of the statement, unless one target was asked for.

app = typer.Typer()


@app.command()
def report(
    target: Annotated[str | None, typer.Argument(metavar="TARGET", help="Show this target alone.")] = None,
    since: Annotated[str, typer.Option(metavar="TIME", help=TIME_HELP)] = "30d",
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
    as_json: JsonOption = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print the statement alone, as CSV.")] = False,
) -> None:
    """Show each target's shares of time and its incidents, and a statement of tokens and their cost."""
    if as_json and csv:
        raise UserError("give either --json or --csv")
    query = {"since": time_parameter("--since", since)} | ({} if target is None else {"target": target})
    found = AdminClient(admin, config).call("GET", f"/report?{urlencode(query)}", PeriodReport)

    if as_json:
        print_json(found)
    elif csv and found.statement:
        sys.stdout.write(as_csv(found.statement, found.currency))
    else:
        print_result(say.period(found))
        _print_targets(found)
        if found.statement and found.statement.days:
            _print_statement(found.statement, found.currency, is_of_one=target is not None)


def _print_targets(found: PeriodReport) -> None:
    if not found.targets:
        print_result("No targets: nothing was audited in this period.")
        return

    rows = []
    for each in found.targets:
        rows.append([each.name, *_shares(each), str(each.own_incidents)])
        rows += [[f"  {remark}"]] if (remark := say.remark(each, found)) else []
        rows += [[f"  {say.earlier(old)}", *_shares(old), str(old.incidents)] for old in each.earlier[::-1]]
    _print_table(["Target", *say.TIME_COLUMNS, "incidents"], rows)
    if any(say.time_shares(each)["probes only"] for each in found.targets):
        print_result(f"Probes only: {say.TIME_COLUMNS['probes only']}", "dim")

    for model in found.models:
        offers = {_label(each, model.model): each for each in model.offers}
        rows = [[label, *_shares(each), str(each.incidents)] for label, each in offers.items()]
        _print_table([f"{model.model}, by upstream", *say.TIME_COLUMNS, "incidents"], rows)
        if any(each.service.requests for each in model.offers):
            rows = [[label, *say.service(each.service, found.currency)] for label, each in offers.items()]
            _print_table([f"{model.model}, as served", *say.SERVICE_COLUMNS], rows)

    troubled = [each for each in found.targets if each.incidents]
    for each in troubled:
        _print_incidents(each, found.currency)
    if troubled:
        print_result("\nFor an incident's evidence, run `servedby evidence TARGET --incident NUMBER`.")


def _label(offer: Offer, model: str) -> str:
    is_named = offer.target != f"{offer.upstream}/{model}"
    return f"{offer.upstream} ({offer.target})" if is_named else offer.upstream


def _shares(row: TargetReport | EarlierEndpoint | Offer) -> list[str]:
    return [say.share(each) for each in say.time_shares(row).values()]


def _print_incidents(target: TargetReport, currency: str | None) -> None:
    print_result(f"\n{target.name}", "bold")
    if hours := say.hours(target):
        print_result(f"  {hours}")

    for incident in target.incidents:
        colour = "yellow" if incident.ended_at else "red"
        print_result(f"  Incident {incident.id}{tell.state(incident)}: {tell.served(incident)}", colour)
        for label, text in tell.facts(incident, currency).items():
            print_result(f"    {label:9} {text}")


def _print_statement(statement: Statement, currency: str | None, *, is_of_one: bool) -> None:
    first_day, *later_days = sorted({line.day for line in statement.days})
    has_days = later_days and (is_of_one or len(statement.days) <= MOST_DAYS_LISTED)
    lines = statement.by_product() if has_days else [(total, []) for total in statement.totals]
    lines += [(total, []) for total in statement.upstreams]

    def label(line: StatementLine) -> str:
        return f"  {line.day}" if line.day else f"{line.model or 'All models'} at {line.upstream}"

    rows, disputed = [], []
    for total, days in lines:
        for line in (total, *days):
            tokens = (exactly(item.tokens) for item in say.items(line))
            rows.append([label(line), exactly(line.requests), *tokens, say.line_cost(line, currency)])
            if line is total and line.cost:
                rows.append(["  their cost", "", *(money(item.cost or 0) for item in say.items(line)), ""])
            if line.is_disputed:
                disputed.append([label(line), *say.disputes(line, currency)])

    title = f"Tokens since {moment(statement.since, '%Y-%m-%d')}" if later_days else f"Tokens on {first_day}"
    _print_table([title, "requests", *say.ITEM_COLUMNS, "cost"], rows)
    print_result(f"{say.STATEMENT_NOTE} For each day in full, add --csv.", "dim")
    if disputed:
        _print_table(["Disputed", *say.DISPUTE_COLUMNS], disputed)
        print_result(say.DISPUTE_NOTE, "dim")


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A row of one cell is a remark. Rich's own table would cut a name short to fit a pipe's 80 columns."""
    columns = zip(headings, *(row for row in rows if len(row) > 1), strict=True)
    first, *widths = (max(map(cell_len, column)) for column in columns)

    def line(cells: Sequence[str]) -> str:
        figures = (f"{cell:>{width + 2}}" for cell, width in zip(cells[1:], widths, strict=True))
        return (set_cell_size(cells[0], first) + "".join(figures)).rstrip()

    print_result(f"\n{line(headings)}", "bold")
    for row in rows:
        if len(row) > 1:
            print_result(line(row))
        else:
            print_result(row[0], "dim")
