"""``servedby gate``"""

from enum import IntEnum
from typing import Annotated

import typer

from servedby.admin.documents import TargetDocument
from servedby.cli.calling import Unavailable
from servedby.cli.client import AdminClient
from servedby.cli.options import AdminOption, ProxyConfigOption, TargetArgument, parsed
from servedby.cli.terminal import out, printable
from servedby.config.values import Duration
from servedby.fingerprint.identity import IdentityState

app = typer.Typer()


class Gate(IntEnum):
    """1 and 2 are taken: they mean bad input and a wrong flag, as for every command."""

    MATCH = 0
    MISMATCH = 3
    CANNOT_TELL = 4


@app.command()
def gate(
    target: TargetArgument,
    max_age: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Such as 2h.", show_default="three intervals")
    ] = None,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
) -> None:
    """Exit 0 on a fresh match, 3 on a fresh mismatch, and 4 when the proxy can't tell or does not answer."""
    limit = parsed("--max-age", Duration.parse, max_age) if max_age else None
    try:
        result, reason = _judge(AdminClient(admin, config).target(target), limit)
    except Unavailable as error:
        result, reason = Gate.CANNOT_TELL, str(error)

    out.print(printable(f"{result.name.lower().replace('_', ' ')}: {reason}"), soft_wrap=True)
    raise typer.Exit(result)


def _judge(target: TargetDocument, limit: Duration | None) -> tuple[Gate, str]:
    if target.age_seconds is None:
        return Gate.CANNOT_TELL, target.summary
    if not (target.fresh if limit is None else target.age_seconds <= limit):
        return Gate.CANNOT_TELL, f"the verdict is {Duration(target.age_seconds)} old"

    results = {IdentityState.MATCH: Gate.MATCH, IdentityState.MISMATCH: Gate.MISMATCH}
    return results.get(target.verdict.identity, Gate.CANNOT_TELL), target.summary
