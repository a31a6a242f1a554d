"""Where a check's results go: to a person, to a script, and to a file."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from servedby.check.judge import Judge
from servedby.check.report import (
    BatchReport,
    CheckRound,
    ContextReport,
    Mode,
    ModeComparison,
    Report,
    Result,
    Scorecard,
)
from servedby.check.saved import BATCH_SCHEMA
from servedby.check.scorecard import LIMITS, TITLES, as_page
from servedby.cli.check.tokenizer_view import print_tokenizer
from servedby.cli.shared.ranking import analysis_view, identity_view
from servedby.cli.shared.terminal import out, print_json, print_note, print_result, printable, warn
from servedby.errors import UserError
from servedby.files import write_atomically
from servedby.fingerprint.reading import named
from servedby.fingerprint.scoring import Scorer
from servedby.web.markup import words

SIDE_BY_SIDE_COLUMNS = 120  # Two rankings need this much. On a narrower terminal, one goes below the other.

ROUTING = (
    "With your app's prompt, the answers clearly read as another family's, so the relay may route by request."
)

_STYLES = {Result.PASSED: "green", Result.FAILED: "red", Result.NOT_TESTABLE: "yellow"}


class CheckOutput:
    """It takes one model after another, each from ``begin`` to ``end``."""

    def __init__(self, output: Path | None, *, as_json: bool, is_batch: bool = False) -> None:
        self.is_batch = is_batch
        self.is_page = output is not None and output.suffix.lower() in (".html", ".htm")
        self._output = output
        self._as_json = as_json
        self._ended: list[Report] = []

    def begin(self, judge: Judge, report: Callable[[], Report]) -> None:
        self._judge, self._report = judge, report
        if self.is_batch and not self._as_json:
            print_result(f"== {judge.request.model} ==", "bold")

    def show(self, judged: CheckRound) -> None:
        if not self._as_json:
            out.print(Group(*_round_views(judged, self._judge.bank.scorer), ""))

    def save_and_show(self, judged: CheckRound) -> None:
        if self._output:
            self._try_saving([*self._ended, self._report()])
        self.show(judged)

    def end(self, *, with_tokenizer: bool, tokenizer_error: str | None = None) -> None:
        """Print what concerns all of this model's rounds."""
        self._ended.append(report := self._report())
        self._try_saving(self._ended)

        if self._as_json:
            if tokenizer_error:
                warn(f"a tokenizer request failed: {tokenizer_error}")
            elif with_tokenizer and report.tokenizer_result is None and not report.cancelled:
                warn("there is no tokenizer bank; give one with --tokenizer-bank FILE")
            return

        for view in _summary(report, self._judge):
            out.print(view, soft_wrap=not out.is_terminal)
        for line in _context(report.context) if report.context else ():
            print_result(line)
        if with_tokenizer and (report.tokenizer or not report.cancelled):
            out.print()
            print_tokenizer(report.tokenizer_result, tokenizer_error)
        if report.scorecard:
            _print_scorecard(report.scorecard)
        if self.is_batch:
            out.print()

    def finish(self) -> int:
        """Save the results, and return the exit code."""
        if not (reports := self._ended):
            return 1

        cards = [(each.request.model, each.scorecard) for each in reports if each.scorecard]
        if self._as_json:
            print_json(self._document(reports))
        elif cards:
            for model, card in cards if self.is_batch else ():
                print_result(f"{model}: {card.verdict}", _STYLES[card.result])
            print_result(f"So short a test can't show {'; '.join(LIMITS)}.", "dim")

        self._save(reports)
        if self._output is not None:
            print_note(f"Saved the {'scorecard' if self.is_page else 'report'} as {self._output}")
        return 0 if all(each.is_fully_ranked for each in reports) else 1

    def _document(self, reports: list[Report]) -> Report | BatchReport:
        return BatchReport(BATCH_SCHEMA, tuple(reports)) if self.is_batch else reports[0]

    def _try_saving(self, reports: list[Report]) -> None:
        """Save before printing, so that neither a kill nor a closed pipe loses what was paid for."""
        with suppress(UserError):  # `finish` tries again, once the results are printed.
            self._save(reports)

    def _save(self, reports: list[Report]) -> None:
        if self._output and self.is_page:
            write_atomically(self._output, as_page(reports).encode())
        elif self._output:
            document = msgspec.json.encode(self._document(reports))
            write_atomically(self._output, msgspec.json.format(document) + b"\n")


def _print_scorecard(card: Scorecard) -> None:
    print_result(f"Verdict: {card.verdict}", f"bold {_STYLES[card.result]}")
    rows = [
        (f"  {TITLES[topic]}:", Text(words(row.result), _STYLES[row.result]), Text(printable(row.reason)))
        for topic, row in card.checks.items()
    ]
    table = Table.grid(padding=(0, 2))
    for is_fixed in (True, True, False):
        table.add_column(no_wrap=is_fixed, overflow="fold")
    for title, result, reason in rows:
        if out.is_terminal:
            table.add_row(title, result, reason)
        else:  # A script gets one line for each check.
            print_result(f"{title} {result}. {reason}")
    out.print(table)


def _round_views(judged: CheckRound, scorer: Scorer) -> Iterator[RenderableType]:
    title = f"Round {judged.index}"
    if judged.app is None or judged.comparison is None:
        yield _ranking(judged, scorer, title)
        return

    sides = _ranking(judged, scorer, f"{title}, raw"), _ranking(judged.app, scorer, f"{title}, app prompt")
    if out.width >= SIDE_BY_SIDE_COLUMNS:
        table = Table.grid(padding=(0, 3), expand=True)
        for _ in sides:
            table.add_column(ratio=1)
        table.add_row(*sides)
        yield table
    else:
        yield from sides
    yield from _comparison(judged.comparison)


def _ranking(judged: CheckRound, scorer: Scorer, title: str) -> RenderableType:
    if judged.analysis is None:
        reason = "cancelled" if judged.cancelled else judged.error
        return Text(f"{title}: not scored: {reason}", style="bold red")
    return analysis_view(judged.analysis, scorer, title)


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
        models = " and ".join(named(model, judge.bank.scorer) for model in frequent.models)
        yield Text(printable(f"Most frequent: {models} ({tally})"), style="bold")

    if report.scorecard or judge.resolution is None or not judge.has_answers:
        return

    name = report.request.expect or report.request.model
    if judge.resolution.model is not None:
        yield identity_view(judge.conclusion)
    elif candidates := judge.resolution.candidates:
        yield printable(f"Identity: unlisted. {name} may be {' or '.join(candidates)}; choose with --expect.")
    else:
        yield printable(
            f"Identity: unlisted. The bank lacks {name}. If it has another name there, use --expect."
        )

    if any(entry.comparison and entry.comparison.other_family for entry in report.rounds):
        yield ROUTING
    if report.request.mode is Mode.APP:
        yield "An app's prompt can shift a fingerprint. Confirm with --mode both before you act on this."
