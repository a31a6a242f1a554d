"""Where a check's results go: to a person, to a script, and to a file."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from servedby.check.judge import Judge
from servedby.check.report import CheckRound, ContextReport, Mode, ModeComparison, Report
from servedby.cli.check.tokenizer_view import print_tokenizer
from servedby.cli.shared.ranking import analysis_view, identity_view
from servedby.cli.shared.terminal import out, print_json, print_note, print_result, printable, warn
from servedby.errors import UserError

SIDE_BY_SIDE_COLUMNS = 120  # Two rankings need this much. On a narrower terminal, one goes below the other.

ROUTING = (
    "With your app's prompt, the answers clearly read as another family's, so the relay may route by request."
)


class CheckOutput:
    def __init__(self, judge: Judge, output: Path | None, *, as_json: bool) -> None:
        self._judge = judge
        self._output = output
        self._as_json = as_json

    def show(self, judged: CheckRound) -> None:
        if not self._as_json:
            out.print(Group(*_round_views(judged), ""))

    def save_and_show(self, judged: CheckRound) -> None:
        self._try_saving()
        self.show(judged)

    def _try_saving(self) -> None:
        """Before printing, so that neither a kill nor a closed pipe loses what was paid for."""
        with suppress(UserError):  # `finish` tries again, once the results are printed.
            self._save()

    def _save(self) -> None:
        if self._output is not None:
            self._judge.report().save(self._output)

    def finish(self, *, with_tokenizer: bool, tokenizer_error: str | None = None) -> int:
        """Print what concerns all the rounds, save the report, and return the exit code."""
        self._try_saving()
        report = self._judge.report()

        if self._as_json:
            print_json(report)
            if tokenizer_error:
                warn(f"a tokenizer request failed: {tokenizer_error}")
            elif with_tokenizer and report.tokenizer_result is None and not report.cancelled:
                warn("there is no tokenizer bank; give one with --tokenizer-bank FILE")
        else:
            for view in _summary(report, self._judge):
                out.print(view, soft_wrap=not out.is_terminal)
            for line in _context(report.context) if report.context else ():
                print_result(line)
            if with_tokenizer and (report.tokenizer or not report.cancelled):
                out.print()
                print_tokenizer(report.tokenizer_result, tokenizer_error)

        self._save()
        if self._output is not None:
            print_note(f"Saved the report as {self._output}")
        return 0 if report.is_fully_ranked else 1


def _round_views(judged: CheckRound) -> Iterator[RenderableType]:
    title = f"Round {judged.index}"
    if judged.app is None or judged.comparison is None:
        yield _ranking(judged, title)
        return

    sides = _ranking(judged, f"{title}, raw"), _ranking(judged.app, f"{title}, app prompt")
    if out.width >= SIDE_BY_SIDE_COLUMNS:
        table = Table.grid(padding=(0, 3), expand=True)
        for _ in sides:
            table.add_column(ratio=1)
        table.add_row(*sides)
        yield table
    else:
        yield from sides
    yield from _comparison(judged.comparison)


def _ranking(judged: CheckRound, title: str) -> RenderableType:
    if judged.analysis is None:
        reason = "cancelled" if judged.cancelled else judged.error
        return Text(f"{title}: not scored: {reason}", style="bold red")
    return analysis_view(judged.analysis, title)


def _comparison(comparison: ModeComparison) -> Iterator[str]:
    if comparison.agree is None:
        yield "The two can't be compared, because one of them was not ranked."
    elif comparison.agree:
        yield "The two agree."
    elif comparison.other_family:
        yield f"The two disagree. {ROUTING}"
    else:
        yield "The two disagree. Trust the raw one: the bank's answers come without your app's prompt."

    if comparison.ambiguous and comparison.agree is not None:
        yield "This sample is ambiguous, so that may be chance. Try more rounds with --repeat."
    if comparison.prompt_tokens is not None:
        yield f"The app's prompt adds {comparison.prompt_tokens} input tokens to each request."


def _context(context: ContextReport) -> Iterator[str]:
    for check in context.checks:
        found = f"recalled {sum(check.recalled)} of {len(check.recalled)} facts"
        billed = f", and {check.input_tokens:,} input tokens were reported" if check.input_tokens else ""
        yield f"Context check of {context.tokens:,} tokens: " + (
            f"failed: {check.error}" if check.error else f"{found}{billed}."
        )

    if context.loss:
        yield f"A region of the context is lost. {context.loss}"
    elif not any(context.checks[-1].recalled):
        yield "That does not show whether the whole context arrives."
    else:
        yield "No region was lost repeatedly."


def _summary(report: Report, judge: Judge) -> Iterator[RenderableType]:
    if report.cancelled:
        yield f"Cancelled, with {report.completed_rounds} of {report.requested_rounds} rounds complete."

    if len(report.rounds) > 1 and (frequent := report.most_frequent):
        tally = f"{frequent.rounds} of {report.scored_rounds} scored rounds"
        tally += " each: a tie" if len(frequent.models) > 1 else ""
        yield Text(printable(f"Most frequent: {' and '.join(frequent.models)} ({tally})"), style="bold")

    if judge.resolution is None or not any(entry.analysis for entry in report.rounds):
        return

    name = report.request.expect or report.request.model
    if judge.resolution.model is not None:
        yield identity_view(judge.identity)
    elif candidates := judge.resolution.candidates:
        yield printable(f"Identity: unlisted. {name} may be {' or '.join(candidates)}; choose with --expect.")
    else:
        yield printable(
            f"Identity: unlisted. The bank lacks {name}. If it has another name there, use --expect."
        )

    if any(entry.comparison and entry.comparison.other_family for entry in report.rounds):
        yield f"That verdict covers the raw probes alone. {ROUTING}"
    if report.request.mode is Mode.APP:
        yield "An app's prompt can shift a fingerprint. Confirm with --mode both before you act on this."
