"""Where ``check`` and ``bank enroll`` connect: from flags and lmfpd's variables, or from a target."""

import asyncio
import os
import re
import sys
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from servedby.cli.shared.options import parsed
from servedby.cli.shared.terminal import err, warn
from servedby.config.schema import HEADER_NAME, Config, Target
from servedby.config.values import HttpUrl
from servedby.dialects.base import Api, RequestSettings, is_chosen
from servedby.dialects.request import check_extra_body
from servedby.dialects.table import DIALECTS, dialect_of_path
from servedby.errors import UserError
from servedby.http.client import environment_proxy
from servedby.probes.endpoint import Endpoint
from servedby.probes.sender import Sender, load_system_prompt, request_settings
from servedby.secret import Secret

MOST_MODELS_SHOWN = 40

_API_NAMES = {dialect.batch_format.replace("_", ""): api for api, dialect in DIALECTS.items()}
_API_NAMES["cc"] = Api.CHAT


class ConnectionFlags(msgspec.Struct, frozen=True):
    base_url: str | None
    api_key: str | None
    model: str | None
    api: str | None
    effort: str | None
    service_tier: str | None
    no_stream: bool
    headers: list[str]


def choose_target(config: Config | None, name: str | None) -> Target | None:
    if config is None:
        if name is not None:
            raise UserError("--target needs --config")
        return None

    target = config.targets[0] if name is None and len(config.targets) == 1 else config.target(name or "")
    if target is None:
        names = ", ".join(target.name for target in config.targets) or "none"
        problem = "--config needs --target" if name is None else f"--target: there is no target {name!r}"
        raise UserError(f"{problem}; the configuration has {names}")
    return target


def connect(
    flags: ConnectionFlags, config: Config | None, target: Target | None
) -> tuple[Endpoint, RequestSettings]:
    """A flag wins over the target. With a target, variables are ignored, as they could misdirect its key."""
    endpoint, settings = (
        _from_target(flags, config, target) if config and target else _from_environment(flags)
    )

    endpoint = replace(endpoint, headers=endpoint.headers | dict(map(_header, flags.headers)))
    settings = replace(
        settings,
        api=parsed("--api", _parse_api, flags.api) if flags.api is not None else settings.api,
        model=_typed("--model", flags.model) or settings.model,
        stream=settings.stream and not flags.no_stream,
        reasoning_effort=_typed("--effort", flags.effort) or settings.reasoning_effort,
        service_tier=flags.service_tier or settings.service_tier,
    )

    named = dialect_of_path(urlsplit(endpoint.url).path)
    if named and named.api is not settings.api:
        raise UserError(f"the URL ends in {named.path}, which does not match --api {settings.api}")

    dialect, tier = DIALECTS[settings.api], settings.service_tier
    if tier and is_chosen(tier) and not dialect.sends_tier(tier):
        warn(f"{dialect.title} has no service tier {tier}, so none is sent")

    return endpoint, settings if settings.model else replace(settings, model=_pick_model(endpoint, settings))


def _from_target(flags: ConnectionFlags, config: Config, target: Target) -> tuple[Endpoint, RequestSettings]:
    if flags.base_url is not None or flags.api_key is not None:
        raise UserError("--config gives the URL and the key, so leave out --base-url and --api-key")
    try:
        check_extra_body(target.body)
    except ValueError as error:
        raise UserError(f"target {target.name}: body: {error}") from None

    settings = replace(request_settings(target), system_prompt=load_system_prompt(target.system_prompt_file))
    return Endpoint.for_target(config, target), settings


def _from_environment(flags: ConnectionFlags) -> tuple[Endpoint, RequestSettings]:
    base_url = _typed("--base-url", flags.base_url or os.environ.get("BASE_URL"))
    key = _typed("--api-key", flags.api_key or os.environ.get("API_KEY"))
    model = _typed("--model", flags.model or os.environ.get("MODEL"))
    if not base_url:
        raise UserError("give the endpoint with --base-url (-b) or BASE_URL, or use --config or --input")
    if not key:
        raise UserError(
            "give the key with --api-key (-k) or API_KEY; any word will do for a server without keys"
        )

    url = parsed("--base-url", HttpUrl.parse, base_url)
    named = dialect_of_path(urlsplit(url).path)
    settings = RequestSettings(api=named.api if named else Api.RESPONSES, model=model)
    return Endpoint(url=url, key=Secret(key), proxy=environment_proxy(url)), settings


def _typed(flag: str, text: str | None) -> str:
    value = (text or "").strip()
    if not value.isprintable():
        raise UserError(f"{flag}: holds a line break or another character that can't be sent")
    return value


def _header(text: str) -> tuple[str, Secret]:
    """The message quotes nothing, because a header may hold a key."""
    name, colon, value = _typed("--header", text).partition(":")
    if not (colon and HEADER_NAME.fullmatch(name.strip())):
        raise UserError("--header: give a name, a colon and a value, such as 'X-Team: search'")
    return name.strip(), Secret(value.strip())


def _parse_api(text: str) -> Api:
    prefix = re.sub(r"[-_/]", "", text.strip().lower())
    for name, api in _API_NAMES.items():
        if prefix and name.startswith(prefix):
            return api
    raise ValueError(f"{text!r} is not responses, chatcompletion (cc), message or gemini")


def _pick_model(endpoint: Endpoint, settings: RequestSettings) -> str:
    advice = "give the model with --model (-m) or MODEL"
    if not (sys.stdin.isatty() and err.is_terminal):
        raise UserError(advice)

    try:
        models = asyncio.run(_list_models(endpoint, settings))
    except UserError as error:
        raise UserError(f"{advice}; the upstream's models could not be listed: {error}") from None
    if not models:
        raise UserError(f"{advice}; the upstream lists none")

    matching = models
    while True:
        for number, name in enumerate(matching[:MOST_MODELS_SHOWN], start=1):
            err.print(f"{number:>3}  {name}")
        if len(matching) > MOST_MODELS_SHOWN:
            err.print(f"     and {len(matching) - MOST_MODELS_SHOWN} more", style="dim")

        choice = err.input("Model (a number, or part of a name): ", markup=False).strip()
        if choice in models:
            return choice
        if choice.isdecimal() and 1 <= int(choice) <= min(len(matching), MOST_MODELS_SHOWN):
            return matching[int(choice) - 1]

        matching = [name for name in models if choice.lower() in name.lower()]
        if len(matching) == 1 and choice:
            return matching[0]
        if not matching:
            err.print("No model has that in its name.")
            matching = models


async def _list_models(endpoint: Endpoint, settings: RequestSettings) -> list[str]:
    async with Sender(endpoint, settings) as sender:
        return await sender.list_models()
