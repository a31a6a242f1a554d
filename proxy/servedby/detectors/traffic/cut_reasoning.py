"""Do requests at one effort still get as much reasoning, and does it still vary?

Reasoning lengths scatter widely, so recent ones are compared with the usual ones by rank (Mann-Whitney, by
its normal approximation). Easier tasks take less reasoning too, so a fall counts only while requests and
answers are about as long as before.
"""

import bisect
import math
import statistics
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.base import Accepted, Context, Detector, Finding, Observation, Topic
from servedby.detectors.traffic.shares import STALE_SECONDS
from servedby.detectors.window import Labels, Measured, Window

FEWEST_USUAL = 20
MOST_USUAL = 64
RECENT = 24
MOST_GROUPS = 8
LONG_REQUEST_BYTES = 16 * 1024

LEAST_REASONING = 100  # A fall from less, or a pile on less, saves nobody anything.
FALL_TO_RAISE = 3.0
FALL_TO_STAND = 2.0
Z_TO_RAISE = 5.0  # One in three million, since the test is repeated at every request.
SAME_WORKLOAD = 2.0  # The medians of two lengths are within this factor.
LENGTH_SLACK = 20

# The turns of one conversation are not independent. Of a run of growing requests, these count.
FIRST_TURNS = 2
LATER_TURNS_APART = 12

PILE_TO_RAISE = 10  # Of the recent ones.
PILE_TO_STAND = 3
PILE_VARIETY = 6
# OpenAI has counted reasoning in steps of 64, so that short reasoning has few values to take.
COUNTING_STEP = 64
STEPS_TO_VARY = 12
STEPS_TO_VARY_AT_ALL = 4
BUDGET_SHARE = 0.9  # Reasoning that has used this much of the request's own budget was cut by the app.


class Thought(Struct, frozen=True, array_like=True):
    tokens: int
    request: int  # The lengths of the request and of the answer.
    answer: int


class ReasoningGroup(Struct, frozen=True, omit_defaults=True):
    usual: tuple[Thought, ...] = ()
    recent: tuple[Thought, ...] = ()
    seen_at: float = 0.0
    turn: int = 0  # Of the conversation that the latest request seemed to continue,
    next_turn_bytes: int = 0  # and the least that its next request would hold.
    has_fallen: bool = False
    pile: int = 0  # The value on which reasoning piles up, if any.


class CutReasoningMemory(Struct, frozen=True, omit_defaults=True):
    groups: dict[str, ReasoningGroup] = {}  # By their description. The latest used is last.
    accepted_pile: int = 0


def step(memory: CutReasoningMemory, seen: Observation, context: Context) -> Finding[CutReasoningMemory]:
    if isinstance(seen, Accepted):
        piles = (group.pile for group in memory.groups.values() if group.pile)
        return Finding(CutReasoningMemory(accepted_pile=next(piles, memory.accepted_pile)))

    groups = {name: each for name, each in memory.groups.items() if context.at - each.seen_at < STALE_SECONDS}
    for labels, measured in seen.samples() if isinstance(seen, Window) else ():
        name = _describe(labels, measured)
        if measured.reasoning is None or not (measured.reasoning or name in groups):
            continue
        thought = Thought(
            measured.reasoning, measured.request_bytes, measured.output.most if measured.output else 0
        )
        group = groups.pop(name, ReasoningGroup())
        turn = group.turn + 1 if 0 < group.next_turn_bytes <= thought.request else 0
        if turn < FIRST_TURNS or turn % LATER_TURNS_APART == 0:
            group = _advance(group, thought, labels.effort)

        groups[name] = replace(
            group,
            seen_at=context.at,
            turn=turn,
            next_turn_bytes=thought.request + thought.answer + LENGTH_SLACK,
            pile=0 if group.pile == memory.accepted_pile else group.pile,
        )
        if len(groups) > MOST_GROUPS:
            del groups[next(iter(groups))]

    summary = next(filter(None, (_summary(name, groups[name]) for name in sorted(groups))), None)
    return Finding(
        CutReasoningMemory(groups, memory.accepted_pile), context.alert(summary) if summary else None
    )


