import lmfpd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedby.probes.kinds.answer_text import AnswerText


def read(text, size):
    answer = AnswerText()
    for start in range(0, len(text), size):
        answer.add(text[start : start + size])
    return answer


@given(st.text(alphabet="00123359,,  \n三a²", max_size=80), st.integers(1, 9))
def test_the_running_count_agrees_with_lmfpd_however_the_text_is_cut(text, size):
    answer = read(text, size)
    assert answer.count == len(lmfpd.parse_numbers(answer.text(finished=False)))

    assert answer.text(finished=True) == text
    assert answer.count == len(lmfpd.parse_numbers(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>1, 2, 3</think>4, 5.", "4, 5."),
        ("1, 2, 3</think>4, 5.", "4, 5."),
        ("<think>1</think>2<thinking>3</thinking>4, 5.", "4, 5."),
        ("<think>1, 2, 3", ""),
        ("1 < 2, 3.", "1 < 2, 3."),
    ],
)
def test_inline_reasoning_is_dropped_however_its_tags_are_cut(text, expected):
    for size in range(1, len(text) + 1):
        answer = read(text, size)
        assert (answer.text(finished=True), answer.count) == (expected, len(lmfpd.parse_numbers(expected)))
