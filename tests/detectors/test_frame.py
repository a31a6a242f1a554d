"""Each detector has its own acceptance, its own faults and its own version."""

import dataclasses

import msgspec
import pytest

from servedby.detectors import monitor
from servedby.detectors.base import Answer, Finding
from servedby.detectors.table import DETECTORS, recomputable
from servedby.detectors.verdict import FAULT_SHOWN_FOR, TrafficState
from servedby.fingerprint.identity import weigh_answer
from tests.support.timeline import BASALT, PRO, Timeline, bank, written_by

LEARNED = 12  # Rounds.
ABOUT_THE_MODEL = {"attribution_changed", "identity_mismatch", "drift"}
VERSIONS = {kind: each.version for kind, each in DETECTORS.items()}


@pytest.fixture
def replace_step(monkeypatch):
    def replace(kind, step):
        monkeypatch.setitem(DETECTORS, kind, dataclasses.replace(DETECTORS[kind], step=step))

    return replace


def ticket(memory, seen, context):
    return Finding(memory, context.alert("A lesser tier.")) if isinstance(seen, Answer) else None


def broken(memory, seen, context):
    raise ZeroDivisionError


@pytest.mark.parametrize("kind", [None, "lesser_tier"])
def test_accepting_a_ticket_keeps_the_baseline_so_a_swap_just_afterwards_pages(replace_step, kind):
    replace_step("lesser_tier", ticket)
    timeline = Timeline(has_bank=False).serve(PRO, LEARNED)
    size = timeline.verdict.baseline_size

    timeline.accept(kind=kind)

    assert (timeline.alerts, timeline.verdict.baseline_size) == ({}, size)
    assert timeline.serve(BASALT, 4).alerts["drift"] == "page"


def test_accepting_one_kind_leaves_the_others_standing(replace_step):
    replace_step("lesser_tier", ticket)
    timeline = Timeline().serve(PRO, LEARNED).serve(BASALT, 4)

    assert set(timeline.accept(kind="lesser_tier").alerts) == ABOUT_THE_MODEL
    assert timeline.verdict.enforceable
    assert set(timeline.accept(kind="identity_mismatch").alerts) == {"attribution_changed", "drift"}
    assert not timeline.verdict.enforceable


def test_a_plain_acceptance_of_another_model_starts_a_new_baseline():
    timeline = Timeline().serve(PRO, LEARNED).serve(BASALT, 4).accept()

    assert (timeline.alerts, timeline.verdict.baseline_size) == ({}, 0)
    assert timeline.serve(BASALT, LEARNED).alerts == {}


def test_a_detector_that_fails_is_counted_and_the_others_go_on(replace_step):
    timeline = Timeline().serve(PRO, 3)
    timeline.allows_faults = True
    replace_step("padded_bill", broken)

    timeline.serve(BASALT, 3)

    assert timeline.alerts["identity_mismatch"] == "page"
    assert list(timeline.steps[-1].errors) == ["padded_bill"]
    fault = timeline.verdict.recent_faults(timeline.now)["padded_bill"]
    assert (fault.error, fault.count >= 9) == ("ZeroDivisionError", True)
    assert timeline.verdict.recent_faults(timeline.now + FAULT_SHOWN_FOR) == {}


def test_a_detector_that_fails_keeps_its_page_and_vouches_for_nothing(replace_step):
    replace_step("follow_up", lambda memory, *_: Finding(memory, traffic=TrafficState.VERIFIED))
    timeline = Timeline().serve(BASALT, 3)
    judged_at, timeline.allows_faults = timeline.verdict.judged_at, True
    assert timeline.verdict.traffic == "verified"

    replace_step("follow_up", broken)
    replace_step("identity_mismatch", broken)
    verdict = timeline.serve(BASALT, 2).verdict

    assert timeline.alerts["identity_mismatch"] == "page"
    assert (verdict.traffic, verdict.judged_at) == ("unchecked", judged_at)


def test_an_honest_answer_that_is_only_odd_is_graded_neither_good_nor_bad():
    weighed = ((each, weigh_answer(each, bank(), PRO)) for each in written_by(PRO, 400))
    odd = next(each for each, found in weighed if not found.fits and found.odds <= 1 and not found.is_unlike)
    timeline = Timeline().serve(PRO, 3)

    assert timeline.steps[-1].grades["identity_mismatch"].is_good
    assert "identity_mismatch" not in timeline.observe([Answer(odd)]).steps[-1].grades
    assert not timeline.serve(BASALT).steps[-1].grades["identity_mismatch"].is_good


def test_a_changed_detector_takes_only_those_that_read_it_out_of_a_replay():
    assert recomputable(VERSIONS, has_same_scorer=True) == set(DETECTORS)

    left = recomputable(VERSIONS | {"lesser_tier": 0}, has_same_scorer=True)
    assert set(DETECTORS) - left == {"lesser_tier"}

    left = recomputable(VERSIONS, has_same_scorer=False)
    assert left.isdisjoint({*ABOUT_THE_MODEL, "bank_changed_verdict", "follow_up"})
    assert "cached_answers" in left


def test_a_state_opens_without_the_memory_of_a_detector_whose_form_has_changed():
    state = Timeline().serve(PRO, 2).state
    stored = msgspec.json.decode(msgspec.json.encode(state))
    stored["memories"]["lesser_tier"] = "another form"

    assert (
        monitor.decode_state(msgspec.json.encode(stored), set(DETECTORS) - {"lesser_tier"}).verdict
        == state.verdict
    )