def _describe(labels: Labels, measured: Measured) -> str:
    length = "long" if measured.request_bytes >= LONG_REQUEST_BYTES else "short"
    tools = "with" if labels.has_tools else "without"
    return f"{length} requests {tools} tools at effort {labels.effort or 'default'}"


def _advance(group: ReasoningGroup, thought: Thought, effort: str) -> ReasoningGroup:
    usual, recent = group.usual, group.recent
    if len(usual) < FEWEST_USUAL:
        usual = (*usual, thought)
    else:
        recent = (*recent, thought)

    has_fallen = False
    if len(recent) > RECENT:
        oldest, recent = recent[0], recent[1:]
        before, after = _median(usual), _median(recent)
        if before < LEAST_REASONING or after * FALL_TO_STAND > before:
            # What is left of a fall that has just ended must not become usual.
            usual = usual if group.has_fallen else (*usual, oldest)[-MOST_USUAL:]
        elif group.has_fallen:
            has_fallen = True
        elif not _is_same_workload(usual, recent):
            usual, recent = recent, ()
        else:
            has_fallen = after * FALL_TO_RAISE <= before and _z_score(usual, recent) >= Z_TO_RAISE

    pile = _pile((*usual, *recent), group.pile, effort)
    return ReasoningGroup(usual, recent, has_fallen=has_fallen, pile=pile)


def _median(thoughts: tuple[Thought, ...]) -> int:
    return statistics.median_low(thought.tokens for thought in thoughts)


def _is_same_workload(usual: tuple[Thought, ...], recent: tuple[Thought, ...]) -> bool:
    for length in ("request", "answer"):
        medians = [statistics.median(getattr(each, length) for each in group) for group in (usual, recent)]
        if max(medians) > SAME_WORKLOAD * min(medians) + LENGTH_SLACK:
            return False
    return True


def _z_score(usual: tuple[Thought, ...], recent: tuple[Thought, ...]) -> float:
    """Positive where recent reasoning is shorter."""
    lengths = sorted(thought.tokens for thought in recent)
    shorter = sum(
        (bisect.bisect_left(lengths, each.tokens) + bisect.bisect_right(lengths, each.tokens)) / 2
        for each in usual
    )
    pairs = len(usual) * len(recent)
    return (shorter - pairs / 2) / math.sqrt(pairs * (len(usual) + len(recent) + 1) / 12)


def _pile(thoughts: tuple[Thought, ...], standing: int, effort: str) -> int:
    latest = thoughts[-RECENT:]
    counts = Counter(thought.tokens for thought in latest if thought.tokens >= LEAST_REASONING)
    if counts[standing] >= PILE_TO_STAND:
        return standing

    value, count = counts.most_common(1)[0] if counts else (0, 0)
    if count < PILE_TO_RAISE or (effort.isdecimal() and value >= BUDGET_SHARE * int(effort)):
        return 0
    is_in_steps = all(each.tokens % COUNTING_STEP == 0 for each in latest)
    if is_in_steps and value < COUNTING_STEP * (STEPS_TO_VARY if count < RECENT else STEPS_TO_VARY_AT_ALL):
        return 0

    # The same request may well get the same reasoning every time, unless it has been seen to vary.
    requests = {(each.request, each.answer) for each in latest if each.tokens == value}
    values = {each.tokens for each in thoughts if (each.request, each.answer) in requests}
    return value if max(len(requests), len(values)) >= PILE_VARIETY else 0


def _summary(name: str, group: ReasoningGroup) -> str | None:
    if group.pile:
        latest = (*group.usual, *group.recent)[-RECENT:]
        count = sum(thought.tokens == group.pile for thought in latest)
        return (
            f"{count} of the latest {len(latest)} sampled {name} reasoned for exactly {group.pile:,} tokens."
        )
    if group.has_fallen:
        return (
            f"The latest {len(group.recent)} sampled {name} took about {_median(group.recent):,} reasoning "
            f"tokens each, where {len(group.usual)} earlier ones took {_median(group.usual):,}."
        )
    return None


DETECTOR = Detector(
    kind="cut_reasoning",
    version=1,
    topic=Topic.TRAFFIC,
    memory=CutReasoningMemory,
    step=step,
    advice=(
        "Ask the provider whether it lowers or caps the reasoning effort. "
        "If your apps' tasks have become easier, accept the change."
    ),
    follows_model=True,
)
