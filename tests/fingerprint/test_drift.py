from itertools import accumulate

import msgspec
import pytest

from servedby.fingerprint.drift import (
    LARGEST_BASELINE,
    Comparison,
    Drift,
    baseline_needed,
    compare_answers,
    update_drift,
)
from servedby.fingerprint.permutation import smallest_level
from tests.support.timeline import BASALT, OTHER_TWIN, PRO, RATE, TWIN, written_by


def states(answers, rate=RATE, drift=None):
    drift, found = drift or Drift(), []
    for start in range(0, len(answers), 3):
        for answer in answers[start : start + 3]:
            drift = update_drift(drift, answer, rate, seed=start)
        found.append(drift)
    return found


@pytest.mark.parametrize(("rate", "size"), [(0.05, 12), (RATE, 12), (2e-6, 31), (1e-8, 78), (1e-12, 96)])
def test_the_baseline_is_sized_for_the_rate(rate, size):
    assert baseline_needed(rate) == size


def test_a_detector_is_learning_until_it_can_alarm():
    assert [drift.state for drift in states(written_by(PRO, 21))] == ["learning"] * 5 + ["stable"] * 2


def test_a_rate_that_no_window_can_reach_is_learning_for_ever():
    assert states(written_by(PRO, LARGEST_BASELINE + 15), rate=1e-20)[-1].state == "learning"


@pytest.mark.parametrize("rate", [RATE, 1e-8])
def test_a_swap_is_suspect_after_a_round_and_changed_after_two(rate):
    honest = written_by(PRO, baseline_needed(rate) + 6)
    *_, before, first, second = states(honest + written_by(BASALT, 6), rate)

    assert (before.state, first.state, second.state) == ("stable", "suspect", "changed")
    assert before.score < first.score < 1 <= second.score
    assert second.clear


def test_a_change_stands_until_the_old_model_is_back():
    found = states(written_by(PRO, 12) + written_by(BASALT, 18) + written_by(PRO, 18, seed=1))
    assert [drift.state for drift in found[5:]] == ["changed"] * 6 + ["stable"] * 5


def test_a_tighter_rate_grows_the_baseline_without_going_blind():
    learned = states(written_by(PRO, 24))[-1]
    found = states(written_by(PRO, 24, seed=1), rate=2e-6, drift=learned)

    assert "learning" not in {drift.state for drift in found}
    assert len(found[-1].baseline) == found[-1].needed == 31


def test_compare_counts_the_answers_it_took():
    later = written_by(PRO, 6, seed=1) + written_by(BASALT, 12)
    comparison = compare_answers(written_by(PRO, 12), later)
    assert msgspec.json.encode(comparison) == b'{"state":"changed","answers_to_alarm":12}'


def test_compare_finds_nothing_between_twins():
    assert compare_answers(written_by(TWIN, 12), written_by(OTHER_TWIN, 12, seed=1)) == Comparison("stable")


@pytest.mark.parametrize(("earlier", "later"), [(0, 0), (11, 12), (12, 5), (12, 0)])
def test_too_few_answers_are_learning(earlier, later):
    assert compare_answers(written_by(PRO, earlier), written_by(BASALT, later)) == Comparison("learning")


@pytest.mark.parametrize("earlier", range(12, 20))
def test_a_longer_baseline_never_weakens_compare(earlier):
    assert compare_answers(written_by(PRO, earlier), written_by(BASALT, 6)).state == "changed"


@pytest.mark.parametrize("group", range(1, 31))
def test_more_answers_never_raise_the_level_that_a_test_can_reach(group):
    levels = [smallest_level(group + earlier, group) for earlier in range(2, 300)]
    assert levels == sorted(levels, reverse=True)


def test_one_odd_answer_raises_a_doubt_that_lasts_until_it_is_proved_or_refuted():
    learned = states(written_by(PRO, 39), rate=2e-6)[-1]

    def follow(answers):
        found = accumulate(answers, lambda drift, each: update_drift(drift, each, 2e-6, 0), initial=learned)
        return list(found)[1:]

    swap = follow(written_by(BASALT, 6))
    assert all(drift.is_in_doubt != (drift.state == "changed") for drift in swap)
    assert swap[-1].state == "changed"

    stray = follow(written_by(BASALT, 1) + written_by(PRO, 6, seed=1))
    assert (stray[0].is_in_doubt, stray[-1].is_in_doubt) == (True, False)


def test_compare_counts_identical_answers_once():
    baseline = written_by(PRO, 12)

    assert compare_answers(baseline, written_by(BASALT, 1) * 12).state == "learning"
    assert compare_answers(baseline, baseline).state == "learning"


def test_a_long_baseline_is_used_from_end_to_end():
    baseline = written_by(PRO, 150) + written_by(BASALT, 150)
    later = [
        each for pair in zip(written_by(PRO, 6, 1), written_by(BASALT, 6, 1), strict=True) for each in pair
    ]
    assert compare_answers(baseline, later).state == "stable"
