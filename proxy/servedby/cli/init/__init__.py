"""``servedby init``: choose ``models``, give each a ``trial`` probe, and write the ``file``."""

import asyncio
import os
import shlex
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, urlsplit

import typer
from msgspec.structs import replace

from servedby.audit.forecast import describe, forecast, probe_costs
from servedby.bank.bank import Bank
from servedby.cli.init.file import NewFile, without_secrets
from servedby.cli.init.models import choose_models, list_models, target_for
from servedby.cli.init.trial import Trial, try_targets
from servedby.cli.shared.bank import BankOption, DataDirOption, choose_bank, open_bank
from servedby.cli.shared.options import parsed
from servedby.cli.shared.terminal import err, print_note, print_result, warn
from servedby.config.loading import complete
from servedby.config.schema import Config, Upstream
from servedby.config.values import HttpUrl
from servedby.dialects.base import Api
from servedby.dialects.table import dialect_of_path
from servedby.errors import UserError
from servedby.probes.endpoint import SHORTEST_SECRET
from servedby.store.spending import Spend

USUAL_KEY_VARIABLE = "OPENAI_API_KEY"

app = typer.Typer()


@app.command()
def init(
    url: Annotated[str, typer.Option("--upstream", metavar="URL", help="The provider's base URL.")],
    api_key_env: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Holds the probes' key.", show_default=USUAL_KEY_VARIABLE),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="NAME", help="Audit this model, without listing any; repeatable."),
    ] = None,
    source: BankOption = None,
    data_dir: DataDirOption = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")] = Path("servedby.yaml"),
    yes: Annotated[
        bool, typer.Option("-y", "--yes", help="Take every model that the bank has, and do not ask.")
    ] = False,
) -> None:
    """Write a configuration for an upstream's models, after one trial probe of each."""
    file = NewFile(output)
    upstream, apis = _upstream(url, api_key_env)
    if not models:
        listed, api = asyncio.run(list_models(upstream, apis))
        apis.sort(key=lambda each: each is not api)

    settings, folder = choose_bank(None, source, data_dir)
    bank = open_bank(settings, folder)
    names = dict.fromkeys(map(str.strip, models or choose_models(listed, bank, take_all=yes)))
    targets = tuple(target_for(name, bank) for name in names)
    config = complete(Config(upstreams={"main": upstream}, targets=targets, bank=settings, data_dir=folder))

    _print_cost(config, bank)
    if not yes:
        typer.confirm("Send the trial probes?", abort=True, err=True)

    trials: list[Trial] = []

    def keep(trial: Trial) -> None:
        trials.append(trial)
        file.write(config, bank, trials)
        print_note(f"{trial.target.model}: {trial.summary}")

    try:
        with file:
            asyncio.run(try_targets(config, apis, bank.wordings, keep))
    except KeyboardInterrupt:
        err.print(f"Stopped. {output} has the models tried so far." if file.has_targets else "Stopped.")
        raise typer.Exit(130) from None

    if not file.has_targets:
        raise UserError("no model answered its trial probe, so no file was written")
    _print_outcome(
        replace(config, targets=tuple(each.target for each in trials if each.answered)), bank, output
    )


def _upstream(text: str, key_variable: str | None) -> tuple[Upstream, list[Api]]:
    """The upstream, and the dialects in the order to try them. A whole endpoint's URL names the first."""
    parts = urlsplit(parsed("--upstream", HttpUrl.parse, text))
    if named := dialect_of_path(parts.path):
        parts = parts._replace(path=parts.path.removesuffix(named.path))

    # A local server needs no key.
    key_variable = key_variable or (USUAL_KEY_VARIABLE if os.environ.get(USUAL_KEY_VARIABLE) else None)
    upstream = Upstream(url=HttpUrl.parse(parts.geturl()), api_key_env=key_variable)
    key = secret.reveal() if (secret := upstream.key.read()) else ""
    if len(key) >= SHORTEST_SECRET and key in unquote(without_secrets(upstream.url)):
        raise UserError("--upstream: the URL holds the key, which must not be written to a file")
    return upstream, sorted(Api, key=lambda api: named is None or api is not named.api)


def _print_cost(config: Config, bank: Bank) -> None:
    ends = zip(*(probe_costs(target, bank) for target in config.targets), strict=True)
    print_note(f"Estimated cost of the trial: {describe([sum(end, Spend()) for end in ends])}.")
    print_note(f"{forecast(config, bank).summary} That begins only with `servedby serve`.")


def _print_outcome(config: Config, bank: Bank, output: Path) -> None:
    for flag, url in (("--upstream", config.upstreams["main"].url), ("--bank", config.bank.source)):
        if without_secrets(url) != url:
            warn(
                f"the query of {flag} may hold a key, so it is not in {output}. Add it there if it is needed"
            )

    print_result(f"Wrote {output}. {forecast(config, bank).summary}")
    print_result(f"Start with: servedby serve --config {shlex.quote(str(output))}")
