"""Tests whether this is still the model that answered before. It needs no bank.

After each answer, a permutation test compares the latest few with a frozen baseline, or with a trusted
endpoint's answers to the same challenges. The windows share that answer's false-alarm rate (a union bound).
Every answer takes its share of the rate, so the bound also holds when a doubt asks for answers sooner. It
assumes exchangeable answers, and it is an average over baselines.
"""

import functools
import math
from collections.abc import Sequence
from enum import StrEnum

import msgspec
import numpy as np
from msgspec.structs import replace

from servedby.fingerprint.contrast import CLEAR_EFFECT, Contrast, contrast, likeness, oddness_rank
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.packing import Packed, pack
from servedby.fingerprint.permutation import NO_ALARM_LEVEL, Gram, smallest_level
from servedby.fingerprint.sifting import sift

# Each window's length in answers, and its share of the false-alarm rate.
WINDOWS = {6: 0.5, 9: 0.25, 12: 0.25}
SHORTEST, LONGEST = min(WINDOWS), max(WINDOWS)

# With the largest baseline, the shortest window can reach a p-value of 3e-9, and the longest 3e-15.
SMALLEST_BASELINE = 12
LARGEST_BASELINE = 96
SHORTEST_PAIRED_WINDOW = 9
LONGEST_PAIRED_WINDOW = 30

# This level is just above the smallest p-value that three answers can reach against the smallest baseline,
# which is 1 in 455.
SUSPECT_WINDOW = 3
SUSPECT_LEVEL = 1 / 400

# A doubt starts when the latest answer is among this share of the oddest, or the latest two have this
# p-value. These set what an honest target costs, and raise no alarm.
ODD_ANSWER_SHARE = 0.04
ODD_PAIR_LEVEL = 0.01
# After this many answers in doubt, every window holds only such answers. More of them would prove nothing.
LONGEST_DOUBT = LONGEST_PAIRED_WINDOW

# A change is over when the p-value is above this again. It is far from the alarm line, so an alarm can't
# flap.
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
    # The change is as large as the difference between two models.
    clear: bool = False
    needed: int = 0
    baseline: tuple[Packed, ...] = ()
    recent: tuple[Packed, ...] = ()
    # How many of the latest answers look odd together, counted from the one that raised the doubt.
    odd_run: int = 0

    @property
    def is_in_doubt(self) -> bool:
        """More answers at once would prove a swap, or refute it."""
        return 0 < self.odd_run <= LONGEST_DOUBT


class Comparison(msgspec.Struct, frozen=True):
    state: DriftState
    answers_to_alarm: int | None = None


class _Look(msgspec.Struct, frozen=True):
    """The latest `window` answers against the last `against` of the baseline."""

    window: int
    against: int
    level: float = NO_ALARM_LEVEL

    @property
    def can_alarm(self) -> bool:
        return self.level >= smallest_level(self.against + self.window, self.window)


@functools.lru_cache(maxsize=64)
def baseline_needed(rate: float) -> int:
    """The fewest answers against which the shortest window can reach its share."""
    level = rate * WINDOWS[SHORTEST]
    sizes = range(SMALLEST_BASELINE, LARGEST_BASELINE)
    return next((size for size in sizes if _Look(SHORTEST, size, level).can_alarm), LARGEST_BASELINE)


def update_drift(drift: Drift, answer: Numbers, rate: float, seed: int) -> Drift:
    """Take one answer, which repeats no earlier one.

    `rate` is its allowed chance of a false alarm, and `seed` fixes any sampled test.
    """
    needed = baseline_needed(rate)
    baseline, recent = drift.baseline, (*drift.recent, pack(answer))

    if drift.state is DriftState.LEARNING and len(baseline) < needed:
        baseline, recent = baseline + recent, ()
    elif drift.state is DriftState.STABLE and len(baseline) < needed:
        # The rate has tightened. Answers that have passed every window make up the shortfall.
        baseline += recent[:-LONGEST]

    drift = replace(drift, needed=needed, baseline=baseline[:LARGEST_BASELINE], recent=recent[-LONGEST:])
    size = len(drift.baseline)
    looks = [_Look(window, size, rate * share) for window, share in WINDOWS.items()]
    return _judge(drift, [_Look(SUSPECT_WINDOW, size), *looks], seed)


