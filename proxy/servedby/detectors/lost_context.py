"""Does a part of a long prompt never reach the model? A relay can bill all of it and forward less.

A model with weak recall misses facts here and there, while a cut loses them in a row. The Wald-Wolfowitz
runs test tells the two apart, on the assumption that a weak model is as likely to miss one fact as another.
"""

import itertools
import math
from collections.abc import Sequence

from msgspec import Struct

from servedby.detectors.base import Answer, Context, Detector, Finding, Observation, Topic

SIGNIFICANCE = 0.01  # For one check. A ticket needs two that lose the same facts.
FEWEST_LOST = 3


class Recall(Observation, frozen=True):
    """The answer to a context check."""

    tokens: int
    recalled: tuple[bool, ...]  # For each fact, in their order in the text.


class RecallMemory(Struct, frozen=True, omit_defaults=True):
    lost: tuple[int, ...] = ()  # The places of the facts in the latest lost region.


def step(memory: RecallMemory, seen: Observation, context: Context) -> Finding[RecallMemory] | None:
    if isinstance(seen, Answer) and not context.policy.checks_context:
        return Finding(RecallMemory())
    if not isinstance(seen, Recall):
        return None

    lost = lost_region(seen.recalled)
    again = sorted(set(lost) & set(memory.lost))
    if len(again) >= FEWEST_LOST:
        start, end = again[0] / len(seen.recalled), (again[-1] + 1) / len(seen.recalled)
        summary = (
            f"In repeated checks of {seen.tokens:,} tokens, the model recalled nothing from {start:.0%} to "
            f"{end:.0%} of the way through, and did recall facts from elsewhere."
        )
        return Finding(RecallMemory(lost), context.alert(summary))

    # A refusal shows nothing. Only facts from inside the region show that it arrives.
    found = sum(hit for place, hit in enumerate(seen.recalled) if place in memory.lost)
    if memory.lost and not lost and found < min(FEWEST_LOST, len(memory.lost) / 2):
        return None
    return Finding(RecallMemory(lost), context.standing if lost else None)


def lost_region(recalled: Sequence[bool]) -> tuple[int, ...]:
    """The longest row of missed facts, if the misses lie closer together than chance would put them."""
    runs = [tuple(places) for _, places in itertools.groupby(range(len(recalled)), recalled.__getitem__)]
    hits = sum(recalled)
    if len(runs) < 2 or _chance_of_so_few(len(runs), hits, len(recalled) - hits) > SIGNIFICANCE:
        return ()
    return max((run for run in runs if not recalled[run[0]]), key=len)


def _chance_of_so_few(runs: int, hits: int, misses: int) -> float:
    def ways(items: int, parts: int) -> int:
        return math.comb(items - 1, parts - 1)

    orders = sum(
        ways(hits, count // 2) * ways(misses, count - count // 2)
        + ways(hits, count - count // 2) * ways(misses, count // 2)
        for count in range(2, runs + 1)
    )
    return orders / math.comb(hits + misses, hits)


DETECTOR = Detector(
    kind="lost_context",
    version=1,
    topic=Topic.PROBES,
    memory=RecallMemory,
    step=step,
    advice="Ask the provider whether it shortens long prompts. Until then, keep yours below that length.",
)
