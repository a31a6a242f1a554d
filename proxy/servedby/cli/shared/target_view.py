"""Prints a target's state for a person."""

import time

from servedby.admin.documents import TargetDocument
from servedby.cli.shared.terminal import print_result
from servedby.config.values import Duration
from servedby.detectors.alert import Severity
from servedby.record.sentences import spell_news
from servedby.web.markup import amount


def print_target(target: TargetDocument, *, with_advice: bool = True) -> None:
    verdict, answered_at = target.verdict, target.last_round_at
    print_result(target.name, "bold")
    _line(target.summary)
    if spell := target.open_spell or target.recent_spell:
        _line(f"Incident {spell.incident} {spell_news(spell)}")
    if target.acceptance:
        _line(f"Accepted because: {target.acceptance.reason}")

    states = f"identity {verdict.identity}, traffic {verdict.traffic}, drift {verdict.drift}"
    _line(f"{states}, attribution {verdict.attribution or 'not confirmed'}", "dim")
    age = "none yet" if answered_at is None else f"{Duration(abs(time.time() - answered_at))} ago"
    left = [f"{amount(cap.left, cap.unit)} {cap.unit}" for cap in target.budget if cap.left is not None]
    _line(f"last answer {age}; budget left: {', '.join(left) or 'no cap'}", "dim")

    for alert in target.alerts:
        label = (alert.severity or "warning").upper()
        _line(f"{label}: {alert.summary}", "red" if alert.severity is Severity.PAGE else "yellow")
    for name, latest in (("follow-up", target.follow_up), ("context check", target.context_check)):
        if latest and latest.failure:
            _line(f"The latest {name} failed: {latest.failure}", "yellow")
    if target.guard.summary:
        _line(target.guard.summary, "red" if target.guard.acting else None)
    if target.difference:
        _line(f"This is another replica's verdict: the two differ in their {target.difference}.", "yellow")

    for step in target.advice if with_advice else ():
        _line(f"- {step.text}")
        if step.command:
            _line(f"    {step.command}", "dim")


def _line(text: str, style: str | None = None) -> None:
    print_result(f"  {text}", style)
