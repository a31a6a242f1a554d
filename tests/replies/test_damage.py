"""Replies that are empty, off their schema or garbled, and honest ones that look a little like them."""

import json
from random import Random

import pytest

from servedby.dialects.base import Api
from servedby.dialects.reader import read_reply
from servedby.dialects.table import DIALECTS
from servedby.replies.check import check_reply
from servedby.replies.damage import text_damage
from tests.replies.exchanges import AFTER_A_RESULT, ARGUMENTS, QUESTION, SCHEMA, chat, checked, streamed

STRICT = {"type": "json_schema", "json_schema": {"name": "note", "strict": True, "schema": SCHEMA}}
WORDS = [
    f" {word}" for word in ("The", "old", "mill", "stood", "where", "two", "rivers", "met", "below", "town")
]
NUMBERS = [str(number * 97 % 355 + 1) for number in range(300)]


def asking(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({}, "empty"),
        ({"text": " \n"}, "empty"),
        ({"message": {"reasoning": "Beans."}}, "only_reasoning"),
        ({"text": "<think>Beans.</think>\n"}, "only_reasoning"),
        ({"text": "<think>Beans do."}, "only_reasoning"),
        ({"text": "Beans.</think>\n"}, "only_reasoning"),
        ({"text": "[THINK]Beans.[/THINK]"}, "only_reasoning"),
        ({"text": "[Thought] Beans grow fast.\n[Answer] Sow beans."}, None),
        ({"text": "<thought>Beans.</thought>", "messages": asking("Put it in <thought> tags.")}, None),
        ({"messages": AFTER_A_RESULT, "tokens": 80}, "empty"),  # What was billed has been lost.
        ({"messages": AFTER_A_RESULT, "tokens": 15}, "empty"),
        ({"messages": AFTER_A_RESULT, "tool_choice": "required"}, "empty"),
        ({"messages": AFTER_A_RESULT}, None),
        ({"messages": [*AFTER_A_RESULT, {"role": "system", "content": "Go on."}]}, None),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "Done."}]}, None),
        ({"stop": ["\n"]}, None),
        ({"finish": "length", "message": {"reasoning": "Beans"}}, None),
        ({"finish": "content_filter"}, None),
        ({"message": {"refusal": "No."}}, None),
        ({"message": {"audio": {"data": "AAAA"}}}, None),
    ],
)
def test_a_reply_with_no_answer(reply, expected):
    assert chat(**reply).damage == expected


@pytest.mark.parametrize(
    ("api", "body", "expected"),
    [
        ("chat", {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 0}}, "empty"),
        ("chat", "data: [DONE]\n\n", "empty"),
        ("chat", {"object": "list", "data": [], "usage": {"prompt_tokens": 9, "total_tokens": 9}}, None),
        ("messages", {"input_tokens": 9}, None),
        ("responses", {"status": "in_progress", "output": []}, None),
    ],
)
def test_a_reply_that_gives_no_reason_to_end(api, body, expected):
    assert checked(api, {"messages": QUESTION, "input": QUESTION}, body).damage == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"text": "Buy beans."}, "off_schema"),
        ({"text": f"```json\n{ARGUMENTS}\n```"}, "off_schema"),
        ({"text": "3 kinds of bean do well."}, "off_schema"),
        ({"text": f"[{ARGUMENTS}]"}, "off_schema"),
        ({"text": '{"note": "Buy beans."}'}, "off_schema"),
        ({"text": ARGUMENTS}, None),
        ({"text": f"{ARGUMENTS}\n{ARGUMENTS}"}, None),
        ({"text": ARGUMENTS[:-5], "finish": "length"}, None),
        ({"text": "Buy beans.", "response_format": {"type": "json_object"}}, None),
    ],
)
def test_a_strict_schema(reply, expected):
    assert chat(**{"response_format": STRICT} | reply).damage == expected


