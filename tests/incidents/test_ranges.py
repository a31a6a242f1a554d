"""An incident's ranges through the real proxy, each held against the simulated provider's own log."""

import asyncio
import contextlib
import itertools
import sqlite3

import pytest

from servedby.incidents import spell
from servedby.store import journal, retention
from tests.audit.apps import app_request, prose, send
from tests.evidence.test_export import download, probes_in
from tests.incidents.provider_log import PRICE, LoggingProvider
from tests.report.test_report import recover, report
from tests.support.rig import DAY, HOUR, MovableClock, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, Served, settings
from tests.support.waiting import eventually

_seeds = itertools.count()


@pytest.fixture
async def provider():
    async with LoggingProvider() as running:
        running.switch(reply=prose(60, 0))
        yield running


def priced(folder, provider, clock=None, **target):
    return Rig(folder, hourly(folder, provider.url, target={"price": PRICE, **target}), clock)


async def apps(rig, count, *, tools=False, **fields):
    """A minute after whatever came before, and a minute before whatever comes next."""
    rig.clock.passed += 60
    await rig.app.recorder.count()
    for _ in range(count):
        path, body = app_request("chat", prose(100, next(_seeds)), tools=tools)
        await send(rig, path, body | fields)
    await rig.settle()
    await rig.app.recorder.count()
    rig.clock.passed += 60


async def only_incident(rig, name="flagship"):
    (incident,) = (await report(rig, name=name))["incidents"]
    return incident


def assert_holds(incident, provider):
    for name, truth in provider.wrongly_served().items():
        assert incident[name]["least"] * (1 - 1e-9) <= truth <= incident[name]["most"] * (1 + 1e-9), name


def least_of(incident, requests):
    """The lower figure, if this many requests came between the first bad answer and the last."""
    return int(spell.Tested(**incident["spells"][0]["tested"]).least_share(requests) * requests)


async def swap_for_two_rounds(rig, provider, **fields):
    provider.swap(IMPOSTOR)
    await apps(rig, 2, **fields)
    await rig.next_round()
    await apps(rig, 6, **fields)
    await rig.next_round()


async def test_joining_slices_changes_no_range_and_an_accepted_swap_has_not_ended(tmp_path, provider):
    async with priced(tmp_path, provider) as rig:
        await rig.idle()
        await apps(rig, 3)
        await rig.next_round()
        await apps(rig, 1)
        provider.swap(IMPOSTOR)
        await apps(rig, 2)
        rig.clock.passed += 900
        await rig.app.recorder.save_latest()
        await rig.app.recorder.join()  # Before anything is known of the swap.

        await rig.next_round()
        await apps(rig, 6)
        await rig.next_round()
        await rig.app.recorder.save_latest()
        await rig.app.recorder.join()
        incident = await only_incident(rig)

        await rig.call("POST", "/api/v1/targets/flagship/accept", json={"reason": "agreed"})
        accepted, page, overview = await only_incident(rig), await rig.get("/report"), await rig.get("/")

    assert_holds(incident, provider)
    assert (incident["requests"], incident["caveats"]) == ({"least": least_of(incident, 6), "most": 9}, [])
    assert accepted["requests"]["is_open"] and accepted["caveats"] == ["unfinished"]
    assert "Incident 1, accepted" in page and "It was not seen to end" in page
    assert "was still answering" in overview and "ended at" not in overview


async def test_traffic_after_a_change_of_price_counts_at_the_new_price(tmp_path, provider):
    async with priced(tmp_path, provider) as rig:
        await rig.idle()
        await swap_for_two_rounds(rig, provider)
        before = provider.wrongly_served()["cost"]

        doubled = {kind: 2 * price for kind, price in PRICE.items()}
        rig.write(hourly(tmp_path, provider.url, target={"price": doubled}))
        await rig.app.reload()
        await apps(rig, 3)
        incident = await only_incident(rig)

    after = provider.wrongly_served()["cost"] - before
    assert incident["cost"]["most"] == pytest.approx(before + 2 * after)


async def test_streams_without_usage_are_estimated_and_said_to_be(tmp_path, provider):
    async with priced(tmp_path, provider) as rig:
        await rig.next_round()
        await swap_for_two_rounds(rig, provider, stream=True)
        incident, text = await only_incident(rig), await rig.get("/report")

    assert_holds(incident, provider)
    assert incident["cost"]["least"] > 0 and incident["cost"]["is_open"]
    assert incident["caveats"] == ["estimated"] and "by an estimate. The true figures may be higher." in text


