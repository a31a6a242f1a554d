"""What ``servedby suspend`` and ``servedby block`` share: an order to the guard that lasts for a while."""

from pathlib import Path
from typing import Annotated

import typer

from servedby.admin.documents import GuardOrder, TargetSummary
from servedby.cli.shared.admin_client import AdminClient
from servedby.cli.shared.options import parsed
from servedby.cli.shared.target_view import print_target
from servedby.config.values import Duration
from servedby.errors import UserError

ForOption = Annotated[str | None, typer.Option("--for", metavar="DURATION", help="Such as 30m.")]
EndOption = Annotated[bool, typer.Option("--end", help="End it early.")]


def send_order(path: str, duration: str | None, end: bool, admin: str | None, config: Path | None) -> None:
    if (duration is None) != end:
        raise UserError("give either --for DURATION or --end")

    if duration is not None:
        parsed("--for", Duration.parse, duration)

    method, body = ("DELETE", None) if duration is None else ("POST", GuardOrder(duration))
    print_target(AdminClient(admin, config).call(method, path, TargetSummary, body))
