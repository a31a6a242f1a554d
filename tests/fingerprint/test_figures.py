"""A quick, seeded part of the benchmark in docs/figures.md, on real answers."""

from collections import Counter

import pytest

from benchmarks import attribution_figures, drift_figures, identity_figures, monitor_figures
from benchmarks.accuracy import PUBLISHED, read_answers
from servedby.fingerprint.discriminant.scorer import fit
from servedby.fingerprint.identity import IdentityState, identity_of
from servedby.fingerprint.scoring import Decision
from servedby.fingerprint.screen import seems_random


@pytest.fixture(scope="module")
def answers(corpus):
    return read_answers(corpus / PUBLISHED)


@pytest.fixture(scope="module")
def splits(answers):
    return identity_figures.by_environments(answers)


@pytest.fixture(scope="module")
def rounds(splits):
    runs = [(split.scorer, model, run) for split in splits for (model, _), run in split.runs.items()]
    return [(scorer, model, run[at : at + 3]) for scorer, model, run in runs for at in range(0, len(run), 3)]


@pytest.fixture(scope="module")
def small_bank(corpus):
    return read_answers(corpus / "unified_reference.jsonl")


def values(figures):
    return [figure.value for figure in figures]


def test_held_out_rounds_are_attributed(rounds):
    found = Counter()
    for scorer, model, lists in rounds:
        analysis = scorer.analyse(lists)
        found[analysis.decision] += 1
        for best in analysis.results[:1]:
            found.update(
                right=best.model == model.id, family=best.family == model.family, stated=best.probability
            )

    assert found["right"] >= 0.96 * len(rounds)
    assert found["family"] >= 0.995 * len(rounds)
    assert found["stated"] == pytest.approx(found["right"], rel=0.02)
    assert found[Decision.UNKNOWN] <= 0.08 * len(rounds)
    assert found[Decision.NOT_MODEL] <= 1


def test_real_lists_that_seem_random_are_mostly_cleared_and_no_generators_list_is(splits, rounds):
    plain = [scorer.analyse([each]) for scorer, _, lists in rounds for each in lists if seems_random(each)]

    assert len(plain) > 40
    assert sum(analysis.decision is Decision.NOT_MODEL for analysis in plain) <= len(plain) / 4
    assert attribution_figures.screen_figure(splits[0].scorer, 100).value == 0


def test_honest_runs_end_in_a_match(splits):
    undecided, accused = values(identity_figures.honest_figures(splits))
    assert undecided <= 0.03
    assert accused == 0


def test_no_run_at_another_effort_or_host_is_a_mismatch(answers):
    unstated, stated, _ = values(identity_figures.other_run_figures(identity_figures.by_runs(answers)))
    assert (unstated, stated) == (0, 0)


def test_near_twins_are_told_apart_and_true_twins_are_not(splits):
    still_match, _ = values(identity_figures.near_figures(splits))

    assert still_match <= 0.1
    for split in splits:
        assert split.scorer.twins("deepseek-v4-pro") == {"deepseek-v4-pro-0813"}
        assert not split.scorer.twins("mimo-v2.5-pro")


def test_swaps_and_mixtures_are_caught(splits):
    strangers, mixtures, relatives, *_ = values(identity_figures.swap_figures(splits, most_pairs=30))
    assert min(strangers, relatives) >= 0.93
    assert mixtures >= 0.88


def test_an_honest_target_raises_nothing_and_costs_about_one_probe_an_interval(splits):
    cost, alarms = values(monitor_figures.honest_figures(splits, every=3))
    assert cost <= 1.15
    assert alarms == 0


def test_a_swap_pages_in_its_first_interval(splits):
    assert next(monitor_figures.swap_figures(splits, most_pairs=12)).value >= 11 / 12


def test_drift_finds_swaps_and_spares_honest_models(small_bank):
    strangers, _, honest = values(drift_figures.drift_figures(small_bank, most_pairs=12))
    assert (strangers, honest) == (1, 0)


def test_a_resellers_sampling_is_not_taken_for_another_model(corpus, small_bank):
    """One reseller's Claude has the favourite values of another family, and its own order."""
    scorer = fit(small_bank)
    runs = drift_figures.by_run(read_answers(corpus / "other_channels.jsonl"))

    for (model, _), own in runs.items():
        readings = [scorer.analyse(own[at : at + 3]) for at in range(0, len(own), 3)]
        assert all(each.prediction is None or each.results[0].family == model.family for each in readings)
        assert identity_of(own, scorer, model.id, identity_figures.RATE).state is not IdentityState.MISMATCH
