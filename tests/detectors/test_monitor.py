"""Timelines of one target: this is served now, expect that by then."""

import itertools

import msgspec
import pytest

from servedby.detectors.base import Answer, Want
from servedby.detectors.monitor import MonitorState
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.identity import RELEASE_AFTER_A_SWAP
from tests.support.timeline import (
    BASALT,
    DUNE,
    MINI,
    OTHER_STRANGER,
    OTHER_TWIN,
    PRO,
    STRANGER,
    TWIN,
    Timeline,
    counting,
    generator,
    written_by,
)

# At the timeline's rate, six rounds learn a baseline and two more fill the shortest window.
LEARNED = 8

ALL_PAGE = {"attribution_changed": "page", "identity_mismatch": "page", "drift": "page"}


def test_a_new_target_has_the_empty_verdict():
    assert MonitorState().verdict == Verdict()


def test_an_attribution_counts_once_a_further_round_confirms_it():
    timeline = Timeline().serve(PRO)
    assert (timeline.verdict.attribution, timeline.wants_round) == (None, True)

    timeline.serve(PRO)
    assert (timeline.verdict.attribution, timeline.verdict.family) == (PRO, "sim-aurora")
    assert (timeline.verdict.identity, timeline.verdict.attribution_changes) == ("match", 0)
    assert not timeline.wants_round
    assert [event.after for event in timeline.events("attributed")] == [PRO]


def test_a_third_round_decides_between_two_that_disagree():
    timeline = Timeline(None).serve(BASALT).serve(PRO)
    assert timeline.verdict.attribution is None

    assert timeline.serve(PRO).verdict.attribution == PRO
    assert timeline.alerts == {}


def test_a_swap_pages_on_its_second_round_and_resolves_when_the_model_is_back():
    timeline = Timeline().serve(PRO, LEARNED)
    assert timeline.verdict.drift == "stable"

    timeline.serve(BASALT)
    assert (timeline.alerts, timeline.verdict.enforceable, timeline.wants_round) == ({}, False, True)

    raised_at = timeline.serve(BASALT).now
    assert (timeline.alerts, timeline.verdict.enforceable) == (ALL_PAGE, True)
    assert (timeline.verdict.alerts[0].before, timeline.verdict.alerts[0].after) == (PRO, BASALT)

    timeline.serve(BASALT, 6)
    assert (timeline.alerts, timeline.verdict.attribution_changes) == (ALL_PAGE, 1)
    assert {alarm.since for alarm in timeline.verdict.alerts} == {raised_at}
    assert not timeline.wants_round

    timeline.recover(PRO)
    assert (timeline.alerts, timeline.verdict.enforceable) == ({}, False)
    assert {event.before for event in timeline.events("resolved")} == set(ALL_PAGE)
    assert timeline.serve(PRO, 4).alerts == {}


def test_a_swap_right_after_the_first_attribution_pages_with_nothing_expected():
    timeline = Timeline(None, false_alarm_rate=1e-6).serve(PRO, 2).serve(BASALT, 3)

    assert timeline.alerts == {"attribution_changed": "page"}
    assert timeline.verdict.attribution_changes == 1


def test_a_swap_in_the_middle_of_a_round_is_one_change():
    for foreign in (1, 2):
        timeline = Timeline().serve(PRO, 2).serve([PRO] * (3 - foreign) + [BASALT] * foreign)
        timeline.serve(BASALT, 3)
        assert (timeline.verdict.attribution, timeline.verdict.attribution_changes) == (BASALT, 1)


def test_a_swap_shows_in_rounds_of_a_single_answer():
    timeline = Timeline().serve([PRO], 8).serve([BASALT], 8)
    assert (timeline.verdict.attribution, timeline.verdict.attribution_changes) == (BASALT, 1)


def test_one_stray_round_neither_pages_nor_changes_the_attribution():
    timeline = Timeline().serve(PRO, LEARNED).serve(BASALT).serve(PRO, 4)

    assert not timeline.ever_paged
    assert (timeline.verdict.attribution_changes, timeline.verdict.identity) == (0, "match")


def test_twins_taking_turns_are_no_change():
    timeline = Timeline(TWIN).serve(TWIN, LEARNED).serve(OTHER_TWIN, 5).serve(TWIN, 2)
    assert (timeline.alerts, timeline.verdict.attribution_changes) == ({}, 0)


