import asyncio
import sys

import aiohttp
import anthropic
import openai
import pytest

from servedby.bank.loader import load_bank
from servedby.config.schema import BankSettings
from servedby.fingerprint.numbers import read_answer
from servedby.simulator.models import MODELS
from servedby.simulator.provider import GREETING, Provider

MODEL = "sim-aurora-pro"
HELLO = [{"role": "user", "content": "Hello"}]
PROBE = [{"role": "user", "content": "From 1 to 355, write 300 integers."}]
STRICT = {"api_key": "the-key", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture
async def provider():
    async with Provider(key="the-key") as provider:
        yield provider


@pytest.fixture
async def client(provider):
    async with openai.AsyncOpenAI(base_url=provider.url, **STRICT) as client:
        yield client


async def ask(client, messages=PROBE, model=MODEL):
    return (await client.chat.completions.create(model=model, messages=messages)).choices[0].message.content


async def test_the_openai_sdk_reads_chat_completions(provider, client):
    provider.switch(claimed_model="other", system_fingerprint="fp_2", hidden_tokens=100)
    whole = await client.chat.completions.create(model=MODEL, messages=HELLO)
    async with client.chat.completions.stream(
        model=MODEL, messages=HELLO, stream_options={"include_usage": True}
    ) as stream:
        streamed = await stream.get_final_completion()

    for reply in (whole, streamed):
        assert reply.choices[0].message.content == GREETING
        assert (reply.model, reply.system_fingerprint, reply.usage.prompt_tokens) == ("other", "fp_2", 106)


@pytest.mark.parametrize("reasoning", ["", "Let me see."])
async def test_the_openai_sdk_reads_responses(provider, client, reasoning):
    provider.switch(reasoning=reasoning)
    whole = await client.responses.create(model=MODEL, input="Hello")
    async with client.responses.stream(model=MODEL, input=HELLO) as stream:
        streamed = await stream.get_final_response()

    assert whole.output_text == streamed.output_text == GREETING
    assert whole.usage == streamed.usage


@pytest.mark.parametrize("reasoning", ["", "Let me see."])
async def test_the_anthropic_sdk_reads_messages(provider, reasoning):
    provider.switch(reasoning=reasoning)
    async with anthropic.AsyncAnthropic(base_url=provider.origin, **STRICT) as client:
        whole = await client.messages.create(model=MODEL, messages=HELLO, max_tokens=100)
        async with client.messages.stream(model=MODEL, messages=HELLO, max_tokens=100) as stream:
            streamed = await stream.get_final_message()

    assert whole.content[-1].text == streamed.content[-1].text == GREETING
    assert whole.usage.output_tokens == streamed.usage.output_tokens > 1


async def test_it_lists_its_models_and_refuses_other_names_and_keys(client):
    assert [model.id async for model in client.models.list()] == list(MODELS)
    with pytest.raises(openai.NotFoundError):
        await ask(client, model="absent")
    with pytest.raises(openai.AuthenticationError):
        await ask(client.with_options(api_key="another"))


async def test_probes_are_told_from_chat_and_alone_meet_faults(provider, client):
    provider.fault("rate_limited", times=1)

    assert await ask(client, HELLO) == GREETING
    with pytest.raises(openai.RateLimitError):
        await ask(client)
    assert len(read_answer(await ask(client), 300)) == 300
    assert (provider.requests, provider.probes) == (3, 2)


async def test_an_answer_is_replayed_once_and_for_its_name_alone(provider, client):
    provider.replay(["one", "two"], model="real")

    assert [await ask(client, model="real") for _ in range(2)] == ["one", "two"]
    assert len(read_answer(await ask(client), 300)) == 300
    with pytest.raises(openai.InternalServerError):
        await ask(client, model="real")


async def test_the_process_serves_a_bank_that_sees_a_swap_made_over_http(tmp_path):
    command = [sys.executable, "-m", "servedby.simulator", "--listen", "127.0.0.1:0", "--seed", "1"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        url, site = (word for word in (await process.stdout.readline()).decode().split() if "://" in word)
        bank = await load_bank(BankSettings(source=site), tmp_path)

        async with aiohttp.ClientSession(url.removesuffix("/v1")) as http:
            assert (await http.post("/simulator", json={"pool": {"absent": 1}})).status == 400
            assert (await http.post("/simulator", json={"pool": {"sim-dune-max": 1}})).status == 200
        async with openai.AsyncOpenAI(base_url=url, **STRICT) as client:
            answers = [read_answer(await ask(client), 300) for _ in range(3)]
    finally:
        process.terminate()

    assert await process.wait() == 0
    assert bank.scorer.analyse(answers).results[0].model == "sim-dune-max"
