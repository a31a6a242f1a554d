"""A year of honest, simulated traffic through its detectors: ``python -m benchmarks.traffic_year``.

Each target has a tokenizer of its own, and its workload changes four times a year: in size, kind of text,
tools and difficulty. Requests come in conversations, which grow and share their quirks. Every other target is
a router with a steady mix of hosts. The samples are made directly, so the data plane is not part of this.
"""

import argparse
import dataclasses
import itertools
import random
from collections import Counter
from collections.abc import Iterator

from servedby.detectors.base import Answer, Context, Policy, Topic
from servedby.detectors.table import DETECTORS
from servedby.detectors.window import Billed, Labels, Measured, Window
from servedby.dialects.base import Api
from servedby.dialects.shape import Shape

TARGETS = 20
MOST_TICKETS = 4
DAY = 24 * 3600
DAYS_A_WORKLOAD = 73
PROBES_A_WINDOW = 12  # Three an hour.
MODEL = "sim-aurora-pro"
TRAFFIC_DETECTORS = [detector for detector in DETECTORS.values() if detector.topic is Topic.TRAFFIC]

_FIELDS = ("completion_tokens", "prompt_tokens", "total_tokens")
HOSTS = (
    Shape(Api.CHAT, True, "chatcmpl-", 29, _FIELDS),
    Shape(Api.CHAT, True, "chatcmpl-", 36, (*_FIELDS, "total_time")),
    Shape(Api.CHAT, True, "", 32, _FIELDS),
)
MIXES = ((1, 1, 1), (1, 1, 0), (7, 3, 0), (8, 1, 1), (95, 5, 0))

# The tokens that each kind of text takes, as a share of its upper bound.
KINDS = {"ascii000": 0.46, "ascii010": 0.5, "ascii021": 0.55, "cjk500": 0.4, "alphabet400": 0.35}
STRAY_SHARE = 0.005  # Of replies that name a fallback model, and of those that are served at a lesser tier.


@dataclasses.dataclass
class Workload:
    size: float
    kinds: list[str]
    tool_share: float
    difficulty: float
    density: float  # Another workload of the same kind of text differs by up to 7%.

    @classmethod
    def draw(cls, rng: random.Random) -> "Workload":
        kinds = rng.sample(sorted(KINDS), rng.choice((1, 2)))
        size, difficulty = 10 ** rng.uniform(2, 4.5), 2 ** rng.uniform(-1, 1)
        return cls(size, kinds, rng.choice((0, 0.3, 1)), difficulty, rng.uniform(0.965, 1.035))


class HonestTarget:
    def __init__(self, seed: int) -> None:
        self._rng = rng = random.Random(seed)
        self._mix = rng.choice(MIXES) if seed % 2 else (1, 0, 0)
        self._tokenizer = rng.uniform(0.9, 1.5)
        self._reasons = rng.random() < 2 / 3
        self.workload = Workload.draw(rng)

    def change_workload(self) -> None:
        self.workload = Workload.draw(self._rng)

    def probe(self) -> Answer:
        return Answer((), input_tokens=150, reported_model=MODEL, shape=self._host())

    def samples(self) -> Iterator[tuple[Labels, Measured]]:
        while True:
            yield from self._conversation()

    def _host(self) -> Shape:
        return self._rng.choices(HOSTS, self._mix)[0]

    def _conversation(self) -> Iterator[tuple[Labels, Measured]]:
        rng, workload = self._rng, self.workload
        kind, has_tools = rng.choice(workload.kinds), rng.random() < workload.tool_share
        density = KINDS[kind] * self._tokenizer * workload.density * rng.lognormvariate(0, 0.04)
        size = workload.size * rng.lognormvariate(0, 0.7)
        difficulty = workload.difficulty * rng.lognormvariate(0, 0.5)

        def billed(most: float, extra: int) -> Billed:
            tokens = most * density * rng.lognormvariate(0, 0.03) + 0.4 * extra
            return Billed(round(tokens), round(most / 5), round(most), extra, kind)

        for turn in range(1 + int(rng.expovariate(1 / 4))):
            answer = 400 * rng.lognormvariate(0, 0.8)
            reasoning = round(600 * difficulty * rng.lognormvariate(0, 0.8)) if self._reasons else 0
            labels = Labels(
                self._host(),
                model="sim-dune-max" if rng.random() < STRAY_SHARE else f"{MODEL}-2026-03-01",
                tier="default" if rng.random() < STRAY_SHARE else "priority",
                asked_tier="priority",
                has_tools=has_tools,
            )
            given = billed(size, 90 + 16 * turn + 900 * has_tools)
            yield labels, Measured(round(2 * size), given, billed(answer, 12), reasoning)
            size += answer + 100 * rng.lognormvariate(0, 1)


def tickets_of(
    seed: int, days: int, samples_a_day: int, days_a_workload: int = DAYS_A_WORKLOAD
) -> Counter[str]:
    """How often each kind of alert was raised. A day has six windows, each followed by probes."""
    target, tickets, standing = HonestTarget(seed), Counter[str](), set[str]()
    memories = {detector.kind: detector.memory() for detector in TRAFFIC_DETECTORS}
    samples, policy = target.samples(), Policy(None, 0, model=MODEL)

    for step in range(6 * days):
        if step and step % (6 * days_a_workload) == 0:
            target.change_workload()
        context = Context(step * DAY / 6, step, policy, None)
        window = Window.of(samples_a_day // 6, [next(samples) for _ in range(samples_a_day // 6)])

        observations = (window, *(target.probe() for _ in range(PROBES_A_WINDOW)))
        for detector, seen in itertools.product(TRAFFIC_DETECTORS, observations):
            if finding := detector.step(memories[detector.kind], seen, context):
                memories[detector.kind] = finding.memory
                if finding.alert and detector.kind not in standing:
                    tickets[detector.kind] += 1
                standing = standing | {detector.kind} if finding.alert else standing - {detector.kind}
    return tickets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples-a-day", type=int, default=120, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    seeds = range(options.seed * TARGETS, (options.seed + 1) * TARGETS)
    tickets = sum((tickets_of(seed, 365, options.samples_a_day) for seed in seeds), Counter[str]())
    print(f"{TARGETS} honest simulated targets, {365 * options.samples_a_day:,} sampled requests each")
    print(f"tickets in the year: {tickets.total()} {dict(tickets)}")
    raise SystemExit(tickets.total() > MOST_TICKETS)


if __name__ == "__main__":
    main()
