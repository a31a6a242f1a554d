"""``servedby config``"""

from pathlib import Path
from typing import Annotated

import typer

from servedby import preflight
from servedby.audit.forecast import forecast, measured_sizes
from servedby.bank.loader import local_index
from servedby.cli.shared.terminal import print_result, warn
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
    if bank := local_index(settings.bank, settings.data_dir):
        preflight.check_expectations(settings, bank, str(file))

    print_result(f"{file} is valid.")
    for target in settings.targets:
        print_result(f"  {target.name}: {target.model} at {target.upstream}, every {target.interval}")
        if bank and (resolution := bank.expectation(target)).model is None:
            advice = f" ({resolution.hint}; set `expect` if it is the same model)" if resolution.hint else ""
            print_result(f"    Not in the bank, so only drift is watched{advice}.")

    expected = forecast(settings, bank, measured_sizes(settings))
    print_result(expected.summary)
    for note in expected.notes:
        print_result(f"  {note}")
    for warning in (*expected.warnings, *failover_warnings(settings)):
        warn(warning)
