"""``servedby bank``: the reference data."""

import typer

from servedby.cli.bank.enroll import enroll
from servedby.cli.bank.evaluate import evaluate
from servedby.cli.bank.info import fetch, info

app = typer.Typer(
    name="bank", help="Fetch, inspect, evaluate and extend the reference bank.", no_args_is_help=True
)

for command in (fetch, info, evaluate, enroll):
    app.command()(command)