def update_paired_drift(drift: Drift, own: Numbers, trusted: Numbers, rate: float, seed: int) -> Drift:
    """Take a target's answer and a trusted endpoint's answer to the same challenge.

    The baseline moves along with the window, so a change on both sides is in both groups alike.
    """
    level = rate / 2
    sizes = range(SHORTEST_PAIRED_WINDOW, LONGEST_PAIRED_WINDOW)
    needed = next((size for size in sizes if _Look(size, size, level).can_alarm), LONGEST_PAIRED_WINDOW)
    kept = needed + SHORTEST

    drift = replace(
        drift,
        needed=needed,
        recent=(*drift.recent, pack(own))[-kept:],
        baseline=(*drift.baseline, pack(trusted))[-kept:],
    )
    looks = [_Look(SHORTEST, SHORTEST), _Look(needed, needed, level), _Look(kept, kept, level)]
    judged = _judge(drift, looks, seed)
    return replace(judged, baseline=judged.baseline[-len(judged.recent) :])


def compare_answers(
    baseline: Sequence[Numbers], later: Sequence[Numbers], rate: float = 1 / ROUNDS_IN_A_YEAR
) -> Comparison:
    """Run the test over saved answers until it alarms."""
    fresh = set(sift([*baseline, *later], b"").usable)
    usable = [answer for index, answer in enumerate(baseline) if index in fresh]
    if len(usable) < baseline_needed(rate):
        return Comparison(DriftState.LEARNING)

    # Saved answers tend to be in order of wording or date, so a long file is sampled from end to end.
    size = min(len(usable), LARGEST_BASELINE)
    drift = Drift(baseline=tuple(pack(usable[index * len(usable) // size]) for index in range(size)))

    for index, answer in enumerate(later):
        if len(baseline) + index in fresh:
            drift = update_drift(drift, answer, rate, seed=index)
        if drift.state is DriftState.CHANGED:
            return Comparison(drift.state, answers_to_alarm=index + 1)

    return Comparison(drift.state)


def _judge(drift: Drift, looks: Sequence[_Look], seed: int) -> Drift:
    looks = [look for look in looks if look.window <= len(drift.recent)]
    if drift.state is not DriftState.CHANGED and not any(look.can_alarm for look in looks):
        return replace(drift, state=DriftState.LEARNING, score=0.0, odd_run=0)

    rng = np.random.default_rng(abs(seed))
    gram = likeness(drift.baseline + drift.recent)
    results = {look: _test(drift, gram, look, rng) for look in looks}
    lines = [(look.level, result) for look, result in results.items() if look.can_alarm]
    score = max(
        (math.log(result.p_value) / math.log(min(level, 0.5)) for level, result in lines), default=0.0
    )
    alarming = [result for level, result in lines if result.p_value <= level]

    if drift.state is DriftState.CHANGED and _is_over(drift, results):
        # The longer windows may still hold the other model's answers, which would raise the alarm again.
        return replace(
            drift, state=DriftState.STABLE, score=0.0, clear=False, recent=drift.recent[-SHORTEST:]
        )

    if alarming or drift.state is DriftState.CHANGED:
        clear = drift.clear or any(result.clear for result in alarming)
        return replace(
            drift, state=DriftState.CHANGED, score=round(max(score, 1.0), 3), clear=clear, odd_run=0
        )

    suspect = any(result.p_value <= SUSPECT_LEVEL for result in results.values())
    return replace(
        drift,
        state=DriftState.SUSPECT if suspect else DriftState.STABLE,
        score=round(abs(score), 3),
        odd_run=max(_odd_run(drift, gram, rng), (drift.odd_run + 1) * suspect),
    )


def _test(drift: Drift, gram: Gram, look: _Look, rng: np.random.Generator) -> Contrast:
    middle, end = len(drift.baseline), len(gram)
    # Once a change is clear, no precision is needed to see whether it lasts.
    level = look.level if look.can_alarm and not drift.clear else NO_ALARM_LEVEL
    return contrast(gram, range(middle - look.against, middle), range(end - look.window, end), level, rng)


def _odd_run(drift: Drift, gram: Gram, rng: np.random.Generator) -> int:
    """A doubt lasts while the answers since its start are odd together. Otherwise a new one may start."""
    size, run = len(drift.baseline), drift.odd_run + 1

    def p_value(window: int) -> float:
        return _test(drift, gram, _Look(min(window, len(drift.recent)), size), rng).p_value

    if oddness_rank(drift.baseline, drift.recent[-1]) <= max(1, ODD_ANSWER_SHARE * (size + 1)):
        return run
    if drift.odd_run and p_value(run) <= ORDINARY_LEVEL:
        return run
    return 2 if p_value(2) <= ODD_PAIR_LEVEL else 0


def _is_over(drift: Drift, results: dict[_Look, Contrast]) -> bool:
    """Whether a change has ended.

    The shortest window decides for a clear one, and all of them for a faint one.
    """
    return bool(results) and all(
        result.p_value > ORDINARY_LEVEL and result.effect < CLEAR_EFFECT / 2
        for look, result in results.items()
        if look.window == SHORTEST or not drift.clear
    )
