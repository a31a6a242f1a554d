"""The options that say which bank a command uses, and loading it with a progress bar."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from servedby.bank.bank import Bank
from servedby.bank.loader import load_bank
from servedby.bank.site import OnProgress
from servedby.cli.shared.terminal import err, warn
from servedby.config.loading import load_config
from servedby.config.schema import BankSettings, Config, ScorerName, default_data_dir
from servedby.errors import UserError

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="Take the bank and the data folder from this configuration."
    ),
]
BankOption = Annotated[
    str | None,
    typer.Option(
        "--bank",
        metavar="SOURCE",
        help="A site's URL, a unified_reference.jsonl, a unified_bank.json, or a folder that holds either.",
        show_default="the published site",
    ),
]
DataDirOption = Annotated[
    Path | None,
    typer.Option("--data-dir", metavar="DIR", help="Where the bank's cache and enrolled batches are kept."),
]
ScorerOption = Annotated[
    ScorerName | None,
    typer.Option("--scorer", show_default="the best that the bank allows", help="The scorer."),
]


def choose_bank(
    config: Config | Path | None,
    source: str | None,
    data_dir: Path | None,
    scorer: ScorerName | None = None,
) -> tuple[BankSettings, Path]:
    """The settings and the data folder. A flag wins over the configuration."""
    if isinstance(config, Path):
        config = load_config(config)

    settings = config.bank if config else BankSettings()
    if source is not None:
        settings = replace(settings, source=source)
    if scorer is not None:
        settings = replace(settings, scorer=scorer)

    return settings, data_dir or (config.data_dir if config else default_data_dir())


def open_bank(settings: BankSettings, data_dir: Path) -> Bank:
    with download_bar() as on_progress:
        return asyncio.run(load_bank(settings, data_dir, on_progress=on_progress, on_warning=warn))


def expected_model(bank: Bank, name: str) -> str:
    """The bank's id for ``--expect``. A name that the bank lacks stays as it is, and will be ``unlisted``."""
    resolution = bank.resolve_expected(name)
    candidates = " or ".join(resolution.candidates)
    if resolution.is_ambiguous:
        raise UserError(f"--expect: {name!r} could be {candidates}; name one of them")

    if resolution.model is None and candidates:
        warn(f"the bank has {candidates} but not {name}; if they are the same model, expect that name")
    elif resolution.similar:
        warn(f"the bank lacks {name}; the nearest name in it is {resolution.similar[0]}")
    return resolution.model or name


@contextmanager
def download_bar() -> Iterator[OnProgress]:
    """A bar on stderr that appears with the first byte, so that a cached bank prints nothing."""
    columns = TextColumn("Fetching the bank"), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    progress = Progress(*columns, console=err, redirect_stdout=False)
    task = progress.add_task("", total=None)

    def advance(done: int, total: int | None) -> None:
        progress.start()
        progress.update(task, completed=done, total=total)

    try:
        yield advance
    finally:
        if progress.live.is_started:
            progress.update(task, total=progress.tasks[0].completed)
            progress.stop()
