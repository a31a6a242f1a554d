"""The confirmed attribution, and when it counts as changed.

A scorer misreads about one round in ten, tends to repeat its mistakes, and wavers for ever over a model
that the bank lacks. So rounds that read as another model only raise the question. The answer comes from
a permutation test of those rounds against the answers that the attribution rests on: the endpoint has
changed only if it no longer writes like itself.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from servedby.audit.readings import Reading, identity_of, read, same_model
from servedby.audit.verdicts import NOT_MODEL
from servedby.fingerprint.contrast import Contrast, contrast, likeness
from servedby.fingerprint.drift import ORDINARY_LEVEL, SUSPECT_LEVEL
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.packing import Packed
from servedby.fingerprint.permutation import ROUGHLY, smallest_level
from servedby.fingerprint.scoring import Scorer

RECENT_ANSWERS = 12
SETTLED_ANSWERS = 18
FEWEST_TO_ATTRIBUTE = 4
FEWEST_TO_CHANGE = 6

# Two rounds do if they agree and are this sure together. Otherwise a third decides, whatever it says.
SURE = 0.9
ROUNDS_TO_DECIDE = 3

# The least that six answers can show against a full set of settled ones. Against fewer, in the first
# rounds of an attribution's life, a change must rank among the few most extreme splits.
CHANGE_LEVEL = 1.5e-5
MOST_EXTREME_SPLITS = 10

# A round is tested in up to three runs of rounds, each by permutation and by the identity test both ways.
TESTS_A_ROUND = 9


class Round(Struct, frozen=True):
    answers: tuple[Packed, ...]
    label: str | None = None  # What the bank read it as; None while there is no bank.
    dissents: bool = False  # Read as neither the attribution nor a twin of it.


class Departure(Struct, frozen=True):
    """The model that the endpoint left, kept until it is back or the change is accepted."""

    before: Reading
    answers: tuple[Packed, ...]
    # The new model is of another family, on evidence that fits the false-alarm rate.
    grave: bool = False


class Track(Struct, frozen=True, omit_defaults=True):
    attribution: Reading | None = None
    changes: int = 0
    departure: Departure | None = None
    # The first answers of the attributed model. While empty, the attribution awaits confirmation.
    settled: tuple[Packed, ...] = ()
    recent: tuple[Round, ...] = ()


def answers_of(rounds: Iterable[Round]) -> tuple[Packed, ...]:
    return tuple(answer for round_ in rounds for answer in round_.answers)


def remember(track: Track, latest: Round) -> Track:
    """Add a round, and drop those that it makes old."""
    recent = (*track.recent, latest)
    while len(answers_of(recent[1:])) >= RECENT_ANSWERS:
        recent = recent[1:]
    return replace(track, recent=recent)


def dissent(track: Track) -> tuple[Round, ...]:
    """The latest unbroken run of rounds that read as something other than the attribution."""
    return tuple(takewhile(lambda round_: round_.dissents, reversed(track.recent)))[::-1]


def update_track(track: Track, latest: Round, scorer: Scorer, rate: float, seed: int) -> Track:
    """Take one scored round. The rate is the chance a round may have of a false grave departure."""
    rng = np.random.default_rng(abs(seed))
    older, track = track.recent, _mark_dissent(remember(track, latest), scorer)
    if not track.settled:
        return _establish(track, scorer)

    run = dissent(track)
    if changed := _find_change(track, run, scorer, rate, rng):
        return changed

    track = _reconsider(track, scorer, rate, rng)
    dropped = older[: len(older) + 1 - len(track.recent)]
    if len(track.settled) >= SETTLED_ANSWERS or not dropped:
        return track
    if len(run) == len(track.recent) and _test(track.settled, answers_of(run), ROUGHLY, rng).clear:
        return track
    return _mark_dissent(_settle(track, answers_of(dropped), scorer), scorer)


def wants_confirmation(track: Track, seed: int) -> bool:
    """Whether another round would settle something. A misread round that writes as usual would not."""
    if not track.settled:
        return True
    if _may_become_grave(track):
        return len(track.settled + answers_of(track.recent)) < RECENT_ANSWERS

    run = dissent(track)
    if not 0 < len(run) <= ROUNDS_TO_DECIDE:
        return False

    rng = np.random.default_rng(abs(seed))
    return _test(track.settled, answers_of(run), ROUGHLY, rng).p_value <= ORDINARY_LEVEL


def rescore(track: Track, scorer: Scorer) -> Track:
    """Read the remembered answers with another bank. Recent rounds can't move a confirmed attribution."""
    recent = tuple(Round(old.answers, read(old.answers, scorer).label) for old in track.recent)
    track = replace(track, recent=recent)
    return _mark_dissent(_correct(track, scorer) if track.settled else _establish(track, scorer), scorer)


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


