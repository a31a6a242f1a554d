"""A quick, seeded part of the benchmark in docs/figures.md."""

import random

import msgspec
import pytest

from benchmarks import (
    attribution_figures,
    channel_figures,
    drift_figures,
    identity_figures,
    monitor_figures,
    nested_figures,
)
from benchmarks.accuracy import other_channels, read_answers
from servedby.fingerprint.discriminant import fit
from servedby.fingerprint.scoring import Decision
from servedby.simulator.models import MODELS
from tests.support.answers import reference


@pytest.fixture(scope="module")
def answers(corpus):
    return read_answers(corpus / "unified_reference.jsonl")


@pytest.fixture(scope="module")
def whole(answers):
    return fit(answers)


@pytest.fixture(scope="module")
def held_out(answers):
    return identity_figures.hold_out(answers)


@pytest.fixture(scope="module")
def repeats(corpus):
    batches = [read_answers(path) for path in sorted((corpus / "repeats").glob("*.json"))]
    return {batch[0].model.id: [answer.numbers for answer in batch] for batch in batches}


def values(figures):
    return [figure.value for figure in figures]


def test_held_out_real_answers_are_attributed(whole, held_out):
    trials = [(model, scorer, lists) for model, rounds in held_out.items() for scorer, lists in rounds]

    singles = [(model, scorer.analyse([one]).results[0]) for model, scorer, lists in trials for one in lists]
    correct = sum(best.model == model.id for model, best in singles)
    assert correct >= 355
    assert sum(best.probability for _, best in singles) == pytest.approx(correct, rel=0.03)

    rounds = [(model, scorer.analyse(lists)) for model, scorer, lists in trials if len(lists) == 3]
    assert all(one.results[0].model in {model.id, *whole.twins(model.id)} for model, one in rounds)
    assert sum(analysis.decision is Decision.UNKNOWN for _, analysis in rounds) <= 4


def test_lists_that_no_model_wrote_are_screened_and_ragged_ones_are_not(corpus, whole):
    ragged = read_answers(corpus / "ragged.jsonl")
    attributed, screened, _ = values(attribution_figures.screen_figures([whole], ragged, 10))
    assert (attributed, screened) == (0, 0)


def test_identity_spares_honest_models_and_catches_swaps_and_mixtures(whole, held_out, repeats):
    accused, _ = values(identity_figures.honest_figures(held_out, whole, repeats))
    swaps, mixtures, _ = values(identity_figures.swap_figures(held_out, most_pairs=100))

    assert accused == 0
    assert swaps >= 98
    assert mixtures >= 87


def test_a_bank_of_half_the_environments_catches_four_mixtures_in_five(answers):
    caught, accused = values(identity_figures.half_bank_figures(answers))
    assert caught >= 0.8 * 2 * 462
    assert accused == 0


def test_no_other_channel_reads_as_another_family(corpus, whole):
    misnamed, _, _, accused = values(channel_figures.channel_figures(whole, other_channels(corpus)))
    assert (misnamed, accused) == (0, 0)


def test_an_honest_target_costs_about_one_probe_an_interval(whole, held_out, repeats):
    assert max(values(monitor_figures.cost_figures(held_out, whole, repeats, orders=1))) <= 1.15


def test_a_swap_pages_in_its_first_interval(held_out):
    assert next(monitor_figures.swap_figures(held_out, most_pairs=50)).value >= 48


def test_a_swap_is_one_change_within_nine_answers(answers):
    named, changed, paged = values(monitor_figures.half_bank_figures(answers, most_pairs=15))
    assert min(named, changed, paged) >= 14


def test_drift_finds_swaps_and_spares_honest_models(answers, repeats):
    figures = drift_figures.drift_figures(answers, repeats, most_pairs=20, shuffles=1)
    _, strangers, relatives, honest = values(figures)
    assert (strangers, honest) == (20, 0)
    assert relatives >= 32


def test_the_nested_search_finds_real_labels_and_gains_nothing_on_meaningless_ones():
    answers = reference(list(MODELS.values())[::2], 18)
    lists = random.Random(0).sample([answer.numbers for answer in answers], len(answers))
    shuffled = [msgspec.structs.replace(a, numbers=other) for a, other in zip(answers, lists, strict=True)]

    def accuracy(labelled):
        chosen = nested_figures.choose([one for one in labelled if one.environment < "environment-3"])
        tested = [one for one in labelled if one.environment >= "environment-3"]
        return sum(chosen.judge([one.numbers])[0] == one.model.id for one in tested) / len(tested)

    assert accuracy(answers) > 0.8
    assert accuracy(shuffled) < 0.5
