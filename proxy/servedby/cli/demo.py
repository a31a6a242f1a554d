"""``servedby demo``"""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from servedby.admin import queries
from servedby.app import App
from servedby.cli.options import parsed
from servedby.cli.runtime import run_proxy
from servedby.cli.target_view import print_target
from servedby.cli.terminal import out
from servedby.config.loading import complete
from servedby.config.schema import Admin, BankSettings, Config, Price, Target, TargetBudget, Upstream
from servedby.config.values import Address, Duration, HttpUrl
from servedby.detectors.alert import Severity
from servedby.detectors.verdict import Verdict
from servedby.errors import UserError
from servedby.fingerprint.drift import DriftState
from servedby.http.client import BROKEN, open_session
from servedby.logs import configure_logging
from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS
from servedby.simulator.provider import Provider

TARGETS = {"flagship": "sim-aurora-pro", "workhorse": "sim-dune-max", "fast": "sim-cirrus-flash"}
SWAPPED = "flagship"
IMPOSTOR = "sim-basalt-small"
UNAUDITED = "sim-dune-lite"

INTERVAL = Duration(2)
STEP_SECONDS = 90

app = typer.Typer()


@app.command()
def demo(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", show_default="any free port")] = "127.0.0.1:0",
    admin_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", show_default="127.0.0.1:9780, or any free port")
    ] = None,
    stay: Annotated[
        bool | None,
        typer.Option("--stay/--exit", help="Run on after the swap.", show_default="on a terminal"),
    ] = None,
) -> None:
    """Run the real proxy against a simulated provider, offline, and watch it catch a swap."""
    addresses = (
        parsed("--listen", Address.parse, listen),
        parsed("--admin-listen", Address.parse, admin_listen) if admin_listen else _if_free(Admin().listen),
    )
    configure_logging(logging.WARNING)

    with tempfile.TemporaryDirectory(prefix="servedby-demo-") as folder:
        run_proxy(_demo(Path(folder), *addresses, stay=sys.stdout.isatty() if stay is None else stay))


def _if_free(address: Address) -> Address:
    """A real proxy may be running here already."""
    try:
        socket.create_server((address.host, address.port)).close()
    except OSError:
        return Address(address.host, 0)
    return address


async def _demo(folder: Path, listen: Address, admin_listen: Address, *, stay: bool) -> None:
    out.print("All data in this demo is simulated: the provider, its models and the bank.\n", style="bold")

    async with Provider() as provider:
        config = _configuration(folder, provider.url, listen, admin_listen)
        async with App(config, lambda: config) as proxy:
            traffic = asyncio.create_task(_act_as_apps(f"http://{proxy.address}/v1/chat/completions"))
            story = asyncio.create_task(_story(proxy, provider, stay=stay))
            for stop in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(stop, story.cancel)

            await asyncio.wait([story])
            traffic.cancel()

    if not story.cancelled():
        story.result()


def _configuration(folder: Path, upstream: str, listen: Address, admin_listen: Address) -> Config:
    bank = folder / "unified_reference.jsonl"
    bank.write_bytes(reference_file(MODELS))

    budget = TargetBudget(probes_per_day=150_000, tokens_per_day=300_000_000)
    price = Price(input=2, output=8)
    config = Config(
        upstreams={"simulator": Upstream(url=HttpUrl(upstream))},
        targets=tuple(
            Target(name=name, model=model, interval=INTERVAL, budget=budget, price=price)
            for name, model in TARGETS.items()
        ),
        listen=listen,
        admin=Admin(listen=admin_listen),
        data_dir=folder,
        bank=BankSettings(source=str(bank)),
        false_alarms_per_year=3600
        / INTERVAL,  # Each round is judged as strictly as an hourly one by default.
    )
    return complete(config)


async def _story(proxy: App, provider: Provider, *, stay: bool) -> None:
    model = TARGETS[SWAPPED]
    out.print(f"Apps' base URL  http://{proxy.address}/v1")
    out.print(f"Status page     http://{proxy.admin_address}/")
    out.print(f"Metrics         http://{proxy.admin_address}/metrics")

    out.print(f"\n1. You pay for {model}. The proxy probes it every {INTERVAL}.\n", style="cyan")
    await _show_when(proxy, lambda verdict: bool(verdict.attribution) and verdict.drift is DriftState.STABLE)

    out.print(f"\n2. The provider swaps in {IMPOSTOR}. Its replies still say {model}.\n", style="cyan")
    provider.swap(IMPOSTOR, model=model)
    await _show_when(
        proxy, lambda verdict: verdict.attribution_changes > 0 and verdict.severity is Severity.PAGE
    )

    out.print("\nThe swap was caught from the probes' answers alone.", style="cyan")
    if stay:
        out.print("Have a look at the status page. Ctrl-C ends the demo.")
        await asyncio.Event().wait()


async def _show_when(proxy: App, is_reached: Callable[[Verdict], bool]) -> None:
    for _ in range(STEP_SECONDS * 5):
        view = proxy.board.view(SWAPPED)
        if view is not None and is_reached(view.status.verdict):
            print_target(queries.target(proxy, f"http://{proxy.admin_address}", view), with_advice=False)
            return
        await asyncio.sleep(0.2)
    raise UserError(f"the proxy reached no verdict in {STEP_SECONDS} seconds")


async def _act_as_apps(url: str) -> None:
    async with await open_session() as session:
        while True:
            for model in (*TARGETS.values(), UNAUDITED):
                messages = [{"role": "user", "content": "Hello!"}]
                body = {
                    "model": model,
                    "messages": messages,
                    "stream": True,
                    "stream_options": {"include_usage": True},
                }
                with contextlib.suppress(*BROKEN):
                    async with session.post(url, json=body) as reply:
                        await reply.read()
                await asyncio.sleep(0.1)
