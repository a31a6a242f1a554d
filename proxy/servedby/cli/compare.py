"""``servedby compare``: the drift detector, over two files of saved answers."""

from pathlib import Path
from typing import Annotated

import typer

from servedby.check.monitor import FALSE_ALARM_RATE
from servedby.check.saved import load_saved
from servedby.cli.shared.options import JsonOption
from servedby.cli.shared.ranking import answers, damage_notes, duplicates_note
from servedby.cli.shared.terminal import print_json, print_result, warn
from servedby.fingerprint.drift import SHORTEST, Comparison, DriftState, baseline_needed, compare_answers
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.sifting import sift

app = typer.Typer()


@app.command()
def compare(
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE", help="Saved answers from before.")],
    later: Annotated[Path, typer.Argument(metavar="LATER", help="Saved answers to test, oldest first.")],
    as_json: JsonOption = False,
) -> None:
    """Test two files of saved answers for drift. Needs no bank."""
    before, after = _valid_answers(baseline), _valid_answers(later)
    sifted = sift(before + after, b"")
    if sifted.repeated:
        warn(duplicates_note(len(sifted.repeated)))

    comparison = compare_answers(before, after, FALSE_ALARM_RATE)
    if as_json:
        print_json(comparison)
    else:
        in_baseline = sum(position < len(before) for position in sifted.usable)
        explanation = _explain(comparison, in_baseline, len(sifted.usable) - in_baseline)
        print_result(f"{comparison.state}: {explanation}")


def _valid_answers(path: Path) -> list[Numbers]:
    saved = load_saved(path)
    valid = [answer for one_round in saved.valid_answers() for answer in one_round]
    damage = saved.damage()
    for note in damage_notes(damage):
        warn(f"{path}: {note}")
    if short := sum(map(len, saved.rounds)) - len(valid) - damage.total():
        warn(f"{path}: {answers(short)} had too few numbers to use")
    return valid


def _explain(comparison: Comparison, before: int, after: int) -> str:
    return {
        DriftState.LEARNING: (
            f"too few answers to tell. It takes {baseline_needed(FALSE_ALARM_RATE)} distinct, usable answers "
            f"in the baseline and {SHORTEST} later ones; the files hold {before} and {after}."
        ),
        DriftState.STABLE: f"the later answers ({after}) fit the baseline ({before}).",
        DriftState.SUSPECT: "the latest answers are unusual, but short of an alarm. More may settle it.",
        DriftState.CHANGED: (
            f"the answers differ from the baseline; it took {comparison.answers_to_alarm} of them to tell."
        ),
    }[comparison.state]
