"""``servedby serve``"""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import structlog
import typer
from msgspec.structs import replace
from yarl import URL

from servedby import preflight
from servedby.app import App
from servedby.cli.shared.options import parsed
from servedby.cli.shared.runtime import run_proxy
from servedby.config.loading import complete, load_config
from servedby.config.schema import Config, Target, Upstream
from servedby.config.values import Address, HttpUrl
from servedby.errors import UserError
from servedby.logs import STDERR, configure_logging

log = structlog.get_logger()

app = typer.Typer()

_LOCAL_NAMES = ("127.0.0.1", "localhost")


@app.command()
def serve(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The configuration.")] = None,
    upstream: Annotated[str | None, typer.Option(metavar="URL", help="The provider's base URL.")] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A model to audit; repeatable.")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="Holds the probes' key.", show_default="OPENAI_API_KEY")
    ] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", show_default="127.0.0.1:8080")] = None,
    admin_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", show_default="127.0.0.1:9780")
    ] = None,
    bank: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="A site URL, a file or a folder.")
    ] = None,
    data_dir: Annotated[Path | None, typer.Option(help="For the database and the bank's cache.")] = None,
) -> None:
    """Forward traffic to an upstream, and audit the models behind it. SIGHUP reloads the configuration."""
    if config is not None and (upstream or model or api_key_env):
        raise UserError("--config names the upstreams and targets; leave out --upstream, --model and the key")

    def load() -> Config:
        settings = load_config(config) if config else _from_flags(upstream, model or [], api_key_env)
        settings = _overridden(settings, listen, admin_listen, bank, data_dir)
        preflight.check(settings, str(config or "the command line"))
        _refuse_a_loop(settings)
        return settings

    settings = load()
    configure_logging()
    run_proxy(_serve(settings, load))


def _from_flags(url: str | None, models: list[str], key_variable: str | None) -> Config:
    if url is None:
        raise UserError("give --upstream URL or --config FILE; `servedby demo` needs neither")
    if not all(model.strip() for model in models):
        raise UserError("--model: the name is empty")

    upstream = Upstream(
        url=parsed("--upstream", HttpUrl.parse, url), api_key_env=key_variable or "OPENAI_API_KEY"
    )
    targets = tuple(Target(model=model) for model in dict.fromkeys(models))
    return complete(Config(upstreams={"main": upstream}, targets=targets))


def _overridden(
    config: Config, listen: str | None, admin_listen: str | None, bank: str | None, data_dir: Path | None
) -> Config:
    if listen is not None:
        config = replace(config, listen=parsed("--listen", Address.parse, listen))
    if admin_listen is not None:
        address = parsed("--admin-listen", Address.parse, admin_listen)
        config = replace(config, admin=replace(config.admin, listen=address))
    if bank is not None:
        config = replace(config, bank=replace(config.bank, source=bank))
    return replace(config, data_dir=data_dir or config.data_dir)


def _refuse_a_loop(config: Config) -> None:
    """Each request would come back to us until no connection was left."""
    if (listen := config.listen) is None:
        return

    takes_local = listen.host in (*_LOCAL_NAMES, "0.0.0.0")
    own_hosts = (listen.host, *_LOCAL_NAMES) if takes_local else (listen.host,)
    for name, upstream in config.upstreams.items():
        url = URL(upstream.url)
        if url.host in own_hosts and url.port == listen.port and upstream.proxy is None:
            advice = "give the provider's URL, or listen on another port"
            raise UserError(f"upstreams.{name}.url: {listen} is this proxy's own address; {advice}")


async def _serve(config: Config, load: Callable[[], Config]) -> None:
    signals: asyncio.Queue[str] = asyncio.Queue()
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        asyncio.get_running_loop().add_signal_handler(signal.Signals[name], signals.put_nowait, name)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # `__main__` has held it back until now.

    async with App(config, load) as proxy:
        while await signals.get() == "SIGHUP":
            with contextlib.suppress(UserError):  # Logged, and shown in a metric.
                await proxy.reload()

    if proxy.database.is_busy:
        log.warning("exiting without waiting for the database")
        STDERR.finish()
        os._exit(0)  # A normal exit would wait for its threads, which nothing can interrupt.