def test_a_change_inside_a_family_is_a_ticket():
    timeline = Timeline(None).serve(PRO, LEARNED).serve(MINI, 5)
    assert timeline.alerts == {"attribution_changed": "ticket", "drift": "ticket"}

    assert timeline.serve(DUNE, 3).alerts == {"attribution_changed": "page", "drift": "page"}


def test_a_model_that_was_wrong_from_the_start_pages_and_its_correction_does_not():
    timeline = Timeline().serve(BASALT, LEARNED)
    assert (timeline.alerts, timeline.verdict.enforceable) == ({"identity_mismatch": "page"}, True)

    assert timeline.recover(PRO).alerts == {"attribution_changed": "ticket", "drift": "ticket"}


@pytest.mark.parametrize(("substitute", "is_guarded"), [(BASALT, True), (MINI, True), (STRANGER, False)])
def test_a_page_before_the_first_attribution_starts_the_guard_for_a_bank_model(substitute, is_guarded):
    timeline = Timeline()
    while not timeline.ever_paged:
        timeline.serve([substitute])

    assert (timeline.verdict.attribution, timeline.verdict.enforceable) == (None, is_guarded)


def test_a_mixed_pool_pages_with_its_share():
    timeline = Timeline().serve(PRO, 3).serve([PRO, BASALT, PRO], 6)
    low, high = timeline.verdict.foreign_interval

    assert timeline.alerts["identity_mismatch"] == "page"
    assert low < 1 / 3 < high
    assert timeline.verdict.suspected == BASALT


def test_a_model_that_the_bank_lacks_pages_but_is_never_enforced():
    timeline = Timeline().serve(PRO, LEARNED).serve(STRANGER, 5)

    assert (timeline.verdict.attribution, timeline.alerts["attribution_changed"]) == ("unknown", "page")
    assert not any(step.state.verdict.enforceable for step in timeline.steps)


def test_drift_pages_for_a_swap_between_two_unknown_models():
    timeline = Timeline(None).serve(STRANGER, LEARNED).serve(OTHER_STRANGER, 3)
    assert (timeline.verdict.identity, timeline.alerts) == ("unlisted", {"drift": "page"})


