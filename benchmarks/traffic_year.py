"""A year of honest, simulated traffic through its detectors: ``python -m benchmarks.traffic_year``.

Each target has a model of one of five families, and its work changes four times a year: in size, style of
text, share of agents and difficulty. Every other target is a router, whose hosts have caches of their own and
count tools differently. Sizes are drawn directly and given to the proxy's own bounds, so no text is read.
"""

import argparse
import dataclasses
import itertools
import random
from collections import Counter
from collections.abc import Iterator

from servedby.conversations import bounds
from servedby.conversations.counts import Counts, Growth, Prefix
from servedby.conversations.families import family_of
from servedby.conversations.kind import RequestKind, size_of
from servedby.conversations.sizes import Size, total
from servedby.detectors.base import Answer, Context, Policy, Topic
from servedby.detectors.table import DETECTORS
from servedby.detectors.window import Labels, Sample, Window
from servedby.dialects.base import Api
from servedby.dialects.shape import Shape
from servedby.dialects.usage import Usage

TARGETS = 20
MOST_TICKETS = 4
DAY = 24 * 3600
DAYS_A_WORKLOAD = 73
ROUNDS_A_DAY = 2
PROBES_A_ROUND = 6
TRAFFIC_DETECTORS = [detector for detector in DETECTORS.values() if detector.topic is Topic.TRAFFIC]

_FIELDS = ("completion_tokens", "prompt_tokens", "total_tokens")
HOSTS = (
    Shape(Api.CHAT, True, "chatcmpl-", 29, _FIELDS),
    Shape(Api.CHAT, True, "chatcmpl-", 36, (*_FIELDS, "total_time")),
    Shape(Api.CHAT, True, "", 32, _FIELDS),
)
MIXES = ((1, 1, 1), (1, 1, 0), (7, 3, 0), (8, 1, 1), (95, 5, 0))
TEMPLATE_SPREADS = (0.01, 0.05, 0.25)  # How differently hosts count tools.
SWITCH_SHARES = (1, 1, 0.02)  # Of requests for which a router chooses its host anew.

# Each model's tokens for one of ours: the range of a workload's mean on prose, and on code.
MODELS = {
    "claude-sonnet-4-5": ((1.07, 1.15), (1.15, 1.35)),
    "claude-opus-4-8": ((1.38, 1.47), (1.45, 1.65)),
    "gpt-6-sol": ((1, 1), (1, 1)),
    "gemini-3-flash": ((1, 1.08), (1.08, 1.25)),
    "acme-writer-2": ((1, 1.1), (1, 1.15)),
}
MISS_SHARES = (0.002, 0.002, 0.03, 0.1)  # Of a host's cache.
LOST_AT_USERS_TURN = 0.4
STRAY_SHARE = 0.005  # Of replies that name a fallback model, and of those that are served at a lesser tier.
LONGEST_CONVERSATION = 180_000


@dataclasses.dataclass
class Workload:
    size: float  # Of a system prompt.
    tools: int
    agent_share: float
    code_share: float
    difficulty: float
    ratios: list[float]  # On prose and on code.


