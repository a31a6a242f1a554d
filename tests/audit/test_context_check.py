"""The context check in a running proxy."""

from servedby.evidence.verify import verify
from tests.support.rig import DAY, HOUR, Rig, hourly

CHECK = {"tokens": 4000}


def checks_sent(provider):
    return provider.requests - provider.probes


async def later(rig, seconds):
    rig.clock.passed += seconds
    await rig.settle()
    return (await rig.idle())["verdict"]["alarms"]


async def test_checks_follow_their_interval_across_restarts_and_find_a_cut(provider, tmp_path):
    provider.switch(dropped_context=(0.3, 0.6))
    config = hourly(tmp_path, provider.url, target={"context_check": CHECK})

    async with Rig(tmp_path, config) as rig:
        assert (await later(rig, 0), checks_sent(provider)) == ([], 1)
    async with Rig(tmp_path, config, rig.clock) as rig:
        assert (await later(rig, 2 * HOUR), checks_sent(provider)) == ([], 1)

        [alarm] = await later(rig, DAY)
        assert (alarm["kind"], alarm["severity"], checks_sent(provider)) == ("lost_context", "ticket", 2)

        await rig.command("evidence", "flagship", "-o", tmp_path / "evidence.zip")
        assert verify(tmp_path / "evidence.zip").replay.last.verdict.alert("lost_context")
        assert "recalled nothing from" in (await rig.call("GET", "/targets/flagship"))[1]

        provider.reset()
        assert await later(rig, DAY) == []


async def test_a_check_is_charged_and_leaves_the_schedule_its_budget(provider, tmp_path):
    target = {"context_check": {"tokens": 20_000, "interval": "1h"}, "budget": {"tokens_per_day": 100_000}}

    async with Rig(tmp_path, hourly(tmp_path, provider.url, target=target)) as rig:
        await later(rig, 0)
        for _ in range(8):
            probes = provider.probes
            await later(rig, 1.2 * HOUR)
            assert provider.probes > probes

        view = rig.app.statuses.view("flagship")
        assert checks_sent(provider) == 1 and view.spent.extra.tokens > 20_000
        assert view.status.job("context_check").failure.startswith("not sent")


async def test_a_schedule_beyond_its_budget_does_not_cancel_the_check(provider, tmp_path):
    config = hourly(tmp_path, provider.url, target={"context_check": CHECK, "interval": "1m"})
    async with Rig(tmp_path, config) as rig:
        await later(rig, 0)
    assert checks_sent(provider) == 1