def _settle(track: Track, answers: Sequence[Packed], scorer: Scorer) -> Track:
    track = replace(track, settled=(*track.settled, *answers)[:SETTLED_ANSWERS])
    return _correct(track, scorer) if len(track.settled) == SETTLED_ANSWERS else track


def _correct(track: Track, scorer: Scorer) -> Track:
    """A better reading of the same endpoint replaces the attribution, and is no change."""
    return _relabel(track, read(track.settled, scorer), scorer)


def _relabel(track: Track, reading: Reading, scorer: Scorer) -> Track:
    held = track.attribution
    if held and same_model(held.label, reading.label, scorer):
        return replace(track, attribution=replace(reading, label=held.label))

    back = track.departure and reading.family and track.departure.before.label == reading.label
    return replace(track, attribution=reading, departure=None if back else track.departure)


def _find_change(
    track: Track, run: Sequence[Round], scorer: Scorer, rate: float, rng: np.random.Generator
) -> Track | None:
    old = track.attribution
    if old is None:
        return None

    # The round before the run is left out, because the swap may have come in the middle of it.
    earlier = track.settled + answers_of(track.recent[: max(0, len(track.recent) - len(run) - 1)])

    # The run may begin with a misread round of the old model, so its later parts are tried first.
    starts = [start for start in range(len(run) - 1) if len(answers_of(run[start:])) >= FEWEST_TO_CHANGE]
    for start in reversed(starts[-ROUNDS_TO_DECIDE:]):
        later = answers_of(run[start:])
        new = _agreed(run[start:], scorer)
        if new is None or same_model(old.label, new.label, scorer):
            continue

        level = _change_level(len(earlier), len(later))
        if _test(earlier, later, level, rng).p_value <= level:
            departure = track.departure or Departure(old, earlier[:SETTLED_ANSWERS])
            back = track.departure and _is_back(track.departure, new, later, scorer, rng)
            changed = Track(new, track.changes + 1, None if back else departure, settled=later)
            return _reconsider(changed, scorer, rate, rng)

    return None


def _change_level(earlier: int, later: int) -> float:
    if earlier >= SETTLED_ANSWERS:
        return CHANGE_LEVEL
    return max(CHANGE_LEVEL, min(SUSPECT_LEVEL, MOST_EXTREME_SPLITS * smallest_level(earlier + later, later)))


def _is_back(
    departure: Departure, new: Reading, answers: Sequence[Packed], scorer: Scorer, rng: np.random.Generator
) -> bool:
    """By name, or else by habits: `unknown` names no model, and a new bank may have renamed the old one."""
    if new.family and same_model(departure.before.label, new.label, scorer):
        return True

    alike = SUSPECT_LEVEL if new.label == departure.before.label else ORDINARY_LEVEL
    return _test(departure.answers, answers, ROUGHLY, rng).p_value > alike


def _may_become_grave(track: Track) -> bool:
    departure, new = track.departure, track.attribution
    if not departure or not new or departure.grave or new.is_kin(departure.before):
        return False
    return len(track.settled + answers_of(track.recent)) <= RECENT_ANSWERS


def _reconsider(track: Track, scorer: Scorer, rate: float, rng: np.random.Generator) -> Track:
    """In the first rounds after a change, see whether the evidence has become enough to page."""
    departure, new = track.departure, track.attribution
    later = track.settled + answers_of(track.recent)
    if not departure or not new or not _may_become_grave(track):
        return track

    level = rate / TESTS_A_ROUND
    found = _test(departure.answers, later, level, rng)
    if found.p_value <= level:
        grave = found.clear or bool(new.family and departure.before.family)
    else:
        # Too few answers for a permutation test to reach the line. The bank's own error rate stands in,
        # but it is void for a model that the bank lacks, so the difference must also be plain to see.
        claims = ((later, departure.before.label), (departure.answers, new.label))
        grave = found.clear and (
            new.label == NOT_MODEL
            or any(identity_of(*claim, scorer, level).state is IdentityState.MISMATCH for claim in claims)
        )

    return replace(track, departure=replace(departure, grave=grave))


def _test(
    earlier: Sequence[Packed], later: Sequence[Packed], level: float, rng: np.random.Generator
) -> Contrast:
    gram = likeness([*earlier, *later])
    return contrast(gram, range(len(earlier)), range(len(earlier), len(gram)), level, rng)
