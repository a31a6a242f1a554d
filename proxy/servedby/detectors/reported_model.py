"""Do replies still name the same model?"""

from msgspec import Struct

from servedby.detectors.base import Answer, Context, Detector, Finding, Observation, Topic, Want
from servedby.detectors.streak import Streak

SENTENCE = "Replies now name the model {after}, not {before}."

USUAL_NAMES = 6  # A pool may report several names from the start.
LONGEST_NAME = 100


class NameMemory(Struct, frozen=True, omit_defaults=True):
    usual: tuple[str, ...] = ()
    streak: Streak = Streak()


def step(memory: NameMemory, answer: Observation, context: Context) -> Finding[NameMemory] | None:
    if not isinstance(answer, Answer) or answer.is_repeated or not answer.reported_model:
        return None

    name = answer.reported_model[:LONGEST_NAME]
    if len(memory.usual) < USUAL_NAMES:
        return Finding(NameMemory((*memory.usual, name)))

    streak = memory.streak.note(name not in memory.usual, memory.usual[-1], name)
    wants = Want.PROBE if streak.is_in_doubt else Want.NOTHING
    return Finding(NameMemory(memory.usual, streak), streak.ticket(context, SENTENCE), wants)


DETECTOR = Detector(
    kind="reported_model",
    version=1,
    topic=Topic.PROBES,
    memory=NameMemory,
    step=step,
    advice="Look for a new version in the provider's release notes.",
    follows_model=True,
)
