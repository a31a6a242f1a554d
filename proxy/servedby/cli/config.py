"""``servedby config``"""

from pathlib import Path
from typing import Annotated

import typer

from servedby import preflight
from servedby.audit.forecast import forecast
from servedby.bank.loader import index_at_hand
from servedby.cli.terminal import err, out, printable
from servedby.config.failover import failover_warnings
from servedby.config.loading import load_config

app = typer.Typer(no_args_is_help=True)


@app.callback()
def config() -> None:
    """Validate a configuration file."""


@app.command()
def check(file: Annotated[Path, typer.Argument(metavar="FILE")]) -> None:
    """Run the checks that `serve` runs before it listens, and print what the schedule would cost."""
    settings = load_config(file)
    preflight.check(settings, str(file))
    if bank := index_at_hand(settings.bank, settings.data_dir):
        preflight.check_expectations(settings, bank, str(file))

    out.print(f"{file} is valid.", soft_wrap=True)
    for target in settings.targets:
        out.print(
            f"  {target.name}: {target.model} at {target.upstream}, every {target.interval}", soft_wrap=True
        )
        if bank and (resolution := bank.expectation(target)).model is None:
            advice = f" ({resolution.hint}; set `expect` if it is the same model)" if resolution.hint else ""
            out.print(printable(f"    Not in the bank, so only drift is watched{advice}."), soft_wrap=True)

    expected = forecast(settings, bank)
    out.print(expected.summary, soft_wrap=True)
    for note in expected.notes:
        out.print(printable(f"  {note}"), soft_wrap=True)
    for warning in (*expected.warnings, *failover_warnings(settings)):
        err.print(f"warning: {warning}", style="yellow", soft_wrap=True)
