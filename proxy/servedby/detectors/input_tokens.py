"""Does the same prompt still count as the same number of input tokens?"""

from msgspec import Struct

from servedby.detectors.base import Answer, Context, Detector, Finding, Observation, Topic, Want
from servedby.detectors.streak import ODD_TO_RAISE, Streak

SENTENCE = "The same prompt now counts as {after} input tokens, not {before}."

TOLERANCE = 2  # The count in a prompt can change its length by a token or two. Close models differ by five.
MOST_WORDINGS = 64


class InputMemory(Struct, frozen=True, omit_defaults=True):
    usual: dict[str, int] = {}  # By wording.
    streak: Streak = Streak()


def step(memory: InputMemory, answer: Observation, context: Context) -> Finding[InputMemory] | None:
    # Some relays report zero when they don't count.
    if not isinstance(answer, Answer) or answer.is_repeated or not (answer.input_tokens and answer.wording):
        return None

    usual, streak, tokens = memory.usual, memory.streak, answer.input_tokens
    if answer.wording in usual:
        streak = streak.note(abs(tokens - usual[answer.wording]) > TOLERANCE, usual[answer.wording], tokens)
    # While counts are off, a wording met for the first time would teach the wrong one.
    elif not (streak.raised or any(streak.odd[-ODD_TO_RAISE:])) and len(usual) < MOST_WORDINGS:
        usual = {**usual, answer.wording: tokens}

    wants = Want.PROBE if streak.is_in_doubt else Want.NOTHING
    return Finding(InputMemory(usual, streak), streak.ticket(context, SENTENCE), wants)


DETECTOR = Detector(
    kind="input_tokens",
    version=1,
    topic=Topic.PROBES,
    memory=InputMemory,
    step=step,
    advice="Ask the provider whether it has added a hidden prompt, or changed the model.",
)
