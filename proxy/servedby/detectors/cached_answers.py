"""Does the same list come more than once? A repeated answer is no evidence, so the verdict ages."""

from servedby.detectors.base import Answer, Context, Detector, Finding, Observation, Topic
from servedby.detectors.streak import Streak

SENTENCE = "The same answer came more than once, so something may be caching replies."


def step(streak: Streak, answer: Observation, context: Context) -> Finding[Streak] | None:
    if not isinstance(answer, Answer):
        return None

    streak = streak.note(answer.is_repeated, enough=1)  # No model repeats a whole list by chance.
    return Finding(streak, streak.ticket(context, SENTENCE))


DETECTOR = Detector(
    kind="cached_answers",
    version=1,
    topic=Topic.PROBES,
    memory=Streak,
    step=step,
    advice="Turn off response caching for the probe key: a repeated answer shows nothing.",
)