def test_a_reply_that_is_too_deep_or_too_long_is_skipped():
    for check in (chat("[1," * 300_000, response_format=STRICT), chat("x y " * 1_100_000)):
        assert (check.is_skipped, check.damage) == (True, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("".join(WORDS).replace(" ", "Ġ"), "tokenizer_marks"),
        ("".join(WORDS).replace(" ", "▁"), "tokenizer_marks"),
        (",Ġ".join(NUMBERS), "tokenizer_marks"),
        ("One line.ĊTwo lines.ĊĊThree lines.ĊThe end.", "tokenizer_marks"),
        ("Caf<0xC3><0xA9> au lait<0x0A>", "tokenizer_marks"),
        ("今天\ufffd\ufffd气很\ufffd，我们\ufffd\ufffd公园。", "tokenizer_marks"),  # noqa: RUF001
        ("That is all.<|im_end|>", "tokenizer_marks"),
        *(
            (f"That is all (for now){mark}", "tokenizer_marks")
            for mark in ("</s>", "<eos>", "<turn|>", "[PAD7]")
        ),
        ("That is all. <|eot_id|>", "tokenizer_marks"),
        ("ä½łå¥½ãĢĤ", "tokenizer_marks"),  # Chinese, with a letter for each byte.
        ("```pythonĊforĠxĠinĠxs:ĊĠĠĠĠprint(x)Ċ```", "tokenizer_marks"),
        ("<|channel|>final<|message|>That is all.", "tokenizer_marks"),
        ("".join(word * 2 for word in WORDS), "doubled_chunks"),
        ("".join(f"{number}{number}, , " for number in NUMBERS), "doubled_chunks"),
        ("".join(f"{number}, " * 2 for number in NUMBERS), "doubled_chunks"),
        ("".join(f"{number}{number},,  " for number in NUMBERS), "doubled_chunks"),
        ("".join(sign * 2 for sign in ", ".join(NUMBERS)), "doubled_chunks"),
        ("SowSow them them early early..", "doubled_chunks"),
        ("Here: " + "!" * 2000, "endless_repeat"),
        ("It is" + " the" * 500 + ".", "endless_repeat"),
        ("Ġorġ u Ċensu marru l-KAĊĊA ma' Ġużeppi, Ġanni u Ċikku f'Ġunju.", None),
        ('GPT-2 splits it into ["The", "Ġold", "Ġmill", "Ġstood"], where Ġ marks a space.', None),
        ("The raw text is:\n```\nTheĠoldĠmillĠstoodĠhere<|im_end|>\n```", None),
        ("ChatML ends a turn with <|im_end|> and then a line end.", None),
        ("Its tokens are:\n<|im_start|>\n<|im_end|>", None),
        ("iċ-Ċina, iċ-Ċili u ċ-Ċipru huma pajjiżi.", None),
        ("|token|id|\n|-|-|\n|▁The|450|\n|▁old|2030|\n|▁mill|3533|", None),
        ("It falls back to bytes, such as <0xE4> <0xBD> <0xA0>.", None),
        ("Special tokens\n\n1. <eos>: the end\n2. <pad>: padding", None),
        ("模型在输出<|im_end|>之后停止。", None),
        ('{"eos_token":"<|im_end|>","pad_token":"<pad>"}', None),
        ("It goes so.\n\n    <|im_start|>user\n    Hi<|im_end|>\n\nThat is all.", None),
        ("It costs <s>10</s>", None),
        ("Rīgā ļoti ātri; Łódź, żółć; žluťoučký kůň; «déjà» à 25 °C", None),
        ("AABBCCDDEE", None),
        ("Load: ▁▂▁▁▃▇▁▂▁▁", None),
        ("The bell rang twice. " * 50, None),
        ("=" * 120 + "\nTitle\n" + "=" * 120, None),
        ("0, " * 1000, None),
        ("0." + "3" * 500, None),
        (json.dumps([None] * 500), None),
        ("positive\n" * 4 + "neutral\n" * 6 + "negative\n" * 2, None),
        ("AATTGGCC" * 9, None),
        (", ".join(NUMBERS), None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_garbled_text(text, expected):
    assert text_damage(text) == expected


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", {"status": "completed", "output": [{"type": "function_call", "name": "f"}]}),
        (
            "gemini",
            {
                "candidates": [
                    {"finishReason": "STOP", "content": {"parts": [{"functionCall": {"name": "f"}}]}}
                ]
            },
        ),
        ("chat", {"choices": [{"finish_reason": "stop", "message": {"tool_calls": [{"id": "a"}]}}]}),
    ],
)
def test_a_follow_up_that_is_answered_with_a_call_is_not_empty(api, body):
    reply = read_reply(DIALECTS[Api(api)], json.dumps(body).encode())

    assert reply.has_calls and check_reply(None, reply).damage is None


