import asyncio
import html
import re

from servedby.simulator.models import TWINS
from servedby.store.database import StoreError
from tests.support.rig import DAY, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, PROBE_KEY
from tests.support.small_bank import fresh_answers
from tests.support.waiting import free_port

TOOL = {"type": "function", "function": {"name": "weather"}}


async def text_of(rig, path):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", await rig.get(path))).split())


async def test_the_page_says_what_the_api_says_from_a_swap_to_its_acceptance(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"on_mismatch": "block"})) as rig:
        assert (await rig.idle())["condition"] == "match"
        await rig.chat()
        overview = await text_of(rig, "/")
        assert "No target needs attention" in overview and "a key other than the probes'" in overview

        provider.swap(IMPOSTOR)
        await rig.next_round()
        target = await rig.next_round()
        overview, page = await text_of(rig, "/"), await text_of(rig, "/targets/flagship")

        assert target["condition"] == "page"
        assert "1 of 1 target needs attention" in overview
        for text in (overview, page):
            assert target["summary"] in text and "The guard is refusing" in text
        for alarm in target["verdict"]["alarms"]:
            assert alarm["summary"] in page
        commands = [step["command"] for step in target["advice"] if step["command"]]
        assert {command.split()[1] for command in commands} == {"evidence", "suspend", "accept"}
        assert "--incident 1 " in commands[0] and "Incident 1 has lasted since" in overview
        assert all(command in page and command.endswith(f" --admin {rig.admin}") for command in commands)
        assert f"SERVEDBY_ADMIN_URL={rig.admin}" in await text_of(rig, "/runbooks")
        assert 0 < (await rig.get("/api/v1/targets/flagship/fingerprint"))["answers"] < 12  # Since the swap.
        anchors = set(re.findall(r'href="\.\./runbooks#(\w+)"', await rig.get("/targets/flagship")))
        assert anchors and anchors <= set(re.findall(r'id="(\w+)"', await rig.get("/runbooks")))

        await rig.call("POST", "/api/v1/targets/flagship/suspension", json={"duration": "30m"})
        assert "suspended for another 30 min" in await text_of(rig, "/")

        await rig.call("POST", "/api/v1/targets/flagship/accept", json={"reason": "agreed"})
        assert (await rig.idle())["condition"] == "accepted"
        for path in ("/", "/targets/flagship"):
            assert re.search(
                r"which was accepted.{0,200}Accepted on [-: \d]+ UTC: agreed", await text_of(rig, path)
            )


async def test_accepting_another_kind_of_alarm_keeps_the_reason_for_an_accepted_swap(tmp_path, provider):
    async def accept(reason, **kind):
        status, reply = await rig.call(
            "POST", "/api/v1/targets/flagship/accept", json={"reason": reason, **kind}
        )
        assert status == 200, reply

    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.idle()
        provider.swap(IMPOSTOR)
        await rig.next_round()
        await accept("agreed")

        provider.switch(claimed_model="something-else")
        for _ in range(3):
            await rig.next_round()
        await accept("only a name", kind="reported_model")
        await accept("nothing stands")
        assert re.search(r"Accepted on [-: \d]+ UTC: agreed", await text_of(rig, "/targets/flagship"))


async def test_status_ends_with_the_pages_before_the_tickets(tmp_path, provider):
    config = hourly(tmp_path, provider.url)
    config["targets"].insert(0, {"name": "misspelt", "model": "sim-nothing"})
    async with Rig(tmp_path, config) as rig:
        await rig.settle()
        provider.swap(IMPOSTOR, model=MODEL)
        await rig.next_round()
        await rig.next_round()
        status = (await rig.command("status")).stdout

    assert status.endswith("Needing attention (2 of 2): flagship (page), misspelt\n")


