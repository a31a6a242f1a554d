"""The guard between real verdicts and real requests."""

import json

import pytest

from servedby.simulator.provider import Provider
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, PROBE_KEY

BLOCK = "/api/v1/targets/flagship/block"


async def destination(rig):
    status, headers, _ = await rig.chat(key=PROBE_KEY)
    return headers.get("X-Servedby-Failover", "first") if status == 200 else status


async def acting(rig):
    return (await rig.metrics()).total("servedby_guard_acting", target="flagship")


async def test_a_mismatch_or_a_block_by_hand_moves_traffic_to_a_spare_that_is_well(tmp_path, provider):
    async with Provider() as second:
        config = hourly(tmp_path, provider.url, target={"on_mismatch": "failover", "failover": "spare"})
        config["upstreams"]["second"] = {"url": second.url, "prefix": "/second"}
        config["targets"][0]["upstream"] = "main"
        config["targets"].append({"name": "spare", "upstream": "second", "model": MODEL})

        async with Rig(tmp_path, config) as rig:
            await rig.idle()
            await rig.call("POST", BLOCK, json={"duration": "2h"})
            assert (await destination(rig), await acting(rig)) == ("spare", 1)
            await rig.call("DELETE", BLOCK)
            assert (await destination(rig), await acting(rig)) == ("first", 0)

            provider.swap(IMPOSTOR)
            await rig.next_round()
            assert (await destination(rig), await acting(rig)) == ("spare", 1)
            assert (await rig.metrics()).total("servedby_requests_total", upstream="second") == 2

            second.swap(IMPOSTOR)
            await rig.next_round("spare")
            assert await destination(rig) == 403


@pytest.mark.parametrize("on_mismatch", ["observe", "header"])
async def test_a_block_by_hand_refuses_whatever_the_setting_until_it_runs_out(
    tmp_path, provider, on_mismatch
):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"on_mismatch": on_mismatch})) as rig:
        await rig.idle()
        assert "Blocked by hand" in (await rig.command("block", "flagship", "--for", "10m")).stdout

        status, _, text = await rig.chat()
        assert (status, await acting(rig)) == (403, 1)
        assert "operator has blocked it" in json.loads(text)["error"]["message"]
        assert (await rig.chat(model=IMPOSTOR))[0] == 200

        rig.clock.passed += 601
        assert (await destination(rig), await acting(rig)) == ("first", 0)


async def test_a_block_holds_from_the_first_request_after_a_restart(tmp_path, provider):
    config = hourly(tmp_path, provider.url)
    async with Rig(tmp_path, config) as rig:
        await rig.call("POST", BLOCK, json={"duration": "2h"})

    async with Rig(tmp_path, config) as rig:
        assert rig.app.doubted_targets() == ["flagship"]  # Before any background job has had a turn.
        assert await destination(rig) == 403


async def test_an_auditor_with_no_traffic_port_is_ready_and_reaches_verdicts(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, listen=None)) as rig:
        assert (rig.app.address, await rig.get("/readyz")) == (None, "ok\n")
        await rig.until_verdict(identity="match")
