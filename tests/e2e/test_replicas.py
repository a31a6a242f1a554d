"""Two real processes on a real PostgreSQL."""

import asyncio

from servedby.evidence.verify import verify
from servedby.fingerprint.scoring import POOL_SIZE
from tests.e2e.recovery import assert_recovers_with_no_false_verdict
from tests.support.postgres import Postgres
from tests.support.serving import IMPOSTOR, MODEL, Served, settings
from tests.support.traffic import SteadyTraffic
from tests.support.waiting import eventually
from tests.support.webhook import Webhook


def replica(folder, provider, name, **top):
    """Each has a data folder and a probe key of its own, by which the provider can tell them apart."""
    return Served(folder / name, settings(folder / name, provider.url, **top), env={"PROBE_KEY": name})


async def until_a_probe_hangs(provider):
    provider.fault("silence")
    before = provider.probes
    await eventually(lambda: provider.probes > before)


async def test_when_the_holder_is_killed_the_other_takes_over_with_nothing_doubled(tmp_path, provider):
    with Postgres() as postgres:
        async with Webhook() as webhook:
            shared = {"database": postgres.url, "notify": [{"url": webhook.url, "min_severity": "page"}]}
            replicas = {name: replica(tmp_path, provider, name, **shared) for name in ("one", "two")}

            async with replicas["one"] as one, replicas["two"] as two:
                await one.until_verdict(attribution=MODEL)
                provider.swap(IMPOSTOR)
                for each in (one, two):
                    await each.until_verdict(attribution=IMPOSTOR, attribution_changes=1)
                await eventually(lambda: one.logged("notice delivered") + two.logged("notice delivered"))

                await until_a_probe_hangs(provider)
                holder = provider.received[-1].headers["Authorization"].removeprefix("Bearer ")
                await replicas.pop(holder).kill()
                (survivor,) = replicas.values()
                provider.reset()

                async with SteadyTraffic(survivor):
                    await eventually(lambda: webhook.titles("resolved"))
                await until_a_probe_hangs(provider)
                target = await survivor.target()
                await survivor.command("evidence", "flagship", "--output", tmp_path / "evidence.zip")

    # Two rounds are paid for and not recorded: the one that was lost, and the one in flight.
    charged, recorded = target["budget"][0]["used"], target["counters"]["probes"]["accepted"]
    assert recorded + 2 <= provider.probes <= charged <= recorded + 2 * POOL_SIZE
    assert [title.split()[1] for title in webhook.titles()] == ["page]", "resolved]"]
    assert verify(tmp_path / "evidence.zip").replay.entries >= target["journal_length"]


async def test_traffic_flows_while_postgresql_is_down_and_auditing_resumes(tmp_path, provider):
    with Postgres() as postgres:
        await asyncio.to_thread(postgres.stop)
        async with replica(tmp_path, provider, "one", database=postgres.url) as proxy, SteadyTraffic(proxy):
            for _ in range(2):
                await proxy.until_metric("servedby_database_up", 0)
                assert (await proxy.chat())[0] == (await proxy.call("GET", "/readyz"))[0] == 200

                await asyncio.to_thread(postgres.start)
                await assert_recovers_with_no_false_verdict(proxy)
                await asyncio.to_thread(postgres.stop)

            await proxy.until_metric("servedby_database_up", 0)
            assert (await proxy.metrics()).total("servedby_identity_state", state="match") == 1


async def test_probe_stops_waiting_when_the_database_goes_down_during_its_round(tmp_path, provider):
    with Postgres() as postgres:
        async with replica(
            tmp_path, provider, "one", database=postgres.url, target={"interval": "1h"}
        ) as proxy:
            await proxy.until_verdict(attribution=MODEL)
            provider.fault("silence")
            waiting = asyncio.create_task(proxy.command("probe", "flagship"))
            await proxy.until(lambda target: target["round_requested"])

            await asyncio.to_thread(postgres.stop)
            result = await waiting

    assert (result.returncode, "the database failed" in result.stderr) == (1, True)
