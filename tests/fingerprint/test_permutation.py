import itertools
import math

import numpy as np
import pytest

from servedby.fingerprint import permutation
from servedby.fingerprint.permutation import p_value, smallest_level


def gram(total, group, shift, rng):
    points = rng.standard_normal((total, 100))
    points[-group:] += shift
    points -= points.mean(axis=0)
    return points @ points.T


def listed_p_value(matrix, group):
    splits = np.array(list(itertools.combinations(range(len(matrix)), group)))
    sums = matrix[splits[:, :, None], splits[:, None, :]].sum(axis=(1, 2))
    return np.mean(sums >= sums[-1] - 1e-9)


def test_few_splits_give_the_exact_p_value():
    rng = np.random.default_rng(0)
    matrix = gram(16, 5, 0.4, rng)
    assert p_value(matrix, 5, 0.01, rng) == listed_p_value(matrix, 5) < 0.01


def test_a_sampled_p_value_is_close_to_the_exact_one():
    rng = np.random.default_rng(1)
    for shift in (0.35, 0.4, 0.6):
        matrix = gram(22, 6, shift, rng)
        exact = listed_p_value(matrix, 6)
        assert exact / 2 < p_value(matrix, 6, exact, rng) < exact * 2


@pytest.mark.parametrize(("total", "group"), [(18, 6), (12, 6), (33, 6), (30, 15), (102, 6)])
def test_a_perfect_separation_reaches_the_smallest_level(total, group):
    rng, level = np.random.default_rng(2), smallest_level(total, group)
    assert 0.3 / math.comb(total, group) < p_value(gram(total, group, 3, rng), group, level, rng) <= level


def test_weighted_sampling_keeps_its_level_even_with_very_few_draws(monkeypatch):
    monkeypatch.setattr(permutation, "PLAIN_DRAWS", ())
    monkeypatch.setattr(permutation, "ROUGH_DRAWS", 1)
    monkeypatch.setattr(permutation, "FINAL_DRAWS", 8)
    rng = np.random.default_rng(3)

    alarms = sum(p_value(gram(20, 4, 0, rng), 4, 0.05, rng) <= 0.05 for _ in range(1500))
    assert 15 < alarms < 1500 * 0.05 + 3 * math.sqrt(1500 * 0.05)


def test_answers_that_are_all_the_same_are_alike():
    assert p_value(np.zeros((30, 30)), 6, 1e-6, np.random.default_rng(0)) == 1
