"""Timelines of a target that is tested against a trusted one."""

import pytest

from tests.support.timeline import BASALT, DUNE, PRO, STRANGER, Timeline


def reseller(**settings):
    return Timeline(has_reference=True, **settings)


def test_a_reseller_that_was_wrong_from_the_first_day_is_caught_with_no_bank():
    timeline = reseller(has_bank=False).serve(BASALT, 2, reference=PRO)
    assert timeline.verdict.drift == "learning"

    assert timeline.serve(BASALT, 2, reference=PRO).alerts == {"drift": "page"}
    assert timeline.verdict.alerts[0].before == "reference"
    assert timeline.serve(PRO, 3, reference=PRO).alerts == {}


def test_a_swap_on_the_resellers_side_alone_pages_and_is_enforceable():
    timeline = reseller().serve(PRO, 5, reference=PRO).serve(BASALT, 2, reference=PRO)

    assert timeline.alerts == {"attribution_changed": "page", "identity_mismatch": "page"}
    assert timeline.verdict.enforceable


@pytest.mark.parametrize("update", [BASALT, STRANGER])
def test_an_update_on_both_sides_does_not_page(update):
    timeline = reseller().serve(PRO, 5, reference=PRO).serve(update, 8, reference=update)

    assert timeline.alerts == {"attribution_changed": "ticket", "identity_mismatch": "ticket"}
    assert (timeline.verdict.drift, timeline.verdict.enforceable) == ("stable", False)
    assert not timeline.ever_paged


def test_rounds_that_the_reference_missed_are_no_evidence_of_drift_and_excuse_nothing():
    timeline = reseller().serve(PRO, 5, reference=PRO).serve(BASALT, 5)

    assert timeline.verdict.drift == "stable"
    assert timeline.alerts == {"attribution_changed": "page", "identity_mismatch": "page"}


def test_an_accepted_difference_stays_quiet_until_a_third_model_answers():
    timeline = reseller(has_bank=False).serve(BASALT, 4, reference=PRO).accept()

    assert (timeline.serve(BASALT, 8, reference=PRO).alerts, timeline.verdict.drift) == ({}, "stable")
    assert timeline.serve(DUNE, 3, reference=PRO).alerts == {"drift": "page"}


def test_accepting_a_mismatch_before_the_comparison_has_proved_it_covers_that_too():
    timeline = reseller().serve(BASALT, 2, reference=PRO).accept()
    assert timeline.serve(BASALT, 6, reference=PRO).alerts == {}
