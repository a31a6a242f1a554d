"""Follow-ups of a simulated agent, through the whole proxy: ``python -m benchmarks.agent_figures``.

The agent and the provider are both simulated. The proxy has its default settings, with follow-ups on, and a
clock that is moved between requests.
"""

import asyncio
import contextlib
import itertools
import logging
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from typing import Any

import aiohttp

from servedby import logs
from servedby.audit.status import TargetView
from servedby.detectors.verdict import TrafficState
from servedby.dialects.base import Api
from servedby.probes.kinds.follow_up import LEAD_IN
from servedby.simulator.agent import Agent
from servedby.simulator.provider import Provider
from servedby.traffic.sampling.recent import HELD_SECONDS
from tests.support.rig import DAY, HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL

APP_KEY = "sk-app-key-51c0de"

SWAPS: dict[str, dict[str, Any]] = {
    "tool-result turns": {"applies_to": "tool_results"},
    "long contexts": {"applies_to": "long", "long_from": 160_000},
    "sub-agents": {"applies_to": "sub_agents"},
}


class Office:
    """A proxy with follow-ups on, and agents that work through it."""

    def __init__(self, rig: Rig, provider: Provider, http: aiohttp.ClientSession) -> None:
        self.rig, self.provider, self._http = rig, provider, http
        self.states: list[TrafficState] = []  # After each request.
        self.follow_ups: list[Any] = []  # As the provider received them, controls included.

    @property
    def view(self) -> TargetView:
        return self.rig.app.statuses.view("flagship")

    @property
    def alerts(self) -> dict[str, str]:
        return {each.kind: each.severity.value for each in self.view.status.verdict.alerts}

    def _skip(self, seconds: float) -> None:
        """Held requests age by the real clock, so they are dropped here when they would be too old."""
        self.rig.clock.passed += seconds
        if seconds >= HELD_SECONDS:
            for target in self.rig.app.statuses.settings:
                recent = self.rig.app.plane.recent_requests
                while held := recent.held(target):
                    recent.drop(target, held.popitem()[1])

    async def wait(self, seconds: float) -> None:
        self._skip(seconds)
        await self.rig.settle()
        self.follow_ups += [each for each in self.provider.received if LEAD_IN.strip() in str(each.body)]
        self.provider.received.clear()

    async def step(self, agent: Agent, pause: float = 10) -> int:
        """Send the agent's next request, let the proxy do what follows from it, and return the status."""
        exchange = await agent.step(self._http, f"{self.rig.url}/v1")
        await self.wait(0)
        self.states.append(self.view.status.verdict.traffic)
        self._skip(pause)
        return exchange.status

    async def until_alert(self, agents: Iterable[Agent], severity: str = "page") -> bool:
        for agent in agents:
            await self.step(agent)
            if self.alerts.get("follow_up") == severity:
                return True
        return False


@contextlib.asynccontextmanager
async def office(folder: Path, provider: Provider, **target: Any) -> AsyncIterator[Office]:
    config = hourly(folder, provider.url, target={"follow_up": {"key": "app"}, **target})
    async with Rig(folder, config) as rig, aiohttp.ClientSession() as http:
        await rig.settle()
        yield Office(rig, provider, http)


def agent(api: Api = Api.CHAT, seed: int = 0, **options: Any) -> Agent:
    return Agent(api, MODEL, key=APP_KEY, seed=seed, **options)


def team(api: Api, requests: int, seed: int = 0, **options: Any) -> Iterator[Agent]:
    """Whose turn it is. Every fifth request is a sub-agent's, whose conversation is much shorter."""
    main, helper = agent(api, seed, **options), agent(api, seed + 1000, is_sub_agent=True, system_tokens=1200)
    return itertools.islice(itertools.cycle([main, helper, main, main, main]), requests)


async def honest(folder: Path, api: Api, seed: int) -> str:
    async with Provider(seed=seed) as provider, office(folder, provider, api=api.value) as work:
        for each in team(api, 60, seed, result_tokens=1200):
            await work.step(each)
        return f"{work.states[-1]}, share {work.view.checked_share:.0%}, {len(work.follow_ups)} follow-ups"


async def swapped(folder: Path, api: Api, swap: str, seed: int) -> str:
    async with Provider(seed=seed) as provider, office(folder, provider, api=api.value) as work:
        provider.switch(pool={IMPOSTOR: 1}, **SWAPS[swap])
        size = 45_000 if swap == "long contexts" else 9000
        has_paged = await work.until_alert(team(api, 60, seed, system_tokens=size))
        verified = work.states.count(TrafficState.VERIFIED)
        return (
            f"{'a page' if has_paged else 'no page'} after {len(work.follow_ups)}, verified {verified} times"
        )


async def long_days(folder: Path, api: Api, cache_life: float, days: int = 3) -> str:
    """Each day has four sessions of ten requests, of about 150,000 tokens each."""
    async with Provider(seed=0) as provider, office(folder, provider, api=api.value) as work:
        provider.switch(cache_life=cache_life)
        most, refusals, tickets = 0.0, 0, 0
        for session in range(4 * days):
            main = agent(api, session, system_tokens=150_000)
            for _ in range(10):
                await work.step(main)
                status = work.view.status
                most = max(most, work.view.spent.total.tokens)
                refusals += bool(status.budget_refusal or status.job("follow_up").failure)
                tickets += work.view.follow_up_gap is not None
            for _ in range(DAY // 4 // HOUR):
                await work.wait(HOUR)

        sent = f"{len(work.follow_ups)} follow-ups in {days} days"
        held_up = f"held up by the budget at {refusals} of {len(work.states)} requests, a ticket at {tickets}"
        return f"at most {most:,.0f} tokens in 24 hours, {sent}, {held_up}, {work.states[-1]}"


async def main() -> None:
    logs.configure_logging(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary:
        folders = (Path(temporary, str(number)) for number in itertools.count())
        print("| Case | Measured |\n| --- | --- |")
        for seed, api in enumerate(Api):
            print(f"| Honest, {api} | {await honest(next(folders), api, seed)} |")
            for swap in SWAPS:
                print(f"| A swap of {swap}, {api} | {await swapped(next(folders), api, swap, seed)} |")
        for api, life in ((Api.MESSAGES, 300), (Api.RESPONSES, 300), (Api.CHAT, 0)):
            case = f"Long conversations, {api}, {'with a' if life else 'with no'} cache"
            print(f"| {case} | {await long_days(next(folders), api, life)} |")


if __name__ == "__main__":
    asyncio.run(main())