async def test_with_no_good_follow_up_before_it_all_earlier_traffic_is_in_question(tmp_path, provider):
    provider.switch(applies_to="with_tools", pool={IMPOSTOR: 1})
    async with priced(tmp_path, provider) as rig:
        await rig.idle()
        for _ in range(2):
            await apps(rig, 10, tools=True)
            await rig.next_round()

        rig.write(hourly(tmp_path, provider.url, target={"price": PRICE, "follow_up": {"key": "app"}}))
        await rig.app.reload()
        for _ in range(12):
            await apps(rig, 2, tools=True)
            if (await rig.target())["open_spell"]:
                break
        found, members = await report(rig), await download(rig, "incident=1")

    (incident,) = found["incidents"]
    assert_holds(incident, provider)
    assert incident["requests"]["is_open"] and incident["last_good_at"] is None
    assert found["seconds"]["verified"] == 0 and found["seconds"]["doubted"] > 1.5 * HOUR
    assert {probe["kind"] for probe in probes_in(members)} == {"round", "follow_up"}


async def test_the_lower_figure_of_a_mix_follows_its_share(tmp_path, provider):
    async with priced(tmp_path, provider) as rig:
        await rig.next_round()
        provider.switch(pool={MODEL: 1, IMPOSTOR: 1})
        for _ in range(7):
            await apps(rig, 6)
            await probe(rig)
        incident = await only_incident(rig)

    assert_holds(incident, provider)
    assert incident["requests"]["least"] > provider.wrongly_served()["requests"] / 10


async def test_a_swap_for_another_targets_key_claims_none_of_the_apps_traffic(
    tmp_path, provider, monkeypatch
):
    monkeypatch.setenv("OTHER_KEY", "sk-other-key")
    config = hourly(tmp_path, provider.url, target={"price": PRICE})
    config["targets"].append(config["targets"][0] | {"name": "other", "api_key_env": "OTHER_KEY"})
    async with Rig(tmp_path, config) as rig:
        await rig.settle()
        provider.swap(IMPOSTOR)
        for _ in range(2):
            await rig.next_round("other")
            await apps(rig, 6)
        incident = await only_incident(rig, "other")

    assert incident["requests"] == {"least": 0, "most": 12}


