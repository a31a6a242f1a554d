import numpy as np
import pytest

from benchmarks.attribution_figures import MECHANICAL, mechanical_list
from servedby.fingerprint.screen import is_mechanical


@pytest.mark.parametrize("kind", MECHANICAL)
def test_lists_that_no_model_wrote_are_recognised(kind):
    rng = np.random.default_rng(1)

    assert all(is_mechanical(mechanical_list(kind, rng)) for _ in range(100))


@pytest.mark.parametrize(
    "numbers",
    [
        (7,),
        (17, 290, 133, 48, 351, 202, 96) * 40,
        tuple(value for low in range(1, 151) for value in (low, 356 - low)),
        tuple(np.random.default_rng(0).integers(1, 101, 300).tolist()),
        tuple(np.random.default_rng(0).integers(1, 356, 170).tolist()),
    ],
    ids=["one number", "a short cycle", "two counts in turn", "a narrow generator", "a short generator"],
)
def test_their_variations_are_recognised_too(numbers):
    assert is_mechanical(numbers)


def test_a_writer_with_favourite_values_is_not_taken_for_a_generator():
    rng = np.random.default_rng(0)
    liking = rng.dirichlet(np.full(355, 0.5))

    assert not any(is_mechanical(tuple(rng.choice(355, 300, p=liking) + 1)) for _ in range(50))
