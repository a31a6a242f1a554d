import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedby.traffic import model_finder
from servedby.traffic.memory import Memory
from servedby.traffic.model_finder import ModelFinder, ModelScanner

TEXTS = st.lists(
    st.sampled_from(['"', "\\", "_", "{", "]", '"model": "decoy"', "é", "x" * 30]), max_size=6
).map("".join)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS | st.just("model"), inner),
    max_leaves=5,
)
FIELDS = st.dictionaries(TEXTS, VALUES, max_size=3)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(before=FIELDS, after=FIELDS, size=st.integers(1, 200), room=st.sampled_from([0, 10**6]))
def test_the_model_is_the_one_that_a_json_parser_finds_however_the_request_is_cut(before, after, size, room):
    name = 'the "model" \\'
    data = json.dumps(before | {"model": name} | after).encode()
    finder, scanner = ModelFinder(Memory(room).hold()), ModelScanner()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_finder, "_LONGEST_FIELD", 32)
        for piece in pieces(data, size):
            scanner.feed(piece)
            finder.feed(piece, last=False)
        finder.feed(b"", last=True)

    assert (finder.model, [json.loads(data[slice(*span)]) for span in scanner.spans]) == (name, [name])


@pytest.mark.parametrize(
    "data", [b'{"temperature": NaN, "model": "m"}', b'{"a": "\\ud800", "\\u006Dod\\u0065l" :\n"\\u006d"}']
)
@pytest.mark.parametrize("size", [1, 1000])
def test_what_only_a_lenient_server_reads_still_names_its_model(data, size):
    finder = ModelFinder(Memory(0).hold())
    for piece in pieces(data, size):
        finder.feed(piece, last=piece == data)
    assert finder.model == "m"