async def test_a_locked_database_does_not_move_an_answers_date(tmp_path, provider, monkeypatch):
    monkeypatch.setattr("servedby.store.sqlite.LOCK_WAIT_SECONDS", 0.1)  # So that the write fails at first.
    async with priced(tmp_path, provider) as rig:
        await rig.next_round()
        await swap_for_two_rounds(rig, provider)
        provider.swap(MODEL)
        provider.switch(pause=0.002)
        sent = provider.probes
        await rig.call("POST", "/api/v1/targets/flagship/probe")
        await eventually(lambda: provider.probes > sent)

        with contextlib.closing(sqlite3.connect(tmp_path / "data/servedby.db", isolation_level=None)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            await eventually(lambda: not provider.in_flight)
            await asyncio.sleep(0.2)
            provider.switch(pause=0)
            for _ in range(2):
                rig.clock.passed += 2
                await rig.app.recorder.count()
            for _ in range(10):
                await rig.chat()
            await rig.app.recorder.count()
            await eventually(lambda: rig.app.database.error)
        await eventually(lambda: not rig.app.database.error)
        await recover(rig)
        incident = await only_incident(rig)

    assert_holds(incident, provider)
    assert (incident["requests"]["least"], incident["requests"]["most"]) == (least_of(incident, 6), 8)


async def test_a_killed_proxy_loses_a_second_of_counts_at_most_and_the_range_says_so(tmp_path, provider):
    async with Served(tmp_path, settings(tmp_path, provider.url, target={"price": PRICE})) as proxy:
        await proxy.until_verdict(identity="match")
        provider.swap(IMPOSTOR)
        await proxy.until(lambda target: target["open_spell"])
        for _ in range(20):
            await proxy.chat()

        def saved():
            with contextlib.closing(sqlite3.connect(tmp_path / "data/servedby.db")) as connection:
                return connection.execute("SELECT sum(requests) FROM traffic_slices").fetchone() == (20,)

        await eventually(saved)
        await proxy.kill()
        await proxy.start()
        incident = await eventually(lambda: crashed(proxy))

    assert_holds(incident, provider)
    assert incident["requests"]["is_open"]


async def crashed(proxy):
    incident = await only_incident(proxy)
    return "crash" in incident["caveats"] and incident


@pytest.mark.parametrize("is_swapped_by_then", [False, True])
async def test_a_clock_that_was_ahead_for_a_moment_leaves_no_date_in_the_future(
    tmp_path, provider, is_swapped_by_then
):
    async with priced(tmp_path, provider, interval="6h") as rig:
        await rig.idle()
        provider.swap(IMPOSTOR if is_swapped_by_then else MODEL)
        rig.clock.jumped = 2 * HOUR
        await probe(rig)
        await rig.chat()
        await rig.app.recorder.count()
        rig.clock.passed += 8
        rig.clock.jumped = 0

        provider.swap(IMPOSTOR)
        for _ in range(2):
            await apps(rig, 3)
            await probe(rig)
        incident, members = await only_incident(rig), await download(rig, "incident=1")
        assert (
            incident["last_good_at"] < incident["first_bad_at"] <= incident["last_bad_at"] <= rig.clock.now()
        )

    assert_holds(incident, provider)
    assert len(probes_in(members)) >= provider.probes - 3


async def probe(rig):
    await rig.call("POST", "/api/v1/targets/flagship/probe")
    await rig.settle()


@pytest.mark.parametrize("while_running", [True, False])
async def test_the_incident_of_a_renamed_target_ends_and_collects_no_more(tmp_path, provider, while_running):
    clock, renamed = MovableClock(), hourly(tmp_path, provider.url, target={"name": "renamed"})

    async def serve_honestly(rig):
        provider.swap(MODEL)
        await rig.app.recorder.save_latest()
        await apps(rig, 10)
        return await only_incident(rig)

    async with priced(tmp_path, provider, clock) as rig:
        await rig.next_round()
        await swap_for_two_rounds(rig, provider)
        if while_running:
            rig.write(renamed)
            await rig.app.reload()
            incident = await serve_honestly(rig)
    if not while_running:
        async with Rig(tmp_path, renamed, clock) as rig:
            incident = await serve_honestly(rig)

    assert_holds(incident, provider)
    assert incident["ending"] == "removed"
    assert incident["requests"] == {"least": least_of(incident, 6), "most": 8, "is_open": True}


async def test_after_a_move_the_wrong_time_stands_under_the_old_upstream(tmp_path, provider):
    async with LoggingProvider() as honest, priced(tmp_path, provider) as rig:
        await rig.next_round()
        await swap_for_two_rounds(rig, provider)
        rig.write(rig.config | {"upstreams": {"direct": {"url": honest.url, "api_key_env": "PROBE_KEY"}}})
        await rig.app.reload()
        await rig.settle()
        await apps(rig, 3)
        found, page = await report(rig), await rig.get("/report")

    (old,) = found["earlier"]
    assert (found["upstream"], found["seconds"]["wrong"], found["shares"]["verified"] > 0.9) == (
        "direct",
        0,
        True,
    )
    assert (old["upstream"], old["incidents"]) == ("main", 1) and old["seconds"]["wrong"] > 0.8 * HOUR
    assert "at main, until" in page
    assert_holds(found["incidents"][0], provider)


async def test_retention_leaves_an_incidents_archive_whole(tmp_path, provider, monkeypatch):
    for module in (journal, retention):
        monkeypatch.setattr(module, "SEGMENT_LENGTH", 2)

    async with priced(tmp_path, provider) as rig:
        await rig.next_round()
        provider.swap(IMPOSTOR)
        for _ in range(8):
            await rig.next_round()
        provider.swap(MODEL)
        await recover(rig)
        for _ in range(6):
            await rig.next_round()

        before, everything = await download(rig, "incident=1"), await download(rig)
        await retention.prune(rig.app.database, rig.clock.now() + 400 * DAY, DAY, started_at=0)
        assert probes_in(await download(rig, "incident=1")) == probes_in(before)
        assert len(probes_in(await download(rig))) < len(probes_in(everything))
