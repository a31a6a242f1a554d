"""The checks of replies in the whole proxy: a swap that only signatures show, and broken calls."""

from servedby.dialects.base import Api
from servedby.simulator.agent import Agent
from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS, STAND_INS
from servedby.simulator.provider import Provider
from tests.support.rig import Rig, hourly
from tests.support.serving import MODEL

OPUS, TWIN = "claude-opus-4-5", "claude-sonnet-4-5"


def alarms(target):
    return {alarm["kind"]: alarm for alarm in target["verdict"]["alarms"]}


async def test_a_signature_pages_and_blocks_until_probes_are_signed_rightly_again(tmp_path):
    # No fingerprint or count can tell these two apart.
    twins = {OPUS: STAND_INS[OPUS], TWIN: STAND_INS[OPUS]}
    (tmp_path / "unified_reference.jsonl").write_bytes(
        reference_file([*list(MODELS.values())[:4], twins[OPUS]])
    )
    target = {"model": OPUS, "api": "messages", "reasoning_effort": "low", "on_mismatch": "block"}

    async with (
        Provider(twins) as provider,
        Rig(tmp_path, hourly(tmp_path, provider.url, target=target)) as rig,
    ):
        agent = Agent(Api.MESSAGES, OPUS)

        async def statuses(requests):
            return {each.status for each in await agent.run(f"{rig.url}/v1", requests)}

        await rig.idle()
        assert await statuses(3) == {200}

        provider.swap(TWIN)
        await statuses(5)
        page = alarms(await rig.until(lambda target: "signature" in alarms(target)))["signature"]
        assert (page["severity"], page["before"], page["after"]) == ("page", OPUS, TWIN)
        assert list(alarms(await rig.next_round())) == ["signature"]
        await statuses(1)  # The guard lets one request through on trial.
        assert await statuses(3) == {403}
        await rig.until_metric("servedby_exchanges_measured_total", 9)
        await rig.settle()

        spell = rig.app.statuses.status("flagship").incidents.open_spell
        assert (spell.basis, spell.served, spell.severity) == ("signature", TWIN, "page")

        provider.reset()
        assert not alarms(await rig.next_round())
        assert await statuses(1) == {200}
        assert rig.app.statuses.status("flagship").incidents.spell.ending == "recovered"


async def test_a_host_that_breaks_schemas_is_held_to_another_and_the_journal_replays(tmp_path, provider):
    async with Provider() as second:
        config = hourly(tmp_path, provider.url, target={"upstream": "main"})
        config["upstreams"]["second"] = {"url": second.url, "prefix": "/second"}
        config["targets"].append({"name": "rival", "upstream": "second", "model": MODEL})
        second.switch(flaws={"wrong_arguments": 0.6})

        async with Rig(tmp_path, config) as rig:
            await Agent(Api.CHAT, MODEL, result_tokens=20).run(f"{rig.url}/v1", 60)
            await rig.until_metric("servedby_tool_calls_total", 54, upstream="main", outcome="valid")
            await rig.settle()

            await Agent(Api.CHAT, MODEL, result_tokens=20).run(f"{rig.url}/second/v1", 50)
            rival = await rig.until(lambda target: "broken_tool_calls" in alarms(target), "rival")
            assert "against 0 of 54 at main" in alarms(rival)["broken_tool_calls"]["summary"]
            assert not alarms(await rig.target())

            archive = str(tmp_path / "rival.zip")
            assert (await rig.command("evidence", "rival", "--output", archive)).returncode == 0
            assert (await rig.command("evidence", "verify", archive)).returncode == 0
