"""The report of a running proxy, on a clock that the test moves."""

import contextlib
import itertools
import json
import re

import pytest

from servedby.simulator.provider import Provider
from servedby.store import retention
from tests.audit.apps import app_request, following, prose, serve_apps, traffic
from tests.support.postgres import Postgres
from tests.support.rig import DAY, HOUR, MovableClock, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL

PRICE = {"input": 1e6, "output": 2e6}


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    with Postgres() if request.param == "postgresql" else contextlib.nullcontext() as server:
        yield {"database": server.url} if server else {}


async def chat(rig, times):
    """A minute after whatever came before, and a minute before whatever comes next."""
    rig.clock.passed += 60
    await rig.app.recorder.count()
    for _ in range(times):
        reply = json.loads((await rig.chat())[2])
    rig.clock.passed += 60
    await rig.app.recorder.count()
    return reply["usage"]


async def swap_and_return(rig, provider):
    provider.swap(IMPOSTOR)
    await rig.next_round()
    provider.swap(MODEL)
    await recover(rig)


async def recover(rig):
    for _ in range(40):
        if not (await rig.next_round())["verdict"]["alarms"]:
            return
    raise AssertionError("it never recovered")


async def report(rig, since="30d", name="flagship"):
    return (await rig.get(f"/api/v1/report?since={since}&target={name}"))["targets"][0]


async def test_an_incident_encloses_its_swap_and_its_traffic_and_outlasts_retention(
    tmp_path, provider, database
):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"price": PRICE}, **database)) as rig:
        await rig.idle()
        await chat(rig, 1)
        await rig.next_round()

        await chat(rig, 2)
        swapped_at = rig.clock.now()
        provider.swap(IMPOSTOR)
        await rig.next_round()
        usage = await chat(rig, 4)
        await rig.next_round()
        assert (await report(rig))["incidents"][0]["ended_at"] is None

        await chat(rig, 8)
        back_at = rig.clock.now()
        provider.swap(MODEL)
        await rig.next_round()
        await chat(rig, 1)
        await recover(rig)

        before = await report(rig)
        (incident,) = before["incidents"]
        assert swapped_at - HOUR < incident["last_good_at"] < swapped_at < incident["first_bad_at"]
        assert back_at - HOUR < incident["last_bad_at"] < back_at < incident["ended_at"]
        assert incident["requests"] == {"least": 1, "most": 14, "is_open": True}
        assert (incident["served"], incident["caveats"]) == ([IMPOSTOR], ["short"])
        assert incident["input_tokens"]["least"] == usage["prompt_tokens"]
        assert incident["cost"] == {"is_open": True} | {
            end: incident["input_tokens"][end] + 2 * incident["output_tokens"][end]
            for end in ("least", "most")
        }
        assert incident["endpoint"] in provider.url

        seconds = before["seconds"]
        assert seconds["wrong"] == pytest.approx(2 * HOUR, rel=0.2) and seconds["unwatched"] == 0
        assert seconds["verified"] >= 0.8 * HOUR and seconds["doubted"] >= 0.8 * HOUR
        assert sum(before["wrong_seconds_by_hour"]) == pytest.approx(seconds["wrong"], abs=0.01)
        assert sum(before["shares"].values()) == pytest.approx(1)

        await retention.prune(rig.app.database, rig.clock.now() + 400 * DAY, DAY, started_at=0)
        after = await report(rig)
        assert (after["incidents"], after["seconds"]["wrong"]) == ([incident], seconds["wrong"])


async def test_time_is_verified_only_while_follow_ups_have_verified_the_traffic(tmp_path, provider):
    requests = (app_request("chat", prose(300, seed), tools=True) for seed in itertools.count())
    async with following(tmp_path, provider) as rig:
        await rig.next_round()
        untested, text = await report(rig), (await rig.command("report")).stdout

        await serve_apps(rig, requests, traffic("verified"))
        verified_at = rig.clock.now()
        await rig.next_round()
        found, now = await report(rig), rig.clock.now()

    assert (untested["shares"]["verified"] > 0.99, untested["traffic_verified_share"]) == (True, 0)
    assert re.search(r"verified +probes only.*\nflagship +0% +(>?99|100)", text)
    seconds = found["traffic_verified_share"] * sum(found["seconds"].values())
    assert seconds == pytest.approx(now - verified_at, abs=30)


