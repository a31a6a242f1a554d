"""Each tool call's outcome, and the bounds on the work that a schema can cause."""

import json
import socket

import pytest

from servedby.replies.schema import Skipped, fits
from tests.replies.exchanges import AFTER_A_RESULT, ARGUMENTS, QUESTION, SCHEMA, chat, checked, offering

NO_PARAMETERS = {"type": "object", "properties": {}}
HERMES = f'<tool_call>\n{{"name": "save", "arguments": {ARGUMENTS}}}\n</tool_call>'
BAR = "\uff5c"


def outcome(arguments, schema=SCHEMA, name="save", **more):
    return chat(calls=[(name, arguments)], tools=offering(schema), **{"finish": "tool_calls"} | more).calls


@pytest.mark.parametrize(
    ("arguments", "schema", "expected"),
    [
        (ARGUMENTS, SCHEMA, "valid"),
        ("", NO_PARAMETERS, "valid"),
        ("null", NO_PARAMETERS, "valid"),
        ("", SCHEMA, "not_json"),
        (ARGUMENTS[:-4], SCHEMA, "not_json"),
        (ARGUMENTS * 2, SCHEMA, "not_json"),
        (json.dumps(ARGUMENTS), SCHEMA, "not_json"),
        ('{"path": NaN}', SCHEMA, "not_json"),
        ("{}", SCHEMA, "against_schema"),
        ('{"path": 1, "text": ""}', SCHEMA, "against_schema"),
        ('{"a": "x1"}', {"properties": {"a": {"pattern": "^[a-z]+$"}}}, "against_schema"),
        ('{"a": "no date"}', {"properties": {"a": {"format": "date"}}}, "valid"),
        (
            '{"a": null}',
            {"type": "OBJECT", "properties": {"a": {"type": "STRING", "nullable": True}}},
            "valid",
        ),
        ('{"a": 1}', {"type": "OBJECT", "properties": {"a": {"type": "STRING"}}}, "against_schema"),
        ('{"a": {"a": {}}}', {"type": "object", "properties": {"a": {"$ref": "#"}}}, "valid"),
        ('{"a": {"a": {"a": 1}}}', {"type": "object", "properties": {"a": {"$ref": "#"}}}, "against_schema"),
        ('{"a": 1}', {"type": "OBJECT", "properties": {"a": {"type": "INTEGER", "enum": ["1"]}}}, "valid"),
        ('{"$ref": 1}', {"properties": {"$ref": {"type": "string"}}}, "against_schema"),
        (f'{{"a": {10**400}}}', SCHEMA, "skipped"),
        ("{}", {"type": "no such type"}, "skipped"),
    ],
)
def test_arguments(arguments, schema, expected):
    assert outcome(arguments, schema) == (expected,)


def test_a_tool_that_was_not_offered():
    assert outcome(ARGUMENTS, name="store") == ("not_offered",)


def test_markup_in_a_tools_name_is_the_hosts_fault():
    assert outcome(ARGUMENTS, name="save<|channel|>commentary") == ("not_json",)


@pytest.mark.parametrize("ending", [{"finish": "length"}, {"tokens": 50, "max_tokens": 50}])
def test_a_call_that_was_cut_with_its_reply_is_no_fault(ending):
    assert outcome(ARGUMENTS[:-4], **ending) == ()


def test_a_call_that_the_host_lost_is_broken():
    assert chat("I will save it.", finish="tool_calls", tools=offering()).calls == ("not_json",)


def test_tools_can_be_declared_in_the_conversation_and_take_free_text():
    tools = [{"type": "custom", "name": "exec"}, {"type": "function", "name": "save", "parameters": SCHEMA}]
    declared = {"type": "additional_tools", "tools": [{"type": "namespace", "name": "own", "tools": tools}]}
    output = [
        {"type": "custom_tool_call", "name": "exec", "input": "print(1)"},
        {"type": "function_call", "name": "save", "namespace": "save", "arguments": ARGUMENTS},
    ]
    check = checked("responses", {"input": [declared, *QUESTION]}, {"status": "completed", "output": output})
    assert check.calls == ("valid", "valid")


@pytest.mark.parametrize(
    "markup",
    [
        HERMES,
        HERMES.removesuffix("</tool_call>"),
        "<tool_call>save<arg_key>path</arg_key><arg_value>a.txt</arg_value></tool_call>",
        "<function=save>\n<parameter=path>\na.txt\n</parameter>\n</function>",
        '<function_calls>\n<invoke name="save">\n<parameter name="text">```\nx\n```</parameter>\n</invoke>',
        '<minimax:tool_call><invoke name="save"></invoke></minimax:tool_call>',
        f"<{BAR}tool▁calls▁begin{BAR}><{BAR}tool▁call▁begin{BAR}>save<{BAR}tool▁sep{BAR}>{ARGUMENTS}",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.save:0<|tool_call_argument_begin|>{ARGUMENTS}",
        f"functions.save:0{ARGUMENTS}",
        f"<|channel|>commentary to=functions.save <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        f"[TOOL_CALLS]save[ARGS]{ARGUMENTS}",
        f'<|python_tag|>{{"name": "save", "parameters": {ARGUMENTS}}}',
        f'{{"name": "save", "arguments": {ARGUMENTS}}}',
        f'<tool_call>{{"arguments": {{"text": "{"Beans. " * 40}"}}, "name": "save"}}</tool_call>',
        f"<|any_begin|>save<|any_arguments|>{ARGUMENTS}<|any_end|>",
        f"[Tool call: save({ARGUMENTS})]",
        f'[{{"tool_call_id": "0", "tool_name": "save", "parameters": {ARGUMENTS}}}]',
        f'{{"type": "tool_use", "id": "1", "name": "save", "input": {ARGUMENTS}}}',
        f"save{ARGUMENTS}",
        "call:save{path:a.txt,text:Beans}",
        '[save(path="a.txt", text="Beans")]',
        "<save>\n<path>a.txt</path>\n</save>",
        f"Action: save\nAction Input: {ARGUMENTS}",
        '```tool_code\nprint(default_api.save(path="a.txt"))\n```',
    ],
)
@pytest.mark.parametrize("before", ["", "I will save that.\n\n"])
def test_a_call_left_in_the_text(before, markup):
    check = chat(before + markup, tools=offering())
    assert (check.calls, check.damage) == (("left_in_text",), None)


