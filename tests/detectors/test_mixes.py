"""Long timelines in which a provider mixes models, and answers that may be drafts. All are simulated."""

import pytest

from tests.support.timeline import BASALT, DUNE, EVERY_MODEL, PRO, STRANGER, Timeline, counting, generator


def mix(share, *others):
    """Every ten answers hold that share of foreign ones, at random places."""
    turns = []

    def write(count, rng):
        if not turns:
            turns.extend(rng.permutation(10) < 10 * share)
        return EVERY_MODEL[rng.choice(others) if turns.pop() else PRO].answer(count, rng)

    return write


def verdicts(timeline, writer, rounds):
    return [step.state.verdict for step in timeline.serve(writer, rounds).steps[-rounds:]]


def pages_of_identity(found):
    return [each for each in found if (alert := each.alert("identity_mismatch")) and alert.severity == "page"]


@pytest.mark.parametrize(("share", "others", "seed"), [(0.3, [BASALT], 0), (0.6, [BASALT, DUNE], 2)])
def test_the_guard_holds_through_a_swap_and_a_mix_and_lets_go_after_recovery(share, others, seed):
    timeline = Timeline(seed=seed).serve(PRO, 8)

    assert verdicts(timeline, BASALT, 4)[-1].enforceable
    paging = pages_of_identity(verdicts(timeline, mix(share, *others), 12))
    assert len(paging) >= 9
    assert all(each.enforceable for each in paging)

    recovered = verdicts(timeline, PRO, 14)[-1]
    assert (recovered.alerts, recovered.identity, recovered.attribution) == ((), "match", PRO)
    assert not recovered.enforceable

    again = verdicts(timeline, DUNE, 4)[-1]
    assert (again.severity, again.enforceable, again.attribution) == ("page", True, DUNE)


def test_a_lucky_run_after_a_whole_swap_does_not_lift_the_guard_and_asks_for_more_answers():
    timeline = Timeline().serve(PRO, 8).serve(BASALT, 4).serve(PRO, 3)

    assert timeline.verdict.enforceable and timeline.wants_round
    assert timeline.serve([BASALT, PRO, PRO]).serve(PRO, 6).verdict.enforceable
    assert not timeline.recover(PRO).verdict.enforceable


@pytest.mark.parametrize(("share", "honest_rounds"), [(0.5, 8), (0.3, 0)])
def test_a_mix_of_known_models_is_not_unknown(share, honest_rounds):
    timeline = Timeline().serve(PRO, honest_rounds)

    found = verdicts(timeline, mix(share, BASALT), 10)

    assert {each.attribution for each in found} <= {None, PRO, BASALT}
    assert pages_of_identity(found[-1:])
    assert all(each.enforceable for each in pages_of_identity(found[3:]))
    assert not verdicts(timeline, PRO, 14)[-1].alerts


def test_a_guard_that_acts_is_not_lifted_by_a_substitute_that_the_bank_lacks():
    timeline = Timeline().serve(PRO, 8).serve(BASALT, 4)

    found = verdicts(timeline, STRANGER, 5)

    assert found[-1].attribution == "unknown"
    assert all(each.enforceable for each in found)


@pytest.mark.parametrize(("draft", "has_bank"), [(counting, True), (BASALT, True), (generator, False)])
def test_answers_that_we_stopped_early_raise_a_doubt_that_only_whole_ones_confirm(draft, has_bank):
    timeline = Timeline(has_bank=has_bank).serve(PRO, 10)

    timeline.serve(draft, 5, stopped_early=True)
    assert timeline.wants_round
    assert not timeline.alerts
    assert timeline.verdict.identity != "mismatch"

    assert timeline.serve(draft, 4).verdict.severity == "page"


def test_ordinary_answers_that_we_stopped_early_keep_a_match():
    timeline = Timeline().serve(PRO, 10).serve(PRO, 4, stopped_early=True)

    assert (timeline.verdict.identity, timeline.alerts) == ("match", {})
