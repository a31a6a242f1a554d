"""The false-alarm bound, at rates so loose that false alarms can be counted. All answers are simulated."""

import random

from benchmarks import simulated_year
from servedby.detectors.table import DETECTORS
from servedby.fingerprint.drift import SMALLEST_BASELINE, Drift, DriftState, baseline_needed, update_drift
from tests.support.timeline import PRO, Timeline, written_by


def test_drift_alarms_at_a_good_part_of_its_rate_and_no_more_often():
    """The bound is a union of overlapping windows, so a working test spends less than all of it."""
    rate, pool, rng = 0.1, written_by(PRO, 100), random.Random(0)
    alarms = looks = 0
    for _ in range(50):
        drift = Drift()
        for seed, answer in enumerate(rng.sample(pool, SMALLEST_BASELINE + 12)):
            drift = update_drift(drift, answer, rate, seed)
            looks += drift.state is not DriftState.LEARNING
            if drift.state is DriftState.CHANGED:
                alarms += 1
                break

    assert 0.1 * rate * looks <= alarms <= rate * looks


def test_the_drift_detector_runs_at_its_share_of_the_rate():
    rate = 1e-6
    timeline = Timeline(has_bank=False, false_alarm_rate=rate).serve(PRO)

    assert timeline.verdict.baseline_needed == baseline_needed(rate * DETECTORS["drift"].share)
    assert timeline.verdict.baseline_needed > baseline_needed(rate)


def test_the_shares_of_the_rate_add_up_to_no_more_than_the_whole():
    assert sum(detector.share for detector in DETECTORS.values()) <= 1 + 1e-9


def test_honest_targets_raise_nothing_and_cost_about_one_probe_an_interval():
    pages, tickets, changes, listed, absent = simulated_year.honest_figures(hours=60, targets=5)

    assert (pages.value, tickets.value, changes.value) == (0, 0, 0)
    assert max(listed.value, absent.value) <= 1.15
