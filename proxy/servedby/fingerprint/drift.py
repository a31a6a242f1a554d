"""Is this the model that answered before? Needs no bank.

Each round, the latest few answers are tested against a frozen baseline, or against a trusted endpoint's
answers to the same challenges, by permutation. The windows share the round's false-alarm rate (a union
bound), so every look is paid for. The bound assumes exchangeable answers, and is an average over baselines.
"""

import math
from collections.abc import Sequence
from enum import StrEnum

import msgspec
import numpy as np
from msgspec.structs import replace

from servedby.fingerprint.contrast import CLEAR_EFFECT, Contrast, contrast, likeness
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.packing import Packed, pack
from servedby.fingerprint.permutation import ROUGHLY, smallest_level
from servedby.fingerprint.scoring import ROUND_SIZE
from servedby.fingerprint.sifting import sift

# Each window's length in answers, and its share of the false-alarm rate.
WINDOWS = {6: 0.5, 9: 0.25, 12: 0.25}
SHORTEST, LONGEST = min(WINDOWS), max(WINDOWS)

# The largest baseline takes the shortest window down to a rate of 3e-9, and the longest to 3e-15.
SMALLEST_BASELINE = 12
LARGEST_BASELINE = 96
LONGEST_PAIRED_WINDOW = 30

# Just above the least that one round can show against the smallest baseline, 1 in 455.
SUSPECT_LEVEL = 1 / 400

# A change is over when the answers are this ordinary again. The gap to the alarm line stops flapping.
ORDINARY_LEVEL = 0.05

ROUNDS_IN_A_YEAR = 8760


class DriftState(StrEnum):
    LEARNING = "learning"
    STABLE = "stable"
    SUSPECT = "suspect"
    CHANGED = "changed"


class Drift(msgspec.Struct, frozen=True):
    """A detector's whole memory. `Drift()` is the start."""

    state: DriftState = DriftState.LEARNING
    # The log of the p-value over the log of the alarm line, in the most telling window: 1 is the line.
    score: float = 0.0
    # Changed by as much as separates different models, and not just measurably.
    clear: bool = False
    needed: int = 0
    baseline: tuple[Packed, ...] = ()
    recent: tuple[Packed, ...] = ()


class Comparison(msgspec.Struct, frozen=True):
    state: DriftState
    answers_to_alarm: int | None = None


class _Look(msgspec.Struct, frozen=True):
    """The latest `window` answers against the last `against` of the baseline."""

    window: int
    against: int
    level: float = ROUGHLY

    @property
    def can_alarm(self) -> bool:
        return self.level >= smallest_level(self.against + self.window, self.window)


def baseline_needed(false_alarm_rate: float) -> int:
    """The fewest whole rounds' answers against which the shortest window can reach its share."""
    level = false_alarm_rate * WINDOWS[SHORTEST]
    sizes = range(SMALLEST_BASELINE, LARGEST_BASELINE, ROUND_SIZE)
    return next((size for size in sizes if _Look(SHORTEST, size, level).can_alarm), LARGEST_BASELINE)


def update_drift(drift: Drift, answers: Sequence[Numbers], false_alarm_rate: float, seed: int) -> Drift:
    """Take one round's distinct answers. The rate is per round, and the seed fixes any sampled test."""
    if not answers:
        return drift

    needed = baseline_needed(false_alarm_rate)
    baseline, recent = drift.baseline, drift.recent + tuple(map(pack, answers))

    if drift.state is DriftState.LEARNING and len(baseline) < needed:
        baseline, recent = baseline + recent, ()
    elif drift.state is DriftState.STABLE and len(baseline) < needed:
        # The rate has tightened. Answers that have passed every window make up the shortfall.
        baseline += recent[:-LONGEST]

    drift = replace(drift, needed=needed, baseline=baseline[:LARGEST_BASELINE], recent=recent[-LONGEST:])
    size = len(drift.baseline)
    looks = [_Look(window, size, false_alarm_rate * share) for window, share in WINDOWS.items()]
    return _judge(drift, [_Look(ROUND_SIZE, size), *looks], seed)


