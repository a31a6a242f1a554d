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
from servedby.detectors.alert import Severity
from servedby.detectors.base import Topic
from servedby.detectors.verdict import TrafficState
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
    """Exit 0 on a fresh match, 3 on a fresh mismatch, and 4 when the proxy can't tell or does not answer.

    If traffic diverges, exit 3 for a page and 4 for a ticket, even though the probes match.
    """
    limit = parsed("--max-age", Duration.parse, max_age) if max_age else None
    try:
        result, reason = judge(AdminClient(admin, config).target(target), limit)
    except Unavailable as error:
        result, reason = Gate.CANNOT_TELL, str(error)

    out.print(printable(f"{result.name.lower().replace('_', ' ')}: {reason}"), soft_wrap=True)
    raise typer.Exit(result)


def judge(target: TargetDocument, limit: Duration | None) -> tuple[Gate, str]:
    verdict, age = target.verdict, target.age_seconds
    reason = " ".join([target.summary, *(alert.summary for alert in target.alerts if alert.topic is None)])

    diverges = verdict.traffic is TrafficState.DIVERGES
    if diverges and any(
        each.topic is Topic.TRAFFIC and each.severity is Severity.PAGE for each in target.alerts
    ):
        return Gate.MISMATCH, reason
    if age is None:
        return Gate.CANNOT_TELL, reason
    if not (target.fresh if limit is None else age <= limit):
        return Gate.CANNOT_TELL, f"the verdict is {Duration(age)} old"

    if verdict.identity is IdentityState.MISMATCH:
        return Gate.MISMATCH, reason
    return (
        Gate.MATCH if verdict.identity is IdentityState.MATCH and not diverges else Gate.CANNOT_TELL,
        reason,
    )
