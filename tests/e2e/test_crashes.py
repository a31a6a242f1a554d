"""`kill -9` at the worst moments, and at random ones."""

import asyncio
import random

import pytest

from servedby.evidence.verify import verify
from tests.e2e.recovery import IS_LONG, assert_recovers_with_no_false_verdict
from tests.support.serving import IMPOSTOR, MODEL, Served, settings, simulated_bank
from tests.support.site import Site
from tests.support.traffic import SteadyTraffic
from tests.support.waiting import eventually
from tests.support.webhook import Webhook

KILLS = 50 if IS_LONG else 3

DIE_IN_MID_MIGRATION = """
import os, signal
from sqlalchemy import Engine, event

@event.listens_for(Engine, "before_cursor_execute")
def die(connection, cursor, statement, *_):
    if "CREATE TABLE spending" in statement:
        os.kill(os.getpid(), signal.SIGKILL)
"""


async def test_a_kill_during_a_migration_and_another_during_a_bank_download(tmp_path, provider):
    (tmp_path / "sitecustomize.py").write_text(DIE_IN_MID_MIGRATION)
    with Site({"unified_reference.jsonl": simulated_bank()}) as site:
        site.fault = "stalled"
        config = settings(tmp_path, provider.url, bank={"source": site.url})

        doomed = Served(tmp_path, config, env={"PYTHONPATH": str(tmp_path)})
        doomed.spawn()
        assert await eventually(doomed.process.poll) == -9

        site.stalled.clear()
        proxy = await Served(tmp_path, config).start()
        await eventually(site.stalled.is_set)
        await proxy.kill()

        site.fault = None
        async with proxy, SteadyTraffic(proxy):
            await assert_recovers_with_no_false_verdict(proxy)


@pytest.mark.timeout(120 + 20 * KILLS)
async def test_random_kills_lose_no_round_no_spending_and_no_notice(tmp_path, provider):
    moments = random.Random(0)
    async with Webhook() as webhook:
        notify = [{"url": webhook.url, "min_severity": "page"}]
        proxy = Served(tmp_path, settings(tmp_path, provider.url, notify=notify))

        async with proxy, SteadyTraffic(proxy, proxy_may_die=True):
            await proxy.until_verdict(attribution=MODEL)
            for kill in range(KILLS):
                if kill == KILLS // 2:
                    assert (webhook.notices, (await proxy.target())["verdict"]["alarms"]) == ([], [])
                    provider.swap(IMPOSTOR)

                if IS_LONG and kill % 3 == 0:  # A dead process's lease would otherwise keep the target idle.
                    await eventually(lambda before=provider.probes: provider.probes > before)
                await asyncio.sleep(moments.uniform(0, 1.5))
                recorded = (await proxy.target())["counters"]["rounds"]
                await proxy.kill()

                sent = provider.probes
                await proxy.start()
                target = await proxy.until(bool)
                assert target["counters"]["rounds"] >= recorded
                assert target["budget"][0]["used"] >= sent

            await proxy.until_verdict(attribution=IMPOSTOR, attribution_changes=1)
            await eventually(lambda: webhook.titles("page"))
            await proxy.command("evidence", "flagship", "--output", tmp_path / "evidence.zip")

    assert verify(tmp_path / "evidence.zip").replay.entries >= target["journal_length"]
    assert webhook.titles("resolved") == []
