"""Twins, near twins and other releases of a model, through the monitor. All answers are simulated."""

import msgspec
import pytest

from servedby.detectors import monitor
from tests.support.timeline import MINI, NEAR_TWIN, OTHER_TWIN, PRO, RELEASE, TWIN, Timeline, bank


def audited(*kin, seed=0):
    timeline = Timeline(seed=seed)
    timeline.scorer = bank(adding=kin)
    return timeline.serve(PRO, 8)


@pytest.mark.parametrize(("expect", "other"), [(TWIN, OTHER_TWIN), (OTHER_TWIN, TWIN)])
def test_an_honest_twin_is_named_as_expected_with_its_twin_beside_it(expect, other):
    verdict = Timeline(expect).serve(expect, 4).verdict

    assert (verdict.identity, verdict.attribution, verdict.twins) == ("match", expect, (other,))


def test_an_alarm_that_names_a_twin_names_both():
    summary = Timeline().serve(PRO, 8).serve(TWIN, 4).verdict.alert("attribution_changed").summary

    assert TWIN in summary
    assert OTHER_TWIN in summary
    assert "or its twin" in summary


def test_a_swap_to_a_near_twin_raises_a_doubt_and_then_pages():
    timeline = audited(NEAR_TWIN)
    assert not timeline.scorer.twins(PRO)
    assert timeline.verdict.identity == "match"

    steps = timeline.serve([NEAR_TWIN], 30).steps[-30:]

    assert any(step.wants and step.state.verdict.identity == "undecided" for step in steps)
    assert timeline.alerts["identity_mismatch"] == "page"
    assert timeline.verdict.suspected == NEAR_TWIN
    assert timeline.serve(PRO, 10).verdict.identity == "match"


def test_an_honest_model_with_a_near_twin_is_left_alone():
    timeline = audited(NEAR_TWIN).serve(PRO, 30)

    assert not any(step.state.verdict.alerts for step in timeline.steps)


def test_a_plain_relative_pages_and_another_dated_release_is_a_ticket():
    assert audited().serve(MINI, 4).alerts["identity_mismatch"] == "page"

    timeline = audited(RELEASE).serve(RELEASE, 10)
    assert timeline.alerts["identity_mismatch"] == "ticket"
    assert not timeline.ever_paged


def test_a_stored_ticket_for_a_relative_becomes_a_page_only_on_new_evidence():
    """Version 0.2 gave an honest model at another effort such a ticket, and stored its chart as `rivalry`."""

    def upgraded():
        timeline = audited().serve(MINI, 3)
        state = msgspec.to_builtins(timeline.state)
        identity = state["memories"]["identity_mismatch"]["identity"]
        identity |= {"rivalry": identity.pop("charts")[""], "is_clear": False, "strangeness": 0}
        for alarm in state["verdict"]["alarms"]:
            alarm["severity"] = "ticket"
        timeline.state, timeline.steps = monitor.decode_state(msgspec.json.encode(state)), []
        return timeline

    honest = upgraded().serve([PRO, MINI, PRO]).serve(PRO, 8)
    assert not honest.ever_paged
    assert honest.verdict.identity == "match"
    assert upgraded().serve(MINI, 2).alerts["identity_mismatch"] == "page"


def test_a_name_that_was_held_as_a_twins_is_put_right_with_no_alarm():
    timeline = audited(NEAR_TWIN)
    state = msgspec.to_builtins(timeline.state)
    state["memories"]["attribution_changed"]["attribution"]["label"] = NEAR_TWIN
    timeline.state = monitor.decode_state(msgspec.json.encode(state))

    timeline.serve(PRO, 10)

    assert (timeline.verdict.attribution, timeline.verdict.attribution_changes) == (PRO, 0)
    assert not any(step.state.verdict.alerts for step in timeline.steps)
