"""Native Gemini, with Google's SDK as the app and as the oracle for what a probe sends."""

import asyncio
import json

import pytest
from google import genai
from google.genai import errors, types

from servedby.config.loading import complete
from servedby.config.schema import Blind, Config, Target
from servedby.dialects.base import Api, Finish, RequestSettings
from servedby.dialects.reader import read_reply
from servedby.dialects.request import check_extra_body, key_headers, request_body
from servedby.dialects.table import DIALECTS
from servedby.dialects.usage import Usage
from servedby.errors import UserError
from tests.support.exchanges import documents, exchanges
from tests.traffic import samples
from tests.traffic.rig import MODEL, upstream_at

GEMINI = DIALECTS[Api.GEMINI]
FIRST = {
    "candidates": [{"content": {"parts": [{"text": "1, 2", "thought": True}, {"text": "H"}]}}],
    "usageMetadata": {"promptTokenCount": 15},
}
LAST = {
    "candidates": [{"content": {"parts": [{"text": "i"}]}, "finishReason": "STOP"}],
    "usageMetadata": {"promptTokenCount": 11, "candidatesTokenCount": 2, "thoughtsTokenCount": 5},
}


async def generate(url, stream, config=None):
    async with genai.Client(api_key="app-key", http_options={"base_url": url}).aio as client:
        question = {"model": MODEL, "contents": "Hello", "config": config}
        if stream:
            return "".join(
                [chunk.text async for chunk in await client.models.generate_content_stream(**question)]
            )
        return (await client.models.generate_content(**question)).text


@pytest.mark.parametrize("base", ["", "/v1beta", "/gemini"])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_sdks_request_is_counted_and_a_probe_is_addressed_and_built_like_it(rig, base, stream):
    await rig.start(base)
    thinking = {"thinking_level": "LOW"}
    config = {"system_instruction": "Be brief", "max_output_tokens": 500, "thinking_config": thinking}
    call = asyncio.create_task(generate(rig.url, stream, config))

    upstream = await rig.upstream.accept()
    sent = await upstream.read_message()
    events = samples.streamed_reply(samples.event(FIRST) + samples.event(LAST))
    upstream.send(events if stream else samples.whole_reply(json.dumps(LAST).encode()))

    assert await call == ("Hi" if stream else "i")
    assert await rig.outcomes() == {("gemini", MODEL, "ok"): 1}
    totals = rig.ledger.take_totals()["main", MODEL]
    assert (totals.requests, totals.input_tokens, totals.output_tokens) == (1, 11, 7)
    assert rig.ledger.foreign_key_upstreams() == ["main"]

    settings = RequestSettings(
        api=Api.GEMINI,
        model=MODEL,
        stream=stream,
        system_prompt="Be brief",
        output_limit=500,
        reasoning_effort="low",
    )
    probe, sdk = request_body(settings, "Hello"), json.loads(sent.body)
    assert sent.first_line == f"POST {GEMINI.url(base, settings)} HTTP/1.1"
    assert probe["contents"] == sdk["contents"]
    assert probe["systemInstruction"]["parts"] == sdk["systemInstruction"]["parts"]
    assert types.GenerationConfig(**probe["generationConfig"]) == types.GenerationConfig(
        **sdk["generationConfig"]
    )
    [(name, key)] = key_headers(base, Api.GEMINI, "app-key").items()
    assert f"{name}: {key}".encode() in sent.head.lower()


async def test_the_guard_blocks_the_model_in_the_path_with_an_error_that_the_sdk_reads(rig):
    await rig.start(on_mismatch="block")
    rig.objections["flagship"] = "another model answers"

    with pytest.raises(errors.ClientError) as raised:
        await generate(rig.url, stream=False)

    assert (raised.value.code, raised.value.status) == (403, "PERMISSION_DENIED")
    assert "another model answers" in raised.value.message


def test_real_replies_have_the_text_that_the_sdk_finds(corpus):
    recorded = [exchange for exchange in exchanges(corpus) if exchange["api"] == "gemini"]
    assert len(recorded) > 100

    for document in (document for exchange in recorded for document in documents(exchange)):
        response = types.GenerateContentResponse._from_response(response=document, kwargs={})
        assert read_reply(GEMINI, json.dumps(document).encode()).text == (response.text or "")


def test_a_stream_that_comes_as_an_array_is_read_whole():
    reply = read_reply(GEMINI, json.dumps([FIRST, LAST]).encode())

    assert (reply.text, reply.other_size, reply.usage) == ("Hi", 4, Usage(11, 7, 5))


def test_a_target_may_name_its_model_as_googles_list_does():
    upstreams = {"main": upstream_at("http://127.0.0.1:1")}

    config = complete(Config(upstreams=upstreams, targets=(Target(model=f"models/{MODEL}", api=Api.GEMINI),)))

    assert config.targets[0].model == GEMINI.model_in_path(f"/v1/models/{MODEL}:generateContent")


def test_a_blocked_prompt_is_a_refusal():
    reply = read_reply(GEMINI, b'{"promptFeedback": {"blockReason": "SAFETY"}}')

    assert (reply.finish, reply.lacks_answer) == (Finish.REFUSAL, False)


@pytest.mark.parametrize(
    "body", [{"generationConfig": {"topP": 1}}, {"systemInstruction": {}}, {"contents": []}]
)
def test_extra_fields_in_googles_spelling_cannot_spoil_a_raw_probe(body):
    with pytest.raises(ValueError, match="must stay raw"):
        check_extra_body(body)


@pytest.mark.parametrize("pool", [(), ("google",)])
def test_blind_tests_say_that_they_do_not_support_it(pool):
    config = Config(
        upstreams={"main": upstream_at("http://127.0.0.1:1")},
        targets=(Target(name="google", model=MODEL, api=Api.GEMINI),),
        blind=Blind(token_env="TOKEN", pool=pool),
    )

    with pytest.raises(UserError, match="do not support targets with `api: gemini`"):
        complete(config)
