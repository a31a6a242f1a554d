"""``servedby score``: attribute saved answers."""

from pathlib import Path
from typing import Annotated

import typer

from servedby.check.monitor import OneOffMonitor
from servedby.check.report import IdentityVerdict
from servedby.check.saved import load_saved
from servedby.cli.shared.bank import (
    BankOption,
    ConfigOption,
    DataDirOption,
    ScorerOption,
    choose_bank,
    expected_model,
    open_bank,
)
from servedby.cli.shared.options import JsonOption
from servedby.cli.shared.ranking import analysis_view, duplicates_note, identity_view
from servedby.cli.shared.terminal import out, print_json
from servedby.fingerprint.sifting import distinct

app = typer.Typer()


@app.command()
def score(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Saved answers, a report, or reference batches.")
    ],
    source: BankOption = None,
    scorer: ScorerOption = None,
    expect: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also test whether all the rounds are this model's.")
    ] = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Attribute saved answers to a model."""
    rounds = load_saved(file).valid_answers()
    bank = open_bank(*choose_bank(config, source, data_dir, scorer))

    fresh = distinct([answer for answers in rounds for answer in answers])
    identity = None
    if expect is not None:
        monitor = OneOffMonitor(bank.scorer, expected_model(bank, expect))
        for answers in rounds:
            monitor.add_round(answers)
        identity = monitor.identity
    analyses = [bank.scorer.analyse(answers) for answers in rounds]
    duplicates = sum(map(len, rounds)) - len(fresh)

    if as_json:
        document = {
            "rounds": [{"index": index, "analysis": each} for index, each in enumerate(analyses, start=1)],
            "duplicates": duplicates,
            "bank": {"reference_sha256": bank.reference_sha256, "models": len(bank.entries)},
        }
        print_json(document | ({"identity": IdentityVerdict.of(identity)} if identity else {}))
        return

    for index, analysis in enumerate(analyses, start=1):
        out.print(analysis_view(analysis, f"Round {index}"), "")
    if duplicates > sum(analysis.duplicates for analysis in analyses):
        out.print(duplicates_note(duplicates))
    if identity:
        out.print(identity_view(identity), soft_wrap=not out.is_terminal)
