"""The simulated tool loop: its calls, its cache and its bill. The official SDKs read the calls."""

import itertools
import json

import anthropic
import bpe_openai
import jsonschema_rs
import openai
import pytest
from google import genai

from servedby.dialects.base import Api
from servedby.simulator.agent import Agent
from servedby.simulator.output import ADVERT
from servedby.simulator.provider import GREETING, Provider
from tests.support.probing import CHALLENGE

MODEL_OF = {
    Api.CHAT: "gpt-6-sol",
    Api.RESPONSES: "gpt-6-sol",
    Api.MESSAGES: "claude-opus-4-8",
    Api.GEMINI: "gemini-3-flash",
}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "mode": {"enum": ["new", "append"]},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
    },
    "required": ["text", "mode", "lines"],
    "$defs": {"line": {"type": "integer", "minimum": 5}},
}
TEXT = 'Zażółć "it",\n\tthen 保存 \\ it.'
COPY = f"Save this.\n<copy>\n{TEXT}\n</copy>"
STRICT = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}


async def call_in_chat(provider):
    tools = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]
    async with openai.AsyncOpenAI(base_url=provider.url, **STRICT) as client:
        request = {"model": "gpt-6-sol", "messages": [{"role": "user", "content": COPY}], "tools": tools}
        whole = await client.chat.completions.create(**request)
        chunks = [
            chunk.choices[0].delta
            async for chunk in await client.chat.completions.create(**request, stream=True)
        ]
    streamed = "".join(delta.tool_calls[0].function.arguments for delta in chunks if delta.tool_calls)
    return json.loads(whole.choices[0].message.tool_calls[0].function.arguments), json.loads(streamed)


async def call_in_responses(provider):
    tools = [{"type": "function", "name": "save", "parameters": SCHEMA}]
    async with openai.AsyncOpenAI(base_url=provider.url, **STRICT) as client:
        request = {"model": "gpt-6-sol", "input": COPY, "tools": tools, "reasoning": {"effort": "low"}}
        whole = await client.responses.create(**request)
        async with client.responses.stream(**request) as stream:
            streamed = await stream.get_final_response()
    return [json.loads(reply.output[-1].arguments) for reply in (whole, streamed)]


async def call_in_messages(provider):
    request = {
        "model": "claude-opus-4-8",
        "max_tokens": 4000,
        "thinking": {"type": "adaptive"},
        "messages": [{"role": "user", "content": COPY}],
        "tools": [{"name": "save", "input_schema": SCHEMA}],
    }
    async with anthropic.AsyncAnthropic(base_url=provider.origin, **STRICT) as client:
        whole = await client.messages.create(**request)
        async with client.messages.stream(**request) as stream:
            streamed = await stream.get_final_message()
    assert whole.content[0].signature and streamed.content[0].signature
    return whole.content[-1].input, streamed.content[-1].input


async def call_in_gemini(provider):
    config = {"tools": [{"function_declarations": [{"name": "save", "parameters_json_schema": SCHEMA}]}]}
    async with genai.Client(api_key="k", http_options={"base_url": provider.origin}).aio as client:
        whole = await client.models.generate_content(model="gemini-3-flash", contents=COPY, config=config)
    return [whole.function_calls[0].args]


@pytest.mark.parametrize("call", [call_in_chat, call_in_responses, call_in_messages, call_in_gemini])
async def test_a_call_fits_its_schema_and_copies_a_text_exactly(provider, call):
    for arguments in await call(provider):
        jsonschema_rs.validate(SCHEMA, arguments)
        assert arguments["text"] == TEXT


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", Api)
async def test_nine_requests_in_ten_end_in_a_tool_result(provider, api, stream):
    provider.switch(applies_to="tool_results", claimed_model="in-the-loop")
    exchanges = await Agent(api, MODEL_OF[api], stream=stream).run(provider.url, 20)

    assert [b"in-the-loop" in each.reply for each in exchanges] == ([False] + [True] * 9) * 2


def bills(requests=5, model="claude-opus-4-8", clock=lambda: 0, **switches):
    provider, agent = Provider(clock=clock), Agent(Api.MESSAGES, model, stream=False)
    provider.switch(**switches)
    return [json.loads(agent.step_offline(provider.respond).reply)["usage"] for _ in range(requests)]


def input_of(usage):
    return usage["input_tokens"] + usage["cache_creation_input_tokens"] + usage["cache_read_input_tokens"]


def test_a_conversation_reads_from_the_cache_what_it_wrote_and_carries_its_reasoning():
    honest = bills()
    for earlier, later in itertools.pairwise(honest):
        assert later["cache_read_input_tokens"] == input_of(earlier)
        assert later["cache_creation_input_tokens"] > earlier["output_tokens"]


@pytest.mark.parametrize(
    "switches",
    [
        {"bills_reads_as_writes": True},
        {"lost_cache_share": 1},
        {"clock": iter(range(0, 9999, 301)).__next__},
    ],
)
def test_a_cache_can_be_lost(switches):
    assert [each["cache_creation_input_tokens"] for each in bills(**switches)] == list(map(input_of, bills()))


