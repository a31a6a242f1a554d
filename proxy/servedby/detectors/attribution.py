"""Which model answers, and has that changed?

Answers are read in groups of the scorer's pooling size. A scorer misreads about one group in ten, tends to
repeat its mistakes, and wavers for ever over a model that the bank lacks. So groups that read as another
model only raise the question. The endpoint has changed only if their answers also differ from those that
the attribution rests on.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert
from servedby.detectors.base import (
    SCORER,
    Accepted,
    Answer,
    Context,
    Detector,
    Finding,
    NewBank,
    NewSettings,
    Observation,
    OtherModel,
    Reread,
    Topic,
    Want,
)
from servedby.fingerprint.change import SETTLED_ANSWERS, ChangeTests, Departure
from servedby.fingerprint.packing import Packed, pack
from servedby.fingerprint.reading import Reading, are_alike, in_words, is_listed, read, with_twins
from servedby.fingerprint.scoring import POOL_SIZE, Scorer

RECENT_ANSWERS = 12
FEWEST_TO_DECIDE = 6  # Fewer could not be told from the settled answers.

# Two groups decide if they agree and are this sure together. Otherwise a third does, whatever it says.
SURE = 0.9
GROUPS_TO_DECIDE = 3


class Group(Struct, frozen=True):
    answers: tuple[Packed, ...]
    label: str | None = None  # What the bank read it as; None while there is no bank.
    disagrees: bool = False  # Read as neither the attribution nor a twin of it.


class AttributionMemory(Struct, frozen=True, omit_defaults=True):
    attribution: Reading | None = None
    changes: int = 0
    departure: Departure | None = None
    # The first answers of the attributed model, with which later ones are compared. If there are none, the
    # attribution is not confirmed yet.
    settled: tuple[Packed, ...] = ()
    recent: tuple[Group, ...] = ()
    ungrouped: tuple[Packed, ...] = ()

    @property
    def answers(self) -> tuple[Packed, ...]:
        return self.settled + _answers_of(self.recent)

    @property
    def disagreeing(self) -> tuple[Group, ...]:
        """The latest unbroken run of groups that read as something other than the attribution."""
        return tuple(takewhile(lambda each: each.disagrees, reversed(self.recent)))[::-1]


def step(memory: AttributionMemory, seen: Observation, context: Context) -> Finding[AttributionMemory] | None:
    match seen:
        case Answer(is_evidence=True) if context.scorer:
            tests = ChangeTests(context.scorer, context.rate, context.seed)
            earlier, (memory, group) = memory, _add_answer(memory, seen)
            if group:
                memory = _update(memory, Group(group, read(group, tests.scorer).label), tests)

            wants = Want.PROBE if _is_in_doubt(memory, tests) else Want.NOTHING
            alert = _alert(memory, tests.scorer, context)
            return Finding(
                memory, alert, wants, part=_part(memory, context), tells=_changes_to_tell(earlier, memory)
            )

        case Answer(is_evidence=True) if not memory.settled:  # Kept for the first bank to read.
            memory, group = _add_answer(memory, seen)
            return Finding(_add_group(memory, Group(group)) if group else memory, context.standing)

        case NewBank() if context.scorer:
            reread = Reread(seen.is_first, memory.settled, _answers_of(memory.recent) + memory.ungrouped)
            memory = _read_with_new_bank(memory, context.scorer)
            wants = Want.NOTHING if memory.settled else Want.PROBE
            return Finding(memory, context.standing, wants, part=_part(memory, context), tells=(reread,))

        case NewSettings():
            return Finding(replace(memory, settled=(), recent=(), ungrouped=()), context.standing)

        case Accepted():
            # Identity or drift may have found the swap first. The attribution must not report it again later.
            if seen.in_question and memory.disagreeing:
                memory = replace(memory, settled=(), recent=memory.disagreeing)
            return Finding(replace(memory, departure=None))
    return None


def _attribution_with_twins(memory: AttributionMemory, context: Context) -> Reading | None:
    """The attribution with its twins. No answer can choose among them, so the expected one is named first."""
    reading, scorer = memory.attribution, context.scorer
    return with_twins(reading, scorer, context.policy.expect) if reading and scorer else reading


def _part(memory: AttributionMemory, context: Context) -> dict[str, object]:
    reading = _attribution_with_twins(memory, context)
    return {
        "attribution": reading and reading.label,
        "family": reading and reading.family,
        "probability": reading and reading.probability,
        "twins": reading.twins if reading else (),
        "attribution_changes": memory.changes,
    }


def _changes_to_tell(earlier: AttributionMemory, memory: AttributionMemory) -> tuple[OtherModel, ...]:
    if memory.changes == earlier.changes:
        return ()
    is_back = earlier.departure is not None and memory.departure is None
    return (OtherModel(memory.answers[-FEWEST_TO_DECIDE:], is_attributed=True, is_back=is_back),)


def _answers_of(groups: Iterable[Group]) -> tuple[Packed, ...]:
    return tuple(answer for each in groups for answer in each.answers)


def _alert(memory: AttributionMemory, scorer: Scorer, context: Context) -> Alert | None:
    departure, now = memory.departure, _attribution_with_twins(memory, context)
    if departure is None or now is None:
        return None

    left = with_twins(departure.before, scorer, context.policy.expect)
    before, names = left.label, [in_words(each.label, each.twins) for each in (now, left)]
    summary = f"The answers now come from {names[0]}, no longer from {names[1]}."
    if now.probability is not None:
        summary += f" The bank gives that a probability of {min(now.probability, 0.99):.0%}."

    pages = departure.pages and not are_alike(context.policy.expect, now.label, scorer)
    return context.alert(summary, before, now.label, pages=pages, confidence=now.probability)


def _is_in_doubt(memory: AttributionMemory, tests: ChangeTests) -> bool:
    """Whether more answers would settle something.

    None are needed if a misread group has the usual habits.
    """
    if not memory.settled:
        return True
    if _may_yet_page(memory):
        return len(memory.answers) < RECENT_ANSWERS

    run = memory.disagreeing
    return 0 < len(run) <= GROUPS_TO_DECIDE and not tests.seem_alike(memory.settled, _answers_of(run))


def _add_answer(memory: AttributionMemory, answer: Answer) -> tuple[AttributionMemory, tuple[Packed, ...]]:
    """Add an answer, and return the group that it completes, if any."""
    if answer.stopped_early:  # It may have been a draft. If it is odd, identity or drift will ask for more.
        return memory, ()

    answers = (*memory.ungrouped, pack(answer.numbers))
    if len(answers) < POOL_SIZE:
        return replace(memory, ungrouped=answers), ()
    return replace(memory, ungrouped=()), answers


def _add_group(memory: AttributionMemory, latest: Group) -> AttributionMemory:
    """Add a group, and drop those that it makes old."""
    recent = (*memory.recent, latest)
    while len(_answers_of(recent[1:])) >= RECENT_ANSWERS:
        recent = recent[1:]
    return replace(memory, recent=recent)


def _update(memory: AttributionMemory, latest: Group, tests: ChangeTests) -> AttributionMemory:
    scorer, older = tests.scorer, memory.recent
    memory = _mark_disagreement(_add_group(memory, latest), scorer)
    if not memory.settled:
        return _establish(memory, scorer)

    if changed := _find_change(memory, tests):
        return _page_if_proved(changed, tests)

    if reread := _follow_recent_groups(memory, tests):
        return reread

    memory = _page_if_proved(memory, tests)
    dropped = _answers_of(older[: len(older) + 1 - len(memory.recent)])
    if not dropped or len(memory.settled) >= SETTLED_ANSWERS:
        return memory

    # The answers of a change that is not proved yet must not become settled, or it never would be.
    if memory.disagreeing == memory.recent and not tests.seem_alike(
        memory.settled, _answers_of(memory.recent)
    ):
        return memory

    memory = replace(memory, settled=(memory.settled + dropped)[:SETTLED_ANSWERS])
    return _reread_settled(memory, scorer) if len(memory.settled) == SETTLED_ANSWERS else memory


def _follow_recent_groups(memory: AttributionMemory, tests: ChangeTests) -> AttributionMemory | None:
    """Follow a whole window of groups that read as other bank models, although no change could be proved.

    The settled answers may be a mix, from which the return of one of its models never stands out. Or they
    were misread, and then they are like the recent ones.
    """
    answers, scorer, departure = _answers_of(memory.recent), tests.scorer, memory.departure
    are_others = all(each.disagrees and is_listed(each.label, scorer) for each in memory.recent)
    if len(answers) < RECENT_ANSWERS or not are_others:
        return None

    if departure and all(are_alike(departure.before.label, each.label, scorer) for each in memory.recent):
        return AttributionMemory(read(answers, scorer), memory.changes + 1, settled=answers)
    if tests.seem_alike(memory.settled, answers) and (reading := read(answers, scorer)).family:
        return _mark_disagreement(_relabel(memory, reading, scorer), scorer)
    return None


def _read_with_new_bank(memory: AttributionMemory, scorer: Scorer) -> AttributionMemory:
    """Read the kept answers with a new bank. Recent groups can't move a confirmed attribution."""
    recent = tuple(Group(each.answers, read(each.answers, scorer).label) for each in memory.recent)
    memory = _mark_disagreement(replace(memory, recent=recent), scorer)
    return _reread_settled(memory, scorer) if memory.settled else _establish(memory, scorer)


