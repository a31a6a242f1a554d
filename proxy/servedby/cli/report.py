"""``servedby report``"""

from typing import Annotated

import typer
from msgspec.structs import asdict

from servedby.cli.shared.admin_client import AdminClient
from servedby.cli.shared.options import TIME_HELP, AdminOption, JsonOption, ProxyConfigOption
from servedby.cli.shared.terminal import print_json, print_result
from servedby.record import sentences
from servedby.record.documents import TargetReport, TimeSplit
from servedby.web.markup import moment

app = typer.Typer()


@app.command()
def report(
    target: Annotated[str | None, typer.Argument(metavar="[TARGET]", help="Show this target alone.")] = None,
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

    print_result(f"From {moment(found.since)} to {moment(found.until)}. All times are UTC.")
    if not found.targets:
        print_result("No targets: nothing was audited in this period.")
    for each in found.targets:
        _print_target(each, found.since)

    for model in found.models:
        print_result(f"\n{model.model}, by upstream", "bold")
        labels = [f"{offer.upstream} ({offer.target})" for offer in model.offers]
        for label, offer in zip(labels, model.offers, strict=True):
            figures = f"{_shares(offer.shares, width=6)}  {sentences.incident_count(offer.incidents)}"
            print_result(f"  {label:{max(map(len, labels))}}  {figures}")

    if any(each.incidents for each in found.targets):
        print_result("\nFor an incident's evidence, run `servedby evidence TARGET --incident NUMBER`.")


def _print_target(target: TargetReport, since: float) -> None:
    print_result(f"\n{target.name}: {target.model} at {target.upstream}", "bold")
    if target.has_data:
        print_result(f"  {_shares(target.shares)}  {sentences.incident_count(len(target.incidents))}")
    for note in filter(None, (sentences.remark(target, since), sentences.hours(target))):
        print_result(f"  {note}")

    for incident in target.incidents:
        print_result(
            f"  Incident {incident.id}: {sentences.served(incident)}",
            "yellow" if incident.ended_at else "red",
        )
        for label, text in (
            {"Endpoint": incident.endpoint or "Not recorded."} | sentences.facts(incident)
        ).items():
            print_result(f"    {label:9}{text}")


def _shares(shares: TimeSplit, width: int = 1) -> str:
    return "  ".join(f"{state} {sentences.share(share):{width}}" for state, share in asdict(shares).items())
