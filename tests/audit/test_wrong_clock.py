import asyncio

from servedby.store import retention
from tests.support.rig import DAY, Rig, hourly


async def test_a_start_on_a_clock_a_year_ahead_loses_nothing(tmp_path, provider, monkeypatch):
    prune, pruned = retention.prune, asyncio.Queue()

    async def prune_and_tell(*arguments):
        await pruned.put(await prune(*arguments))

    monkeypatch.setattr(retention, "prune", prune_and_tell)
    rig = Rig(tmp_path, hourly(tmp_path, provider.url, target={"budget": {"probes_per_day": 2}}))
    used = []
    for error in (0, 365 * DAY, 0):
        rig.clock.passed = error
        async with rig:
            await pruned.get()
            await rig.settle()
            used.append((await rig.target())["counters"]["probes"]["accepted"])

    # The wrong clock sees an unspent budget. The right one still finds what the first start spent.
    assert used[0] == 2 < used[1] == used[2]
