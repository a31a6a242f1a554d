"""Remake status-page.png: ``python -m docs.screenshot``.

It shows two simulated days at a reseller that starts to send an agent's tool results to a cheaper model.
"""

import asyncio
import logging
import tempfile
from pathlib import Path

import aiohttp

from servedby.dialects.base import Api
from servedby.logs import configure_logging
from servedby.simulator.agent import Agent
from servedby.simulator.provider import Provider
from tests.support.browser import chromium
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL

HOURS_BEFORE, HOURS_AFTER = 36, 5
REQUESTS_AN_HOUR = 5
WIDTH = 1240

LABEL = """() => {
    const label = Object.assign(document.createElement("b"), {textContent: "Simulated data"});
    document.querySelector(".masthead nav").before(label);
}"""


async def main(folder):
    async with (
        Provider() as provider,
        Rig(folder, hourly(folder, provider.url, target={"follow_up": {"key": "app"}})) as rig,
        aiohttp.ClientSession() as http,
        chromium() as browser,
    ):
        for hour in range(HOURS_BEFORE + HOURS_AFTER):
            if hour == HOURS_BEFORE:
                provider.switch(applies_to="tool_results", pool={IMPOSTOR: 1})
            await rig.next_round()
            agent = Agent(Api.CHAT, MODEL, seed=hour)
            for _ in range(REQUESTS_AN_HOUR):
                await agent.step(http, f"{rig.url}/v1")
                await rig.settle()
        rig.clock.passed += 720

        page = await browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.25)
        await page.goto(f"{rig.admin}/targets/flagship")
        await page.evaluate(LABEL)

        last = await page.locator("#timeline").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + 15}
        await page.screenshot(path=Path(__file__).with_name("status-page.png"), clip=clip, full_page=True)


if __name__ == "__main__":
    configure_logging(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
