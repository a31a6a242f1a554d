"""``servedby suspend``"""

from typing import Annotated

import typer

from servedby.admin.documents import SuspendRequest, TargetDocument
from servedby.cli.client import AdminClient, target_path
from servedby.cli.options import AdminOption, ProxyConfigOption, TargetArgument, parsed
from servedby.cli.target_view import print_target
from servedby.config.values import Duration
from servedby.errors import UserError

app = typer.Typer()


@app.command()
def suspend(
    target: TargetArgument,
    duration: Annotated[str | None, typer.Option("--for", metavar="DURATION", help="Such as 30m.")] = None,
    end: Annotated[bool, typer.Option("--end", help="End a suspension early.")] = False,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
) -> None:
    """Let a target's traffic pass unguarded for a while. Probes and alarms go on."""
    if (duration is None) != end:
        raise UserError("give either --for DURATION or --end")

    if duration is not None:
        parsed("--for", Duration.parse, duration)

    method, body = ("DELETE", None) if duration is None else ("POST", SuspendRequest(duration))
    client = AdminClient(admin, config)
    print_target(client.call(method, target_path(target, "/suspension"), TargetDocument, body))
