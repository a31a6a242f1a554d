import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedby.fingerprint import features


@given(st.lists(st.integers(1, 355), min_size=1, max_size=400))
def test_any_list_has_finite_features(numbers):
    rows = features.describe([tuple(numbers)])

    assert rows.shape == (1, features.SIZE)
    assert np.isfinite(rows).all()


def test_order_shows_where_frequencies_are_the_same():
    numbers = tuple((np.random.default_rng(0).permutation(355)[:300] + 1).tolist())

    forwards, backwards = features.describe([numbers, numbers[::-1]])

    assert np.array_equal(forwards[:355], backwards[:355])
    assert not np.allclose(forwards, backwards)


@pytest.mark.parametrize("numbers", [(), (0, 1), (1, 356)])
def test_a_list_out_of_range_is_refused(numbers):
    with pytest.raises(ValueError, match="from 1 to 355"):
        features.describe([numbers])
