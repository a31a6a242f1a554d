"""Has a new bank alone changed a verdict? The endpoint is as it was, so that is never more than a ticket."""

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors import attribution, identity
from servedby.detectors.base import Answer, Context, Detector, Finding, Observation, Reread, Topic
from servedby.detectors.verdict import Suppression
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.reading import in_words
from servedby.units import DAY

RENAMING_STANDS_FOR = 7 * DAY  # No later answer can end this ticket, so it ends with time.


class RenamingMemory(Struct, frozen=True, omit_defaults=True):
    attribution: str | None = None
    renamed_from: str | None = None
    renamed_at: float = 0.0


def step(memory: RenamingMemory, seen: Observation, context: Context) -> Finding[RenamingMemory] | None:
    if not isinstance(seen, Answer | Reread):
        return None

    verdict, now = context.verdict, context.verdict.attribution
    if now != memory.attribution:
        is_renamed = isinstance(seen, Reread) and now != memory.renamed_from
        memory = RenamingMemory(now, memory.attribution if is_renamed else None, context.at)
    if context.at - memory.renamed_at >= RENAMING_STANDS_FOR:
        memory = replace(memory, renamed_from=None)

    if verdict.identity is IdentityState.MISMATCH and verdict.suppressed_by is Suppression.NEW_BANK:
        summary = f"A new bank reads the answers as not {verdict.expected}'s. The endpoint has not changed."
        return Finding(memory, context.alert(summary, verdict.expected, verdict.identity))
    if memory.renamed_from and now:
        summary = (
            f"A new bank reads the same answers as {in_words(now)}, not {in_words(memory.renamed_from)}."
        )
        return Finding(memory, context.alert(summary, memory.renamed_from, now))
    return Finding(memory)


DETECTOR = Detector(
    kind="bank_changed_verdict",
    version=1,
    topic=Topic.PROBES,
    memory=RenamingMemory,
    step=step,
    advice="Only the bank changed. Check that the expected model is still right.",
    reads=(attribution.DETECTOR.kind, identity.DETECTOR.kind),
)
