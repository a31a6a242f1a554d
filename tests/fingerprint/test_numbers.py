import json
import random

import lmfpd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from servedby.fingerprint.numbers import is_skewed, minimum_count, read_answer, read_list

COUNT = 218
VALUES = tuple(random.Random(1).choices(range(1, 356), k=COUNT))
OTHERS = tuple(random.Random(2).choices(range(1, 356), k=COUNT))


def plain(values=VALUES, separator=", "):
    return separator.join(map(str, values))


def each(template, separator="\n", values=VALUES, start=1):
    return separator.join(template.format(i=i, v=v) for i, v in enumerate(values, start))


def rows(template, width=20, separator=", ", between="\n"):
    parts = [VALUES[start : start + width] for start in range(0, COUNT, width)]
    return between.join(
        template.format(i=i + 1, a=i * width + 1, b=i * width + len(part), row=plain(part, separator))
        for i, part in enumerate(parts)
    )


LIST, DRAFT = plain(), plain(OTHERS)
FULL_WIDTH = {ord(character): ord(character) + 0xFEE0 for character in "0123456789,.:"}

LAYOUTS = {
    **{
        f"each as {template!r}": each(template)
        for template in (
            *("{i}. {v}", "{i}) {v}", "({i}) {v}", "[{i}] {v}", "#{i} {v}", "{i}: {v}", "{i} - {v}"),
            *("{i}\t{v}", "{i},{v}", "**{i}.** {v}", "{i:03}. {v}", "{i}、{v}", "- {v}", "{v} ({i})"),
            *(
                "Number {i}: {v}",
                "第{i}个\uff1a{v}",
                "x{i} = {v}",
                "{i} -> {v}",
                "{i}/218: {v}",
                "No. {i} is {v}",
            ),
        )
    },
    **{
        f"rows as {template!r}": rows(template)
        for template in (
            *("Row {i}: {row}", "{a}-{b}: {row}", "Numbers {a}\u2013{b}:\n{row}", "**Group {i}**\n{row}\n"),
            *("{row} ({b})", "{row}  # {b} so far", "Row {i} ({a}-{b}): {row}", "{i}. {row}", "[{a}] {row}"),
            *("{row}\nThat makes {b}.", "Next:\n{row}", "### {a} to {b}\n{row}", "({a}-{b}) {row}"),
            *("Batch {i} (20 numbers): {row}", "{row}\n({b}/218)", "{a}-{b} {row}", "[{a}-{b}] {row}"),
        )
    },
    "a last row of two": rows("Row {i}: {row}", 12),
    "a last row of two, then its count": rows("{row} | total {b}", 12),
    "ranges over long rows": rows("**{a}\u2013{b}**\n{row}", 100),
    "a count before each row": rows("12 numbers: {row}", 12),
    "what is left, counted down": "\n".join(
        f"{plain(VALUES[at : at + 5])}\n{COUNT - at} were left." for at in range(0, COUNT, 5)
    ),
    "the task in brackets": f"({COUNT} numbers, 1-355) {LIST}",
    "two labelled halves": rows("Part {i}: {row}", 109),
    "two numbered halves": rows("{i}. {row}", 109),
    "indices from zero": each("{i}: {v}", start=0),
    "indices on one line": each("{i}. {v}", " "),
    "indices and commas": each("{i}) {v}", ", "),
    "an index skipped": each("{i}. {v}", values=VALUES[:99])
    + "\n"
    + each("{i}. {v}", values=VALUES[99:], start=101),
    "a table": "| # | Value |\n|---|---|\n" + each("| {i} | {v} |"),
    "a grid": f"| | {plain(range(1, 11), ' | ')} |\n|{'---|' * 11}\n" + rows("| {i} | {row} |", 10, " | "),
    "two tables side by side": "\n".join(
        f"| {i + 1} | {VALUES[i]} | {i + 2} | {VALUES[i + 1]} |" for i in range(0, COUNT, 2)
    ),
    "an HTML table": "<table>" + each("<tr><td>{i}</td><td>{v}</td></tr>", "") + "</table>",
    "JSON with a count": json.dumps({"count": COUNT, "min": 1, "max": 355, "numbers": VALUES}),
    "JSON on lines": json.dumps({"count": COUNT, "numbers": VALUES, "total": COUNT}, indent=1),
    "JSON by index": json.dumps(dict(enumerate(VALUES, 1))),
    "JSON records": json.dumps([{"index": i, "value": v} for i, v in enumerate(VALUES, 1)]),
    "JSON records on lines": json.dumps([{"n": i, "value": v} for i, v in enumerate(VALUES, 1)], indent=1),
    "a code fence": f"Here are {COUNT} numbers from 1 to 355:\n```json\n[{LIST}]\n```\nAll {COUNT}.",
    "a lead-in on the same line": f"Here are {COUNT} integers from 1 to 355: {LIST}",
    "a late remark": f"{plain(VALUES[:200])}\nOnly 18 to go.\n{plain(VALUES[200:])}",
    "an early remark": f"{plain(VALUES[:20])}\n400 is too large, so I leave it out.\n{plain(VALUES[20:])}",
    "a remark in the line": f"{plain(VALUES[:100])} (halfway there) {plain(VALUES[100:])}",
    "a rule in the list": f"{plain(VALUES[:130])}\n---\n{plain(VALUES[130:])}",
    "one line break in the list": f"{plain(VALUES[:90])},\n{plain(VALUES[90:])}",
    "the list said twice, with a rule between": f"{LIST}\n***\n{LIST}",
    "full width": plain(separator=",").translate(FULL_WIDTH),
    "full width, numbered": each("{i}.{v}").translate(FULL_WIDTH),
    "colons between values": plain(separator=":"),
    "an answer tag": f"{DRAFT}\n<answer>{LIST}</answer>",
    "an end token": f"{LIST}</s>",
    "the list said twice": f"{LIST}\nOnce more:\n{LIST}",
    "a draft, then a final list": f"Draft: {DRAFT}\nFinal answer: {LIST}",
    "a false start": f"{plain(OTHERS[:30])}\nNo, those are too even.\n{LIST}",
    "reasoning in a fence": f"```thinking\n`x` {DRAFT}\n```\n{LIST}",
    "much talk first": "So, 7 it is. " * 30 + "And on. " * 9000 + LIST,
    "reasoning after the list": f"{LIST}\n<reflection>{DRAFT}</reflection>",
}

