"""``servedby status``"""

import textwrap
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer

from servedby.admin.documents import Condition, StatusDocument, TargetSummary
from servedby.cli.shared.admin_client import AdminClient
from servedby.cli.shared.options import AdminOption, JsonOption, ProxyConfigOption
from servedby.cli.shared.target_view import print_target
from servedby.cli.shared.terminal import out, print_json, print_result

app = typer.Typer()


@app.command()
def status(
    target: Annotated[str | None, typer.Argument(metavar="TARGET", help="Show this target alone.")] = None,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a running proxy knows about its targets."""
    client = AdminClient(admin, config)
    proxy = client.call("GET", "/status", StatusDocument)
    if as_json:
        documents = [client.target(target, msgspec.Raw)] if target else client.targets(msgspec.Raw)
        print_json({"proxy": proxy, "targets": documents})
        return

    targets = [client.target(target, TargetSummary)] if target else client.targets(TargetSummary)
    for fault in proxy.faults:
        print_result(f"PROXY: {fault.summary}\n  - {fault.advice}\n", "yellow")
    for each in targets:
        print_target(each, with_proof=len(targets) == 1)
    if not targets:
        out.print("No targets: traffic is forwarded, and nothing is audited.")
    if target:  # Other models' settings would push this one's advice off the screen.
        proxy = msgspec.structs.replace(proxy, unaudited=[])
    for note in _notes(proxy, targets):
        print_result(f"\n{note}", "yellow")


def _notes(proxy: StatusDocument, targets: list[TargetSummary]) -> Iterator[str]:
    if upstreams := ", ".join(proxy.upstreams_with_other_keys):
        yield f"Apps call {upstreams} with another key than the probes', and a relay may route by key."
    for each in proxy.unaudited:
        lines = textwrap.indent(each.configuration.rstrip(), "  ")
        yield f"{each.model} carries traffic and is not audited. To audit it, add under `targets:`\n{lines}"

    # Last, because the end of a long listing is what stays on the screen.
    urgent = [f"{each.name} (page)" for each in targets if each.condition is Condition.PAGE]
    urgent += [each.name for each in targets if each.condition is Condition.TICKET]
    if urgent and len(targets) > 1:
        yield f"Needing attention ({len(urgent):,} of {len(targets):,}): {', '.join(urgent)}"