async def test_the_status_of_one_target_says_nothing_of_other_models(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.chat(model=IMPOSTOR)
        await rig.settle()
        of_all, of_one = [(await rig.command("status", *name)).stdout for name in ([], ["flagship"])]

    assert IMPOSTOR in of_all and IMPOSTOR not in of_one
    assert "Apps call main with another key" in of_one


async def test_a_first_failure_shows_at_once_with_its_cause_and_its_remedy(tmp_path, provider):
    provider.fault("unauthorized", model=MODEL)
    config = hourly(tmp_path, provider.url)
    config["upstreams"]["away"] = {"url": f"http://127.0.0.1:{free_port()}/v1", "api_key_env": "PROBE_KEY"}
    config["upstreams"]["away"]["prefix"] = "/away"
    causes = {
        "key": ({"model": MODEL}, "HTTP 401", "probe key is valid"),
        "name": ({"model": "sim-nothing"}, "HTTP 404", "names that the upstream lists"),
        "away": ({"model": MODEL, "upstream": "away"}, "Connection refused", "can reach it"),
    }
    config["targets"] = [{"name": name, "upstream": "main", **keys} for name, (keys, *_) in causes.items()]

    async with Rig(tmp_path, config) as rig:
        for name in causes:
            await rig.call("POST", f"/api/v1/targets/{name}/probe")
            await rig.until(lambda target: target["last_failure"], name)
        overview, status = await text_of(rig, "/"), (await rig.command("status")).stdout

        assert "3 of 3 targets need attention" in overview
        assert status.endswith("Needing attention (3 of 3): key, name, away\n")
        for name, (_, cause, remedy) in causes.items():
            for text in (overview, await text_of(rig, f"/targets/{name}"), status):
                assert cause in text and remedy in text


async def test_failing_traffic_shows_at_once_even_while_probes_match(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.idle()
        provider.switch(applies_to="with_tools", fault="overloaded", fault_hits_traffic=True)
        for _ in range(25):
            assert (await rig.chat(tools=[TOOL]))[0] == 529
        overview, status = await text_of(rig, "/"), (await rig.command("status")).stdout

        assert "1 of 1 target needs attention" in overview
        for text in (overview, status):
            assert "The last 25 requests from apps failed: the upstream answered 529." in text
            assert "Check the upstream's status" in text and "as expected" not in text

        assert (await rig.command("block", "flagship", "--for", "1h")).returncode == 0
        assert "529" not in str([each["summary"] for each in (await rig.target())["alerts"]])
        await rig.command("block", "flagship", "--end")

        for _ in range(5):
            await rig.chat()
        assert (await rig.idle())["condition"] == "match"


async def test_a_failover_says_what_became_of_the_requests(tmp_path, provider):
    config = hourly(tmp_path, provider.url, target={"on_mismatch": "failover", "failover": "spare"})
    config["targets"].append({"name": "spare", "model": "sim-dune-max"})
    async with Rig(tmp_path, config) as rig:
        await rig.idle("spare")
        await rig.call("POST", "/api/v1/targets/flagship/block", json={"duration": "1h"})
        assert [(await rig.chat(key="sk-own"))[0] for _ in range(3)] == [403] * 3
        refused = await text_of(rig, "/")

        assert (await rig.chat(key=PROBE_KEY))[0] == 200
        mixed, metrics = await text_of(rig, "/targets/flagship"), await rig.metrics()

    assert "answered none of the last 3 requests" in refused and "sending this model's" not in refused
    assert "3 requests failed, because the app's key" in refused and "failover_keys" in refused
    assert "answered 1 of the last 4 requests" in mixed
    assert metrics.total("servedby_failover_requests_total", target="flagship", result="served") == 1


async def test_the_timeline_the_header_and_the_metric_agree_on_traffic(tmp_path, provider):
    follow_up = {"key": "app", "interval": "1m"}
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"follow_up": follow_up})) as rig:

        async def shown():
            text = await text_of(rig, "/targets/flagship")
            states = re.findall(r"Traffic (?:latest: )?(unchecked|consistent|verified)", text)
            return states, (await rig.metrics()).total("servedby_traffic_checked_share")

        await rig.idle()
        while (await rig.target())["verdict"]["traffic"] != "verified":
            assert rig.clock.passed < 600
            await rig.chat(tools=[TOOL])
            await rig.until_metric("servedby_requests_in_flight", 0)
            rig.clock.passed += 20
            await rig.settle()
        assert await shown() == (["verified", "verified"], 1)

        rig.clock.passed += 1800
        assert await shown() == (["consistent", "consistent"], 0)


async def test_a_target_that_its_twin_answers_is_never_said_to_be_that_twin_alone(tmp_path, provider):
    expected, twin = TWINS
    provider.swap(twin)
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"model": expected})) as rig:
        target, text = await rig.idle(), await text_of(rig, "/targets/flagship")

    assert f"served by {expected}, as expected, or its twin {twin}" in target["summary"]
    assert not re.search(rf"(?<!twin ){twin}(?! or its twin)", text.partition("Probe 1")[0])