def test_a_scorer_that_wavers_over_an_honest_endpoint_changes_nothing():
    class Wavering:
        """Reads the endpoint as one family for some rounds, then as another."""

        def __getattr__(self, name):
            return getattr(scorer, name)

        def analyse(self, answers):
            return scorer.analyse(stand_ins[len(timeline.steps) // 4 % 2])

    timeline = Timeline(None)
    scorer, timeline.scorer = timeline.scorer, Wavering()
    stand_ins = written_by(PRO, 3), written_by(BASALT, 3)

    timeline.serve(STRANGER, 24)
    assert (timeline.verdict.attribution_changes, timeline.alerts) == (0, {})


@pytest.mark.parametrize("writer", [generator, counting])
def test_an_endpoint_that_starts_to_write_non_model_lists_has_changed(writer):
    timeline = Timeline(None).serve(PRO, 3).serve(writer, 3)
    assert (timeline.verdict.attribution, timeline.alerts) == ("not_model", {"attribution_changed": "page"})


def test_a_model_that_slips_into_counting_now_and_then_is_not_accused():
    timeline = Timeline()
    for _ in range(5):
        timeline.serve(PRO, 2).serve([PRO, counting, PRO])

    assert (timeline.verdict.attribution, timeline.alerts, timeline.ever_paged) == (PRO, {}, False)


def test_a_flapping_endpoint_cannot_drain_the_budget():
    timeline = Timeline().serve(PRO, 2)
    timeline.state = msgspec.structs.replace(timeline.state, credit=0)
    for model in itertools.islice(itertools.cycle([BASALT, PRO]), 16):
        timeline.serve(model)

    assert 0 < sum(Want.PROBE in step.wants for step in timeline.steps[-16:]) <= 2


def test_an_empty_round_changes_nothing_and_asks_for_nothing():
    timeline = Timeline().serve(PRO, 3)
    before = timeline.verdict

    timeline.observe([])
    assert (timeline.verdict, timeline.wants_round, timeline.steps[-1].events) == (before, False, ())


def test_with_no_bank_drift_learns_asks_and_pages():
    timeline = Timeline(has_bank=False).serve(PRO, LEARNED - 1)
    assert (timeline.verdict.drift, timeline.verdict.baseline_size) == ("learning", 18)

    timeline.serve(PRO).serve(BASALT)
    assert (timeline.verdict.drift, timeline.wants_round) == ("suspect", True)

    timeline.serve(BASALT)
    assert (timeline.alerts, timeline.verdict.enforceable) == ({"drift": "page"}, False)
    assert len(timeline.events("baseline_learned")) == 1


def test_a_baseline_spoiled_by_a_swap_starts_over_and_leaves_with_the_stranger():
    timeline = Timeline().serve(PRO, 3).serve(BASALT, 2)
    assert timeline.verdict.baseline_size == 0

    assert timeline.serve(BASALT, LEARNED).serve(PRO, 4).verdict.drift == "learning"
    assert timeline.recover(PRO).alerts == {}


def test_a_baseline_that_a_stricter_rate_left_short_outlasts_a_swap():
    target = Timeline().serve(PRO, 12).serve(BASALT, 4).configure(false_alarm_rate=1e-7)
    for _ in range(RELEASE_AFTER_A_SWAP):
        target.serve([PRO])

    assert (target.alerts, len(target.events("baseline_started"))) == ({}, 1)


def test_accepting_clears_the_alarm_for_that_model_alone():
    timeline = Timeline().serve(PRO, LEARNED).serve(BASALT, 3).accept("we moved")
    assert (timeline.alerts, timeline.verdict.drift) == ({}, "learning")
    assert "we moved" in timeline.events("accepted")[0].summary

    verdict = timeline.serve(BASALT, LEARNED).verdict
    assert (verdict.identity, verdict.accepted, verdict.enforceable) == ("mismatch", True, False)
    assert (verdict.alerts, verdict.drift) == ((), "stable")

    verdict = timeline.serve(DUNE, 3).verdict
    assert (timeline.alerts, verdict.accepted, verdict.enforceable) == (ALL_PAGE, False, True)


def test_accepting_before_the_attribution_has_caught_up_covers_the_same_swap():
    timeline = Timeline().serve(PRO, 3).serve(BASALT).accept().serve(BASALT, 4)
    assert (timeline.verdict.attribution, timeline.ever_paged) == (BASALT, False)


def test_accepting_when_nothing_is_wrong_pardons_no_later_swap():
    timeline = Timeline().serve(PRO, 3).accept().serve(BASALT, 3)
    assert timeline.alerts["identity_mismatch"] == "page"


def test_the_expected_model_coming_back_after_an_acceptance_does_not_page():
    timeline = Timeline().serve(BASALT, 3).accept().serve(BASALT, LEARNED)
    timeline.steps.clear()

    timeline.serve(PRO, 4)
    assert (timeline.verdict.identity, timeline.ever_paged) == ("match", False)


def test_new_settings_start_a_new_baseline_and_never_alarm():
    timeline = Timeline(None).serve(PRO, LEARNED, reported_model="a").configure(setup="second")

    assert timeline.serve(BASALT, reported_model="b").verdict.baseline_size == 3
    timeline.serve(BASALT, LEARNED, reported_model="b")
    assert (timeline.verdict.attribution, timeline.verdict.attribution_changes) == (BASALT, 0)
    assert (timeline.alerts, timeline.verdict.drift) == ({}, "stable")
    assert len(timeline.events("baseline_started")) == 2


def test_a_new_expectation_restarts_identity():
    timeline = Timeline().serve(BASALT, 3).configure(expect=BASALT).serve(BASALT)
    assert (timeline.verdict.identity, timeline.verdict.expected, timeline.alerts) == ("match", BASALT, {})


def test_a_cached_round_is_one_piece_of_evidence():
    timeline = Timeline().serve(PRO, 3)
    (numbers,) = written_by(BASALT, 1)

    for _ in range(4):
        timeline.observe([Answer(numbers[:count]) for count in (295, 300, 305)])
    assert (timeline.alerts, timeline.verdict.attribution) == ({"cached_answers": "ticket"}, PRO)
    assert timeline.verdict.baseline_size == 10


def test_the_state_stops_growing():
    timeline = Timeline().serve(PRO, 60, input_tokens=100, reasoning_tokens=0, reported_model="pro")
    sizes = [len(msgspec.json.encode(step.state)) for step in timeline.steps]

    assert max(sizes[30:]) < 1.03 * sizes[30] < 35_000


def test_the_same_rounds_replay_to_the_same_steps():
    first, second = (Timeline().serve(PRO, LEARNED).serve(MINI, 2) for _ in range(2))
    assert first.steps == second.steps
