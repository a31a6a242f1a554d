"""A quick, seeded part of the benchmark in docs/accuracy.md."""

import random

import msgspec
import pytest

from benchmarks import attribution_figures, identity_figures, nested_figures
from benchmarks.accuracy import read_answers
from servedby.fingerprint.discriminant import fit
from servedby.fingerprint.scoring import Decision
from servedby.simulator.models import MODELS
from tests.support.answers import reference


@pytest.fixture(scope="module")
def answers(corpus):
    return read_answers(corpus / "unified_reference.jsonl")


def missed(figures):
    return [figure for figure in figures if not figure.is_met]


def test_held_out_real_answers_are_attributed_and_verified(corpus, answers):
    """One test, because the folds' fits are what takes the time."""
    whole, held_out = fit(answers), identity_figures.hold_out(answers)
    trials = [(model, scorer, lists) for model, rounds in held_out.items() for scorer, lists in rounds]

    singles = [(model, scorer.analyse([one]).results[0]) for model, scorer, lists in trials for one in lists]
    correct = sum(best.model == model.id for model, best in singles)
    assert correct >= 355
    assert sum(best.probability for _, best in singles) == pytest.approx(correct, rel=0.03)

    rounds = [(model, scorer.analyse(lists)) for model, scorer, lists in trials if len(lists) == 3]
    assert all(one.results[0].model in {model.id, *whole.twins(model.id)} for model, one in rounds)
    assert sum(analysis.decision is Decision.UNKNOWN for _, analysis in rounds) <= 4

    batches = [read_answers(path) for path in (corpus / "repeats").glob("*.json")]
    repeats = {batch[0].model.id: [answer.numbers for answer in batch] for batch in batches}
    assert missed(identity_figures.honest_figures(held_out, whole, repeats)) == []
    assert missed(identity_figures.swap_figures(held_out, most_pairs=60)) == []
    assert (
        missed(attribution_figures.screen_figures([whole], read_answers(corpus / "ragged.jsonl"), 10)) == []
    )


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


def test_simulated_honest_targets_raise_no_alarm():
    assert missed(identity_figures.simulated_figures(targets=8, answers=100, rounds=1000)) == []
