"""``servedby accept``"""

from typing import Annotated

import typer

from servedby.admin.documents import AcceptRequest, TargetDocument
from servedby.cli.shared.admin_client import AdminClient, target_path
from servedby.cli.shared.options import AdminOption, ProxyConfigOption, TargetArgument
from servedby.cli.shared.target_view import print_target
from servedby.cli.shared.terminal import out
from servedby.errors import UserError

app = typer.Typer()


@app.command()
def accept(
    target: TargetArgument,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why the change was legitimate. It is recorded.")
    ],
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
) -> None:
    """Clear a target's alerts for the model that serves it now, and start a new baseline."""
    if not reason.strip():
        raise UserError("--reason: say why the change was legitimate")

    client = AdminClient(admin, config)
    state = client.call("POST", target_path(target, "/accept"), TargetDocument, AcceptRequest(reason))
    out.print("Accepted. A new baseline starts with the next round.\n")
    print_target(state)