def update_paired_drift(
    drift: Drift, pairs: Sequence[tuple[Numbers, Numbers]], false_alarm_rate: float, seed: int
) -> Drift:
    """Take one round's pairs of a target's answer and a trusted endpoint's answer to the same challenge.

    The baseline moves along with the window, so whatever befalls both sides is in both groups alike.
    """
    if not pairs:
        return drift

    level = false_alarm_rate / 2
    sizes = range(SHORTEST + ROUND_SIZE, LONGEST_PAIRED_WINDOW, ROUND_SIZE)
    needed = next((size for size in sizes if _Look(size, size, level).can_alarm), LONGEST_PAIRED_WINDOW)
    kept = needed + 2 * ROUND_SIZE

    drift = replace(
        drift,
        needed=needed,
        recent=(drift.recent + tuple(pack(own) for own, _ in pairs))[-kept:],
        baseline=(drift.baseline + tuple(pack(trusted) for _, trusted in pairs))[-kept:],
    )
    looks = [_Look(SHORTEST, SHORTEST), _Look(needed, needed, level), _Look(kept, kept, level)]
    judged = _judge(drift, looks, seed)
    return replace(judged, baseline=judged.baseline[-len(judged.recent) :])


def compare_answers(
    baseline: Sequence[Numbers], later: Sequence[Numbers], false_alarm_rate: float = 1 / ROUNDS_IN_A_YEAR
) -> Comparison:
    """Run the detector over saved answers, a round at a time, until it alarms."""
    fresh = set(sift([*baseline, *later], b"").usable)
    usable = [answer for index, answer in enumerate(baseline) if index in fresh]
    if len(usable) < baseline_needed(false_alarm_rate):
        return Comparison(DriftState.LEARNING)

    # Saved answers tend to be in order of wording or date, so a long file is sampled from end to end.
    size = min(len(usable), LARGEST_BASELINE)
    drift = Drift(baseline=tuple(pack(usable[index * len(usable) // size]) for index in range(size)))

    for start in range(0, len(later), ROUND_SIZE):
        taken = range(start, min(start + ROUND_SIZE, len(later)))
        answers = [later[index] for index in taken if len(baseline) + index in fresh]
        drift = update_drift(drift, answers, false_alarm_rate, seed=start)
        if drift.state is DriftState.CHANGED:
            return Comparison(drift.state, answers_to_alarm=taken.stop)

    return Comparison(drift.state)


def _judge(drift: Drift, looks: Sequence[_Look], seed: int) -> Drift:
    looks = [look for look in looks if look.window <= len(drift.recent)]
    if drift.state is not DriftState.CHANGED and not any(look.can_alarm for look in looks):
        return replace(drift, state=DriftState.LEARNING, score=0.0)

    results = _test(drift, looks, seed)
    lines = [(look.level, result) for look, result in results.items() if look.can_alarm]
    score = max(
        (math.log(result.p_value) / math.log(min(level, 0.5)) for level, result in lines), default=0.0
    )
    alarming = [result for level, result in lines if result.p_value <= level]

    if drift.state is DriftState.CHANGED and _is_over(drift, results):
        # The longer windows may still hold the stranger's answers, and would raise the alarm anew.
        return replace(
            drift, state=DriftState.STABLE, score=0.0, clear=False, recent=drift.recent[-SHORTEST:]
        )

    if alarming or drift.state is DriftState.CHANGED:
        clear = drift.clear or any(result.clear for result in alarming)
        return replace(drift, state=DriftState.CHANGED, score=round(max(score, 1.0), 3), clear=clear)

    suspect = any(result.p_value <= SUSPECT_LEVEL for result in results.values())
    return replace(
        drift, state=DriftState.SUSPECT if suspect else DriftState.STABLE, score=round(abs(score), 3)
    )


def _test(drift: Drift, looks: Sequence[_Look], seed: int) -> dict[_Look, Contrast]:
    rng = np.random.default_rng(abs(seed))
    gram = likeness(drift.baseline + drift.recent)
    middle, end = len(drift.baseline), len(gram)

    # Once a change is clear, no precision is needed to see whether it lasts.
    return {
        look: contrast(
            gram,
            earlier=range(middle - look.against, middle),
            later=range(end - look.window, end),
            level=look.level if look.can_alarm and not drift.clear else ROUGHLY,
            rng=rng,
        )
        for look in looks
    }


def _is_over(drift: Drift, results: dict[_Look, Contrast]) -> bool:
    """A clear change can't hide in the shortest window. A faint one must be gone from them all."""
    return bool(results) and all(
        result.p_value > ORDINARY_LEVEL and result.effect < CLEAR_EFFECT / 2
        for look, result in results.items()
        if look.window == SHORTEST or not drift.clear
    )
