"""Do requests at one effort still get as much reasoning, and does it still vary?

Reasoning lengths scatter widely, so recent ones are compared with the usual ones by rank (Mann-Whitney, by
its normal approximation). Easier tasks take less reasoning too, so a fall counts only while requests and
answers are about as long as before, and the same tools are offered.
"""

import math
import statistics

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.base import Accepted, Context, Detector, Finding, Observation, Topic
from servedby.detectors.traffic.piles import Pile
from servedby.detectors.traffic.shares import STALE_SECONDS
from servedby.detectors.window import Labels, Sample, Window
from servedby.fingerprint.statistics import share_above

FEWEST_USUAL = 20
MOST_USUAL = 64
RECENT = 24
MOST_GROUPS = 8

LEAST_REASONING = 100  # A fall from less saves nobody anything.
FALL_TO_RAISE = 3.0
FALL_TO_STAND = 2.0
Z_TO_RAISE = 5.0  # One in three million, since the test is repeated at every request.
# The medians of each length are within this factor. An app's tools hardly vary, so others mean another app.
SAME_WORKLOAD = {"request": 2.0, "answer": 2.0, "tools": 1.2}
LENGTH_SLACK = 20

# The turns of one conversation are not independent, so the test takes only two in this many.
TURNS_APART = 32
BUDGET_SHARE = 0.9  # Reasoning that has used this much of the request's own budget was cut by the app.


class ReasoningSample(Struct, frozen=True, array_like=True):
    """In tokens. The request and the answer are as we count them."""

    reasoning: int
    request: int
    answer: int
    tools: int = 0


class ReasoningGroup(Struct, frozen=True, omit_defaults=True):
    usual: tuple[ReasoningSample, ...] = ()
    recent: tuple[ReasoningSample, ...] = ()
    seen_at: float = 0.0
    has_fallen: bool = False
    counts: Pile = Pile()


class CutReasoningMemory(Struct, frozen=True, omit_defaults=True):
    groups: dict[str, ReasoningGroup] = {}  # By their description. The latest used is last.
    accepted_pile: int = 0


def step(memory: CutReasoningMemory, seen: Observation, context: Context) -> Finding[CutReasoningMemory]:
    if isinstance(seen, Accepted):
        limits = (group.counts.limit for group in memory.groups.values() if group.counts.limit)
        return Finding(CutReasoningMemory(accepted_pile=next(limits, memory.accepted_pile)))

    groups = {name: each for name, each in memory.groups.items() if context.at - each.seen_at < STALE_SECONDS}
    for labels, sample in seen.samples() if isinstance(seen, Window) else ():
        name, tokens = _describe(labels), sample.counts.reasoning
        if tokens is None or not (tokens or name in groups):
            continue

        group = replace(groups.pop(name, ReasoningGroup()), seen_at=context.at)
        is_own_budget = labels.effort.isdecimal() and tokens >= BUDGET_SHARE * int(labels.effort)
        if not is_own_budget and tokens != memory.accepted_pile:
            group = replace(group, counts=group.counts.note(tokens, sample.request))
        groups[name] = group if sample.counts.turn % TURNS_APART > 1 else _advance(group, tokens, sample)
        if len(groups) > MOST_GROUPS:
            del groups[next(iter(groups))]

    summary = next(filter(None, (_summary(name, groups[name]) for name in sorted(groups))), None)
    return Finding(
        CutReasoningMemory(groups, memory.accepted_pile), context.alert(summary) if summary else None
    )


def _describe(labels: Labels) -> str:
    kind = labels.kind
    tools = (
        "after a tool result"
        if kind.ends_in_tool_result
        else "with tools"
        if kind.has_tools
        else "without tools"
    )
    return f"{'long' if kind.size else 'short'} requests {tools} at effort {labels.effort or 'default'}"


def _advance(group: ReasoningGroup, tokens: int, sample: Sample) -> ReasoningGroup:
    request, answer = sample.counts.input, sample.counts.output
    tools = request.parts.tools if request and request.parts else 0
    new = ReasoningSample(tokens, request.text if request else 0, answer.text if answer else 0, tools)
    usual, recent = group.usual, group.recent
    if len(usual) < FEWEST_USUAL:
        usual = (*usual, new)
    else:
        recent = (*recent, new)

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

    return replace(group, usual=usual, recent=recent, has_fallen=has_fallen)


def _median(samples: tuple[ReasoningSample, ...]) -> int:
    return statistics.median_low(each.reasoning for each in samples)


def _is_same_workload(usual: tuple[ReasoningSample, ...], recent: tuple[ReasoningSample, ...]) -> bool:
    for length, factor in SAME_WORKLOAD.items():
        medians = [statistics.median(getattr(each, length) for each in group) for group in (usual, recent)]
        if max(medians) > factor * min(medians) + LENGTH_SLACK:
            return False
    return True


def _z_score(usual: tuple[ReasoningSample, ...], recent: tuple[ReasoningSample, ...]) -> float:
    """Positive where recent reasoning is shorter."""
    share = share_above([each.reasoning for each in usual], [each.reasoning for each in recent])
    return (share - 0.5) * math.sqrt(12 * len(usual) * len(recent) / (len(usual) + len(recent) + 1))


def _summary(name: str, group: ReasoningGroup) -> str | None:
    if (pile := group.counts).limit:
        share = f"{pile.requests} of the latest {len(pile.latest)} sampled {name}"
        return f"{share} that reasoned at length stopped at exactly {pile.limit:,} tokens."
    if group.has_fallen:
        return (
            f"The latest {len(group.recent)} sampled {name} took about {_median(group.recent):,} reasoning "
            f"tokens each, where {len(group.usual)} earlier ones took {_median(group.usual):,}."
        )
    return None


DETECTOR = Detector(
    kind="cut_reasoning",
    version=2,
    topic=Topic.TRAFFIC,
    memory=CutReasoningMemory,
    step=step,
    advice=(
        "Ask the provider whether it lowers or caps the reasoning effort. "
        "If your apps' tasks have become easier, accept the change."
    ),
    follows_model=True,
)
