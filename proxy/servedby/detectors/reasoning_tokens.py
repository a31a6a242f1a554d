"""Does an answer still take as much reasoning?

Reasoning lengths scatter widely and often have two modes, so they are compared by rank (Mann-Whitney):
nearly every recent one must lie on one side of the usual ones, and the medians must be far apart.
"""

import statistics

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.base import Answer, Context, Detector, Finding, Observation, Topic
from servedby.detectors.streak import Streak

SENTENCE = "An answer now takes about {after} reasoning tokens, not {before}."

USUAL_ANSWERS = 18
RECENT_ANSWERS = 9
RANK_SHARE = 0.95
MEDIAN_RATIO = 1.5
MEDIAN_SLACK = 32


class ReasoningMemory(Struct, frozen=True, omit_defaults=True):
    usual: tuple[int, ...] = ()
    recent: tuple[int, ...] = ()
    streak: Streak = Streak()


def step(memory: ReasoningMemory, answer: Observation, context: Context) -> Finding[ReasoningMemory] | None:
    if not isinstance(answer, Answer) or answer.is_repeated or answer.reasoning_tokens is None:
        return None
    if len(memory.usual) < USUAL_ANSWERS:
        return Finding(replace(memory, usual=(*memory.usual, answer.reasoning_tokens)))

    usual, recent = memory.usual, (*memory.recent, answer.reasoning_tokens)[-RECENT_ANSWERS:]
    if len(recent) < RECENT_ANSWERS:
        return Finding(replace(memory, recent=recent))

    before, after = statistics.median_low(usual), statistics.median_low(recent)
    odd = max(before, after) > MEDIAN_RATIO * min(before, after) + MEDIAN_SLACK
    if odd and not memory.streak.raised:
        above = statistics.fmean((new > old) + (new == old) / 2 for new in recent for old in usual)
        odd = max(above, 1 - above) >= RANK_SHARE

    streak = memory.streak.note(odd, before, after)
    return Finding(ReasoningMemory(usual, recent, streak), streak.ticket(context, SENTENCE))


DETECTOR = Detector(
    kind="reasoning_tokens",
    version=1,
    topic=Topic.PROBES,
    memory=ReasoningMemory,
    step=step,
    advice="Ask the provider whether the default reasoning effort has changed.",
)
