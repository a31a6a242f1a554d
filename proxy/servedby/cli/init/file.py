"""The configuration file that ``init`` writes."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from servedby.bank.bank import BankIndex
from servedby.bank.site import is_site
from servedby.cli.init.trial import Trial
from servedby.config.schema import PUBLISHED_SITE, Config, default_data_dir
from servedby.dialects.base import Api
from servedby.errors import UserError
from servedby.files import os_errors


class NewFile:
    """Created before the first probe and written after each, so that no paid trial is lost."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.has_targets = False
        if os.path.lexists(path):
            raise UserError(f"{path} exists, and is never overwritten; choose another --output")

    def __enter__(self) -> None:
        with os_errors(f"cannot write {self._path}"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("x", encoding="utf-8")

    def __exit__(self, *_: object) -> None:
        if not self.has_targets:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def write(self, config: Config, bank: BankIndex, trials: Sequence[Trial]) -> None:
        self._file.seek(0)
        self._file.writelines(f"{line}\n" for line in _lines(config, bank, trials))
        self._file.truncate()
        self.has_targets = any(trial.answered for trial in trials)


def without_secrets(url: str) -> str:
    """Any part of a query may be a key, except Azure's version."""
    if not is_site(url):
        return url
    parts = urlsplit(url)
    kept = [field for field in parts.query.split("&") if field.startswith("api-version=")]
    return parts._replace(query="&".join(kept)).geturl()


def _lines(config: Config, bank: BankIndex, trials: Sequence[Trial]) -> Iterator[str]:
    upstream, source = config.upstreams["main"], config.bank.source
    yield "# Written by `servedby init`. After editing, try it with `servedby config check`."
    yield f"listen: {config.listen}  # Point your apps here. The status page is {config.admin.url}."
    if config.data_dir != default_data_dir():
        yield f"data_dir: {_text(str(config.data_dir.resolve()))}"
    if source != PUBLISHED_SITE:
        source = without_secrets(source) if is_site(source) else str(Path(source).resolve())
        yield f"bank:\n  source: {_text(source)}"

    yield f"\nupstreams:\n  main:\n    url: {_text(without_secrets(upstream.url))}"
    if without_secrets(upstream.url) != upstream.url:
        yield "    # The URL's query was left out, because it may hold a key."
    if upstream.api_key_env:
        yield f"    api_key_env: {_text(upstream.api_key_env)}  # For probes. Apps send their own keys."

    yield "\ndefaults:  # For every target."
    yield f"  interval: {config.targets[0].interval}  # Between probes. In doubt, more are sent at once."
    yield f"  on_mismatch: {config.targets[0].on_mismatch}  # Or header, block or failover."
    if follow_up := config.targets[0].follow_up:
        yield "  follow_up:  # Sends one of the apps' requests again, to see which model they really get."
        yield f"    key: {follow_up.key}  # The app's own key pays for it."
        yield f"    interval: {follow_up.interval}"
    yield "\n# To see costs and disputed amounts, fill in each model's price for a million tokens."
    yield "# currency: USD"
    yield "targets:"
    for trial in sorted(trials, key=lambda trial: trial.target.model):
        yield from _target_lines(trial, bank)


def _target_lines(trial: Trial, bank: BankIndex) -> Iterator[str]:
    target = trial.target
    if not trial.answered:
        yield f"  # - model: {_text(target.model)}  # Its trial probe failed: {trial.result.outcome}."
        return

    yield f"  - model: {_text(target.model)}"
    if target.expect:
        yield f"    expect: {_text(target.expect)}"
    elif candidates := bank.resolve(target.model).candidates:
        yield f"    # Only drift is watched until you set `expect`: {' or '.join(map(_text, candidates))}."
    else:
        yield "    # The bank lacks this model, so only drift is watched."

    if target.api is not Api.CHAT:
        yield f"    api: {target.api}"
    if target.reasoning_effort:
        refused = trial.refused_effort
        why = f"The upstream refused the bank's effort, {_text(refused)}." if refused else "As in the bank."
        yield f"    reasoning_effort: {_text(target.reasoning_effort)}  # {why}"
    # Most of an agent's input is cached, so a price that left the cache out would be several times too high.
    yield "    # price: {input: ..., output: ..., cached_input: ..., cache_write: ...}"


def _text(value: str) -> str:
    """A YAML scalar that any reader takes as this text. Names come from the upstream."""
    is_plain = re.fullmatch(r"[a-zA-Z/][\w./:@-]*\w", value, re.ASCII)
    if is_plain and value.lower() not in ("null", "true", "false", "yes", "no", "on", "off"):
        return value
    return json.dumps(value, ensure_ascii=not value.isprintable())