class HonestTarget:
    def __init__(self, seed: int) -> None:
        self._rng = rng = random.Random(seed)
        self.model = list(MODELS)[seed // 2 % len(MODELS)]
        self._family = family_of(self.model)
        self._mix = rng.choice(MIXES) if seed % 2 else (1, 0, 0)
        self._templates = [0.7 + rng.choice(TEMPLATE_SPREADS) * rng.random() for _ in HOSTS]
        self._switch_share, self._miss_share = rng.choice(SWITCH_SHARES), rng.choice(MISS_SHARES)
        self._reasons, self._keeps_reasoning = rng.random() < 2 / 3, rng.random() < 1 / 2
        self.change_workload()

    def change_workload(self) -> None:
        rng = self._rng
        self._work = Workload(
            size=10 ** rng.uniform(2, 4.3),
            tools=round(10 ** rng.uniform(2.3, 4.2)),
            agent_share=rng.choice((0, 0.3, 1, 1)),
            code_share=rng.random(),
            difficulty=2 ** rng.uniform(-1, 1),
            ratios=[rng.uniform(*each) for each in MODELS[self.model]],
        )

    def probe(self) -> Answer:
        return Answer((), input_tokens=150, reported_model=self.model, shape=HOSTS[self._host()])

    def samples(self) -> Iterator[tuple[Labels, Sample]]:
        while True:
            yield from self._conversation()

    def _host(self) -> int:
        return self._rng.choices(range(len(HOSTS)), self._mix)[0]

    def _text(self, usual: float, quirk: float, calls: int = 0) -> tuple[Size, int]:
        """A turn as we measure it, and the tokens that it really takes."""
        rng, family = self._rng, self._family
        tokens, is_code = 1 + round(usual * rng.lognormvariate(0, 1)), rng.random() < self._work.code_share
        ratio = 1.0
        if not family.is_exact:
            ratio = self._work.ratios[is_code] * quirk * rng.lognormvariate(0, 0.06 if is_code else 0.02)
        size = Size(tokens, tokens * (is_code and not family.is_exact), turns=1, calls=calls)
        return size, round(tokens * ratio + 3 + 0.8 * family.call * calls)

    def _conversation(self) -> Iterator[tuple[Labels, Sample]]:
        rng, work, family = self._rng, self._work, self._family
        is_agent, quirk, name = (
            rng.random() < work.agent_share,
            rng.lognormvariate(0, 0.02),
            rng.getrandbits(32),
        )
        difficulty = work.difficulty * rng.lognormvariate(0, 0.5)
        size, tokens = self._text(work.size, quirk)
        size = size._replace(tools=work.tools * is_agent)

        host, cached, thoughts = self._host(), [0] * len(HOSTS), 0
        before, added, in_loop, was_in_loop = 0, Size(), False, False
        for turn in range(1 + int(rng.expovariate(1 / 60 if is_agent else 1 / 4))):
            last_host, host = host, self._host() if rng.random() < self._switch_share else host
            billed = tokens + thoughts + round(size.tools * self._templates[host])
            if billed > LONGEST_CONVERSATION:
                return

            may_be_lost = not in_loop and (is_agent or self._reasons)
            is_lost = rng.random() < (LOST_AT_USERS_TURN if may_be_lost else self._miss_share)
            may_be_lost = may_be_lost or host != last_host
            read, cached[host] = 0 if is_lost else min(cached[host], billed), billed
            dropped = 0 if in_loop else size.reasoning - added.reasoning
            growth = bounds.added_to_input(billed - before, added, family, dropped=dropped)
            template, droppable = bounds.template_difference(size, family), 0 if in_loop else size.reasoning
            step = Growth(before, growth, in_loop - was_in_loop, template, droppable=droppable)

            calls = is_agent and rng.random() < 0.85
            written, output = self._text(150, quirk, calls)
            reasoning = round(300 * difficulty * rng.lognormvariate(0, 0.8)) if self._reasons else 0
            seal = round(1130 + reasoning * rng.lognormvariate(1.8, 0.15))
            counts = Counts(
                name,
                turn,
                bounds.whole_input(billed, size, family),
                step if turn else None,
                Prefix(before, may_be_lost, name) if before >= family.shortest_cached else None,
                output=bounds.output(output, written, family, 0),
                reasoning=reasoning,
                sealed=bounds.sealed_reasoning(reasoning, seal, family)
                if reasoning and family.is_exact
                else None,
            )
            usage = Usage(billed, output + reasoning, reasoning, read)
            kind = RequestKind(Api.CHAT, is_agent, in_loop, size=size_of(billed))
            yield self._labels(host, kind), Sample(f"req_{name}_{turn}", name + turn, usage, None, counts)

            given, given_tokens = self._text(300 if calls else 60, quirk)
            before, was_in_loop, in_loop = billed, in_loop, calls
            thoughts = thoughts + reasoning if in_loop or self._keeps_reasoning else 0
            added = total((written, given, Size(reasoning=reasoning)))
            size, tokens = total((size, added)), tokens + output + given_tokens

    def _labels(self, host: int, kind: RequestKind) -> Labels:
        return Labels(
            HOSTS[host],
            model="sim-dune-max" if self._rng.random() < STRAY_SHARE else f"{self.model}-2026-03-01",
            tier="default" if self._rng.random() < STRAY_SHARE else "priority",
            kind=kind,
            asked_tier="priority",
        )


def tickets_of(seed: int, days: int, samples_a_day: int, days_a_workload: int = DAYS_A_WORKLOAD) -> list[str]:
    """The kind and summary of each ticket that was raised."""
    target, tickets, standing = HonestTarget(seed), list[str](), set[str]()
    memories = {detector.kind: detector.memory() for detector in TRAFFIC_DETECTORS}
    samples, policy = target.samples(), Policy(None, 0, model=target.model)

    for step in range(ROUNDS_A_DAY * days):
        if step and step % (ROUNDS_A_DAY * days_a_workload) == 0:
            target.change_workload()
        context = Context(step * DAY / ROUNDS_A_DAY, step, policy, None)

        # A ticket that opens and ends within a long window would be missed, so the windows are short.
        drawn = [next(samples) for _ in range(samples_a_day // ROUNDS_A_DAY)]
        windows = (Window.of(10, drawn[start : start + 10]) for start in range(0, len(drawn), 10))
        observations = (*windows, *(target.probe() for _ in range(PROBES_A_ROUND)))
        for detector, seen in itertools.product(TRAFFIC_DETECTORS, observations):
            if finding := detector.step(memories[detector.kind], seen, context):
                memories[detector.kind] = finding.memory
                if finding.alert and detector.kind not in standing:
                    tickets.append(f"{detector.kind}: {target.model}: {finding.alert.summary}")
                standing = standing | {detector.kind} if finding.alert else standing - {detector.kind}
    return tickets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples-a-day", type=int, default=120, help="for each target")
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    tickets = Counter[str]()
    for seed in range(options.seed * TARGETS, (options.seed + 1) * TARGETS):
        for ticket in tickets_of(seed, options.days, options.samples_a_day, max(options.days // 5, 1)):
            print(f"target {seed}: {ticket}", flush=True)
            tickets[ticket.partition(":")[0]] += 1

    print(
        f"{TARGETS} honest simulated targets, {options.days * options.samples_a_day:,} sampled requests each"
    )
    print(f"tickets in {options.days} days: {tickets.total()} {dict(tickets)}")
    raise SystemExit(tickets.total() > MOST_TICKETS)


if __name__ == "__main__":
    main()
