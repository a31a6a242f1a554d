"""Many targets on one upstream must not use up the rate limit that apps need."""

import pytest

from servedby.audit.scheduler import LONGEST_YIELD, MOST_PROBES_AT_ONCE, YIELD_SECONDS
from servedby.simulator.provider import Provider
from tests.support.rig import HOUR, Rig, hourly
from tests.support.serving import MODEL, PROBE_KEY
from tests.support.waiting import eventually


def fleet(count, **fields):
    return [{"name": f"t{number}", "model": MODEL, "upstream": "main", **fields} for number in range(count)]


async def pass_time(rig, seconds, steps):
    for _ in range(steps):
        rig.clock.passed += seconds / steps
        await rig.app.scheduler.tick()


async def test_a_silent_upstream_gets_only_a_few_probes_and_holds_up_no_other(tmp_path, provider):
    provider.fault("silence")
    async with Provider(seed=1) as healthy:
        config = hourly(tmp_path, provider.url, targets=fleet(40))
        config["upstreams"]["other"] = {"url": healthy.url, "prefix": "/other"}
        config["targets"].append({"name": "flagship", "model": MODEL, "upstream": "other"})

        async with Rig(tmp_path, config) as rig:
            await rig.until_verdict(identity="match")
            await pass_time(rig, 8, steps=8)
            await eventually(lambda: provider.in_flight == MOST_PROBES_AT_ONCE)
            await pass_time(rig, 4, steps=4)

            assert (
                len(rig.app.scheduler.busy_targets - {"flagship"}) == provider.probes == MOST_PROBES_AT_ONCE
            )


async def test_retry_after_pauses_every_target_on_the_upstream_across_a_restart(tmp_path, provider):
    provider.switch(fault="rate_limited", retry_after=HOUR // 2)
    rig = Rig(tmp_path, hourly(tmp_path, provider.url, targets=fleet(40)))
    async with rig:
        await eventually(lambda: provider.probes)
        await rig.settle()
        sent = provider.probes

    async with rig:
        rig.clock.passed += HOUR / 4
        await rig.settle()
        assert provider.probes == sent <= MOST_PROBES_AT_ONCE

        rig.clock.passed += HOUR / 2
        await eventually(lambda: provider.probes > sent)


@pytest.mark.parametrize(("asked", "waited"), [(1, YIELD_SECONDS), (300, 300), (5 * HOUR, LONGEST_YIELD)])
async def test_probes_yield_for_as_long_as_an_app_is_told_to_wait(tmp_path, provider, asked, waited):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        due_at, sent = (await rig.idle())["next_round_at"], provider.probes
        rig.clock.passed += due_at - rig.clock.now() - 5

        provider.switch(fault="rate_limited", retry_after=asked, fault_hits_traffic=True, fault_times=1)
        assert (await rig.chat(key=PROBE_KEY))[0] == 429
        await rig.app.scheduler.tick()
        rig.clock.passed += waited - 20
        await rig.settle()
        assert provider.probes == sent

        rig.clock.passed += 2 * YIELD_SECONDS
        await eventually(lambda: provider.probes > sent)


async def test_a_429_for_another_key_than_the_probes_delays_no_round(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        due_at, sent = (await rig.idle())["next_round_at"], provider.probes
        rig.clock.passed += due_at - rig.clock.now() - 5

        provider.switch(fault="rate_limited", retry_after=HOUR, fault_hits_traffic=True, fault_times=1)
        assert (await rig.chat(key="sk-an-app-out-of-quota"))[0] == 429
        await rig.app.scheduler.tick()
        rig.clock.passed += 6
        await rig.settle()
        assert provider.probes > sent


async def test_an_absurd_bill_stops_its_own_target_alone(tmp_path, provider):
    provider.switch("sim-dune-max", hidden_tokens=400_000_000)
    targets = [{"name": "flagship", "model": MODEL}, {"name": "absurd", "model": "sim-dune-max"}]
    targets[1]["budget"] = {"tokens_per_day": None}

    config = hourly(tmp_path, provider.url, targets=targets, budget={"tokens_per_day": 300_000})
    async with Rig(tmp_path, config) as rig:
        await rig.settle()
        before = await rig.target()
        rig.clock.passed += 2 * HOUR
        await rig.settle()
        after, absurd = await rig.target(), await rig.target("absurd")
        shared = {each["unit"]: each for each in (await rig.get("/api/v1/status"))["budget"]}

    assert 0 < shared["tokens"]["left"] < 300_000 < shared["tokens"]["used"]
    assert (after["problem"], absurd["problem"]) == (None, "budget_spent")
    assert after["counters"]["rounds"] > before["counters"]["rounds"]


async def test_a_small_budget_still_confirms_a_mismatch_at_once(tmp_path, provider):
    small = {"interval": "6h", "budget": {"probes_per_day": 12}}
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target=small)) as rig:
        await rig.idle()
        provider.swap("sim-basalt-small")

        assert (await rig.next_round())["condition"] == "page"
