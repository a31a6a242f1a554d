import asyncio
import json

import anthropic
import openai
import pydantic
import pytest
from aiohttp import web

from servedby.blind import relay
from servedby.blind.documents import MODEL
from servedby.blind.masks.chat import ChatMask
from servedby.dialects.base import Api
from servedby.dialects.reply import Reply
from tests.blind.conftest import PATHS, TARGETS, TOKEN, question
from tests.blind.telltale import MARK, TEXT, WHOLE_ARGUMENTS, WORDS
from tests.support.serving import PROBE_KEY

TURNS = [{"role": "user", "content": "Weather in Oslo?"}]


def everything_in(reply):
    return f"{reply.headers} {reply.text}".lower()


@pytest.fixture
async def openai_client(front):
    async with openai.AsyncOpenAI(base_url=f"{front.url}/v1", api_key=TOKEN, max_retries=0) as client:
        yield client


@pytest.fixture
async def anthropic_client(front):
    async with anthropic.AsyncAnthropic(base_url=front.url, api_key=TOKEN, max_retries=0) as client:
        yield client


async def test_nothing_that_the_upstream_signed_reaches_the_client(front):
    for api in PATHS:
        for stream in (False, True):
            reply = await front.ask(api, stream=stream, stream_options={"include_usage": True})

            assert reply.status == 200
            assert MODEL in reply.text and "Oslo" in reply.text
            assert MARK not in everything_in(reply)


async def test_the_openai_sdk_reads_chat_text_tool_calls_and_usage(openai_client):
    chat = openai_client.chat.completions
    async with chat.stream(model=MODEL, messages=TURNS, stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()

    for completion in (await chat.create(model=MODEL, messages=TURNS), streamed):
        (choice,) = completion.choices
        (call,) = choice.message.tool_calls
        assert (completion.model, choice.message.content, choice.finish_reason) == (MODEL, TEXT, "tool_calls")
        assert (call.function.name, call.function.arguments) == ("weather", WHOLE_ARGUMENTS)
        assert completion.usage.total_tokens == 18


async def test_the_openai_sdk_reads_responses_and_can_answer_a_call(openai_client, upstream):
    async with openai_client.responses.stream(model=MODEL, input="Weather in Oslo?") as stream:
        events = [event async for event in stream]
        streamed = await stream.get_final_response()
    whole = await openai_client.responses.create(model=MODEL, input="Weather in Oslo?")

    for response in (whole, streamed):
        _, call = response.output
        assert (response.output_text, call.name, call.arguments) == (TEXT, "weather", WHOLE_ARGUMENTS)
        assert response.usage.total_tokens == 18
    announced = [event.item for event in events if event.type == "response.output_item.added"]
    assert announced[1].call_id == streamed.output[1].call_id

    result = {"type": "function_call_output", "call_id": whole.output[1].call_id, "output": "Rain"}
    await openai_client.responses.create(model=MODEL, input=[*TURNS, *whole.output, result], store=True)

    *_, sent_call, sent_result = upstream.last_body["input"]
    assert sent_call["call_id"] == sent_result["call_id"] and "id" not in sent_call
    assert upstream.last_body["store"] is False


async def test_the_anthropic_sdk_reads_text_tool_calls_and_usage(anthropic_client):
    asked = {"model": MODEL, "messages": TURNS, "max_tokens": 100}
    async with anthropic_client.messages.stream(**asked) as stream:
        streamed = await stream.get_final_message()

    for message in (await anthropic_client.messages.create(**asked), streamed):
        text, call = message.content
        assert (message.model, text.text, message.stop_reason) == (MODEL, TEXT, "tool_use")
        assert (call.name, call.input) == ("weather", {"city": "Oslo"})
        assert (message.usage.input_tokens, message.usage.output_tokens) == (11, 7)


async def test_the_upstream_gets_the_targets_key_and_settings_and_no_header_of_the_clients(front, upstream):
    settings = {"headers": {"X-Gateway": "west"}, "reasoning_effort": "low", "body": {"route": "cheap"}}
    front.reload(targets=[TARGETS[0] | settings])

    headers = {"x-api-key": TOKEN, "Cookie": "who=me"}
    body = question(reasoning_effort="high", temperature=0.3)
    await front.call("POST", "/v1/files/x/chat/completions?a=b", json=body, session="s-17", headers=headers)

    request, _ = upstream.received[-1]
    assert request.raw_path == "/v1/chat/completions"
    assert (request.headers["Authorization"], request.headers["X-Gateway"]) == (f"Bearer {PROBE_KEY}", "west")
    assert not any(own in str(request.headers) for own in (TOKEN, "s-17", "who=me"))
    assert upstream.last_body == body | {"model": TARGETS[0]["model"], "stream": False, "route": "cheap"}


async def test_a_stream_is_passed_on_as_it_arrives_and_a_hang_up_reaches_the_upstream(front, upstream):
    def hold_after_the_first_word(events):
        first = next(index for index, event in enumerate(events) if f'"{WORDS[0]}"' in json.dumps(event))
        return [*events[: first + 1], asyncio.Event()]

    upstream.edit = hold_after_the_first_word
    for api, path in PATHS.items():
        upstream.hung_up.clear()
        async with asyncio.timeout(30):
            async with front.open("POST", path, json=question(api, stream=True)) as reply:
                await reply.content.readuntil(WORDS[0].encode())
            await upstream.hung_up.wait()


async def test_a_model_that_reasons_for_long_keeps_its_connection_alive(front, upstream, monkeypatch):
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0)
    upstream.edit = lambda _: [asyncio.Event()]

    async with front.open("POST", PATHS["chat"], json=question(stream=True)) as reply:
        assert await reply.content.readline() == b": waiting\n"


