"""Do the lists hold only large numbers? That shows an altered prompt, and nothing about the model."""

from servedby.detectors.base import Answer, Context, Detector, Finding, Observation, Topic, Want
from servedby.detectors.streak import Streak

SENTENCE = "Answers hold only large numbers, so something may be altering the prompt."


def step(streak: Streak, answer: Observation, context: Context) -> Finding[Streak] | None:
    if not isinstance(answer, Answer):
        return None

    streak = streak.note(answer.is_skewed)
    wants = Want.PROBE if streak.is_in_doubt else Want.NOTHING
    return Finding(streak, streak.ticket(context, SENTENCE), wants)


DETECTOR = Detector(
    kind="skewed_answers",
    version=1,
    topic=Topic.PROBES,
    memory=Streak,
    step=step,
    advice="Read the answers. A hidden prompt may be steering the numbers.",
)