def test_a_loop_that_runs_to_the_limit():
    assert chat("Well" + " so" * 60, finish="length").damage == "endless_repeat"
    assert chat(message={"reasoning": "Wait" + " wait" * 900}, finish="length").damage == "endless_repeat"
    assert chat(calls=[("save", '{"text": "' + "\\n" * 900)], finish="length").damage == "endless_repeat"
    assert chat("Well" + " so" * 60).damage is None


@pytest.mark.parametrize("unit", ["-", "─", " ", ". ", "|---", "A", "0", "CAG", "null, ", "O ", "<td></td>"])
def test_a_rule_or_a_row_of_data_that_the_limit_cuts_is_no_loop(unit):
    assert chat("Here it is:\n" + unit * 150, finish="length", max_tokens=5).damage is None
    assert chat("Here it is:\n" + unit * 900, finish="length", max_tokens=5).damage == "endless_repeat"


@pytest.mark.parametrize("text", ["The list ends.<|DONE|>", "It has caf\ufffd, na\ufffdve and \ufffdber."])
def test_a_mark_that_the_request_showed_is_no_damage(text):
    assert chat(text).damage == "tokenizer_marks"
    assert chat(text, messages=asking("Fix this: \ufffd. Then write <|DONE|>.")).damage is None


def test_a_stream_that_repeats_only_some_chunks():
    words = [f" {number}th" for number in range(40)]
    pieces = [piece for place, word in enumerate(words) for piece in [word] * (2 if place % 7 == 6 else 1)]
    assert streamed(pieces).damage == "doubled_chunks"
    assert streamed(list(", ".join(NUMBERS))).damage is None  # Some tokenizers send each digit by itself.
    assert streamed(Random(0).choices([a + b for a in "ACGT" for b in "ACGT"], k=400)).damage is None


def test_a_stream_of_a_few_long_chunks_that_each_come_twice():
    pieces = [f"{word} {' '.join(NUMBERS[:30])}." for word in WORDS[:3]]
    assert streamed([piece for piece in pieces for _ in range(2)]).damage == "doubled_chunks"


@pytest.mark.parametrize("seed", range(5))
def test_runs_of_labels_and_sorted_values_are_not_doubled_chunks(seed):
    rng = Random(seed)
    labels = [label for label in rng.choices(WORDS, k=25) for _ in range(rng.choice((1, 2, 2)))]
    values = sorted(rng.choices([f" {number}" for number in range(10, 50)], k=80))
    assert streamed(labels).damage is streamed(values).damage is None


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"text": "Sow them in"}, True),
        ({"text": "Sow them.", "finish": "length"}, True),
        ({"text": "Sow them in", "finish": "length", "max_tokens": 5}, False),
        ({"text": "", "finish": "length", "max_tokens": 60}, False),
        ({"text": "Sow them in", "finish": "length", "max_tokens": 600}, True),
        ({"text": "8: A\n9: C\n10: B"}, False),
        ({"text": 'He said "sow them."\n'}, False),
        ({"text": ARGUMENTS}, False),
    ],
)
def test_an_abrupt_end(reply, expected):
    assert chat(**reply).ends_abruptly is expected
