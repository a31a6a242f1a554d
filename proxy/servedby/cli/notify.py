"""``servedby notify``"""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

import typer

from servedby.alerts import heartbeat
from servedby.alerts.notify import Notice, Tone, deliver, service_name
from servedby.cli.shared.terminal import print_result
from servedby.config.loading import load_config
from servedby.config.schema import Config, Notifier
from servedby.errors import UserError
from servedby.logs import configure_logging

TRIAL = Notice("[servedby test] Notifications work", "This is a test. Nothing is wrong.", Tone.TRIAL)

app = typer.Typer(no_args_is_help=True)


@app.callback()
def notify() -> None:
    """Try the configured notifiers."""


@app.command()
def test(config: Annotated[Path, typer.Option(metavar="FILE", help="The configuration.")]) -> None:
    """Send a trial notice to every notifier, and one heartbeat. Exits 1 if any fails."""
    settings = load_config(config)
    if not settings.notify and settings.heartbeat_url is None:
        raise UserError(f"{config}: there is neither a `notify` list nor a `heartbeat_url` to try")

    configure_logging(logging.ERROR)
    failures = asyncio.run(_try_all(settings))
    for name, failure in failures.items():
        print_result(f"{name}: {failure or 'delivered'}", "red" if failure else "green")
    if any(failures.values()):
        raise typer.Exit(1)


async def _try_all(config: Config) -> dict[str, str | None]:
    trials = {f"notify[{index}]": _try(notifier) for index, notifier in enumerate(config.notify)}
    if config.heartbeat_url is not None:
        trials["heartbeat_url"] = heartbeat.beat(config.heartbeat_url)
    return dict(zip(trials, await asyncio.gather(*trials.values()), strict=True))


async def _try(notifier: Notifier) -> str | None:
    try:
        service = service_name(notifier)
    except UserError as error:
        return str(error)
    return None if await deliver(notifier, TRIAL) else f"{service} refused the notice, or did not answer"
