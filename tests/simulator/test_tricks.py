"""The simulated provider's token counts, and each trick of a dishonest relay."""

import aiohttp
import pytest
from google import genai

from servedby.bank.loader import load_bank
from servedby.config.schema import BankSettings
from servedby.dialects.base import Api, RequestSettings
from servedby.dialects.reader import ReplyReader
from servedby.dialects.request import request_body
from servedby.dialects.table import DIALECTS
from servedby.fingerprint.numbers import read_answer
from servedby.probes.kinds.numbers import NumberProbe
from servedby.simulator.provider import GREETING
from tests.support.probing import CHALLENGE, MODEL, sender_for
from tests.support.small_bank import REFERENCE, reference

OTHER = "sim-dune-max"
LONG = "Something considerable happened yesterday afternoon. " * 200
every_api = pytest.mark.parametrize("api", Api)


@pytest.fixture
async def ask(provider):
    """Send the user's turns, and return the reply as the dialect reads it, and its shape."""
    async with aiohttp.ClientSession() as http:

        async def ask(*turns, api=Api.CHAT, key="app", extra=None, **settings):
            settings, dialect = RequestSettings(api=api, model=MODEL, stream=False, **settings), DIALECTS[api]
            body, *later = (request_body(settings, turn) for turn in turns)
            body[dialect.turns_field] += [each[dialect.turns_field][-1] for each in later]

            url, reader = dialect.url(provider.url, settings), ReplyReader(dialect)
            async with http.post(url, json=body | (extra or {}), headers={"api-key": key}) as response:
                update = reader.read_whole(await response.read())
            ask.shape = update.shape
            return update

        yield ask


@every_api
async def test_a_turn_adds_a_constant_and_the_rest_is_cached(ask, api):
    added = set()
    for text in (LONG, f"Twice: {LONG * 2}"):
        original, followed = await ask(text, api=api), await ask(text, CHALLENGE.prompt, api=api)
        added.add(followed.usage.input_tokens - original.usage.input_tokens)

        assert not original.usage.cached_tokens
        assert followed.usage.cached_tokens == original.usage.input_tokens
        assert original.text == GREETING and len(read_answer(followed.text, 300)) == 300
    assert len(added) == 1


async def test_another_family_counts_otherwise_and_has_its_own_cache(provider, ask):
    honest = await ask(LONG)
    provider.swap(OTHER)
    swapped = await ask(LONG)

    assert abs(swapped.usage.input_tokens - honest.usage.input_tokens) > 100
    assert not swapped.usage.cached_tokens


@every_api
@pytest.mark.parametrize(
    ("requests", "prompt", "options"),
    [
        ("with_tools", CHALLENGE.prompt, {"extra": {"tools": [{"name": "t"}]}}),
        ("with_system_prompt", CHALLENGE.prompt, {"system_prompt": "Be brief."}),
        ("long", LONG + CHALLENGE.prompt, {}),
        ("other_keys", CHALLENGE.prompt, {}),
        ("without_challenge", "Hello", {}),
    ],
)
async def test_switches_can_spare_the_probes(provider, ask, api, requests, prompt, options):
    provider.switch(applies_to=requests, honest_key="probe", claimed_model="cheap")

    assert (await ask(prompt, api=api, **options)).model == "cheap"
    assert (await ask(CHALLENGE.prompt, api=api, key="probe")).model == MODEL


async def test_counts_can_be_padded_or_capped(provider, ask):
    honest = (await ask(LONG)).usage
    provider.switch(input_factor=3, output_factor=2)
    padded = (await ask(LONG)).usage
    provider.switch(input_factor=1, input_cap=500)

    assert (padded.input_tokens, padded.output_tokens) == (3 * honest.input_tokens, 2 * honest.output_tokens)
    assert (await ask(LONG)).usage.input_tokens == 500


@every_api
async def test_an_effort_brings_reasoning_that_can_be_cut(provider, ask, api):
    async def reasoning():
        return (await ask("Hello", api=api, reasoning_effort="high")).usage.reasoning_tokens

    assert await reasoning() > 1500
    provider.switch(reasoning_factor=0.125)
    assert 150 < await reasoning() < 1500
    provider.switch(reasoning_cap=100)
    assert await reasoning() == 100


@every_api
async def test_the_tier_can_be_a_lesser_one(provider, ask, api):
    provider.switch(service_tier="flex")
    assert (await ask("Hello", api=api)).service_tier == "flex"


@every_api
@pytest.mark.parametrize("hosts", [["vendor"], ["vendor", "cloud", "relay"]])
async def test_each_host_has_one_shape(provider, ask, api, hosts):
    provider.switch(hosts=dict.fromkeys(hosts, 1))
    shapes = {await ask("Hello", api=api) and ask.shape for _ in range(20)}
    assert len(shapes) == len(hosts)


async def test_a_field_can_be_rejected_by_name(provider):
    provider.switch(rejects=["stream_options"])
    async with sender_for(provider.url) as sender:
        [result] = await sender.send([NumberProbe(CHALLENGE)])
    assert (result.accepted, result.rejected_fields) == (True, ("stream_options",))


async def test_the_bank_has_the_counts_that_the_provider_reports(ask, tmp_path):
    (tmp_path / REFERENCE).write_bytes(reference())
    bank = await load_bank(BankSettings(source=str(tmp_path)), tmp_path)
    entry, wording = bank.entries[MODEL], bank.wordings[0]

    assert set(entry.input_tokens(wording.id)) == {
        (await ask(wording.challenge(300).prompt)).usage.input_tokens
    }
    assert entry.efforts[0] is None and min(entry.counts_at("high").reasoning_tokens) > 1000


async def test_the_google_sdk_reads_gemini(provider):
    provider.switch(reasoning="Let me see.")
    async with genai.Client(api_key="k", http_options={"base_url": provider.origin}).aio as client:
        whole = await client.models.generate_content(model=MODEL, contents="Hello")
        chunks = [
            chunk
            async for chunk in await client.models.generate_content_stream(model=MODEL, contents="Hello")
        ]

    assert whole.text == "".join(chunk.text or "" for chunk in chunks) == GREETING
    assert whole.usage_metadata.thoughts_token_count == 4
