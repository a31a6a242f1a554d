"""Prints a target's state for a person."""

from collections.abc import Iterator

from servedby.admin.documents import TargetSummary
from servedby.cli.shared.terminal import print_result
from servedby.detectors.alert import Proof, Severity

_STYLES = {"plain": None, "warn": "yellow", "bad": "red"}


def print_target(target: TargetSummary, *, with_advice: bool = True, with_proof: bool = True) -> None:
    print_result(target.name, "bold")
    for text, style in _lines(target, with_advice, with_proof):
        print_result(f"  {text}", style)


def _lines(target: TargetSummary, with_advice: bool, with_proof: bool) -> Iterator[tuple[str, str | None]]:
    yield target.summary, None
    for remark in target.remarks:
        yield remark.text, _STYLES[remark.tone]
    for detail in (*target.details, *target.limits):
        yield detail, "dim"

    for alert in target.alerts:
        label = (alert.severity or "warning").upper()
        yield f"{label}: {alert.summary}", "red" if alert.severity is Severity.PAGE else "yellow"
        for row in _table(alert.proof) if alert.proof and with_proof else ():
            yield f"    {row}", "dim"

    for step in target.advice if with_advice else ():
        yield f"- {step.text}", None
        if step.command:
            yield f"    {step.command}", "dim"


def _table(proof: Proof) -> Iterator[str]:
    rows = proof.as_text()
    widths = [max(map(len, column)) for column in zip(proof.columns, *rows, strict=False)]
    for row in (proof.columns, *rows):
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
