"""``servedby status``"""

import textwrap
from typing import Annotated

import typer

from servedby.admin.documents import StatusDocument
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
    targets = [client.target(target)] if target else client.targets()
    if as_json:
        print_json({"proxy": proxy, "targets": targets})
        return

    for fault in proxy.faults:
        print_result(f"PROXY: {fault.summary}\n  - {fault.advice}\n", "yellow")
    for each in targets:
        print_target(each)
    if not targets:
        out.print("No targets: traffic is forwarded, and nothing is audited.")

    notes = [
        f"Apps call {upstream} with another key than the probes', and a relay may route by key."
        for upstream in proxy.upstreams_with_other_keys
    ]
    notes += [
        f"{each.model} carries traffic and is not audited. To audit it, add under `targets:`\n"
        + textwrap.indent(each.configuration.rstrip(), "  ")
        for each in proxy.unaudited
    ]
    for note in notes:
        print_result(f"\n{note}", "yellow")
