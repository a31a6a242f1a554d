"""Prints a target's state for a person."""

import time

from servedby.admin.documents import TargetDocument
from servedby.cli.terminal import out, printable
from servedby.config.values import Duration
from servedby.detectors.alert import Severity


def print_target(target: TargetDocument) -> None:
    verdict = target.verdict
    out.print(printable(target.name), style="bold")
    _line(target.summary)

    age = (
        "none yet"
        if target.last_round_at is None
        else f"{Duration(abs(time.time() - target.last_round_at))} ago"
    )
    attribution = verdict.attribution or "not confirmed"
    _line(f"identity {verdict.identity}, drift {verdict.drift}, attribution {attribution}", "dim")
    left = [
        f"{each.left:,.{2 if each.unit == 'cost' else 0}f} {each.unit}"
        for each in target.budget
        if each.limit
    ]
    _line(f"last round {age}; budget left: {', '.join(left) or 'no cap'}", "dim")

    for alarm in verdict.alerts:
        _line(
            f"{alarm.severity.upper()}: {alarm.summary}",
            "red" if alarm.severity is Severity.PAGE else "yellow",
        )
    if target.problem_summary is not None:
        _line(f"TICKET: {target.problem_summary}", "yellow")
    if target.guard.acting:
        _line(f"The guard is acting: {target.guard.action}.", "red")
    if target.guard.blocked_until is not None:
        _line(f"Blocked by hand for another {Duration(target.guard.blocked_until - time.time())}.")
    if target.guard.suspended_until is not None:
        _line(f"The guard is suspended for another {Duration(target.guard.suspended_until - time.time())}.")


def _line(text: str, style: str | None = None) -> None:
    out.print(f"  {printable(text)}", style=style, soft_wrap=True)
