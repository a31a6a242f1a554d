"""The confirmed attribution, and when it counts as changed.

A scorer misreads about one round in ten, tends to repeat its mistakes, and wavers for ever over a model
that the bank lacks. So rounds that read as another model only raise the question. The endpoint has changed
only if those rounds also differ from the answers that the attribution rests on.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from servedby.audit.departure import SETTLED_ANSWERS, Departure, Judge
from servedby.audit.readings import Reading, read, same_model
from servedby.fingerprint.packing import Packed
from servedby.fingerprint.scoring import Scorer

RECENT_ANSWERS = 12

# More than a round has. Fewer than six could not be told from the settled answers.
FEWEST_TO_ATTRIBUTE = 4
FEWEST_TO_CHANGE = 6

# Two rounds do if they agree and are this sure together. Otherwise a third decides, whatever it says.
SURE = 0.9
ROUNDS_TO_DECIDE = 3


class Round(Struct, frozen=True):
    answers: tuple[Packed, ...]
    label: str | None = None  # What the bank read it as; None while there is no bank.
    dissents: bool = False  # Read as neither the attribution nor a twin of it.


class Track(Struct, frozen=True, omit_defaults=True):
    attribution: Reading | None = None
    changes: int = 0
    departure: Departure | None = None
    # The first answers of the attributed model. While empty, the attribution awaits confirmation.
    settled: tuple[Packed, ...] = ()
    recent: tuple[Round, ...] = ()

    @property
    def answers(self) -> tuple[Packed, ...]:
        return self.settled + answers_of(self.recent)

    @property
    def dissent(self) -> tuple[Round, ...]:
        """The latest unbroken run of rounds that read as something other than the attribution."""
        return tuple(takewhile(lambda each: each.dissents, reversed(self.recent)))[::-1]


def answers_of(rounds: Iterable[Round]) -> tuple[Packed, ...]:
    return tuple(answer for each in rounds for answer in each.answers)


def remember(track: Track, latest: Round) -> Track:
    """Add a round, and drop those that it makes old."""
    recent = (*track.recent, latest)
    while len(answers_of(recent[1:])) >= RECENT_ANSWERS:
        recent = recent[1:]
    return replace(track, recent=recent)


def update_track(track: Track, latest: Round, judge: Judge) -> Track:
    scorer, older = judge.scorer, track.recent
    track = _mark_dissent(remember(track, latest), scorer)
    if not track.settled:
        return _establish(track, scorer)

    if changed := _find_change(track, judge):
        return _reconsider(changed, judge)

    track = _reconsider(track, judge)
    dropped = answers_of(older[: len(older) + 1 - len(track.recent)])
    if not dropped or len(track.settled) >= SETTLED_ANSWERS:
        return track

    # A change that is not proved yet must not settle in, or it never would be.
    if track.dissent == track.recent and not judge.seem_alike(track.settled, answers_of(track.recent)):
        return track

    track = replace(track, settled=(track.settled + dropped)[:SETTLED_ANSWERS])
    return _correct(track, scorer) if len(track.settled) == SETTLED_ANSWERS else track


def wants_confirmation(track: Track, judge: Judge) -> bool:
    """Whether another round would settle something. A misread round that writes as usual needs none."""
    if not track.settled:
        return True
    if _may_become_grave(track):
        return len(track.answers) < RECENT_ANSWERS

    run = track.dissent
    return 0 < len(run) <= ROUNDS_TO_DECIDE and not judge.seem_alike(track.settled, answers_of(run))


def rescore(track: Track, scorer: Scorer) -> Track:
    """Read the remembered answers with another bank. Recent rounds can't move a confirmed attribution."""
    recent = tuple(Round(each.answers, read(each.answers, scorer).label) for each in track.recent)
    track = _mark_dissent(replace(track, recent=recent), scorer)
    return _correct(track, scorer) if track.settled else _establish(track, scorer)


def _mark_dissent(track: Track, scorer: Scorer) -> Track:
    held = track.attribution.label if track.attribution else None
    recent = (replace(each, dissents=not same_model(held, each.label, scorer)) for each in track.recent)
    return replace(track, recent=tuple(recent))


def _establish(track: Track, scorer: Scorer) -> Track:
    """Confirm an attribution with no earlier answers to test against, so never as a change."""
    for start in reversed(range(len(track.recent) - 1)):
        rounds = track.recent[start:]
        answers = answers_of(rounds)
        if len(answers) >= FEWEST_TO_ATTRIBUTE and (reading := _agreed(rounds, scorer)):
            return _relabel(replace(track, settled=answers, recent=()), reading, scorer)
    return track


def _agreed(rounds: Sequence[Round], scorer: Scorer) -> Reading | None:
    pooled = read(answers_of(rounds), scorer)
    if len(rounds) >= ROUNDS_TO_DECIDE:
        return pooled

    sure = pooled.probability is None or pooled.probability >= SURE
    return pooled if sure and all(same_model(pooled.label, each.label, scorer) for each in rounds) else None


def _correct(track: Track, scorer: Scorer) -> Track:
    """A better reading of the same endpoint replaces the attribution, and is no change."""
    return _mark_dissent(_relabel(track, read(track.settled, scorer), scorer), scorer)


def _relabel(track: Track, reading: Reading, scorer: Scorer) -> Track:
    held = track.attribution
    if held and same_model(held.label, reading.label, scorer):
        return replace(track, attribution=replace(reading, label=held.label))

    back = track.departure and reading.family and track.departure.before.label == reading.label
    return replace(track, attribution=reading, departure=None if back else track.departure)


def _find_change(track: Track, judge: Judge) -> Track | None:
    old, run = track.attribution, track.dissent

    # The round before the run is left out, because the swap may have come in the middle of it.
    earlier = track.settled + answers_of(track.recent[: -len(run) - 1])

    # The run may begin with a misread round of the old model, so its later parts are tried first.
    starts = [start for start in range(len(run) - 1) if len(answers_of(run[start:])) >= FEWEST_TO_CHANGE]
    for start in reversed(starts[-ROUNDS_TO_DECIDE:]):
        later = answers_of(run[start:])
        if not judge.has_changed(earlier, later):
            continue

        new = _agreed(run[start:], judge.scorer)
        if old and new and not same_model(old.label, new.label, judge.scorer):
            departure = track.departure or Departure(old, earlier[:SETTLED_ANSWERS])
            back = track.departure and judge.is_back(track.departure, new, later)
            return Track(new, track.changes + 1, None if back else departure, settled=later)

    return None


def _may_become_grave(track: Track) -> bool:
    """In the first rounds after a change, the evidence may yet grow to be enough for a page."""
    departure, new = track.departure, track.attribution
    if not departure or not new or departure.grave or new.is_kin(departure.before):
        return False
    return len(track.answers) <= RECENT_ANSWERS


def _reconsider(track: Track, judge: Judge) -> Track:
    departure, new = track.departure, track.attribution
    if departure and new and _may_become_grave(track) and judge.is_grave(departure, new, track.answers):
        return replace(track, departure=replace(departure, grave=True))
    return track
