"""``servedby bank fetch``."""

import asyncio

from servedby.bank.loader import Loader
from servedby.bank.site import is_site
from servedby.cli.bank.info import describe, print_summary
from servedby.cli.bank.options import (
    BankOption,
    ConfigOption,
    DataDirOption,
    ScorerOption,
    choose_bank,
    download_bar,
)
from servedby.cli.options import JsonOption
from servedby.cli.terminal import print_json, warn
from servedby.errors import UserError


def fetch(
    config: ConfigOption = None,
    source: BankOption = None,
    data_dir: DataDirOption = None,
    scorer: ScorerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fetch the bank now, verify it, fit it and cache it."""
    settings, folder = choose_bank(config, source, data_dir, scorer)
    loader = Loader(settings, folder, warn)

    with download_bar() as on_progress:
        bank = asyncio.run(loader.refresh(on_progress))

    # Other commands can do without the cache, but filling it is all that this one is for.
    if is_site(settings.source) and not asyncio.run(loader.is_cached(bank)):
        raise UserError(f"the bank is good, but {folder} could not take it; choose another --data-dir")

    if as_json:
        print_json(describe(bank))
    else:
        print_summary(describe(bank))
