"""``servedby gate``"""

from enum import IntEnum
from typing import Annotated

import typer

from servedby.admin.documents import TargetDocument
from servedby.cli.shared.admin_client import AdminClient
from servedby.cli.shared.calling import Unavailable
from servedby.cli.shared.options import TIME_HELP, AdminOption, ProxyConfigOption, TargetArgument, parsed
from servedby.cli.shared.terminal import print_result
from servedby.config.values import Duration
from servedby.detectors.alert import Severity
from servedby.detectors.base import Topic
from servedby.detectors.verdict import TrafficState
from servedby.fingerprint.identity import IdentityState
from servedby.record.documents import PeriodReport
from servedby.record.sentences import period_finding
from servedby.web.markup import moment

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
    since: Annotated[str | None, typer.Option(metavar="TIME", help=TIME_HELP)] = None,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
) -> None:
    """Exit 0 on a fresh match, 3 on a fresh mismatch, and 4 when the proxy can't tell or does not answer.

    If traffic diverges, exit 3 for a page and 4 for a ticket, even though the probes match.
    With --since, exit 0 only if all the time since then was verified, and 3 if an incident falls in it.
    """
    limit = parsed("--max-age", Duration.parse, max_age) if max_age else None
    try:
        client = AdminClient(admin, config)
        result, reason = judge(client.target(target), limit)
        if since is not None:
            result, reason = _judge_period(client.report(target, since), result, reason)
    except Unavailable as error:
        result, reason = Gate.CANNOT_TELL, str(error)

    print_result(f"{result.name.lower().replace('_', ' ')}: {reason}")
    raise typer.Exit(result)


def _judge_period(report: PeriodReport, now: Gate, reason: str) -> tuple[Gate, str]:
    """The worse of the period's result and the present one."""
    has_incident, finding = period_finding(report)
    if has_incident:
        return Gate.MISMATCH, finding
    if now is not Gate.MATCH:
        return now, reason
    return (
        (Gate.CANNOT_TELL, finding)
        if finding
        else (now, f"verified since {moment(report.since)} UTC. {reason}")
    )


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
