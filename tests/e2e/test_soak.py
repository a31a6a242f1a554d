"""Probes, streams, hang-ups and reloads for a while: nothing may pile up."""

import asyncio
import contextlib
import signal
import time
from itertools import count

import aiohttp
import pytest

from tests.e2e.recovery import IS_LONG, assert_recovers_with_no_false_verdict
from tests.support.serving import MODEL, Served, settings
from tests.support.traffic import SteadyTraffic
from tests.support.waiting import eventually

SECONDS = 15 * 60 if IS_LONG else 4
WARM_UP_SECONDS = 60 if IS_LONG else 2
SLOW_MODEL = "sim-dune-max"

# What a round in flight, with its sockets and database connections, may add to a reading. Memory also grows
# by the caches that fill in the first minutes.
SLACK = {"sockets and files": 12, "tasks": 8, "series": 5, "memory in MB": 25}


async def churn(proxy, seconds):
    end = time.monotonic() + seconds
    for turn in count():
        if time.monotonic() > end:
            return
        body = {"model": SLOW_MODEL, "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
        with contextlib.suppress(aiohttp.ClientPayloadError):
            async with aiohttp.request("POST", f"{proxy.url}/v1/chat/completions", json=body) as hung_up:
                await hung_up.content.readany()

        assert (await proxy.chat(model=f"no-such-model-{turn}"))[0] == 404
        if turn % 20 == 0:
            proxy.process.send_signal(signal.SIGHUP)
            await proxy.get("/")
        await asyncio.sleep(0.02)


async def reading(proxy):
    metrics = await proxy.metrics()
    return {
        "sockets and files": metrics.total("process_open_fds"),
        "tasks": metrics.total("servedby_tasks"),
        "series": len(metrics.samples),
        "memory in MB": round(metrics.total("process_resident_memory_bytes") / 1e6, 1),
    }


@pytest.mark.timeout(SECONDS + 300)
async def test_sockets_tasks_series_and_memory_stay_flat(tmp_path, provider):
    provider.switch(SLOW_MODEL, pause=1)
    config = settings(tmp_path, provider.url, target={"follow_up": {"key": "app", "interval": "1s"}})
    async with Served(tmp_path, config) as proxy, SteadyTraffic(proxy) as traffic:
        await proxy.until_verdict(attribution=MODEL)
        await churn(proxy, WARM_UP_SECONDS)
        first = await reading(proxy)
        print(f"\nwarm: {first}")

        for third in range(1, 4):
            await churn(proxy, SECONDS / 3)
            print(f"after {SECONDS * third / 3:.0f} s and {traffic.replies} replies: {await reading(proxy)}")

        async def is_flat():
            last = await reading(proxy)
            return all(last[name] <= first[name] + slack for name, slack in SLACK.items())

        await eventually(is_flat, timeout=10)
        await assert_recovers_with_no_false_verdict(proxy)
