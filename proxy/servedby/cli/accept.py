"""``servedby accept``"""

from typing import Annotated

import typer

from servedby.admin.documents import AcceptReply, AcceptRequest
from servedby.cli.shared.admin_client import AdminClient, target_path
from servedby.cli.shared.options import AdminOption, ProxyConfigOption, TargetArgument
from servedby.cli.shared.target_view import print_target
from servedby.cli.shared.terminal import print_result
from servedby.errors import UserError

app = typer.Typer()


@app.command()
def accept(
    target: TargetArgument,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why the change was legitimate. It is recorded.")
    ],
    kind: Annotated[
        str | None,
        typer.Option("--kind", metavar="KIND", help="One kind of alarm.", show_default="all that stand"),
    ] = None,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
) -> None:
    """Clear a target's alarms, or one kind of them. Accepting another model starts a new baseline."""
    if not reason.strip():
        raise UserError("--reason: say why the change was legitimate")

    acceptance = AcceptRequest(reason, kind)
    state = AdminClient(admin, config).call("POST", target_path(target, "/accept"), AcceptReply, acceptance)
    print_result(f"{state.outcome}\n")
    print_target(state)
