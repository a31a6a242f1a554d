"""``servedby block``"""

import typer

from servedby.cli.shared.admin_client import target_path
from servedby.cli.shared.guard_order import EndOption, ForOption, send_order
from servedby.cli.shared.options import AdminOption, ProxyConfigOption, TargetArgument

app = typer.Typer()


@app.command()
def block(
    target: TargetArgument,
    duration: ForOption = None,
    end: EndOption = False,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
) -> None:
    """Refuse a target's requests for a while, or send them to its spare, whatever the verdict."""
    send_order(target_path(target, "/block"), duration, end, admin, config)
