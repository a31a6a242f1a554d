"""Puts exchanges through the proxy's own measuring and its detectors of traffic, with no sockets."""

import dataclasses
import json
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from servedby.conversations.kind import names_sub_agent
from servedby.detectors import monitor
from servedby.detectors.alert import Alert
from servedby.detectors.base import Context, Disputed, Observation, Policy, Topic
from servedby.detectors.table import DETECTORS
from servedby.detectors.traffic.cases import sum_of
from servedby.detectors.window import Labels, Sample, Window
from servedby.dialects.base import Api
from servedby.dialects.table import route_of
from servedby.simulator.agent import Agent
from servedby.simulator.provider import Provider
from servedby.traffic.sampling.measure import Measurer, Recorded

Json = dict[str, Any]
TRAFFIC_DETECTORS = frozenset(kind for kind, each in DETECTORS.items() if each.topic is Topic.TRAFFIC)

# Each of these is one token, so that a text of any count can be made.
WORDS = re.findall(r" \w+", " the file is read by one test and then each line goes to its own list")


class Watch:
    """One target. Each exchange is a window of its own."""

    def __init__(self, model: str, **policy: Any) -> None:
        self.model = model
        self.now = 1000.0
        self.measurer = Measurer()
        self.samples: list[tuple[Labels, Sample]] = []
        self.state = monitor.MonitorState()
        self.raised: dict[str, int] = {}  # How many exchanges had been seen when each kind was first raised.
        self.disputed = Disputed()
        self._context = Context(0, 0, Policy(None, 0, model=model, **policy), None, only=TRAFFIC_DETECTORS)

    @property
    def alerts(self) -> dict[str, Alert]:
        return {alert.kind: alert for alert in self.state.verdict.alerts}

    def measure(self, path: str, request: bytes, reply: bytes, **more: Any) -> tuple[Labels, Sample]:
        route = route_of(path)
        assert route
        measured = self.measurer.measure(
            Recorded(route[0], self.model, request, reply, self.now, self.now + 0.5, **more)
        )
        self.now += 2
        return measured.labels, measured.sample

    def exchange(self, path: str, request: bytes, reply: bytes, **more: Any) -> Sample:
        labels, sample = self.measure(path, request, reply, **more)
        self.take([(labels, sample)])
        return sample

    def take(self, samples: list[tuple[Labels, Sample]]) -> None:
        self.samples += samples
        self.see(Window.of(len(samples), samples))

    def see(self, seen: Observation) -> None:
        self._keep(monitor.observe(self.state, seen, dataclasses.replace(self._context, at=self.now)))

    def _keep(self, step: monitor.Step) -> None:
        for error in step.errors.values():
            raise error
        self.state = step.state
        self.disputed = sum_of((self.disputed, *step.disputed.values()))
        for kind in self.alerts:
            self.raised.setdefault(kind, len(self.samples))


class Loop(Watch):
    """Simulated agents at the simulated provider."""

    def __init__(self, api: Api, model: str, seed: int = 0, **policy: Any) -> None:
        super().__init__(model, **policy)
        self.api = api
        self.provider = Provider(seed=seed, clock=lambda: self.now)
        self._seeds = iter(range(1000 * seed, 1000 * seed + 1000))

    def switch(self, **switches: Any) -> "Loop":
        self.provider.switch(self.model, **switches)
        return self

    def agent(self, **settings: Any) -> Agent:
        return Agent(self.api, self.model, seed=next(self._seeds), **{"stream": False} | settings)

    def step(self, agent: Agent) -> Sample:
        sent = agent.step_offline(self.provider.respond)
        return self.exchange(
            f"/v1{sent.path}", sent.request, sent.reply, is_sub_agent=names_sub_agent(sent.headers)
        )

    def run(self, requests: int, turns: int = 50, **settings: Any) -> "Loop":
        """One conversation after another, each of this many requests."""
        for number in range(requests):
            if number % turns == 0:
                agent = self.agent(**settings)
            self.step(agent)
        return self


def text_of(tokens: int, rng: random.Random) -> str:
    return "".join(rng.choices(WORDS, k=tokens))


def replay_session(
    watch: Watch,
    lines: Iterable[Json],
    change: Callable[[int, Json, Json], Json] = lambda _, __, usage: usage,
) -> Watch:
    """Replay a session with Claude that was recorded as sizes, with made-up text and its real usage.

    ``change`` gets the number of an exchange, its line and its usage, and returns the usage to report.
    """
    rng, turns, start = random.Random(0), list[Json](), watch.now
    system = [{"type": "text", "text": text_of(2000, rng), "cache_control": {"type": "ephemeral"}}]
    for number, line in enumerate(lines):
        turns += [
            {"role": each["role"], "content": list(_blocks(each["blocks"], rng))} for each in line["added"]
        ]
        *blocks, last = turns[-1]["content"]
        marked = turns[-1] | {"content": [*blocks, last | {"cache_control": {"type": "ephemeral"}}]}
        request = {
            "model": watch.model,
            "max_tokens": 32000,
            "system": system,
            "messages": [*turns[:-1], marked],
        }

        content = list(_blocks(line["reply"], rng))
        usage = {name: round(count) for name, count in change(number, line, line["usage"]).items()}
        reply = {"id": f"msg_{number:024}", "type": "message", "model": watch.model, "content": content}
        reply |= {"stop_reason": "end_turn", "usage": usage}

        watch.now = start + line["seconds"]
        watch.exchange("/v1/messages", json.dumps(request).encode(), json.dumps(reply).encode())
        turns.append({"role": "assistant", "content": content})
    return watch


def _blocks(sizes: list[Json], rng: random.Random) -> Iterator[Json]:
    for size in sizes:
        kind, text = size["type"], text_of(size.get("o200k", 0), rng)
        if kind == "tool_use":
            yield {"type": kind, "id": "toolu_1", "name": "", "input": {"": text}}
        elif kind == "tool_result":
            yield {"type": kind, "tool_use_id": "toolu_1", "content": text}
        elif kind == "thinking":
            yield {
                "type": kind,
                "thinking": text,
                "signature": rng.randbytes(size["signature_characters"] // 2).hex(),
            }
        else:
            yield {"type": "text", "text": text}
