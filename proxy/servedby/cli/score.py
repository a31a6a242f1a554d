"""``servedby score``: attribute saved answers."""

from pathlib import Path
from typing import Annotated

import typer

from servedby.check.judge import conclude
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
from servedby.cli.shared.ranking import analysis_view, damage_notes, duplicates_note, identity_view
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
    saved = load_saved(file)
    rounds, damage = saved.valid_answers(), saved.damage()
    bank = open_bank(*choose_bank(config, source, data_dir, scorer))

    fresh = distinct([answer for answers in rounds for answer in answers])
    monitor = None
    if expect is not None:
        monitor = OneOffMonitor(bank, expected_model(bank, expect), sets_reasoning=saved.sets_reasoning)
        drafts = saved.drafts()
        for answers, effort in zip(rounds, saved.efforts, strict=True):
            monitor.add_round(answers, effort, drafts)
    analyses = [bank.scorer.analyse(answers) for answers in rounds]
    duplicates = sum(map(len, rounds)) - len(fresh)

    if as_json:
        document = {
            "rounds": [{"index": index, "analysis": each} for index, each in enumerate(analyses, start=1)],
            "duplicates": duplicates,
            "damaged": damage.total(),
            "bank": {"reference_sha256": bank.reference_sha256, "models": len(bank.entries)},
        }
        print_json(document | ({"identity": IdentityVerdict.of(monitor.identity)} if monitor else {}))
        return

    for index, analysis in enumerate(analyses, start=1):
        out.print(analysis_view(analysis, bank.scorer, f"Round {index}"), "")
    if duplicates > sum(analysis.duplicates for analysis in analyses):
        out.print(duplicates_note(duplicates))
    for note in damage_notes(damage):
        out.print(note)
    if monitor:
        out.print(identity_view(conclude(monitor, bank)), soft_wrap=not out.is_terminal)
