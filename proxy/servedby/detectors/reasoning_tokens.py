"""Does an answer take as much reasoning as it should?

A target's first answers are held to the reference's or the bank's at the same effort, and its later ones
to those first ones. Reasoning lengths scatter widely and often have two modes, so they are compared by
rank (Mann-Whitney): nearly all must lie on one side of the others, and the medians must be far apart.
"""

from collections.abc import Sequence
from statistics import median_low

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert
from servedby.detectors.base import Accepted, Answer, Context, Detector, Finding, Observation, Topic
from servedby.detectors.streak import Streak
from servedby.fingerprint.statistics import share_above

SENTENCE = "An answer now takes about {after} reasoning tokens, not {before}."

USUAL_ANSWERS = 18
RECENT_ANSWERS = 9
FEWEST_IN_BANK = 5

RANK_SHARE = 0.95
MEDIAN_SLACK = 32
OWN_RATIO = 1.5
OTHERS_RATIO = 3.0  # Another channel, on another day, differs more than a target does from itself.

# Lists take two or three tokens a number. Output far beyond that is reasoning, whatever the reply calls it.
MOST_TOKENS_A_NUMBER = 5


class ReasoningMemory(Struct, frozen=True, omit_defaults=True):
    usual: tuple[int, ...] = ()
    recent: tuple[int, ...] = ()
    streak: Streak = Streak()
    trusted: tuple[int, ...] = ()  # The reference's latest counts.
    own_past_only: bool = False  # An operator has accepted its difference from the bank or the reference.


def step(memory: ReasoningMemory, seen: Observation, context: Context) -> Finding[ReasoningMemory] | None:
    if isinstance(seen, Accepted):
        is_covered = memory.own_past_only or context.standing is not None or seen.in_question
        return Finding(ReasoningMemory(own_past_only=is_covered))
    if not isinstance(seen, Answer) or seen.is_repeated or (tokens := _reasoning(seen)) is None:
        return None

    memory = _remember(memory, tokens, seen.reference if context.policy.is_asked_like_reference else None)
    source, standard = _standard(memory, context)
    # A standing ticket ends by the medians alone, so that it can't flap on the ranks.
    differ = _are_far if context.standing else _differ
    if standard and len(memory.usual) >= RECENT_ANSWERS and differ(standard, memory.usual, OTHERS_RATIO):
        latest = (memory.usual + memory.recent)[-RECENT_ANSWERS:]
        if _are_far(standard, latest, OTHERS_RATIO):
            # A standing alert keeps its figures, or every answer would add an event to the history.
            return Finding(memory, context.standing or _alert(source, standard, latest, context))
        # The difference has ended, or the reference has changed too. So the first answers are learned again.
        return Finding(ReasoningMemory(trusted=memory.trusted))

    usual, recent = memory.usual, memory.recent
    if len(recent) < RECENT_ANSWERS:
        return Finding(memory)

    streak = memory.streak.note(differ(usual, recent, OWN_RATIO), median_low(usual), median_low(recent))
    return Finding(replace(memory, streak=streak), streak.ticket(context, SENTENCE))


def _reasoning(answer: Answer) -> int | None:
    """Some relays report zero reasoning when they don't count it apart."""
    is_long = (answer.output_tokens or 0) > MOST_TOKENS_A_NUMBER * len(answer.numbers)
    return None if answer.reasoning_tokens == 0 and is_long else answer.reasoning_tokens


def _remember(memory: ReasoningMemory, tokens: int, reference: Answer | None) -> ReasoningMemory:
    if reference and (trusted := _reasoning(reference)) is not None:
        memory = replace(memory, trusted=(*memory.trusted, trusted)[-RECENT_ANSWERS:])
    if len(memory.usual) < USUAL_ANSWERS:
        return replace(memory, usual=(*memory.usual, tokens))
    return replace(memory, recent=(*memory.recent, tokens)[-RECENT_ANSWERS:])


def _standard(memory: ReasoningMemory, context: Context) -> tuple[str, Sequence[int]]:
    if memory.own_past_only:
        return "", ()
    if len(memory.trusted) == RECENT_ANSWERS:
        return "the reference takes", memory.trusted
    return f"the bank has for {context.policy.expect}", _in_bank(context.policy.expect, context)


def _in_bank(model: str | None, context: Context) -> Sequence[int]:
    """The bank's counts, if it has enough that were asked for as this target asks."""
    policy, entry = context.policy, context.entries.get(model or "")
    if entry is None or policy.sets_reasoning or policy.adds_input:
        return ()
    counts = entry.counts_at(policy.reasoning_effort)
    return counts.reasoning_tokens if counts and len(counts.reasoning_tokens) >= FEWEST_IN_BANK else ()


def _are_far(some: Sequence[int], others: Sequence[int], ratio: float) -> bool:
    low, high = sorted((median_low(some), median_low(others)))
    return high > ratio * low + MEDIAN_SLACK


def _differ(some: Sequence[int], others: Sequence[int], ratio: float) -> bool:
    if not _are_far(some, others, ratio):
        return False
    above = share_above(some, others)
    return max(above, 1 - above) >= RANK_SHARE


def _alert(source: str, standard: Sequence[int], latest: Sequence[int], context: Context) -> Alert:
    before, after = median_low(standard), median_low(latest)
    summary = (
        f"An answer takes about {after} reasoning tokens, not the {before} that {source} at this effort."
    )
    return context.alert(summary + _likelier_twin(latest, context), before, after)


def _likelier_twin(latest: Sequence[int], context: Context) -> str:
    twins = context.scorer.twins(context.policy.expect or "") if context.scorer else ()
    counts = {twin: _in_bank(twin, context) for twin in sorted(twins)}
    alike = [twin for twin, own in counts.items() if own and not _are_far(own, latest, OWN_RATIO)]
    return f" That is like {' or '.join(alike)}, whose fingerprint is the same." if alike else ""


DETECTOR = Detector(
    kind="reasoning_tokens",
    version=2,
    topic=Topic.PROBES,
    memory=ReasoningMemory,
    step=step,
    advice="Ask the provider whether it sets another reasoning effort. If that is fine, accept it.",
    follows_model=True,
)
