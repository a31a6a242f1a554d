"""Loads the configuration, fills in its defaults, and checks that its parts fit together."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.inspect import type_info
from msgspec.structs import replace

from servedby.config import document
from servedby.config.document import YamlValue
from servedby.config.failover import check_failover
from servedby.config.schema import HEADER_NAME, Config, Target
from servedby.config.values import Address, Duration, HttpUrl, suggestion
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.files import MIB, read_text
from servedby.secret import Secret

MAX_CONFIG_BYTES = 2 * MIB

# A target that names its key in one way takes neither way from the defaults.
_KEY_SOURCES = {"api_key_env", "api_key_file"}


def load_config(path: Path) -> Config:
    """Read a configuration file. Relative paths in it start from the file's own folder."""

    def locate(text: str) -> Path:
        try:
            return path.absolute().parent / Path(_literal(text)).expanduser()
        except RuntimeError:
            raise ValueError(f"{text!r} starts in a home folder that does not exist") from None

    parsers: document.Parsers = {
        Address: Address.parse,
        Duration: Duration.parse,
        HttpUrl: lambda text: HttpUrl.parse(_literal(text)),
        Path: locate,
        Secret: lambda text: Secret(_literal(text)),
    }
    text = read_text(path, MAX_CONFIG_BYTES)

    try:
        root = document.parse(text)
        defaults = _apply_defaults(root, parsers)
        config: Config = replace(document.convert(root, type_info(Config), parsers), defaults=defaults)
        if "://" not in config.bank.source:
            config = replace(config, bank=replace(config.bank, source=str(locate(config.bank.source))))
    except (UserError, ValueError) as error:
        raise UserError(f"{path}: {error}") from None

    with errors_in(config, str(path)):
        return complete(config)


@contextmanager
def errors_in(config: Config, origin: str) -> Iterator[None]:
    """Start each error with ``origin``, and point it at `defaults` if its key was written there."""
    try:
        yield
    except UserError as error:
        key, colon, cause = str(error).partition(": ")
        if key in config.defaults:
            key = f"{config.defaults[key]}, for {key.partition('.')[0]}"
        raise UserError(f"{origin}: {key}{colon}{cause}") from None


def complete(config: Config) -> Config:
    """Name every target and its upstream, and refuse parts that contradict each other."""
    _check_prefixes(config)
    if config.listen == config.admin.listen and config.admin.listen.port != 0:
        raise UserError(f"admin.listen: {config.listen} is the traffic port too; choose another")

    targets: dict[str, Target] = {}
    for index, given in enumerate(config.targets):
        model = DIALECTS[given.api].model_name(given.model)
        target = _named(replace(given, model=model), config, f"targets[{index}]")
        if target.name in targets:
            raise UserError(f"targets[{index}].name: {target.name!r} is used twice; give each its own name")
        targets[target.name] = target

    for index, target in enumerate(targets.values()):
        _check_reference(target, targets, f"targets[{index}].reference")
        _check_target(target, config, f"targets[{index}]")
    _check_blind(config, targets)

    config = replace(config, targets=tuple(targets.values()))
    check_failover(config)
    return config


def check_reloadable(old: Config, new: Config) -> None:
    for key, before, after in (
        ("listen", old.listen, new.listen),
        ("admin.listen", old.admin.listen, new.admin.listen),
        ("data_dir", old.data_dir, new.data_dir),
        ("database", old.database, new.database),
        ("blind", old.blind is None, new.blind is None),
    ):
        if before != after:
            raise UserError(f"{key}: this change needs a restart")


def _apply_defaults(root: YamlValue, parsers: document.Parsers) -> dict[str, str]:
    """Merge the document's defaults into its targets, and return ``Config.defaults``."""
    sections = root.entries()
    if (defaults := sections.pop("defaults", None)) is None:
        return {}
    document.check_part(defaults, type_info(Target), parsers)

    places: dict[str, str] = {}
    for target in sections["targets"].items() if "targets" in sections else ():
        own = target.entries()
        replaced = _KEY_SOURCES if _KEY_SOURCES & own.keys() else set()
        shared = {key: value for key, value in defaults.entries().items() if key not in replaced}

        places |= {f"{target.key}.{key}": value.key for key, value in shared.items() if key not in own}
        target.content = _merged(shared, own)
    return places


