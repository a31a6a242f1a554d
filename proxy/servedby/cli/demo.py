"""``servedby demo``"""

import asyncio
import contextlib
import itertools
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
from servedby.admin.token import TOKEN_FILE
from servedby.app import App
from servedby.cli.shared.options import parsed
from servedby.cli.shared.runtime import run_proxy
from servedby.cli.shared.target_view import print_target
from servedby.cli.shared.terminal import out, print_result
from servedby.config.loading import complete
from servedby.config.schema import (
    Admin,
    BankSettings,
    Config,
    FollowUpSettings,
    Price,
    Target,
    TargetBudget,
    Upstream,
)
from servedby.config.values import Address, Duration, HttpUrl
from servedby.detectors.alert import Severity
from servedby.detectors.verdict import TrafficState, Verdict
from servedby.dialects.base import Api
from servedby.errors import UserError
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.http.client import BROKEN, open_session
from servedby.logs import configure_logging
from servedby.simulator.agent import Agent
from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS
from servedby.simulator.provider import Provider
from servedby.simulator.switches import Requests

TARGETS = {"flagship": "sim-aurora-pro", "workhorse": "sim-dune-max", "fast": "sim-cirrus-flash"}
SWAPPED, ROUTED = "flagship", "workhorse"
IMPOSTOR = "sim-basalt-small"
UNAUDITED = "sim-dune-lite"

INTERVAL = Duration(2)
STEP_SECONDS = 90  # A step takes a few. This only ends a demo that is stuck.
POLL_SECONDS = 0.1

STEPS_A_CONVERSATION = 10  # Then a new one starts, so that requests stay small however long the demo runs.

app = typer.Typer()


@app.command()
def demo(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", show_default="any free port")] = "127.0.0.1:0",
    admin_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", show_default="127.0.0.1:9780, or any free port")
    ] = None,
    stay: Annotated[
        bool | None,
        typer.Option("--stay/--exit", help="Run on after the last step.", show_default="on a terminal"),
    ] = None,
) -> None:
    """Run the real proxy against a simulated provider, offline, and watch it catch two tricks."""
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
            traffic = asyncio.create_task(_act_as_apps(f"http://{proxy.address}/v1"))
            story = asyncio.create_task(_story(proxy, provider, folder, stay=stay))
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
    follow_ups = {ROUTED: FollowUpSettings(key="app", interval=INTERVAL)}
    # Each round is judged as strictly as an hourly one is by default.
    false_alarms = Duration.parse("1h") / INTERVAL

    config = Config(
        upstreams={"simulator": Upstream(url=HttpUrl(upstream))},
        targets=tuple(
            Target(
                name=name,
                model=model,
                interval=INTERVAL,
                budget=budget,
                price=price,
                follow_up=follow_ups.get(name),
            )
            for name, model in TARGETS.items()
        ),
        listen=listen,
        admin=Admin(listen=admin_listen),
        data_dir=folder,
        bank=BankSettings(source=str(bank)),
        false_alarms_per_year=false_alarms,
    )
    return complete(config)


async def _story(proxy: App, provider: Provider, folder: Path, *, stay: bool) -> None:
    out.print(f"Apps' base URL  http://{proxy.address}/v1")
    out.print(f"Status page     http://{proxy.admin_address}/")
    out.print(f"Metrics         http://{proxy.admin_address}/metrics")

    model = TARGETS[SWAPPED]
    _tell(f"1. You pay for {model}. The proxy probes it every {INTERVAL}.")
    await _show_when(proxy, SWAPPED, _is_settled)

    _tell(f"2. The provider swaps in {IMPOSTOR}. Its replies still say {model}.")
    provider.swap(IMPOSTOR, model=model)
    await _show_when(proxy, SWAPPED, lambda verdict: _pages(verdict) and verdict.attribution_changes > 0)

    model = TARGETS[ROUTED]
    _tell(f"3. A coding agent uses {model}. Follow-ups add the challenge to a copy of one of its requests.")
    await _show_when(proxy, ROUTED, lambda verdict: verdict.traffic is TrafficState.VERIFIED)

    _tell(f"4. The reseller stays honest to probes, but inside the agent's tool loop {IMPOSTOR} answers.")
    provider.switch(model, applies_to=Requests.TOOL_RESULTS, pool={IMPOSTOR: 1})
    await _show_when(
        proxy, ROUTED, lambda verdict: _pages(verdict) and verdict.traffic is TrafficState.DIVERGES
    )

    _tell("Probes caught the swap. Follow-ups caught the trick inside the tool loop, which no probe sees.")
    if stay:
        out.print("Have a look at the status page. Ctrl-C ends the demo.")
        print_result(f"If it asks for a password, that is the admin token in {folder / TOKEN_FILE}")
        await asyncio.Event().wait()


def _tell(text: str) -> None:
    print_result(f"\n{text}\n", "cyan")


def _is_settled(verdict: Verdict) -> bool:
    is_match = verdict.identity is IdentityState.MATCH and verdict.attribution is not None
    return is_match and verdict.drift is DriftState.STABLE


def _pages(verdict: Verdict) -> bool:
    return verdict.severity is Severity.PAGE


async def _show_when(proxy: App, name: str, is_reached: Callable[[Verdict], bool]) -> None:
    for _ in range(round(STEP_SECONDS / POLL_SECONDS)):
        view = proxy.statuses.view(name)
        if view is not None and is_reached(view.status.verdict):
            print_target(queries.target(proxy, f"http://{proxy.admin_address}", view), with_advice=False)
            return
        await asyncio.sleep(POLL_SECONDS)
    raise UserError(f"the proxy reached no verdict in {STEP_SECONDS} seconds")


async def _act_as_apps(url: str) -> None:
    """One simulated agent for each model. Nine of its requests in ten end in a tool result."""
    async with await open_session() as session:
        for seed in itertools.count():
            agents = [
                Agent(Api.CHAT, model, seed=seed, effort=None, system_tokens=1200, result_tokens=100)
                for model in (*TARGETS.values(), UNAUDITED)
            ]
            for agent in agents * STEPS_A_CONVERSATION:
                with contextlib.suppress(*BROKEN):
                    await agent.step(session, url)
                await asyncio.sleep(POLL_SECONDS / 2)
