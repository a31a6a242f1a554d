"""Run by `make recipes`. LiteLLM needs its own environment, because it pins an older `tokenizers`."""

import asyncio
import json
import os
from pathlib import Path

from servedby.simulator.provider import Provider
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, PROBE_KEY


async def test_the_router_fails_over_on_our_403_and_comes_back(tmp_path, provider):
    config = hourly(tmp_path, provider.url, target={"on_mismatch": "block"})
    async with Provider() as spare, Rig(tmp_path, config) as rig:
        provider.switch(reply="first")
        spare.switch(reply="spare")
        urls = {"SERVEDBY_URL": f"{rig.url}/v1", "SPARE_URL": spare.url}
        app = await asyncio.create_subprocess_exec(
            *(os.environ["LITELLM_PYTHON"], Path(__file__).with_name("litellm_app.py"), "gpt-6-sol", MODEL),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={**urls, "RESELLER_API_KEY": PROBE_KEY, "SPARE_API_KEY": "sk-spare"},
        )

        async def answers():
            app.stdin.write(b"\n")
            return json.loads(await app.stdout.readline())

        try:
            await rig.idle()
            assert await answers() == ["first", "first"]

            provider.swap(IMPOSTOR)
            await rig.next_round()
            assert await answers() == ["spare", "spare"]
            assert (await rig.metrics()).total("servedby_requests_total", outcome="blocked") == 2

            await rig.call("POST", "/api/v1/targets/flagship/suspension", json={"duration": "1h"})
            assert await answers() == ["first", "first"]
        finally:
            app.stdin.close()
            await app.wait()
