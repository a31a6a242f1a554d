"""Timelines in which the bank arrives late, or is replaced."""

from servedby.detectors.bank_changed_verdict import RENAMING_STANDS_FOR
from tests.support.timeline import BASALT, DUNE, MINI, PRO, STRANGER, Timeline, bank

MUDDLED = {"exchanging": (PRO, BASALT)}


def test_the_first_bank_just_attributes():
    timeline = Timeline(None, has_bank=False).serve(PRO, 3).change_bank(bank(), expect=PRO)
    verdict = timeline.verdict

    assert (verdict.attribution, verdict.identity, verdict.alerts) == (PRO, "match", ())
    assert timeline.steps[-1].analysis.prediction == PRO


def test_the_first_bank_pages_for_a_wrong_model():
    timeline = Timeline(has_bank=False).serve(BASALT, 3).change_bank(bank())
    assert timeline.alerts == {"identity_mismatch": "page"}


def test_a_bank_that_agrees_changes_nothing():
    timeline = Timeline().serve(PRO, 4).change_bank(bank(adding=(STRANGER,)))
    assert (timeline.steps[-1].events, timeline.alerts, timeline.verdict.identity) == ((), {}, "match")


def test_a_verdict_that_only_the_bank_changed_is_a_ticket():
    timeline = Timeline().serve(PRO, 8).change_bank(bank(**MUDDLED))
    assert timeline.alerts == {"bank_changed_verdict": "ticket"}

    verdict = timeline.serve(PRO, 6).verdict
    assert (verdict.attribution, verdict.attribution_changes) == (BASALT, 0)
    assert (verdict.identity, verdict.enforceable, timeline.ever_paged) == ("mismatch", False, False)

    timeline.change_bank(bank()).serve(PRO, 8)
    assert (timeline.verdict.identity, timeline.alerts, timeline.ever_paged) == ("match", {}, False)


def test_a_real_swap_still_pages_after_the_bank_changed_the_verdict():
    timeline = Timeline().serve(PRO, 3).change_bank(bank(**MUDDLED)).serve(PRO).serve(DUNE, 3)
    assert timeline.alerts == {"attribution_changed": "page", "identity_mismatch": "page"}


def test_a_bank_that_learns_a_models_name_raises_a_ticket_that_lapses():
    timeline = Timeline(None).serve(STRANGER, 3).change_bank(bank(adding=(STRANGER,)), expect=STRANGER)
    (alarm,) = timeline.serve(STRANGER).verdict.alerts
    assert (alarm.kind, alarm.before, alarm.after) == ("bank_changed_verdict", "unknown", STRANGER)

    timeline.now += RENAMING_STANDS_FOR
    assert (timeline.serve(STRANGER).alerts, timeline.verdict.identity) == ({}, "match")


def test_a_new_bank_does_not_hide_a_standing_page():
    timeline = Timeline().serve(PRO, 3).serve(DUNE, 3)
    pages = {"attribution_changed": "page", "identity_mismatch": "page"}

    assert timeline.change_bank(bank(adding=(STRANGER,))).alerts == pages
    assert timeline.change_bank(bank(without=(PRO,)), expect=None).serve(DUNE, 2).alerts == pages
    assert not timeline.verdict.enforceable

    assert timeline.change_bank(bank(), expect=PRO).serve(DUNE).alerts == pages


def test_a_bank_that_comes_in_the_middle_of_a_swap_does_not_excuse_it():
    timeline = Timeline().serve(PRO, 3).serve(DUNE).change_bank(bank(adding=(STRANGER,))).serve(DUNE, 2)
    assert timeline.alerts == {"attribution_changed": "page", "identity_mismatch": "page"}


def test_verdicts_outlast_a_spell_without_the_bank():
    timeline = Timeline().serve(PRO, 3).serve(DUNE, 3)
    before = timeline.verdict.alerts

    timeline.scorer = None
    assert timeline.serve(DUNE).verdict.alerts == before


def test_a_ticket_for_drift_inside_a_family_stays_one_while_the_bank_is_missing():
    timeline = Timeline(None).serve(PRO, 8).serve(MINI, 4)
    assert (timeline.alerts["drift"], timeline.state.memories.drift.drift.clear) == ("ticket", True)

    timeline.scorer = None
    assert timeline.serve(MINI).alerts["drift"] == "ticket"
