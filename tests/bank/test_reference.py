import codecs

import pytest

from servedby.bank.catalogue import Catalogue
from servedby.bank.reference import read_reference, reference_answers
from servedby.errors import UserError
from tests.support.small_bank import LISTED, as_lines, batches, reference


def read(documents):
    return read_reference(as_lines(documents), "bank.jsonl")


def wordings(published, enrolled=()):
    catalogue = Catalogue()
    list(catalogue.note(read(published)))
    list(catalogue.note(read(enrolled), enrolled=True))
    return catalogue.wordings()


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing():
    untidy = codecs.BOM_UTF8 + b"\r\n" + reference().replace(b"\n", b"\r\n \r\n")
    assert read_reference(untidy, "bank.jsonl") == read_reference(reference(), "bank.jsonl")


def test_nulls_and_unknown_fields_are_accepted():
    [batch] = batches(LISTED[:1])
    batch.update(source=None, plan=None, request=None, model={"id": "lone", "family": None}, novel=[1])
    batch["samples"][0].update(text=None)
    batch["samples"][1].update(condition=None, prompt=None, completion=None, novel={})
    answers = reference_answers(read([batch]))

    assert len(answers) == 14
    assert answers[0].model.family == "lone"


def test_copies_short_lists_and_other_purposes_are_not_fitted():
    first, second = batches(LISTED[:2])
    first["samples"][0]["text"] = "1, 2, 3"

    assert len(reference_answers(read([first, first, second | {"purpose": "evaluation"}]))) == 14


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"model": {"id": "a"}, "samples": [', "truncated"),
        (b'{"schema_version": 2}', "schema_version is 2"),
        (b'{"schema": "absolute-dominance-v6-bank"}', "absolute-dominance-v6-bank"),
        (b'{"model": {"id": "a\\u001b[2J"}, "samples": []}', "control character"),
        (b'{"model": {"id": "a"}, "samples": [{"text": "1"}]}', "expected_count"),
        (b'{"a":' * 1_000_000, "nested too deeply"),
        (b"\xff\xfe{\x00", "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_refused_with_its_number_and_cause(line, cause):
    with pytest.raises(UserError, match=rf"bank\.jsonl, line 5: .*{cause}"):
        read_reference(reference() + line, "bank.jsonl")


def test_wordings_do_not_depend_on_the_order_of_batches():
    assert len(wordings(batches())) == 5
    assert wordings(batches()) == wordings(batches()[::-1])


@pytest.mark.parametrize(
    "blemish",
    [
        {"system_prompt": "Be brief."},
        {"user_prefix": "Hello."},
        {"base_prompt": "Other."},
        {"expected_count": 150},
    ],
)
def test_only_long_clean_prompts_become_wordings(blemish):
    published = batches()
    for batch in published:
        batch["samples"] = [
            sample | {"prompt": "Give 150 or 300.", "expected_count": 300} for sample in batch["samples"]
        ]
    assert len(wordings(published)) == 1

    for batch in published:
        batch["samples"] = [sample | blemish for sample in batch["samples"]]
    assert wordings(published) == ()


def test_neither_one_odd_batch_nor_an_enrolment_changes_the_wordings():
    novel = batches()
    for batch in novel:
        batch["samples"][0].update(prompt="Say 300 numbers.", expected_count=300)

    assert wordings(batches() + novel[:1]) == wordings(batches(), enrolled=novel) == wordings(batches())