async def test_a_stopped_proxy_and_a_stale_verdict_are_unwatched(tmp_path, provider, database):
    config, clock = hourly(tmp_path, provider.url, **database), MovableClock()
    async with Rig(tmp_path, config, clock) as rig:
        await rig.idle()
        clock.passed += 600

    clock.passed += 1200  # The verdict is still fresh.
    async with Rig(tmp_path, config, clock) as rig:
        await rig.idle()
        clock.passed += 300
        seconds = (await report(rig))["seconds"]
        assert seconds == pytest.approx(
            {"verified": 900, "doubted": 0, "wrong": 0, "unwatched": 1200}, abs=60
        )

        provider.fault("refusal")
        clock.passed += 5 * HOUR - 2100
        await rig.idle()
        assert (await report(rig))["seconds"]["unwatched"] == pytest.approx(1200 + 2 * HOUR, abs=90)

        assert (await report(rig, "1h"))["shares"]["unwatched"] == 1
        assert "No answers in this period" in await rig.get("/report?since=1h")


async def test_upstreams_stand_side_by_side_and_a_removed_target_stays(tmp_path, provider):
    async with Provider() as honest:
        config = hourly(tmp_path, provider.url)
        config["upstreams"]["direct"] = {"url": honest.url, "api_key_env": "PROBE_KEY", "prefix": "/direct"}
        direct = {"name": "<b>direct", "upstream": "direct", "model": MODEL}
        config["targets"] = [config["targets"][0] | {"upstream": "main"}, direct]

        async with Rig(tmp_path, config) as rig:
            await rig.settle()
            await swap_and_return(rig, provider)
            await swap_and_return(rig, provider)
            assert "after 2 spells" in await rig.get("/")

            rig.write(config | {"targets": [direct]})
            await rig.app.reload()
            found = json.loads((await rig.command("report", "--since", "30d", "--json")).stdout)
            text, page = (await rig.command("report")).stdout, await rig.get("/report")
            misspelt = await rig.command("report", "flagshp")
            refused = await rig.call("GET", "/report?since=soon")

    well, removed = found["targets"]
    assert (well["incidents"], removed["name"], removed["is_removed"]) == ([], "flagship", True)
    assert [[spell["number"] for spell in each["spells"]] for each in removed["incidents"]] == [[1, 2]]
    assert [(each["upstream"], each["incidents"]) for each in found["models"][0]["offers"]] == [
        ("direct", 0),
        ("main", 1),
    ]
    for shown in (text, page):
        assert f"The answers came from {IMPOSTOR}, not from {MODEL}." in shown
        assert "by upstream" in shown and "no longer configured" in shown and "Most often wrong from" in shown
    assert "<b>direct" not in page
    assert (misspelt.returncode, "did you mean 'flagship'" in misspelt.stderr) == (1, True)
    assert (refused[0], "is not a time" in refused[1]) == (400, True)


async def test_the_gate_passes_only_a_period_that_was_verified_throughout(tmp_path, provider):
    clock = MovableClock()
    clock.passed = -30 * DAY  # The command refuses a date that is ahead of its own clock.

    async with Rig(tmp_path, hourly(tmp_path, provider.url), clock) as rig:

        async def gate(since):
            result = await rig.command("gate", "flagship", "--since", since)
            return result.returncode, result.stdout

        await rig.idle()
        before = clock.now()
        await rig.next_round()
        assert (await gate(before))[0] == 0
        code, reason = await gate("1d")
        assert (code, "unwatched for 23 h" in reason) == (4, True)

        await swap_and_return(rig, provider)
        await rig.next_round()
        assert (await gate("10m"))[0] == 0
        code, reason = await gate(before)
        assert (code, "incident 1" in reason) == (3, True)
