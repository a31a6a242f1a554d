"""The false-alarm bound, at rates so loose that false alarms can be counted. All answers are simulated."""

import random

from benchmarks import simulated_year
from servedby.detectors.base import Answer
from servedby.detectors.table import DETECTORS
from tests.support.timeline import PRO, Timeline, written_by


def test_drift_alarms_no_more_often_than_its_share_of_the_rate():
    """A change too slight to page counts here too. Each trial ends at its first alarm."""
    rate, pool, rng = 0.01, written_by(PRO, 100), random.Random(0)
    alarms = looks = 0
    for _ in range(40):
        timeline = Timeline(has_bank=False, false_alarm_rate=rate)
        answers = [Answer(numbers) for numbers in rng.sample(pool, 30)]
        timeline.observe(answers[:17])
        for answer in answers[17:]:
            looks += 1
            if timeline.observe([answer]).verdict.drift == "changed":
                alarms += 1
                break

    assert alarms <= 2 * rate * DETECTORS["drift"].share * looks


def test_the_shares_of_the_rate_add_up_to_no_more_than_the_whole():
    assert sum(detector.share for detector in DETECTORS.values()) <= 1 + 1e-9


def test_honest_targets_raise_nothing_and_cost_about_one_probe_an_interval():
    pages, tickets, changes, listed, absent = simulated_year.honest_figures(hours=60, targets=5)

    assert (pages.value, tickets.value, changes.value) == (0, 0, 0)
    assert max(listed.value, absent.value) <= 1.15