def test_a_call_left_before_a_made_up_result():
    assert chat(f"Sure.\n{HERMES}\nI have saved it.", tools=offering()).calls == ("left_in_text",)


def test_a_call_left_in_the_reasoning():
    check = chat(
        message={"reasoning_content": f"I save it. {HERMES}"}, tools=offering(), messages=AFTER_A_RESULT
    )
    assert check.calls == ("left_in_text",)


@pytest.mark.parametrize(
    ("text", "request_fields"),
    [
        (f"Qwen writes a call like this:\n```xml\n{HERMES}\n```", {}),
        (f"Qwen writes a call like this:\n\n{HERMES}\n\nThe host then parses it.", {}),
        ('It would be `<invoke name="save">`', {}),
        (f"A model writes {HERMES} when it wants to save, and the host parses that.", {}),
        ("<tool_call> is the tag that a model writes before it asks to save a file.", {}),
        ("The tags are:\n- <tool_call> for a call, such as one to save a file\n- <tool_response>", {}),
        (f"Like this:\n{HERMES}", {"messages": [{"role": "user", "content": "Show me a tool_call tag."}]}),
        (f"A model writes {HERMES} and the host parses that \N{THUMBS UP SIGN}", {}),
        (f"For example:\n{HERMES}", {}),
        (f"Your log shows it\n> {HERMES.replace(chr(10), '')}", {}),
        ('You would write:\nsave(path="a.txt")', {}),
        (json.dumps({"name": "save", "parameters": SCHEMA}), {}),  # A definition, and not a call.
        (f'{{"plan": [{{"tool": "save", "args": {ARGUMENTS}}}]}}', {}),
        ("I have one tool.\nsave (path: string, text: string)", {}),
        (f"Qwen writes it so.\n\n    {HERMES.replace(chr(10), '')}", {}),
        ("- [Functions](save.md)", {}),
        ("vector<function<void()>> hooks = all(save)", {}),
        (HERMES.replace("save", "other"), {}),
        (HERMES, {"tools": []}),  # The app parses the markup itself.
        (HERMES, {"tool_choice": "none"}),
        (f'{{"name": "save", "arguments": {ARGUMENTS}}}', {"response_format": {"type": "json_object"}}),
    ],
)
def test_text_that_only_shows_markup_is_no_fault(text, request_fields):
    assert chat(text, **{"tools": offering()} | request_fields).calls == ()


def test_no_reference_is_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("false")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for address in (f"http://127.0.0.1:{server.getsockname()[1]}/", (tmp_path / "schema.json").as_uri()):
            for keyword in ("$ref", "$schema", "$dynamicRef"):
                assert outcome("{}", {keyword: address}) == ("skipped",)
        with pytest.raises(BlockingIOError):
            server.accept()


def nested(depth, around):
    value = {}
    for _ in range(depth):
        value = around(value)
    return value


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(25)} | {"d25": {}}


@pytest.mark.parametrize(
    ("value", "schema"),
    [
        ({}, {"$ref": "#"}),
        ({}, {"$ref": "#/$defs/d0", "$defs": DOUBLING}),
        ({}, nested(300, lambda inner: {"not": inner})),
        ({}, {"anyOf": [{"$ref": "#/$defs/a"}] * 500, "$defs": {"a": {"const": "x" * 100_000}}}),
        ({}, {"enum": list(range(100_000))}),
        (nested(25, lambda inner: {"a": inner}), {"anyOf": [{"properties": {"a": {"$ref": "#"}}}] * 2}),
        (nested(500, lambda inner: [inner]), {}),
        ([0] * 50_000, {}),
        ([0] * 10_000, {"items": {"anyOf": [{"const": n} for n in range(1, 2000)]}}),
        ([1.0] * 1000, {"items": {"enum": list(range(5000))}}),
        ([2**63 + n for n in range(5000)], {"uniqueItems": True}),
        ("a" * 500_000, {"pattern": "^(a|aa)+b"}),
        ("a", {"pattern": r"^(a+)\1$"}),
        ("a", {"pattern": "(.{500}){500}"}),
    ],
)
def test_what_could_take_long_is_skipped(value, schema):
    with pytest.raises(Skipped):
        fits(value, len(json.dumps(value)), json.dumps(schema).encode())


def test_a_pattern_that_would_backtrack_gets_its_answer():
    assert not fits("a" * 5000 + "!", 5003, b'{"pattern": "^(a+)+$"}')


@pytest.mark.parametrize(
    "arguments", ['{"a":' + "[" * 900_000, json.dumps({"a": "x" * 2_000_000})], ids=["deep", "long"]
)
def test_huge_arguments_are_skipped_and_counted(arguments):
    assert outcome(arguments) == ("skipped",)


def test_very_many_calls_give_a_small_result():
    calls = chat(calls=[("save", ARGUMENTS)] * 500, finish="tool_calls", tools=offering()).calls
    assert calls == ("valid",) * 32 + ("skipped",)