def _mark_disagreement(memory: AttributionMemory, scorer: Scorer) -> AttributionMemory:
    held = memory.attribution.label if memory.attribution else None
    recent = (replace(each, disagrees=not are_alike(held, each.label, scorer)) for each in memory.recent)
    return replace(memory, recent=tuple(recent))


def _establish(memory: AttributionMemory, scorer: Scorer) -> AttributionMemory:
    """Confirm a first attribution. There are no earlier answers to compare with, so it is not a change."""
    for start in reversed(range(len(memory.recent) - 1)):
        groups = memory.recent[start:]
        if reading := _agreed(groups, scorer):
            return _relabel(replace(memory, settled=_answers_of(groups), recent=()), reading, scorer)
    return memory


def _agreed(groups: Sequence[Group], scorer: Scorer) -> Reading | None:
    pooled = read(_answers_of(groups), scorer)
    if len(groups) >= GROUPS_TO_DECIDE:
        return pooled

    sure = pooled.probability is None or pooled.probability >= SURE
    return pooled if sure and all(are_alike(pooled.label, each.label, scorer) for each in groups) else None


def _reread_settled(memory: AttributionMemory, scorer: Scorer) -> AttributionMemory:
    """Read the settled answers again.

    A better reading replaces the attribution, and does not count as a change.
    """
    return _mark_disagreement(_relabel(memory, read(memory.settled, scorer), scorer), scorer)


