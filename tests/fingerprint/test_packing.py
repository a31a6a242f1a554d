from hypothesis import given
from hypothesis import strategies as st

from servedby.fingerprint.packing import LONGEST, pack, unpack


@given(st.lists(st.integers(1, 355), max_size=LONGEST).map(tuple))
def test_an_answer_comes_back_as_it_was(numbers):
    assert unpack(pack(numbers)) == numbers


def test_a_very_long_answer_is_cut():
    assert unpack(pack((355,) * 5000)) == (355,) * LONGEST
