import random

import msgspec
import pytest

from servedby.fingerprint.discriminant.evaluation import evaluate
from servedby.simulator.models import MODELS
from tests.support.answers import reference


def test_labels_that_mean_nothing_score_no_better_than_chance():
    """A fit that saw its test answers would score near 100% here, with two thousand features."""
    answers = reference(list(MODELS.values())[:4], 12)
    lists = random.Random(0).sample([answer.numbers for answer in answers], len(answers))
    shuffled = [
        msgspec.structs.replace(a, numbers=numbers) for a, numbers in zip(answers, lists, strict=True)
    ]

    single = evaluate(shuffled).accuracy[0]

    assert single.trials == 48
    assert single.correct < 22
    assert single.mean_probability < 0.6


def test_one_model_is_nothing_to_tell_apart():
    with pytest.raises(ValueError, match="at least two models"):
        evaluate(reference(list(MODELS.values())[:1], 6))
