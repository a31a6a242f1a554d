"""``servedby init``: choose ``models``, give each a ``trial`` probe, and write the ``file``."""

import asyncio
import os
import re
import shlex
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, urlsplit

import typer
from msgspec.structs import replace

from servedby.audit.costs import describe, probe_costs
from servedby.audit.forecast import forecast
from servedby.bank.bank import Bank
from servedby.check.discovery import agents_first
from servedby.cli.init.file import NewFile, without_secrets
from servedby.cli.init.models import choose_models, list_models, target_for
from servedby.cli.init.trial import Trial, try_targets
from servedby.cli.shared.bank import BankOption, DataDirOption, choose_bank, open_bank
from servedby.cli.shared.options import parsed
from servedby.cli.shared.terminal import err, print_note, print_result, warn
from servedby.config.loading import complete
from servedby.config.schema import Config, FollowUpSettings, Upstream
from servedby.config.values import HttpUrl
from servedby.dialects.base import Api
from servedby.dialects.table import dialect_of_path
from servedby.errors import UserError
from servedby.probes.endpoint import SHORTEST_SECRET
from servedby.store.spending import Spend

USUAL_KEY_VARIABLE = "OPENAI_API_KEY"

_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)/?$")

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
    agents: Annotated[
        bool | None,
        typer.Option(help="Coding agents will use it, so probe each model in their API.", show_default="ask"),
    ] = None,
    follow_ups: Annotated[
        bool | None,
        typer.Option(help="Follow up apps' requests, with their own keys.", show_default="ask, for agents"),
    ] = None,
    source: BankOption = None,
    data_dir: DataDirOption = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")] = Path("servedby.yaml"),
    yes: Annotated[
        bool, typer.Option("-y", "--yes", help="Take every model that the bank has, and ask nothing.")
    ] = False,
) -> None:
    """Write a configuration for an upstream's models, after one trial probe of each."""
    file = NewFile(output)
    upstream, named = _upstream(url, api_key_env)
    apis = sorted(Api, key=lambda each: each is not named)
    # An Azure deployment lists no models, and serves the one that its URL names.
    if not models and (deployment := _AZURE_DEPLOYMENT.search(urlsplit(upstream.url).path)):
        models = [unquote(deployment[1])]
    if not models:
        listed, api = asyncio.run(list_models(upstream, apis))
        apis.sort(key=lambda each: each is not api)

    settings, folder = choose_bank(None, source, data_dir)
    bank = open_bank(settings, folder)
    names = dict.fromkeys(map(str.strip, models or choose_models(listed, bank, take_all=yes)))
    targets = tuple(target_for(name, bank) for name in names)
    config = complete(Config(upstreams={"main": upstream}, targets=targets, bank=settings, data_dir=folder))

    if agents is None:
        agents = not yes and _ask("Will coding agents, such as Claude Code or Codex, use this upstream?")
    if follow_ups is None and agents:
        follow_ups = _offer_follow_ups(config, bank, may_ask=not yes)
    config = _with_follow_ups(config) if follow_ups else config
    orders = {
        each.name: agents_first(each.model, apis) if agents and not named else apis for each in config.targets
    }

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
            asyncio.run(try_targets(config, orders, bank.wordings, keep))
    except KeyboardInterrupt:
        err.print(f"Stopped. {output} has the models tried so far." if file.has_targets else "Stopped.")
        raise typer.Exit(130) from None

    if not file.has_targets:
        raise UserError("no model answered its trial probe, so no file was written")
    _print_outcome(
        replace(config, targets=tuple(each.target for each in trials if each.answered)), bank, output
    )


def _upstream(text: str, key_variable: str | None) -> tuple[Upstream, Api | None]:
    """The upstream, and the API that the URL names, if it is a whole endpoint's."""
    parts = urlsplit(parsed("--upstream", HttpUrl.parse, text))
    if named := dialect_of_path(parts.path):
        parts = parts._replace(path=parts.path.removesuffix(named.path))

    # A local server needs no key.
    key_variable = key_variable or (USUAL_KEY_VARIABLE if os.environ.get(USUAL_KEY_VARIABLE) else None)
    upstream = Upstream(url=HttpUrl.parse(parts.geturl()), api_key_env=key_variable)
    key = secret.reveal() if (secret := upstream.key.read()) else ""
    if len(key) >= SHORTEST_SECRET and key in unquote(without_secrets(upstream.url)):
        raise UserError("--upstream: the URL holds the key, which must not be written to a file")
    return upstream, named.api if named else None


def _ask(question: str) -> bool:
    return typer.confirm(question, err=True)


def _with_follow_ups(config: Config) -> Config:
    """With the app's key, a follow-up reads the app's cache and takes its route."""
    follow_up = FollowUpSettings(key="app")
    return replace(config, targets=tuple(replace(each, follow_up=follow_up) for each in config.targets))


def _offer_follow_ups(config: Config, bank: Bank, *, may_ask: bool) -> bool:
    """They send apps' prompts again and spend apps' keys, so `--yes` alone does not turn them on."""
    print_note(
        "Probes can't show which model answers inside a tool loop. Follow-ups can: a few times a day, one "
        "of an agent's requests goes to this upstream again, with the agent's own key and a challenge added."
    )
    print_note(f"Without follow-ups: {forecast(config, bank).summary}")
    with_them = forecast(_with_follow_ups(config), bank)
    print_note(f"With follow-ups: {with_them.summary}")
    for note in with_them.notes:
        print_note(f"  {note}")

    if not may_ask:
        print_note("Follow-ups stay off. Add --follow-ups to turn them on.")
    return may_ask and _ask("Turn on follow-ups?")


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
