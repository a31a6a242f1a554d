"""``servedby bank evaluate``."""

from typing import Annotated

import typer
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from servedby.bank.reference import read_batches, reference_answers
from servedby.cli.shared.bank import BankOption, ConfigOption, DataDirOption, choose_bank, open_bank
from servedby.cli.shared.options import JsonOption
from servedby.cli.shared.terminal import err, out, print_json, print_result
from servedby.errors import UserError
from servedby.fingerprint.discriminant import evaluation
from servedby.fingerprint.discriminant.evaluation import Evaluation

SHOWN_CONFUSIONS = 8


def evaluate(
    file: Annotated[
        str | None, typer.Argument(metavar="SOURCE", help="The same as --bank.", show_default=False)
    ] = None,
    config: ConfigOption = None,
    source: BankOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure accuracy, calibration, twins and unknown rates on a bank's held-out answers."""
    if file is not None and source is not None:
        raise UserError("name the bank once: as an argument or with --bank")

    bank = open_bank(*choose_bank(config, source if file is None else file, data_dir, "discriminant"))
    files = bank.snapshot.files
    answers = reference_answers(batch for each in files for batch in read_batches(each.open(), each.name))

    columns = TextColumn("Refitting"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as progress:
        task = progress.add_task("", total=None)
        try:
            result = evaluation.evaluate(
                answers, on_progress=lambda done, total: progress.update(task, completed=done, total=total)
            )
        except ValueError as error:
            raise UserError(f"{bank.source}: {error}") from error

    if as_json:
        print_json(result)
    else:
        _print_report(result)


def _print_report(result: Evaluation) -> None:
    out.print(f"Models: {result.models}. Answers: {result.answers:,}. Environments: {result.environments}.")
    out.print("Every figure is from answers that the fit never saw.\n")
    out.print(_accuracy_table(result))
    out.print("Stated: the leader's mean probability. Gap: its mean distance from the accuracy.")

    absent = result.absent
    outcomes = {
        "called unknown": absent.unknown,
        "taken for its nearest relative": absent.called_nearest,
        "taken for its twin": absent.called_twin,
    }
    lines = [f"{outcome}: {_share(count, absent.rounds)}" for outcome, count in outcomes.items()]
    _print_list("Rounds of a model that is left out of the bank", lines)

    confusions = result.confusions[:SHOWN_CONFUSIONS]
    _print_list(
        "Twins, which no number of answers can tell apart",
        [" and ".join(pair) for pair in result.twins] or ["none"],
    )
    _print_list("Commonest errors", [f"{one.model} as {one.taken_for}: {one.answers}" for one in confusions])
    _print_list("Too few answers or environments to calibrate", list(result.uncalibrated))


def _accuracy_table(result: Evaluation) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("Answers")
    for heading in ("Top-1", "Or twin", "Family", "Unknown", "Not model", "Stated", "Gap"):
        table.add_column(heading, justify="right")

    for row in result.accuracy:
        if row.mean_probability is not None:
            rates = (row.correct_or_twin, row.correct_family, row.unknown, row.not_model)
            table.add_row(
                str(row.answers),
                _share(row.correct, row.trials),
                *(f"{count / row.trials:.1%}" for count in rates),
                f"{row.mean_probability:.1%}",
                f"{row.calibration_error:.1%}",
            )
    return table


def _share(count: int, total: int) -> str:
    return f"{count}/{total} ({count / total:.1%})" if total else "no full round to test"


def _print_list(heading: str, lines: list[str]) -> None:
    if lines:
        out.print(f"\n{heading}:")
    for line in lines:
        print_result(f"  {line}")
