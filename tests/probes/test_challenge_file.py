import json

import pytest

from servedby.errors import UserError
from servedby.probes.kinds.numbers import load_challenges

ONE = {"id": "a", "prompt": "Write 300 numbers.", "expected_count": 300}


def test_a_file_as_an_editor_saves_it_is_read(tmp_path):
    other = {"id": 2, "prompt": "Write 310 numbers.", "expected_count": 310.0, "note": "mine"}
    (tmp_path / "c.json").write_text(json.dumps([ONE, other], indent=1), encoding="utf-8-sig", newline="\r\n")
    first, second = load_challenges(tmp_path / "c.json")

    assert (first.prompt, second.id, second.expected_count) == (ONE["prompt"], "2", 310)
    assert first.wording == second.wording != ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "it is empty"),
        ([], "holds 0 challenges"),
        (ONE, "Expected `array`"),
        ([ONE, ONE], "'a' is used 2 times"),
        ([ONE | {"prompt": " "}], "empty prompt"),
        ([ONE | {"prompt": "a\0"}], "NUL"),
        ([ONE | {"expected_count": 10}], r">= 80 - at `\$\[0\].expected_count`"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "c.json").write_text("\n" if content is None else json.dumps(content))
    with pytest.raises(UserError, match=rf"c\.json: .*{cause}"):
        load_challenges(tmp_path / "c.json")
