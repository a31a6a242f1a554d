"""The verdict on traffic through the real proxy, against a simulated reseller that is honest to probes."""

import random

import aiohttp
import pytest

from servedby.dialects.base import Api, RequestSettings
from servedby.dialects.request import request_body
from servedby.dialects.table import DIALECTS
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL

SENTENCES = ("The harbour was closed for repairs. ", "Nobody had told the pilots. ", "It rained until June. ")


def prose(rng, sentences):
    return "".join(rng.choices(SENTENCES, k=sentences))


async def send(proxy, api, count):
    """Requests with a system prompt, every other one streamed. Returns the kinds of alert that then stand."""
    rng = random.Random(0)
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer sk-app"}) as session:
        for number in range(count):
            settings = RequestSettings(
                api=api,
                model=MODEL,
                stream=number % 2 == 0,
                system_prompt="Be brief.",
                reasoning_effort="high",
                service_tier="priority",
            )
            body = request_body(settings, prose(rng, rng.randint(20, 300)))
            async with session.post(DIALECTS[api].url(proxy.url, settings), json=body) as reply:
                assert reply.status == 200
                await reply.read()

    await proxy.settle()
    return {alert["kind"] for alert in (await proxy.idle())["verdict"]["alarms"]}


TRICKS = {
    "reported_model": {"claimed_model": IMPOSTOR},
    "padded_bill": {"output_factor": 3},
    "cut_context": {"input_cap": 600},
    "cut_reasoning": {"reasoning_factor": 1 / 8},
    "lesser_tier": {"service_tier": "default"},
    "other_route": {"hosts": {"relay": 1}},
}


@pytest.mark.parametrize("api", [Api.CHAT, Api.GEMINI])
async def test_each_trick_on_traffic_alone_is_a_ticket_and_honest_traffic_is_consistent(
    tmp_path, provider, api
):
    reply = prose(random.Random(1), 20)
    provider.switch(reply=reply)

    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"api": api.value})) as proxy:
        await proxy.settle()
        assert await send(proxy, api, 60) == set()
        assert (await proxy.idle())["verdict"]["traffic"] == "consistent"

        tricks = {name: value for trick in TRICKS.values() for name, value in trick.items()}
        provider.switch(applies_to="with_system_prompt", reply=reply, **tricks)

        assert await send(proxy, api, 50) == TRICKS.keys()
        metrics = await proxy.metrics()
        assert (await proxy.idle())["verdict"]["traffic"] == "diverges"
        assert metrics.total("servedby_reported_models_total", reported=IMPOSTOR) == 50
        assert (await proxy.idle())["verdict"]["identity"] == "match"

        provider.switch(applies_to="with_tools")
        assert await send(proxy, api, 100) == set()