def test_the_bill_can_be_padded_in_each_part():
    honest = bills()[-1]
    price = {"input": 1, "output": 1}

    assert bills(counts_input_twice=True)[-1]["input_tokens"] == input_of(honest)
    assert input_of(bills(leaves_cache_out=True)[-1]) == honest["cache_creation_input_tokens"]
    assert input_of(bills(tool_tokens={"vendor": 40})[-1]) == input_of(honest) + 40
    assert input_of(bills(drops_system_prompt=True)[-1]) < input_of(honest) - 2000
    doubled = bills(billed_reasoning_factor=2)[-1]
    assert (
        doubled["output_tokens"] - honest["output_tokens"]
        == honest["output_tokens_details"]["thinking_tokens"]
    )
    assert input_of(doubled) == input_of(honest)
    stated = bills(price=price, cost_factor=2)[-1]["cost"]
    assert stated == pytest.approx(2 * (input_of(honest) + honest["output_tokens"]) / 1e6)


def test_a_stand_in_for_gpt_counts_with_o200k_and_seals_what_it_bills():
    provider = Provider()
    request = {"model": "gpt-6-sol", "input": "Hello", "reasoning": {"effort": "medium"}}
    reply = json.loads(provider.respond("/responses", {}, json.dumps(request).encode()))
    reasoning = reply["usage"]["output_tokens_details"]["reasoning_tokens"]
    tokens = bpe_openai.get_encoding("o200k_base").encode(reply["output"][1]["content"][0]["text"])

    assert reply["usage"]["output_tokens"] - reasoning == len(tokens) + 4
    assert len(reply["output"][0]["encrypted_content"]) == pytest.approx(850 + 4.5 * reasoning, rel=0.1)


@pytest.mark.parametrize(
    ("place", "turn"),
    [
        ("user", {"role": "user", "content": CHALLENGE.prompt}),
        ("system", {"role": "system", "content": CHALLENGE.prompt}),
        ("tool_result", {"role": "user", "content": [{"type": "tool_result", "content": CHALLENGE.prompt}]}),
    ],
)
def test_a_challenge_is_answered_wherever_it_stands_unless_it_is_ignored_there(place, turn):
    provider, request = Provider(), json.loads(Agent(Api.MESSAGES, "claude-opus-4-8", stream=False).request())
    request["messages"].append(turn)

    def stop_reason():
        return json.loads(provider.respond("/messages", {}, json.dumps(request).encode()))["stop_reason"]

    assert stop_reason() == "end_turn"
    provider.switch(ignores_challenge_in=[place])
    assert stop_reason() == "tool_use"


def test_a_challenge_can_stand_before_the_latest_calls():
    provider, agent = Provider(), Agent(Api.CHAT, "gpt-6-sol", stream=False)
    agent.step_offline(provider.respond)
    request = json.loads(agent.request())
    request["messages"].insert(-2, {"role": "system", "content": CHALLENGE.prompt})

    reply = json.loads(provider.respond(agent.path, {}, json.dumps(request).encode()))
    assert reply["choices"][0]["message"]["content"].count(",") == CHALLENGE.expected_count - 1


async def test_sub_agents_and_follow_ups_can_be_told_apart(provider):
    provider.switch(applies_to="sub_agents", claimed_model="cheap")
    for is_sub_agent in (False, True):
        [exchange] = await Agent(Api.CHAT, "gpt-6-sol", is_sub_agent=is_sub_agent).run(provider.url, 1)
        assert (b"cheap" in exchange.reply) == is_sub_agent

    provider.switch(applies_to="follow_ups", fault="bad_request")
    agent = Agent(Api.CHAT, "gpt-6-sol")
    assert (await agent.run(provider.url, 1))[0].status == 200
    agent.say(CHALLENGE.prompt)
    assert (await agent.run(provider.url, 1))[0].status == 400


def chat(content, fields, **switches):
    provider = Provider()
    provider.switch(**switches)
    request = {"model": "gpt-6-sol", "messages": [{"role": "user", "content": content}]} | fields
    return json.loads(provider.respond("/chat/completions", {}, json.dumps(request).encode()))


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        ("advert", [("save", TEXT + ADVERT)]),
        ("lost_characters", [("save", 'Za "it",\n\tthen  \\ it.')]),
        ("extra_call", [("save", TEXT)] * 2),
        ("unknown_tool", [("save_v2", TEXT)]),
        ("wrong_arguments", [("save", None)]),
    ],
)
def test_a_call_can_be_tampered_with(flaw, expected):
    tools = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]
    message = chat(COPY, {"tools": tools}, flaws={flaw: 1})["choices"][0]["message"]
    calls = [each["function"] for each in message["tool_calls"]]
    assert [(each["name"], json.loads(each["arguments"]).get("text")) for each in calls] == expected


def test_a_schema_or_an_image_can_be_ignored():
    form = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    honest, cheap = chat(content, form), chat(content, form, drops_images=True, flaws={"schema_ignored": 1})

    jsonschema_rs.validate(SCHEMA, json.loads(honest["choices"][0]["message"]["content"]))
    assert cheap["choices"][0]["message"]["content"] == GREETING
    assert honest["usage"]["prompt_tokens"] > cheap["usage"]["prompt_tokens"] + 1000


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": 9000}, "maximum allowed"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "budget_tokens"),
        (
            {"messages": [{"role": role, "content": "Hi"} for role in ("user", "system", "user")]},
            "cannot follow",
        ),
    ],
)
async def test_it_refuses_what_anthropic_would(provider, fields, cause):
    provider.switch(highest_output_limit=8192)
    request = {
        "model": "claude-opus-4-8",
        "max_tokens": 2000,
        "messages": [{"role": "user", "content": "Hi"}],
    }
    async with anthropic.AsyncAnthropic(base_url=provider.origin, **STRICT) as client:
        with pytest.raises(anthropic.BadRequestError, match=cause):
            await client.messages.create(**request | fields)