async def test_an_upstreams_error_becomes_one_of_three_of_our_own(front, upstream):
    error = json.dumps({"error": {"message": f"{MARK} is overloaded"}})
    cases = [(400, 400), (422, 400), (429, 429), (401, 502), (404, 502), (529, 502), (307, 502), (200, 502)]

    for theirs, ours in cases:
        headers = {"Retry-After": MARK, "Location": f"/{MARK}"}
        upstream.answer = lambda status=theirs, headers=headers: web.Response(
            status=status, text=error, headers=headers
        )
        for api, stream in [("chat", False), ("messages", False), ("responses", False), ("chat", True)]:
            reply = await front.ask(api, stream=stream)

            assert reply.status == ours
            assert "the hidden model" in reply.json["error"]["message"]
            assert MARK not in everything_in(reply)
    assert {request.path for request, _ in upstream.received} == set(PATHS.values())


async def test_a_missing_key_or_a_web_page_fails_without_a_name(front, upstream, monkeypatch):
    upstream.answer = lambda: web.Response(text=f"<html>{MARK}</html>")
    page = await front.ask()
    monkeypatch.delenv("PROBE_KEY")
    no_key = await front.ask()

    assert page.status == no_key.status == 502
    assert page.text == no_key.text and MARK not in page.text


async def test_a_stream_that_fails_midway_raises_in_the_sdks(openai_client, anthropic_client, upstream):
    calls = [
        lambda: openai_client.chat.completions.create(model=MODEL, messages=TURNS, stream=True),
        lambda: openai_client.responses.create(model=MODEL, input=TURNS, stream=True),
        lambda: anthropic_client.messages.create(model=MODEL, messages=TURNS, max_tokens=9, stream=True),
    ]
    for ending in ([], [{"type": "error", "error": {"message": MARK}}], [f"{MARK} is not JSON"]):
        upstream.edit = lambda events, ending=ending: events[:3] + ending
        for call in calls:
            stream = await call()
            with pytest.raises((openai.APIError, anthropic.APIError), match="hidden model failed") as raised:
                _ = [event async for event in stream]
            assert MARK not in str(raised.value.body)


def test_parallel_calls_that_share_an_index_are_told_apart():
    mask = ChatMask({}, Reply(Api.CHAT))
    calls = [{"id": "a", "function": {"name": "first"}}, {"id": "b", "function": {"name": "second"}}]

    *_, event = mask.events(json.dumps({"choices": [{"delta": {"tool_calls": calls}}]}).encode())

    first, second = json.loads(event.removeprefix(b"data: "))["choices"][0]["delta"]["tool_calls"]
    assert (first["index"], second["index"]) == (0, 1)
    assert first["id"] != second["id"]


@pytest.mark.parametrize(
    ("api", "whole", "streamed"),
    [
        ("chat", openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        ("responses", openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
        ("messages", anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    ],
    ids=PATHS,
)
async def test_a_rebuilt_reply_has_every_field_that_its_sdk_requires(front, api, whole, streamed):
    assert whole.model_validate((await front.ask(api)).json).model == MODEL

    stream = await front.ask(api, stream=True, stream_options={"include_usage": True})
    events = [line.removeprefix("data: ") for line in stream.text.splitlines() if line.startswith("data: {")]
    assert list(map(pydantic.TypeAdapter(streamed).validate_json, events))


async def test_a_reply_that_filled_the_context_window_does_not_pass_for_finished(front, upstream):
    upstream.answer = lambda: web.json_response(
        {"content": [], "stop_reason": "model_context_window_exceeded"}
    )

    assert (await front.ask("messages")).json["stop_reason"] == "max_tokens"


async def test_a_reply_of_countless_objects_fails_undecoded(front, upstream):
    upstream.answer = lambda: web.Response(body=b'{"choices": [' + b"{}," * 600_000 + b"{}]}")

    assert (await front.ask()).status == 502
