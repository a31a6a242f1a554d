import random

import pytest

from servedby.detectors.lost_context import Recall, lost_region
from servedby.probes.kinds.context import FACTS
from tests.support.timeline import PRO, Timeline

WHOLE, REFUSED = Recall(100_000, (True,) * FACTS), Recall(100_000, (False,) * FACTS)


def without(start, end):
    return Recall(100_000, tuple(not start <= place < end for place in range(FACTS)))


def after(*checks):
    timeline = Timeline(checks_context=True).serve(PRO)
    for check in checks:
        timeline.see(check)
    return timeline


@pytest.mark.parametrize("region", [(0, 30), (12, 16), (30, 40), (2, 38)])
def test_a_region_that_is_lost_twice_is_a_ticket_until_it_arrives(region):
    lost = without(*region)

    assert after(lost).alerts == after(lost, WHOLE, lost).alerts == after(lost, lost, WHOLE).alerts == {}
    assert after(lost, lost).alerts == after(lost, lost, REFUSED).alerts == {"lost_context": "ticket"}


def test_the_ticket_names_the_region_and_outlasts_probes_but_not_its_setting():
    timeline = after(without(10, 20), without(10, 20)).serve(PRO)
    assert "from 25% to 50%" in timeline.verdict.alert("lost_context").summary

    timeline.configure(checks_context=False)
    assert timeline.serve(PRO).alerts == {}


def test_refusals_and_losses_in_different_places_are_no_ticket():
    assert after(REFUSED, REFUSED, REFUSED).alerts == after(without(0, 10), without(20, 30)).alerts == {}


@pytest.mark.parametrize("recall", [0.1, 0.3, 0.6, 0.9])
def test_a_year_of_weak_recall_is_no_ticket(recall):
    rng, timeline = random.Random(0), after()
    for _ in range(365):
        timeline.see(Recall(100_000, tuple(rng.random() < recall for _ in range(FACTS))))
        assert timeline.alerts == {}


def test_a_cut_shows_through_imperfect_recall():
    rng = random.Random(0)
    checks = [[hit and rng.random() < 0.9 for hit in without(10, 25).recalled] for _ in range(200)]
    assert sum(set(lost_region(check)) >= set(range(10, 25)) for check in checks) > 180
