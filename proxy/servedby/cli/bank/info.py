"""``servedby bank fetch`` and ``servedby bank info``, which both describe the bank."""

import asyncio
from datetime import UTC, datetime

import msgspec
from rich.table import Table

from servedby.bank.bank import Bank
from servedby.bank.cache import Cache
from servedby.bank.loader import Loader
from servedby.bank.site import is_site
from servedby.cli.shared.bank import (
    BankOption,
    ConfigOption,
    DataDirOption,
    ScorerOption,
    choose_bank,
    download_bar,
    open_bank,
)
from servedby.cli.shared.options import JsonOption
from servedby.cli.shared.terminal import out, print_json, print_result, printable, warn
from servedby.errors import UserError


class ModelInfo(msgspec.Struct, frozen=True):
    id: str
    family: str
    answers: int
    enrolled: bool
    twins: list[str]
    api_names: tuple[str, ...]
    efforts: tuple[str | None, ...]  # None: no effort was sent.


class BankDescription(msgspec.Struct, frozen=True):
    source: str
    file: str
    sha256: str
    digest: str
    fetched_at: datetime
    scorer: str
    wordings: int
    models: list[ModelInfo]


def fetch(
    config: ConfigOption = None,
    source: BankOption = None,
    data_dir: DataDirOption = None,
    scorer: ScorerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fetch the bank now, verify it, fit it and cache it."""
    settings, folder = choose_bank(config, source, data_dir, scorer)
    with download_bar() as on_progress:
        bank = asyncio.run(Loader(settings, folder, warn).refresh(on_progress))

    # Other commands can do without the cache, but filling it is all that this one is for.
    cached = Cache(folder).revision(settings)
    if is_site(settings.source) and not (cached and cached.revision.has(bank.reference_sha256)):
        raise UserError(f"the bank is good, but it could not be saved in {folder}; choose another --data-dir")

    if as_json:
        print_json(_describe(bank))
    else:
        _print_summary(_describe(bank))


def info(
    config: ConfigOption = None,
    source: BankOption = None,
    data_dir: DataDirOption = None,
    scorer: ScorerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the bank's revision and its models."""
    described = _describe(open_bank(*choose_bank(config, source, data_dir, scorer)))
    if as_json:
        print_json(described)
        return

    _print_summary(described)
    out.print()
    out.print(_models_table(described))


def _describe(bank: Bank) -> BankDescription:
    def info_of(name: str, family: str) -> ModelInfo:
        entry, twins = bank.entries[name], sorted(bank.scorer.twins(name))
        return ModelInfo(name, family, entry.answers, entry.enrolled, twins, entry.api_names, entry.efforts)

    models = sorted(bank.scorer.models, key=lambda model: (model.family, model.id))
    return BankDescription(
        source=bank.source,
        file=str(bank.snapshot.main.kind),
        sha256=bank.reference_sha256,
        digest=bank.digest,
        fetched_at=datetime.fromtimestamp(int(bank.snapshot.fetched_at), UTC),
        scorer=bank.scorer.name,
        wordings=len(bank.wordings),
        models=[info_of(model.id, model.family) for model in models],
    )


def _print_summary(bank: BankDescription) -> None:
    families = len({model.family for model in bank.models})
    answers = sum(model.answers for model in bank.models)
    enrolled = sum(model.enrolled for model in bank.models)

    lines = {
        "Source": bank.source,
        "Fetched": f"{bank.fetched_at:%Y-%m-%d %H:%M} UTC",
        "Holds": f"{len(bank.models)} models in {families} families, {answers:,} answers"
        + (f"; {enrolled} with enrolled answers" if enrolled else ""),
        "Scorer": bank.scorer,
        "Wordings": f"{bank.wordings} from the bank's prompts" if bank.wordings else "built in",
        "SHA-256": bank.sha256,
        "": f"of {bank.file}; set it as bank.sha256 to pin this revision",
        "Digest": f"{bank.digest[:16]}, which also covers the scorer and enrolled batches",
    }
    for label, text in lines.items():
        print_result(f"{label:<10}{text}")


def _models_table(bank: BankDescription) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("Model", overflow="fold")
    table.add_column("Family", overflow="fold")
    table.add_column("Answers", justify="right")
    table.add_column("Effort", overflow="fold")
    table.add_column("Notes", overflow="fold")

    for model in bank.models:
        notes = ["enrolled"] if model.enrolled else []
        if model.twins:
            notes.append(f"twin of {', '.join(model.twins)}")
        efforts = ", ".join(effort or "default" for effort in model.efforts)
        table.add_row(
            *map(printable, (model.id, model.family, str(model.answers), efforts, "; ".join(notes)))
        )
    return table
