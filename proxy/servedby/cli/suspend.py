"""``servedby suspend``"""

import typer

from servedby.cli.shared.admin_client import target_path
from servedby.cli.shared.guard_order import EndOption, ForOption, send_order
from servedby.cli.shared.options import AdminOption, ProxyConfigOption, TargetArgument

app = typer.Typer()


@app.command()
def suspend(
    target: TargetArgument,
    duration: ForOption = None,
    end: EndOption = False,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
) -> None:
    """Let a target's traffic pass unguarded for a while. Probes and alerts go on."""
    send_order(target_path(target, "/suspension"), duration, end, admin, config)
