"""Putting a reply's calls, reasoning and usage together."""

import json

import pytest

from servedby.dialects.base import Api
from servedby.dialects.reader import read_reply
from servedby.dialects.table import DIALECTS
from servedby.dialects.turn import Reasoning, SealKind, ToolCall


def streamed(api, *events):
    return read_reply(DIALECTS[api], "".join(f"data: {json.dumps(each)}\n\n" for each in events).encode())


def chat(*deltas):
    return streamed(Api.CHAT, *({"choices": [{"delta": delta}]} for delta in deltas))


def call(arguments, name=None, **head):
    return {"tool_calls": [{**head, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    "deltas",
    [
        # Interleaved, under one index, with no index, with the head in every chunk, and as objects.
        [
            call("", "f", index=0, id="a"),
            call("[", "f", index=1, id="b"),
            call("{}", index=0),
            call("]", index=1),
        ],
        [call("{}", "f", index=0, id="a"), call("[", "f", index=0, id="b"), call("]", index=0)],
        [call("{}", "f"), call("[]", "f")],
        [call("{", "f", index=0, id="a"), call("}", "f", index=0, id="a"), call("[]", "f", index=1, id="b")],
        [call({}, "f", index=0), call([], "f", index=1)],
    ],
)
def test_calls_are_whole_however_a_server_streams_them(deltas):
    assert [(each.name, each.arguments) for each in chat(*deltas).calls] == [("f", "{}"), ("f", "[]")]


def test_the_arguments_of_a_servers_tool_are_no_call_of_the_apps():
    def block(index, kind):
        start = {"type": kind, "name": "f", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": f'{{"n": {index}'}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}

    reply = streamed(Api.MESSAGES, *block(0, "tool_use"), *block(1, "server_tool_use"))

    assert (reply.calls, reply.is_opaque) == ([ToolCall("f", '{"n": 0')], True)


@pytest.mark.parametrize(("is_done", "is_in_last"), [(True, True), (True, False), (False, True)])
def test_the_items_of_a_response_count_once_wherever_they_come(is_done, is_in_last):
    items = [
        {"type": "reasoning", "summary": [{"text": "Hm"}], "encrypted_content": "abc"},
        {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
        {"type": "custom_tool_call", "name": "exec", "input": "ls"},
    ]
    done = [{"type": "response.output_item.done", "item": item} for item in items]
    last = {"type": "response.completed", "response": {"output": items * is_in_last}}

    reply = streamed(Api.RESPONSES, *done * is_done, last)

    assert (reply.text, reply.calls) == ("Hi", [ToolCall("exec", "ls", is_freeform=True)])
    assert reply.reasoning == [Reasoning("Hm", "abc", SealKind.ENCRYPTED)]


@pytest.mark.parametrize("last", ["", "Let me see"])
@pytest.mark.parametrize(
    ("field", "block", "words"),
    [
        ("thinking_blocks", {"type": "thinking"}, "thinking"),
        ("reasoning_details", {"format": "anthropic-v1"}, "text"),
    ],
)
def test_a_signature_comes_through_a_gateway_with_its_thinking_once(field, block, words, last):
    pieces = [{"reasoning": piece, field: [block | {words: piece}]} for piece in ("Let me", " see")]

    reply = chat(*pieces, {field: [block | {words: last, "signature": "c2VhbA=="}]})

    assert reply.reasoning == [Reasoning("Let me see", "c2VhbA==", SealKind.SIGNATURE)]


def test_only_a_thinking_block_has_a_place_for_a_signature():
    whole = {"content": [{"type": "thinking", "thinking": "Hm", "signature": ""}]}

    assert chat({"reasoning_content": "Hm"}).reasoning == [Reasoning("Hm")]
    assert read_reply(DIALECTS[Api.MESSAGES], json.dumps(whole).encode()).reasoning == [
        Reasoning("Hm", "", SealKind.SIGNATURE)
    ]


@pytest.mark.parametrize(
    ("stated", "cost"),
    [
        ({"cost": 0.25}, 0.25),
        ({"cost": {"total_cost": 0.25}}, 0.25),
        ({"cost_in_usd_ticks": 2_500_000_000}, 0.25),
        ({"cost": "free"}, None),
        ({"cost": -1}, None),
    ],
)
def test_a_stated_cost_is_read_beside_the_counts(stated, cost):
    counts = {"prompt_tokens": 30, "prompt_tokens_details": {"cache_write_tokens": 20}}

    usage = streamed(Api.CHAT, {"usage": counts | stated}).usage

    assert (usage.input_tokens, usage.cache_write_tokens, usage.cost) == (30, 20, cost)


def test_codexs_attribution_changes_no_shape_however_long_it_is():
    counts = {"input_tokens": 30, "output_tokens": 1}
    attribution = {"attribution": {f"msg_{index:040}": counts for index in range(1000)}}

    plain, attributed = (
        streamed(Api.RESPONSES, {"type": "response.completed", "response": {"usage": counts | more}})
        for more in ({}, attribution)
    )

    assert (plain.shape, plain.usage) == (attributed.shape, attributed.usage)
