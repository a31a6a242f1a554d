"""Apps that keep calling while a test does its worst, and that expect every reply to be whole."""

import asyncio
import json

import aiohttp

from servedby.simulator.provider import GREETING

PAUSE_SECONDS = 0.05


def text_of(body, *, stream):
    if not stream:
        return json.loads(body)["choices"][0]["message"]["content"]

    *events, done = (line.removeprefix("data: ") for line in body.splitlines() if line.startswith("data: "))
    assert done == "[DONE]"
    return "".join(
        choice["delta"].get("content") or "" for each in events for choice in json.loads(each)["choices"]
    )


class SteadyTraffic:
    """With ``proxy_may_die``, a connection may break, but no reply may be wrong."""

    def __init__(self, proxy, *, proxy_may_die=False):
        self._proxy = proxy
        self._excused = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) if proxy_may_die else ()
        self._stopping = False
        self.replies = 0

    async def _call(self):
        while not (self._stopping and self.replies):
            stream = self.replies % 2 == 0
            try:
                status, _, body = await self._proxy.chat(stream=stream)
            except self._excused:
                pass
            else:
                assert (status, text_of(body, stream=stream)) == (200, GREETING), body
                self.replies += 1
            await asyncio.sleep(PAUSE_SECONDS)

    async def __aenter__(self):
        self._task = asyncio.create_task(self._call())
        return self

    async def __aexit__(self, *_):
        self._stopping = True
        await asyncio.wait_for(self._task, 30)
