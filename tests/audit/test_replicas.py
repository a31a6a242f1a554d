"""Replicas that differ: one bank and one set of settings are in force, and the other replica follows."""

import pytest

from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS
from servedby.store import leases
from servedby.store.database import Database
from tests.support.rig import MovableClock, Rig, hourly
from tests.support.serving import IMPOSTOR, Served
from tests.support.waiting import eventually

BLOCK = {"on_mismatch": "block"}


@pytest.mark.parametrize("difference", ["settings", "bank"])
async def test_a_replica_that_differs_undoes_nothing_says_so_and_takes_over_when_it_is_alone(
    tmp_path, provider, difference
):
    config, clock = hourly(tmp_path, provider.url, target=BLOCK), MovableClock()
    (other := tmp_path / "other").mkdir()
    (other / "unified_reference.jsonl").write_bytes(reference_file(MODELS, seed=5))
    differing = {
        "settings": hourly(tmp_path, provider.url, target=BLOCK | {"expect": IMPOSTOR}),
        "bank": config | {"bank": {"source": str(other)}},
    }
    provider.swap(IMPOSTOR)

    first = await Rig(tmp_path, config, clock).__aenter__()
    before = await first.idle()
    async with Rig(other, differing[difference], clock) as second:
        await second.settle()
        for _ in range(2):
            await first.next_round()
            await second.settle()

        after = await second.target()
        rounds_since = after["counters"]["rounds"] - before["counters"]["rounds"]
        assert after["journal_length"] - before["journal_length"] == rounds_since > 0
        assert second.app.statuses.view("flagship").difference == difference
        assert [(await each.chat())[0] for each in (first, second)] == [403, 403]

        await first.__aexit__()
        await second.until(lambda target: target["journal_length"] > after["journal_length"])
        assert second.app.statuses.view("flagship").difference is None


async def test_a_lone_proxy_neither_blames_nor_obeys_the_one_that_was_killed_before_it(
    tmp_path, provider, monkeypatch
):
    async with Served(tmp_path, hourly(tmp_path, provider.url)) as killed:
        await killed.until_verdict(identity="match")
        await killed.kill()

    monkeypatch.setattr(leases, "sweep", lambda *_: set())  # It would end that lease too, but much later.
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target=BLOCK)) as rig:
        statuses = rig.app.statuses
        await eventually(lambda: statuses.status("flagship").settings == statuses.settings["flagship"].digest)
        assert (await rig.target())["difference"] is None


async def test_a_replica_leaves_a_target_alone_while_another_waits_for_its_answer(tmp_path, provider):
    config, clock = hourly(tmp_path, provider.url), MovableClock()
    provider.fault("silence")

    async with Rig(tmp_path, config, clock):
        await eventually(lambda: provider.in_flight)
        async with Rig(tmp_path, config, clock) as second:
            await second.settle()
            assert provider.probes == 1


async def test_a_replica_counts_as_dead_only_when_two_sweeps_in_a_row_find_its_lease_overdue(tmp_path):
    database, name = Database(None, tmp_path), leases.of_replica("a")
    await database.write(leases.acquire, name, "a", 0)

    overdue = await database.write(leases.sweep, 100, set())
    await database.write(leases.renew, ["a"], 101)
    overdue = await database.write(leases.sweep, 106, overdue)
    overdue = await database.write(leases.sweep, 200, overdue)
    assert await database.read(leases.held, 200) == {name}

    await database.write(leases.sweep, 206, overdue)
    assert await database.read(leases.held, 206) == set()
    await database.close()
