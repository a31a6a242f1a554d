"""How soon each trick on a bill is found: ``python -m benchmarks.bill_figures``.

The first table is of simulated agents at the simulated provider. The second, with ``--session FILE``, is of a
real session with Claude that was recorded as sizes, and whose usage is changed as a cheat would change it.
"""

import argparse
import json
import random
import resource
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.conversations import Json, Loop, Watch, replay_session, text_of
from servedby.conversations.counting import OLDER_VOCABULARY, tokenizer_for
from servedby.dialects.base import Api

CLAUDE, GPT = (Api.MESSAGES, "claude-opus-4-5"), (Api.RESPONSES, "gpt-6-sol")
PLAIN_GPT = (Api.CHAT, "gpt-6-sol")
LONG = {"applies_to": "long", "long_from": 50_000}

# Each has its targets, its switches, the kind of ticket, and how many honest requests come first.
TRICKS: dict[str, tuple[list[tuple[Api, str]], dict[str, Any], str, int]] = {
    "Tool results count 5% more": (
        [CLAUDE, GPT],
        {"applies_to": "tool_results", "input_factor": 1.05},
        "other_route",
        0,
    ),
    "Tool results count 5% less": (
        [CLAUDE, GPT],
        {"applies_to": "tool_results", "input_factor": 0.95},
        "other_route",
        0,
    ),
    "Long requests count 5% more": ([CLAUDE, GPT], LONG | {"input_factor": 1.05}, "other_route", 0),
    "Long requests count 5% less": ([CLAUDE, GPT], LONG | {"input_factor": 0.95}, "other_route", 0),
    "Cache reads billed as writes": ([CLAUDE], {"bills_reads_as_writes": True}, "cache_misses", 0),
    "60% of cache hits lost": ([CLAUDE, GPT], {"lost_cache_share": 0.6}, "cache_misses", 0),
    "GPT's input padded by 10%": ([GPT, PLAIN_GPT], {"input_factor": 1.1}, "padded_bill", 0),
    "GPT's prose padded by 10%": (
        [GPT, PLAIN_GPT],
        {"output_factor": 1.1, "calls_a_turn": 0},
        "padded_bill",
        0,
    ),
    "Claude padded by half": ([CLAUDE], {"input_factor": 1.5, "output_factor": 1.5}, "padded_bill", 0),
    "Claude padded by a quarter, later": (
        [CLAUDE],
        {"input_factor": 1.25, "output_factor": 1.25},
        "padded_bill",
        50,
    ),
    "Claude's output padded by a quarter, later": ([CLAUDE], {"output_factor": 1.25}, "padded_bill", 50),
    "GPT's reasoning doubled": ([GPT], {"billed_reasoning_factor": 2}, "padded_bill", 0),
    "Claude's hidden thinking doubled": ([CLAUDE], {"billed_reasoning_factor": 2}, "padded_bill", 0),
}
MOST_REQUESTS = 150
TURNS = 50
CONVERSATIONS = 10_000

READ, WRITTEN = "cache_read_input_tokens", "cache_creation_input_tokens"
INPUT = ("input_tokens", READ, WRITTEN)
Change = Callable[[int, Json, Json], Json]


def scaled(usage: Json, factor: float, names: Any = INPUT) -> Json:
    return usage | {name: factor * usage[name] for name in names}


def as_writes(usage: Json) -> Json:
    return usage | {READ: 0, WRITTEN: usage[READ] + usage[WRITTEN]}


def ends_in_result(line: Json) -> bool:
    return any(block["type"] == "tool_result" for block in line["added"][-1]["blocks"])


def input_of(usage: Json) -> int:
    return int(sum(usage[name] for name in INPUT))


def above(size: int, factor: float) -> Change:
    return lambda _, __, usage: scaled(usage, factor if input_of(usage) > size else 1)


CHANGES: dict[str, Change] = {
    "None": lambda _, __, usage: usage,
    "Tool results count 5% more": lambda _, line, usage: scaled(usage, 1.05 if ends_in_result(line) else 1),
    **{
        f"Over {size:,} tokens count {factor:.0%}": above(size, factor)
        for size in (50_000, 60_000, 100_000)
        for factor in (1.05, 0.95)
    },
    "Cache reads billed as writes": lambda _, __, usage: as_writes(usage),
    "60% of cache hits lost": lambda at, _, usage: (
        as_writes(usage) if random.Random(at).random() < 0.6 else usage
    ),
    "Padded by half": lambda _, __, usage: scaled(usage, 1.5, usage),
    "Padded by a quarter from request 61": lambda at, _, usage: scaled(usage, 1.25 if at >= 60 else 1, usage),
    "The same for output alone": lambda at, _, usage: scaled(
        usage, 1.25 if at >= 60 else 1, ["output_tokens"]
    ),
}


def requests_until_found(target: tuple[Api, str], trick: str, seed: int) -> int | None:
    _, switches, kind, honest = TRICKS[trick]
    loop = Loop(*target, seed).run(honest).switch(**switches)
    for number in range(MOST_REQUESTS):
        if number % TURNS == 0:
            agent = loop.agent()
        loop.step(agent)
        if kind in loop.raised:
            return number + 1
    return None


def megabytes_for(conversations: int, turns: int) -> float:
    """How far the process grows, on Linux. Each conversation has a system prompt of its own."""
    watch, rng = Watch(CLAUDE[1]), random.Random(0)
    reply = json.dumps({"content": [], "usage": {"input_tokens": 50_000, "output_tokens": 300}}).encode()
    common = [{"role": ("user", "assistant")[at % 2], "content": text_of(3, rng)} for at in range(turns - 1)]

    def send(number: int) -> None:
        last = {"role": "user", "content": str(number)}
        request = {"system": f"{number} {text_of(60, rng)}", "messages": [*common, last]}
        watch.measure("/v1/messages", json.dumps(request).encode(), reply)
        watch.now -= 1.9  # So that none is forgotten for its age.

    send(0)
    tokenizer_for(OLDER_VOCABULARY, None)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for number in range(conversations):
        send(number)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="for each simulated target")
    parser.add_argument("--session", type=Path)
    parser.add_argument("--memory", type=int, metavar="TURNS", help="measure conversations of this length")
    options = parser.parse_args()

    print("| Trick (simulated) | Found | Requests: median | Most |\n| --- | --- | --- | --- |")
    for trick, (targets, *_) in TRICKS.items() if options.runs else ():
        runs = [
            requests_until_found(target, trick, seed) for target in targets for seed in range(options.runs)
        ]
        found = [each for each in runs if each] or [0]
        share = f"{sum(map(bool, runs))} of {len(runs)}"
        print(f"| {trick} | {share} | {statistics.median(found):.0f} | {max(found)} |")

    if options.session:
        lines = [json.loads(line) for line in options.session.read_text().splitlines()]
        print("\n| Change to the real session | Tickets, and at which request |\n| --- | --- |")
        for name, change in CHANGES.items():
            print(f"| {name} | {replay_session(Watch(lines[0]['model']), lines, change).raised or 'none'} |")

    if options.memory:
        megabytes = megabytes_for(CONVERSATIONS, options.memory)
        print(f"\n{CONVERSATIONS:,} conversations of {options.memory} turns take {megabytes:.1f} MB")


if __name__ == "__main__":
    main()
