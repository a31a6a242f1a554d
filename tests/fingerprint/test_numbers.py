import lmfpd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from servedby.fingerprint.numbers import is_skewed, minimum_count, parse_numbers, read_answer

PIECES = st.one_of(
    st.integers(0, 1200).map(str),
    st.sampled_from([", ", " ", "\r\n", "-", ".", "0", "_", "e", "号", "²", "Ⅷ", "٣", "\ufeff"]),
    st.text(max_size=3),
)


@given(st.lists(PIECES, max_size=60).map("".join))
@example("1, " + "9" * 10_000 + ", 2")
@example("1, " + "0" * 10_000 + "7, 2")
@example("1 999 a 999 2 3")
def test_the_reader_agrees_with_lmfpd(text):
    assert list(parse_numbers(text)) == lmfpd.parse_numbers(text)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("", ()),
        ("Here are 3 numbers: 7, 8, 9", (7, 8, 9)),
        ("1, 2 or 3, 4", (1, 2)),
        ("0, 355, 356, 1", (355, 1)),
    ],
)
def test_the_first_longest_list_of_values_in_range_is_read(text, numbers):
    assert parse_numbers(text) == numbers


@pytest.mark.parametrize(("expected", "fewest"), [(100, 80), (292, 161), (333, 184)])
def test_an_answer_needs_most_of_its_count(expected, fewest):
    assert minimum_count(expected) == fewest
    assert read_answer("7 " * fewest, expected) == (7,) * fewest
    assert read_answer("7 " * (fewest - 1), expected) is None


def test_a_long_answer_is_cut_unless_asked_otherwise():
    assert len(read_answer("7 " * 400, 300)) == 300
    assert len(read_answer("7 " * 400, 300, cut=False)) == 400


def test_an_answer_with_no_value_under_200_is_skewed():
    assert is_skewed((200, 355))
    assert not is_skewed((199, 355))
    assert not is_skewed(())