async def test_the_overview_is_not_calm_above_a_target_with_no_verdict_or_a_fault(
    tmp_path, provider, monkeypatch
):
    provider.fault("silence")
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.app.keeper.settled.wait()
        await rig.target()
        assert "Can't tell yet for 1 of 1 target" in await text_of(rig, "/")

        with monkeypatch.context() as patch:
            patch.setattr(rig.app.keeper, "bank", None)
            patch.setattr(rig.app.keeper, "settled", asyncio.Event())
            loading = await text_of(rig, "/")
        assert "Can't tell yet" in loading and "bank is loading" in loading and "Bank missing" not in loading

        rig.write(rig.config | {"retentoin": "1d"})
        await rig.call("POST", "/api/v1/reload")
        assert "The proxy needs attention" in await text_of(rig, "/")


async def test_a_round_with_no_evidence_carries_no_verdict(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.idle()
        provider.replay([str(list(fresh_answers(MODEL, 1)[0]))] * 20)
        await rig.next_round(), await rig.next_round()
        newest = re.search(r"<summary>.*?</summary>", await rig.get("/targets/flagship"), re.DOTALL)[0]

    assert "no evidence" in newest and "match" not in newest


async def test_targets_come_in_pages_with_the_urgent_ones_first(tmp_path, provider):
    provider.fault("unauthorized", model=IMPOSTOR)
    targets = [{"name": "a", "model": MODEL}, {"name": "b", "model": "sim-dune-max"}]
    config = hourly(tmp_path, provider.url, targets=[*targets, {"name": "c", "model": IMPOSTOR}])
    async with Rig(tmp_path, config) as rig:
        await rig.next_round("c")
        await rig.idle("a"), await rig.idle("b")

        async def names(query):
            return re.findall(r'href="\./targets/(\w)"', await rig.get(f"/?limit=2{query}"))

        assert (await names(""), await names("&cursor=2"), await names("&cursor=9")) == (
            ["c", "a"],
            ["b"],
            [],
        )
        assert (await rig.get("/api/v1/status"))["conditions"] == {"match": 2, "ticket": 1}
        assert "servedby probe c" in await text_of(rig, "/targets/c")


async def test_with_no_targets_the_page_shows_faults_and_what_could_be_audited(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, targets=[])) as rig:
        await rig.chat()
        rig.write(rig.config | {"retentoin": "1d"})
        await rig.call("POST", "/api/v1/reload")
        await rig.app.statuses.loaded.wait()
        text = await text_of(rig, "/")

    for expected in ("The proxy needs attention", "There are no targets", f"model: {MODEL}", "Reload failed"):
        assert expected in text


async def test_a_target_has_a_page_with_no_bank_and_no_answer(tmp_path, provider):
    provider.fault("html")
    async with Rig(
        tmp_path, hourly(tmp_path, provider.url, bank={"source": f"{provider.url}/nothing/"})
    ) as rig:
        assert "no usable answer yet" in await text_of(rig, "/targets/flagship")

        provider.reset()
        await rig.next_round()
        text = await text_of(rig, "/targets/flagship")
        assert "no bank to read it by" in text and "Bank missing" in text
        assert (await rig.command("evidence", "flagship", "-o", tmp_path / "e.zip")).returncode == 0
        assert "with 0 banks" in (await rig.command("evidence", "verify", tmp_path / "e.zip")).stdout


async def test_the_verdict_outlasts_the_database_and_bad_addresses_are_explained(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.idle()
        for path, status, cause in [
            ("/targets/flagshp", 404, "did you mean"),
            ("/targets/flagship?since=<soon>", 400, "&lt;soon&gt;"),
            ("/targets/flagship?since=1y", 200, "Over time"),
            ("/nothing", 404, "There is no such page"),
            ("/targets/flagship?older=events&cursor=-1", 400, "cursor"),
        ]:
            got, body = await rig.call("GET", path)
            assert (got, cause in body) == (status, True)

        async def fail(*_):
            raise StoreError("the database failed: gone")

        rig.app.database.read = rig.app.database.write = fail
        text = await text_of(rig, "/targets/flagship")
        assert f"served by {MODEL}" in text and "No history" in text

        rig.clock.passed += DAY
        assert "Out of date" in await text_of(rig, "/")
        assert "was match" in await text_of(rig, "/targets/flagship")