def _relabel(memory: AttributionMemory, reading: Reading, scorer: Scorer) -> AttributionMemory:
    held = memory.attribution
    if held and are_alike(held.label, reading.label, scorer):
        return replace(memory, attribution=replace(reading, label=held.label))

    is_back = memory.departure and reading.family and memory.departure.before.label == reading.label
    return replace(memory, attribution=reading, departure=None if is_back else memory.departure)


def _find_change(memory: AttributionMemory, tests: ChangeTests) -> AttributionMemory | None:
    old, run = memory.attribution, memory.disagreeing

    # The group before the run is left out, because the swap may have come in the middle of it.
    earlier = memory.settled + _answers_of(memory.recent[: -len(run) - 1])

    # The run may begin with a misread group of the old model, so its later parts are tried first.
    starts = [start for start in range(len(run) - 1) if len(_answers_of(run[start:])) >= FEWEST_TO_DECIDE]
    for start in reversed(starts[-GROUPS_TO_DECIDE:]):
        later = _answers_of(run[start:])
        if not tests.has_changed(earlier, later):
            continue

        new = _agreed(run[start:], tests.scorer)
        if old and new and not are_alike(old.label, new.label, tests.scorer):
            departure = memory.departure or Departure(old, earlier[:SETTLED_ANSWERS])
            is_back = memory.departure and tests.is_back(memory.departure, new, later)
            return AttributionMemory(new, memory.changes + 1, None if is_back else departure, settled=later)

    return None


def _may_yet_page(memory: AttributionMemory) -> bool:
    """In the first answers after a change, the evidence may yet grow to be enough for a page."""
    departure, new = memory.departure, memory.attribution
    if not departure or not new or departure.pages or new.shares_family(departure.before):
        return False
    return len(memory.answers) <= RECENT_ANSWERS


def _page_if_proved(memory: AttributionMemory, tests: ChangeTests) -> AttributionMemory:
    departure, new = memory.departure, memory.attribution
    if departure and new and _may_yet_page(memory) and tests.is_worth_a_page(departure, new, memory.answers):
        return replace(memory, departure=replace(departure, pages=True))
    return memory


DETECTOR = Detector(
    kind="attribution_changed",
    version=3,
    topic=Topic.MODEL,
    memory=AttributionMemory,
    step=step,
    advice="Save the evidence, and ask the provider what served those requests.",
    share=0.1,
    reads=(SCORER,),
)
