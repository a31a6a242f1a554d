import json

import pytest

from servedby.check.saved import SavedAnswer, load_saved
from servedby.errors import UserError
from tests.support.small_bank import batches, reference

ANSWERS = [{"text": f"{number}, 2, 3", "expected_count": 300} for number in range(3)]
ROUND = tuple(SavedAnswer(**answer) for answer in ANSWERS)


def load_rounds(path):
    return load_saved(path).rounds


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "answers.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return save


@pytest.mark.parametrize(
    "document",
    [
        ANSWERS,
        {"outputs": ANSWERS},
        [answer | {"expected_count": 300.0} for answer in ANSWERS],
        {"rounds": [[answer | {"expected_count": "300"} for answer in ANSWERS]]},
        {"rounds": [ANSWERS]},
        {"schema": "fpd-detection-v1", "rounds": [{"index": 1, "outputs": ANSWERS, "analysis": {}}]},
        {"model": {"id": "a"}, "samples": ANSWERS},
    ],
)
def test_every_form_gives_the_same_round_however_it_was_saved(document, save):
    assert load_rounds(save(document)) == (ROUND,)

    untidy = "\ufeff\r\n" + json.dumps(document, indent=2).replace("\n", "\r\n") + "\r\n\r\n"
    assert load_rounds(save(untidy.encode())) == (ROUND,)


def test_a_batch_is_grouped_by_environment_into_rounds_of_three(save):
    batch = batches()[0]
    batch["samples"] = [{**ANSWERS[0], "condition": name} for name in "ababaa"]

    assert [len(answers) for answers in load_rounds(save(batch))] == [3, 1, 2]


def test_several_batches_are_read_in_order(save):
    rounds = load_rounds(save(reference()))

    assert len(rounds) == 20
    assert rounds[5][0].text == batches()[1]["samples"][0]["text"]


def test_a_long_array_is_taken_three_at_a_time(save):
    assert load_rounds(save(ANSWERS + ANSWERS[:1])) == (ROUND, ROUND[:1])


def test_a_failed_round_keeps_its_place(save):
    assert load_rounds(save({"rounds": [{"error": "HTTP 500"}, ANSWERS]})) == ((), ROUND)


@pytest.mark.parametrize(("strict", "length"), [(False, 100), (True, 150)])
def test_a_strict_report_is_scored_uncut(strict, length, save):
    answer = {"text": "7 " * 150, "expected_count": 100}
    saved = load_saved(save({"request": {"strict": strict}, "rounds": [[answer, ANSWERS[0]]]}))

    assert saved.valid_answers() == [[(7,) * length]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "empty"),
        (b"1, 2, 3", "not saved answers"),
        (b"[1, 2, 3]", "not saved answers"),
        (b'[{"text": }]', "malformed"),
        ('[\n{"text": "ééééééééé"},\n]\n\n\n'.encode(), r"trailing comma in array \(line 3\)"),
        ([{"text": "1", "expected_count": 300.5}], "expected_count"),
        (b"[" * 100_000, "nested too deeply"),
        ([], "no answers"),
        (7, "not saved answers"),
        ({"answers": ANSWERS}, "not saved answers"),
        ({"schema": "fpd-detection-v2", "rounds": []}, "fpd-detection-v2"),
        ([{"text": "1"}], "expected_count"),
        ([{"text": "1", "expected_count": -1}], "expected_count"),
        ({"rounds": [{"output": ANSWERS}]}, "needs `outputs`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(content, cause, save):
    with pytest.raises(UserError, match=rf"answers\.json: .*{cause}"):
        load_saved(save(content))