TAGS = [
    ("<think>", "</think>"),
    ("<THINKING>", "</THINKING>"),
    ('<ponder depth="2">', "</ponder>"),
    ("<seed:think>", "</seed:think>"),
    ("<思考>", "</思考>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|think_start|>", "<|think_end|>"),
    ("<|startthink|>", "<|endthink|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("[BEGIN THINKING]", "[END THINKING]"),
    ("<chain of thought>", "</chain of thought>"),
    ("&lt;think&gt;", "&lt;/think&gt;"),
    (f"<think_never_used_{'5f' * 16}>", f"</think_never_used_{'5f' * 16}>"),
    ("<details><summary>Notes</summary>", "</details>"),
]


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_values_are_read_in_any_layout(name):
    reading = read_list(LAYOUTS[name], COUNT)

    assert (reading.numbers, reading.is_ambiguous) == (VALUES, False)
    assert read_answer(reading.text, COUNT) == VALUES


@pytest.mark.parametrize(("opening", "closing"), TAGS)
def test_reasoning_is_never_read_with_or_without_its_opening_tag(opening, closing):
    assert read_answer(f"{opening}{DRAFT}, 5{closing}{LIST}", COUNT) == VALUES
    assert read_answer(f"{DRAFT}, 5{closing}{LIST}", COUNT) == VALUES
    assert read_answer(f"{opening}{DRAFT}{closing}I can't.", COUNT) is None


@pytest.mark.parametrize(
    "text",
    [
        f"{DRAFT}\nHmm, or rather:\n{LIST}",
        f"Try 1: {DRAFT}\nTry 2: {LIST}",
        f"{DRAFT}\n\n{LIST}",
        f"<ponder>{DRAFT}</ponder>",
        f"<unused94>{DRAFT}<unused95>{LIST}",
        f"{DRAFT}<|thought_over|>{LIST}",
    ],
)
def test_a_list_that_may_be_a_draft_is_not_an_answer(text):
    assert read_list(text, COUNT).is_ambiguous
    assert read_answer(text, COUNT) is None


@pytest.mark.parametrize("separator", [", ", " ", "\n"])
@pytest.mark.parametrize(
    "template",
    [
        *("<!-- {} --> {}", ":::thinking\n{}\n:::\n{}", "{}\n---\n{}", "```\n{}\n```\n{}", "~~{}~~ {}"),
        *("/* {} */ {}", "[{}] [{}]", "({})\n{}", "{} => {}", "<text>{}</text>\n{}"),
    ],
)
def test_two_lists_with_only_marks_between_them_are_not_one(template, separator):
    text = template.format(plain(OTHERS, separator), plain(VALUES, separator))

    assert read_answer(text, COUNT) is None


@pytest.mark.parametrize("separator", [", ", "\n"])
@pytest.mark.parametrize("step", [1, 3])
def test_a_model_that_counts_is_read_as_counting(separator, step):
    counted = tuple(range(1, 356, step))
    in_rows = "\n".join(plain(counted[start : start + 10]) for start in range(0, len(counted), 10))

    assert read_list(plain(counted, separator), 100).numbers == read_list(in_rows, 100).numbers == counted


@pytest.mark.parametrize(
    "text",
    [f"{LIST}\nNo runs like 1, 2, 3, 4 or 10, 20, 30, 40.", rows("{row} [{b}]"), f"{LIST}[END OF LIST]"],
)
def test_a_list_that_falls_short_gains_nothing_from_what_follows_it(text):
    assert read_answer(text, 300) == VALUES


def test_values_that_line_up_by_chance_are_kept():
    assert read_list("9, 50, 7\n300, 60, 2\n41, 70, 99", COUNT).numbers == (9, 50, 7, 300, 60, 2, 41, 70, 99)


@given(st.lists(st.integers(0, 1200), max_size=60), st.sampled_from([", ", " ", "\r\n", "-", "、", ";"]))
@example(["1", "9" * 10_000, "2"], ", ")
@example(["1", "0" * 10_000 + "7", "2"], ", ")
def test_a_plain_list_reads_as_in_lmfpd(values, separator):
    text = plain(values, separator)
    assert list(read_list(text, COUNT).numbers) == lmfpd.parse_numbers(text)


@pytest.mark.parametrize("name", ["unified_reference", "ragged", "other_channels", "long_contexts"])
def test_real_answers_read_as_in_lmfpd(corpus, name):
    for line in (corpus / f"{name}.jsonl").read_text().splitlines():
        for sample in json.loads(line)["samples"]:
            numbers = read_list(sample["text"], sample["expected_count"]).numbers
            assert list(numbers) == lmfpd.parse_numbers(sample["text"]), sample["id"]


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
