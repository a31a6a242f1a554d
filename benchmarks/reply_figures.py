"""How soon broken replies raise an alarm, and how seldom honest ones do. All traffic here is simulated.

python -m benchmarks.reply_figures
"""

from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any

from benchmarks.conversations import Loop
from benchmarks.figure import Figure, print_table
from servedby.detectors import monitor
from servedby.detectors.base import Context, Policy
from servedby.detectors.window import Labels, Sample, Window
from servedby.dialects.base import Api
from servedby.dialects.shape import Shape
from servedby.replies.result import CallOutcome, Damage, ReplyCheck

KINDS = frozenset(("signature", "broken_tool_calls", "unusable_replies"))
OPUS = "claude-opus-4-8"
RUNS = 60
LONGEST_RUN = 120

# Each has its switches, and the number of requests within which it should be caught.
TRICKS = {
    "Every reply signed by another Claude": ({"pool": {"claude-haiku-4-5": 1}}, 10),
    "One reply in five signed by another Claude": ({"pool": {"claude-haiku-4-5": 1, OPUS: 4}}, 60),
    "One call in ten cut": ({"flaws": {"cut_arguments": 0.1}}, 60),
    "One call in ten left in the text": ({"flaws": {"call_in_text": 0.1}}, 60),
    "One reply in five empty, in chat": ({"flaws": {"empty": 0.2}, "calls_a_turn": 0}, 60),
    "One reply in five empty, in a tool loop": ({"flaws": {"empty": 0.2}}, 60),
}

# An honest year. The rates are guesses, and are above what the recordings show for all but the mistakes.
TARGETS = 20
REPLIES_A_YEAR = 50_000
WINDOWS_A_YEAR = 1000
BROKEN_CALLS = 0.001
UNUSABLE_REPLIES = 0.005
MISTAKES = (0, 0, 0.002, 0.01, 0.03, 0.3)  # Each tool has one of these rates.
SILENT_ENDS = (0, 0, 0.1, 1)  # Each target ends one of these shares of its tasks with an empty turn.
REPEATS_MISTAKE = 0.5
SECONDS_A_YEAR = 365 * 24 * 3600

_LABELS = Labels(Shape.of(Api.CHAT, True, "", ()))


class ReplyWatch(Loop):
    """One target, with only the detectors about replies."""

    def __init__(self, model: str, api: Api = Api.MESSAGES, seed: int = 0, **policy: Any) -> None:
        super().__init__(api, model, seed)
        settings = Policy(**{"expect": None, "false_alarm_rate": 0, "model": model} | policy)
        self._context = Context(0, 0, settings, None, only=KINDS)

    def give(self, *samples: tuple[Labels, Sample]) -> None:
        self.see(Window.of(len(samples), samples))

    def until_alert(self, requests: int) -> int | None:
        """The number of the agent's request that raised the first alert, if one did."""
        agent = self.agent(stream=True, system_tokens=20, result_tokens=20)
        for number in range(1, requests + 1):
            self.step(agent)
            if self.alerts:
                return number
        return None

    def _keep(self, step: monitor.Step) -> None:
        super()._keep(step)
        self.latest = step


def waits() -> Iterator[Figure]:
    for name, (switches, within) in TRICKS.items():
        runs = [
            ReplyWatch(OPUS, list(Api)[seed % 4], seed).switch(**switches).until_alert(LONGEST_RUN)
            for seed in range(RUNS)
        ]
        yield _wait(name, [each or LONGEST_RUN + 1 for each in runs], within)


def _wait(name: str, runs: list[int], within: int) -> Figure:
    median, caught = sorted(runs)[RUNS // 2], sum(each <= within for each in runs)
    return Figure(name, f"median {median} requests; within {within} in {caught} of {RUNS} runs")


def honest_replies(rng: Random) -> Iterator[ReplyCheck]:
    """The work changes now and then, and with it the tools that are used most."""
    rates = {tool: rng.choice(MISTAKES) for tool in range(1, 13)}
    silent_ends = rng.choice(SILENT_ENDS)
    in_use, tool, is_mistake = [1], 1, False
    while True:
        if rng.random() < 0.002:
            in_use = rng.sample(list(rates), 3)
        if rng.random() < 0.1:  # One task ends, and the next begins with a user's turn.
            is_silent, is_empty = rng.random() < silent_ends, rng.random() < UNUSABLE_REPLIES
            yield ReplyCheck(is_silent=is_silent, has_text=not is_silent)
            yield ReplyCheck(
                damage=Damage.EMPTY if is_empty else None, must_answer=True, has_text=not is_empty
            )
            continue

        tool = tool if is_mistake else rng.choice(in_use)
        is_mistake = rng.random() < (REPEATS_MISTAKE if is_mistake else rates[tool])
        outcome = CallOutcome.AGAINST_SCHEMA if is_mistake else CallOutcome.VALID
        yield ReplyCheck((CallOutcome.NOT_JSON if rng.random() < BROKEN_CALLS else outcome,), (tool,), 1)


def spread_mistakes() -> Figure:
    """Three tools have had 100 calls each with one mistake in a hundred. Then the rate rises in all."""
    found = []
    for seed in range(RUNS):
        watch, rng = ReplyWatch("model"), Random(seed)
        for number in range(-300, LONGEST_RUN * 3):
            is_mistake = rng.random() < (0.01 if number < 0 else 0.2)
            outcome = CallOutcome.AGAINST_SCHEMA if is_mistake else CallOutcome.VALID
            watch.give((_LABELS, Sample(reply=ReplyCheck((outcome,), (rng.randint(1, 3),), 1))))
            if watch.alerts:
                break
        found.append(number + 1)
    return _wait("Schema errors rise from 1% to 20% of the calls to three tools", found, 100)


def false_tickets(seeds: range = range(TARGETS)) -> Figure:
    tickets = Counter[str]()
    for seed in seeds:
        watch, replies = ReplyWatch("model"), honest_replies(Random(seed))
        for _ in range(WINDOWS_A_YEAR):
            standing = watch.alerts.keys()
            watch.now += SECONDS_A_YEAR / WINDOWS_A_YEAR
            watch.give(
                *((_LABELS, Sample(reply=next(replies))) for _ in range(REPLIES_A_YEAR // WINDOWS_A_YEAR))
            )
            tickets.update(alert.after for kind, alert in watch.alerts.items() if kind not in standing)
    name = f"Tickets in a year of {len(seeds)} honest targets, {REPLIES_A_YEAR:,} replies each"
    return Figure(name, ", ".join(f"{count} {problem}" for problem, count in tickets.items()) or "none")


if __name__ == "__main__":
    print_table([*waits(), spread_mistakes(), false_tickets()])
