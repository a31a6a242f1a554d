"""Reading an app's request."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedby.dialects.base import Api
from servedby.dialects.follow_ups.body import followed, obstacle
from servedby.dialects.prompt import read_prompt
from servedby.dialects.table import DIALECTS
from servedby.dialects.turn import Media, Reasoning, Role, SealKind
from servedby.replies.calls import ToolOffer

USER = {"role": "user", "content": "Hello"}
SCHEMA = {"type": "object", "required": ["city"]}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}


def read(api, *turns, **fields):
    dialect = DIALECTS[Api(api)]
    return read_prompt(dialect, json.dumps({dialect.turns_field: list(turns), **fields}).encode())


@pytest.mark.parametrize(
    ("api", "call", "result"),
    [
        (
            "chat",
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a":1}'}}]},
            {"role": "tool", "content": '{"b":2}'},
        ),
        (
            "responses",
            {"type": "function_call", "name": "f", "arguments": '{"a":1}'},
            {"type": "function_call_output", "output": [{"type": "input_text", "text": '{"b":2}'}]},
        ),
        (
            "messages",
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": '{"b":2}'}]},
        ),
        (
            "gemini",
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"a": 1}}}]},
            {"role": "user", "parts": [{"function_response": {"name": "f", "response": {"b": 2}}}]},
        ),
    ],
)
def test_a_step_of_a_tool_loop_reads_the_same_in_every_dialect(api, call, result):
    prompt = read(api, call, result)
    first, second = prompt.turn(0), prompt.turn(-1)

    assert (first.role, first.calls[0].name, first.calls[0].arguments) == (Role.ASSISTANT, "f", '{"a":1}')
    assert (second.role, second.results, second.texts) == (Role.TOOL, ['{"b":2}'], [])
    assert prompt.ends_in_tool_result and not (first.is_opaque or second.is_opaque)


def test_a_turn_is_the_same_whatever_its_marks_spelling_and_reasoning():
    text = {"type": "text", "text": "Hi"}
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "c2VhbA=="}
    contents = ["Hi", [text | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}], [thinking, text], "Hi!"]

    prompt = read("messages", *({"role": "assistant", "content": each} for each in contents))
    plain, marked, reasoned, other = map(prompt.turn, range(4))

    assert plain.canonical() == marked.canonical() == reasoned.canonical() != other.canonical()
    assert (plain.cache_seconds, marked.cache_seconds) == (None, 3600)
    assert reasoned.reasoning == [Reasoning("Hm", "c2VhbA==", SealKind.SIGNATURE)]
    assert read("responses", {"type": "reasoning", "encrypted_content": "abc"}).turn(0).canonical() == b""


@pytest.mark.parametrize(
    ("api", "turn"),
    [
        ("chat", {"content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBO"}}]}),
        ("responses", {"content": [{"type": "input_image", "image_url": "data:image/png;base64,iVBO"}]}),
        ("messages", {"content": [{"type": "image", "source": {"type": "base64", "data": "iVBO"}}]}),
        ("gemini", {"parts": [{"inlineData": {"mimeType": "image/png", "data": "iVBO"}}]}),
    ],
)
def test_an_image_is_found(api, turn):
    assert read(api, turn | {"role": "user"}).turn(0).media == [Media("image", "iVBO")]


@pytest.mark.parametrize(
    ("api", "turn", "tools"),
    [
        ("chat", USER, [{"type": "function", "function": FUNCTION}]),
        ("responses", {"type": "tool_search_output", "tools": [FUNCTION]}, []),
        (
            "responses",
            {"type": "additional_tools", "tools": [{"type": "namespace", "tools": [FUNCTION]}]},
            [],
        ),
        (
            "messages",
            {"content": [{"tool": {"definition": {"name": "weather", "input_schema": SCHEMA}}}]},
            [],
        ),
        ("gemini", {}, [{"functionDeclarations": [{"name": "weather", "parametersJsonSchema": SCHEMA}]}]),
    ],
)
def test_a_tool_is_found_wherever_it_is_declared(api, turn, tools):
    prompt = read(api, turn, tools=tools)

    assert prompt.has_tools and ToolOffer(prompt).find("other") is None
    assert json.loads(bytes(ToolOffer(prompt).find("weather").schema)) == SCHEMA


def test_fallbacks_are_names_or_the_providers_own_choice():
    named, default = (
        read("messages", USER, fallbacks=each).settings for each in ([{"model": "b"}], "default")
    )

    assert (named.fallbacks, named.allows_any_fallback) == (("b",), False)
    assert (default.fallbacks, default.allows_any_fallback) == ((), True)


@pytest.mark.parametrize(
    ("api", "fields", "is_whole"),
    [
        ("chat", {"n": 2}, False),
        ("chat", {"transforms": ["middle-out"]}, False),
        ("chat", {"transforms": []}, True),
        ("responses", {"truncation": "auto"}, False),
        ("responses", {"truncation": "disabled", "previous_response_id": None}, True),
        ("messages", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, False),
        ("messages", {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}, True),
        ("gemini", {"cached_content": "cachedContents/1"}, False),
    ],
)
def test_a_request_is_whole_unless_the_server_adds_or_drops_input(api, fields, is_whole):
    assert read(api, USER, **fields).settings.is_whole is is_whole


@pytest.mark.parametrize(
    ("limit", "read_as"), [(10**12, 10**12), (-1, -1), (10**400, None), ("9" * 400, None)]
)
def test_an_output_limit_that_no_float_can_hold_is_not_read(limit, read_as):
    assert read("messages", USER, max_tokens=limit).settings.output_limit == read_as


def test_a_turn_that_cannot_be_read_spoils_no_other():
    prompt = read("chat", 7, {"role": "user", "content": [[1] * 200_000]}, USER)

    assert [prompt.turn(index).is_opaque for index in range(3)] == [True, True, False]


WORDS = [
    *("type", "role", "content", "text", "parts", "tools", "tool_calls", "function", "name", "output"),
    *("source", "data", "thinking", "reasoning", "user", "system", "tool", "model", "message", "image"),
    *("tool_result", "function_call", "function_call_output", "namespace", "functionResponse", "response"),
    *("generationConfig", "tool_choice", "format", "edits", "context_management", "cache_control"),
]
values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=10,
)


@given(st.lists(values, max_size=2), st.dictionaries(st.sampled_from(WORDS), values, max_size=3))
def test_no_request_makes_the_reader_raise(turns, fields):
    for api, dialect in DIALECTS.items():
        prompt = read(api, *turns, **fields)
        read_turns = [prompt.system, *map(prompt.turn, range(len(turns)))]

        assert all(isinstance(turn.canonical(), bytes) for turn in read_turns)
        assert all(isinstance(tool.name, str) for tool in prompt.tools())
        body = json.dumps({dialect.turns_field: turns, **fields}).encode()
        assert obstacle(prompt) or followed(dialect, body, "Count.", 0, with_apps_key=False)
