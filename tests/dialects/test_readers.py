import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedby.dialects.base import Api, Finish
from servedby.dialects.reader import ReplyReader, read_reply
from servedby.dialects.table import DIALECTS
from servedby.dialects.usage import Usage, read_usage


def event(api, **fields):
    return stream(api, fields)


def stream(api, *events):
    reader = ReplyReader(DIALECTS[api])
    for each in events:
        reader.read_event(each if isinstance(each, bytes) else json.dumps(each).encode())
    return reader.reply


def in_every_way(data):
    for api, dialect in DIALECTS.items():
        yield stream(api, data)
        yield ReplyReader(dialect).read_whole(data)


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (Api.CHAT, {"choices": [{"delta": {"content": None, "reasoning_content": "1, 2"}}]}),
        (Api.CHAT, {"choices": [{"delta": {"reasoning": "1, 2", "reasoning_content": "1, 2"}}]}),
        (Api.RESPONSES, {"type": "response.reasoning_summary_text.delta", "delta": "1, 2"}),
        (
            Api.MESSAGES,
            {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "1, 2"}},
        ),
    ],
)
def test_reasoning_is_output_but_not_text(api, fields):
    reply = event(api, **fields)
    assert (reply.text, reply.other_size) == ("", 4)


def test_an_opening_chunk_says_nothing():
    azure = event(Api.CHAT, id="", model="", choices=[], usage=None)
    nulls = event(Api.CHAT, choices=[{"delta": {"content": "", "reasoning": None, "tool_calls": []}}])

    assert (azure.model, azure.output_size, azure.is_malformed) == (None, 0, False)
    assert not nulls.output_size


def test_junk_beside_the_text_does_not_lose_it():
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "7"}]
    reply = event(
        Api.CHAT, id=5, model={}, usage={"prompt_tokens": -1}, choices=[{"delta": {"content": parts}}]
    )

    assert (reply.text, reply.usage, reply.model) == ("7", Usage(), None)


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        *((api, {"error": {"message": "busy"}}) for api in Api),
        (Api.CHAT, {"error": "busy"}),
        (Api.CHAT, {"choices": [{"finish_reason": "error", "error": {"message": "busy"}}]}),
        (Api.RESPONSES, {"type": "error", "code": None, "message": "busy"}),
        (Api.RESPONSES, {"type": "response.failed", "response": {"error": {"message": "busy"}}}),
        (Api.MESSAGES, {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}),
    ],
)
def test_an_error_in_a_stream_is_read(api, fields):
    assert event(api, **fields).error == "busy"


@pytest.mark.parametrize("api", Api)
def test_a_dialect_reads_the_errors_that_it_writes(api):
    assert read_reply(DIALECTS[api], DIALECTS[api].error_body(403, "blocked", "no")).error == "no"


def test_an_incomplete_response_ends_with_its_reason():
    response = {"incomplete_details": {"reason": "max_output_tokens"}}
    reply = event(Api.RESPONSES, type="response.incomplete", response=response)

    assert (reply.finish, reply.has_ended) == (Finish.LENGTH, True)


def test_messages_usage_adds_both_caches_and_accumulates():
    counts = {"input_tokens": 5, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 100}
    start = event(Api.MESSAGES, type="message_start", message={"usage": counts | {"output_tokens": 1}})
    delta = event(Api.MESSAGES, type="message_delta", usage={"input_tokens": 5, "output_tokens": 70})

    assert start.usage == Usage(125, cached_tokens=20, cache_write_tokens=100)
    assert start.usage.merge(delta.usage) == Usage(125, 70, cached_tokens=20, cache_write_tokens=100)


def test_chat_usage_already_includes_the_cache():
    details = {"completion_tokens_details": {"reasoning_tokens": 4}}
    counts = {"prompt_tokens": 30, "cache_read_input_tokens": 20, "completion_tokens": 9.0}

    assert read_usage(msgspec.Raw(msgspec.json.encode(counts | details))) == Usage(30, 9, 4, 20)


@pytest.mark.parametrize(
    ("counts", "usage"),
    [
        ({"total_tokens": 500}, Usage(30, 470, 460)),
        ({"total_tokens": 45, "completion_tokens_details": {"reasoning_tokens": 5}}, Usage(30, 15, 5)),
        ({"completion_tokens_details": {"reasoning_tokens": 90}}, Usage(30, 100, 90)),
        ({"total_tokens": 40, "completion_tokens_details": {"reasoning_tokens": 13}}, Usage(30, 10, 10)),
        ({"total_tokens": 940, "cache_read_input_tokens": 900}, Usage(930, 10, None, 900)),
        ({"total_tokens": 940, "cached_tokens": 900}, Usage(930, 10, None, 900)),
        ({"total_tokens": 40, "cached_tokens": 900}, Usage(930, 10, None, 900)),
        ({"iterations": [{"type": "compaction", "input_tokens": 70, "output_tokens": 5}]}, Usage(100, 15)),
    ],
)
def test_tokens_that_are_billed_beside_the_main_counts_are_counted(counts, usage):
    assert event(Api.CHAT, usage={"prompt_tokens": 30, "completion_tokens": 10} | counts).usage == usage


@pytest.mark.parametrize("reason", ["STOP", "eos_token", "stop_sequence", "end_turn", "COMPLETE"])
def test_any_dialect_knows_any_servers_word_for_the_end(reason):
    assert event(Api.CHAT, choices=[{"finish_reason": reason}]).finish is Finish.STOP
    assert event(Api.MESSAGES, type="message_delta", delta={"stop_reason": reason}).finish is Finish.STOP


KEYS = [
    "type",
    "choices",
    "delta",
    "message",
    "content",
    "text",
    "usage",
    "error",
    "response",
    "output",
    "item",
    "status",
    "finish_reason",
]
KINDS = [
    "error",
    "text",
    "message",
    "message_start",
    "message_delta",
    "content_block_delta",
    "response.completed",
    "x.delta",
]
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(KINDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=12,
)


@given(documents.map(lambda document: json.dumps(document).encode()) | st.binary())
def test_readers_never_raise(data):
    assert all(isinstance(reply.as_turn().canonical(), bytes) for reply in in_every_way(data))


@pytest.mark.parametrize("data", [b"{<html>", b'{"error": \xff}', b'{"error":' + b"[" * 100_000])
def test_what_is_not_json_is_malformed(data):
    assert all(reply.is_malformed for reply in in_every_way(data))


@pytest.mark.parametrize("error", [b'"\xff"', b"true", b"[1]", b'{"message": 5}'])
def test_an_error_without_readable_words_is_still_an_error(error):
    data = b'{"error": %b}' % error
    assert all(reply.error for reply in in_every_way(data))


@pytest.mark.parametrize("error", [b"null", b"false", b'""', b"{}"])
def test_an_empty_error_field_is_no_error(error):
    data = b'{"error": %b}' % error
    assert not any(reply.error for reply in in_every_way(data))
