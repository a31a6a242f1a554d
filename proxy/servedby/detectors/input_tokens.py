"""Does a probe count as the number of input tokens that it should?

For one prompt and one model, counts agree to the token across honest channels. So a count is held to the
bank's for that wording or the reference's, and to the target's own past where there is neither.
"""

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.base import Accepted, Answer, Context, Detector, Finding, Observation, Topic, Want
from servedby.detectors.streak import ODD_TO_RAISE, Streak

TOLERANCE = 2  # The count in a prompt can change its length by a token or two. Close models differ by five.
MOST_WORDINGS = 64
MODELS_NAMED = 3
BY_REFERENCE = "the reference counts"

# Some vendors add a few sentences of their own at some reasoning efforts, and not at others.
LONGEST_EFFORT_PROMPT = 100


class OddCount(Struct, frozen=True):
    expected: int
    seen: int


class InputMemory(Struct, frozen=True, omit_defaults=True):
    usual: dict[str, int] = {}  # The first count for each wording.
    odd: dict[str, OddCount] = {}  # The latest odd count for each wording, during this streak.
    streak: Streak = Streak()
    source: str = ""  # Whose counts the odd ones differ from. Empty for the target's own past.
    own_past_only: bool = False  # Its difference from the bank or the reference is accepted or explained.


class InputDetail(Struct, frozen=True):
    has_odd: bool = False  # A recent probe's count was not as it should be.
    extra: int = 0  # The tokens that are added to every prompt, if that is the cause.


def step(memory: InputMemory, seen: Observation, context: Context) -> Finding[InputMemory] | None:
    match seen:
        case Accepted():
            is_covered = memory.own_past_only or memory.streak.raised or seen.in_question
            return Finding(InputMemory(own_past_only=is_covered))

        # Some relays report zero when they don't count.
        case Answer(is_repeated=False, input_tokens=int(tokens)) if tokens and seen.wording:
            memory = _note(memory, seen, tokens, context)
            if memory.streak.raised and _may_be_effort_prompt(memory, context):
                memory = InputMemory(own_past_only=True)

            streak = memory.streak
            alert = context.alert(_summary(memory, context), streak.before, streak.after)
            more = Want.PAIR if memory.source == BY_REFERENCE else Want.PROBE
            suspicion = f"A probe counted as {streak.after} tokens and not {streak.before}."
            return Finding(
                memory,
                alert if streak.raised else None,
                more if streak.is_in_doubt else Want.NOTHING,
                suspicion=suspicion if streak.is_in_doubt else "",
                detail=InputDetail(bool(streak.odd), _extra_input(memory)),
            )
    return None


def _note(memory: InputMemory, answer: Answer, tokens: int, context: Context) -> InputMemory:
    source, counts = _standard(memory, answer, context)
    streak = memory.streak
    if counts:
        expected = min(counts, key=lambda count: abs(count - tokens))
        is_odd = abs(tokens - expected) > TOLERANCE
        if is_odd and not streak.raised:
            memory = replace(memory, source=source)
        streak = streak.note(is_odd, expected, tokens)

        odd = {**memory.odd, answer.wording: OddCount(expected, tokens)} if is_odd else memory.odd
        memory = replace(memory, streak=streak, odd=odd if streak.odd else {})

    # While counts are off, a wording met for the first time would teach the wrong one.
    if streak.raised or any(streak.odd[-ODD_TO_RAISE:]) or len(memory.usual) >= MOST_WORDINGS:
        return memory
    return replace(memory, usual={answer.wording: tokens, **memory.usual})


def _standard(memory: InputMemory, answer: Answer, context: Context) -> tuple[str, list[int]]:
    """The counts that would be right for this answer, and whose they are."""
    policy = context.policy
    entry = None if policy.adds_input else context.entries.get(policy.expect or "")
    in_bank = entry.input_tokens(answer.wording) if entry else []
    trusted = answer.reference.input_tokens if answer.reference and policy.is_asked_like_reference else None

    if memory.own_past_only or not (in_bank or trusted):
        return "", [memory.usual[answer.wording]] if answer.wording in memory.usual else []
    if trusted:
        return BY_REFERENCE, [trusted, *in_bank]
    return f"the bank has for {policy.expect}", in_bank


def _may_be_effort_prompt(memory: InputMemory, context: Context) -> bool:
    """Whether a few tokens were added from the first day, at an effort that the bank has not seen."""
    policy, extra = context.policy, _extra_input(memory)
    entry = context.entries.get(policy.expect or "")
    if entry is None or memory.usual or policy.is_asked_like_reference or not memory.source:
        return False

    is_other_effort = policy.sets_reasoning or not entry.has_effort(policy.reasoning_effort)
    return is_other_effort and 0 < extra <= LONGEST_EFFORT_PROMPT and not _models_like(memory, context)


def _extra_input(memory: InputMemory) -> int:
    """The tokens added to every prompt, or 0 if the difference depends on the text, as a tokenizer's does."""
    extras = [count.seen - count.expected for count in memory.odd.values()]
    is_constant = bool(extras) and max(extras) - min(extras) <= 2 * TOLERANCE
    is_doubled = all(count.seen > 2 * count.expected for count in memory.odd.values())
    return min(extras, default=0) if is_constant or is_doubled else 0


def _models_like(memory: InputMemory, context: Context) -> list[str]:
    """The bank's models that count as the target does. The expected model's twins are the likeliest."""

    def agrees(model: str) -> bool:
        gaps = [
            min(abs(count - odd.seen) for count in counts)
            for wording, odd in memory.odd.items()
            if (counts := context.entries[model].input_tokens(wording))
        ]
        return 2 * len(gaps) > len(memory.odd) and max(gaps) <= TOLERANCE

    policy, scorer = context.policy, context.scorer
    if scorer is None or policy.adds_input:
        return []

    models = [model for model in sorted(context.entries) if model != policy.expect and agrees(model)]
    return [model for model in models if model in scorer.twins(policy.expect or "")] or models


def _summary(memory: InputMemory, context: Context) -> str:
    before, after = memory.streak.before, memory.streak.after
    if memory.source:
        summary = f"A probe counts as {after} input tokens, not the {before} that {memory.source}."
    else:
        summary = f"The same prompt now counts as {after} input tokens, not {before}."

    extra = _extra_input(memory)
    if models := _models_like(memory, context):
        names = " or ".join(models[:MODELS_NAMED])
        return f"{summary} That looks like another tokenizer or prompt format: {names} counts the same way."
    if extra > 0:
        return f"{summary} That looks like extra input of about {extra} tokens, such as a hidden prompt."
    if extra < 0:
        return f"{summary} That looks like another tokenizer or prompt format, or less added input."
    return f"{summary} That looks like another tokenizer, or a relay's own estimate."


DETECTOR = Detector(
    kind="input_tokens",
    version=2,
    topic=Topic.PROBES,
    memory=InputMemory,
    step=step,
    advice="Ask the provider whether it adds a prompt or serves another model. If that is fine, accept it.",
    follows_model=True,
)