def _merged(shared: dict[str, YamlValue], own: dict[str, YamlValue]) -> dict[str, YamlValue]:
    """Sections merge key by key. Anything else that the target gives, null too, replaces the default."""
    merged = shared | own
    for key in shared.keys() & own.keys():
        default, given = shared[key].content, own[key]
        if isinstance(default, dict) and (isinstance(given.content, dict) or given.is_blank):
            merged[key] = YamlValue(_merged(default, given.entries()), given.node, given.key)
    return merged


def _literal(text: str) -> str:
    """Taken as typed, a variable would name a new data folder, or be sent as a password."""
    if re.search(r"\$\{[A-Z_][A-Z0-9_]*\}|^\$[A-Z_]+/", text):
        raise ValueError("variables are not expanded in this file; write the value itself")
    return text


def _check_prefixes(config: Config) -> None:
    if config.listen is None:
        return  # No request is routed.

    owners: dict[str, str] = {}
    for name, upstream in config.upstreams.items():
        owner = owners.setdefault(upstream.prefix, name)
        if owner != name:
            raise UserError(
                f"upstreams.{name}.prefix: {owner!r} already takes {upstream.prefix or 'every other path'}; "
                f"give this upstream its own prefix, such as /{name}"
            )


def _named(target: Target, config: Config, key: str) -> Target:
    if not target.upstream and len(config.upstreams) > 1:
        raise UserError(f"{key}.upstream: required with several upstreams: {', '.join(config.upstreams)}")

    upstream = target.upstream or next(iter(config.upstreams))
    if upstream not in config.upstreams:
        raise UserError(f"{key}.upstream: no upstream {upstream!r}; {suggestion(upstream, config.upstreams)}")

    name = target.name or f"{upstream}/{target.model}"
    if not name.isprintable() or not name.strip("."):  # Browsers would read `..` as a step in the path.
        raise UserError(f"{key}.name: {name!r} can't be a target's name; use printable text on one line")
    return replace(target, upstream=upstream, name=name)


def _check_reference(target: Target, targets: dict[str, Target], key: str) -> None:
    if target.reference is None:
        return
    if target.reference not in targets:
        raise UserError(f"{key}: no target {target.reference!r}; {suggestion(target.reference, targets)}")
    if targets[target.reference].reference is not None:
        raise UserError(f"{key}: {target.reference!r} has a reference itself; name the one that you trust")
    if target.challenges is not None:
        raise UserError(f"{key}: this target gets its reference's challenges; move `challenges` there")


def _check_target(target: Target, config: Config, key: str) -> None:
    if target.price is None and (target.budget.cost_per_day or config.budget.cost_per_day):
        raise UserError(f"{key}.price: required to keep within cost_per_day")

    for name, value in target.headers.items():
        if not (HEADER_NAME.fullmatch(name) and value.reveal().isprintable()):
            raise UserError(f"{key}.headers: {name!r} is not a valid header name with a one-line value")


def _check_blind(config: Config, targets: dict[str, Target]) -> None:
    if config.blind is None:
        return
    if config.blind.token_env is None and config.blind.token_file is None:
        raise UserError("blind.token_env: required (or token_file), because blind tests spend your keys")
    if config.listen is None:
        raise UserError("blind: blind tests are served on the traffic port, which `listen: null` turns off")
    if not targets:
        raise UserError("blind: needs at least one target to hide")

    for name in config.blind.pool:
        if name not in targets:
            raise UserError(f"blind.pool: no target {name!r}; {suggestion(name, targets)}")

    pool = [DIALECTS[targets[name].api] for name in config.blind.pool or targets]
    unable = [dialect for dialect in pool if not dialect.has_blind_tests]
    if unable and (config.blind.pool or unable == pool):
        raise UserError(f"blind.pool: blind tests do not support targets with `api: {unable[0].api}`")
