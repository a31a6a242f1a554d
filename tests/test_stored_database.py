"""A database of a released version opens whole, and its audit goes on where it stopped.

Each folder under `fixtures` was written from simulated data, by the version that it is named after. Never
regenerate one.

- `0.1.0` has a swap that was accepted, and a blind rating.
- `0.1.0-paging` has an announced page, announced tickets and a target with a reference.
- `0.2.0` has past and open incidents, an acceptance, traffic, follow-ups, and announced pages and tickets.
"""

import contextlib
import hashlib
import json
import math
import shutil
import sqlite3
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from servedby.evidence.verify import verify
from servedby.store.schema import MIGRATIONS
from tests.evidence.test_export import download, probes_in
from tests.support.postgres import Postgres
from tests.support.rig import HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL
from tests.support.waiting import eventually
from tests.support.webhook import Webhook

FIXTURES = Path(__file__).with_name("fixtures")

LASTING = ("attribution", "attribution_changes", "identity", "accepted", "drift", "baseline_size")
DATES = ("id", "severity", "served", "last_good_at", "first_bad_at", "last_bad_at", "ended_at", "ending")


def holds(found, expected):
    """Later versions may add fields."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    if isinstance(expected, float):  # The last digits of a computed figure differ between Pythons.
        return math.isclose(found, expected, rel_tol=1e-12)
    return found == expected


def only(document, *keys):
    return {key: document[key] for key in keys}


def restore(release, folder, upstream_url):
    """Lay out the data folder, as if the stored targets had always been at the test's own provider."""
    database = folder / "data" / "servedby.db"
    database.parent.mkdir()
    shutil.copy(FIXTURES / release / "servedby.db", database)
    shutil.copy(FIXTURES / "0.1.0" / "unified_reference.jsonl", folder)

    digest = hashlib.sha256(upstream_url.encode()).hexdigest()[:16]
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        path = "$.url_digest" if release.startswith("0.1") else "$.subject.url_digest"
        connection.execute("UPDATE targets SET status = json_set(status, ?, ?)", [path, digest])
    return database, json.loads((FIXTURES / release / "database.json").read_text())


def move_to_postgres(database, url):
    """The same rows, under the released schema."""
    source = sa.create_engine(f"sqlite:///{database}")
    target = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with source.connect() as reading, target.begin() as writing:
        settings = Config(attributes={"connection": writing})
        settings.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(settings, reading.scalar(sa.text("SELECT version_num FROM alembic_version")))

        tables = sa.MetaData()
        tables.reflect(reading, only=lambda name, _: name != "alembic_version")
        for table in tables.sorted_tables:
            if rows := reading.execute(table.select()).mappings().all():
                writing.execute(table.insert(), rows)
        writing.execute(sa.text("SELECT setval('events_id_seq', max(id)) FROM events"))

    source.dispose()
    target.dispose()
    database.unlink()


def paused_at(stored, rig, monkeypatch):
    """The rig, at the stored time, sending no probe until it is told to settle."""
    rig.clock.passed = stored["now"] - rig.clock.now()
    monkeypatch.setattr("servedby.app.App._wait_for_bank", lambda self: self.keeper.settled.wait())
    return rig


@contextlib.asynccontextmanager
async def upgraded(backend, database, stored, rig, monkeypatch):
    """The paused rig on that kind of database, and a receiver for its notices."""
    async with contextlib.AsyncExitStack() as stack:
        webhook = await stack.enter_async_context(Webhook())
        monkeypatch.setenv("NOTIFY_URL", webhook.url)
        if backend == "postgresql":
            rig.write(rig.config | {"database": stack.enter_context(Postgres()).url})
            move_to_postgres(database, rig.config["database"])

        yield await stack.enter_async_context(paused_at(stored, rig, monkeypatch)), webhook


async def test_an_accepted_swap_stays_accepted_with_its_history(tmp_path, provider, monkeypatch):
    _, stored = restore("0.1.0", tmp_path, provider.url)
    monkeypatch.setenv("BLIND_TOKEN", "token")
    rig = Rig(tmp_path, hourly(tmp_path, provider.url, blind={"token_env": "BLIND_TOKEN"}))
    provider.swap(IMPOSTOR)

    async with paused_at(stored, rig, monkeypatch):
        assert holds(await rig.until(lambda target: True), stored["target"])
        assert holds((await rig.get("/api/v1/targets/flagship/events"))["items"], stored["events"])
        assert holds(await rig.get("/api/v1/blind/ratings"), stored["ratings"])

        rounds = (await rig.get("/api/v1/targets/flagship/rounds?limit=200"))["items"]
        assert len(rounds) == stored["target"]["counters"]["rounds"]
        assert all(probe["text"] for each in rounds for probe in each["cause"]["probes"])

        await rig.settle()
        later = await rig.next_round()

    assert later["counters"]["rounds"] > len(rounds)
    assert holds(later["verdict"], {"attribution": IMPOSTOR, "attribution_changes": 1, "accepted": True})
    assert not [alert for alert in later["verdict"]["alarms"] if alert["kind"] != "input_tokens"]


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_a_standing_page_stands_is_not_announced_again_and_resolves(
    backend, tmp_path, provider, monkeypatch
):
    database, stored = restore("0.1.0-paging", tmp_path, provider.url)
    config = hourly(tmp_path, provider.url, notify=[{"url_env": "NOTIFY_URL"}], **stored["configuration"])
    provider.swap(IMPOSTOR, model=MODEL)
    provider.switch("sim-cirrus-flash", hidden_tokens=900)

    async with upgraded(backend, database, stored, Rig(tmp_path, config), monkeypatch) as (rig, webhook):
        for name, before in stored["targets"].items():
            assert holds(await rig.until(lambda target: True, name), before["target"])
            assert holds((await rig.get(f"/api/v1/targets/{name}/events"))["items"], before["events"])
        assert (await rig.chat())[0] == 403

        await rig.settle()
        await rig.next_round()
        await rig.settle()
        for name, before in stored["targets"].items():
            after, verdict = await rig.target(name), before["target"]["verdict"]
            standing = [only(each, "kind", "severity", "since") for each in verdict["alarms"]]

            assert all(any(holds(alert, each) for alert in after["verdict"]["alarms"]) for each in standing)
            assert after["verdict"]["drift"] == verdict["drift"]
            assert after["verdict"]["baseline_size"] >= verdict["baseline_size"] > 0
        assert (await rig.target())["journal_length"] > stored["targets"]["flagship"]["target"][
            "journal_length"
        ]
        assert webhook.titles() == []

        provider.swap(MODEL, model=MODEL)
        while (await rig.next_round())["condition"] == "page":
            pass
        await eventually(lambda: webhook.titles("flagship"))

    assert ["resolved" in title for title in webhook.titles("flagship")] == [True]


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_all_that_0_2_stored_is_there_and_no_notice_is_repeated(
    backend, tmp_path, provider, monkeypatch
):
    database, stored = restore("0.2.0", tmp_path, provider.url)
    config = hourly(tmp_path, provider.url, notify=[{"url_env": "NOTIFY_URL"}], **stored["configuration"])
    provider.swap(IMPOSTOR, model=MODEL)
    provider.swap("sim-cirrus-flash", model=IMPOSTOR)

    async with upgraded(backend, database, stored, Rig(tmp_path, config), monkeypatch) as (rig, webhook):
        for name, before in stored["targets"].items():
            target, expected = await rig.until(lambda target: True, name), before["target"]
            assert target["counters"] == target["counters"] | expected["counters"]
            assert holds(target["verdict"], only(expected["verdict"], *LASTING, "traffic", "alarms"))

            events = await rig.get(f"/api/v1/targets/{name}/events?limit=200")
            assert holds(events["items"], before["events"])
            rounds = await rig.get(f"/api/v1/targets/{name}/rounds?limit=200")
            assert len(rounds["items"]) == expected["counters"]["rounds"]

            (reported,) = (await rig.get(f"/api/v1/report?target={name}"))["targets"]
            assert holds(reported["incidents"], [only(each, *DATES) for each in before["incidents"]])
            for found, was in zip(reported["incidents"], before["incidents"], strict=True):
                assert found["requests"]["least"] <= was["requests"]["least"]
                assert found["input_tokens"]["most"] == was["input_tokens"]["most"]
            verify((await download(rig, "since=30d", name)).save(tmp_path / "evidence.zip"))
        assert (await rig.chat())[0] == 403

        for _ in range(2):
            await rig.settle()
            rig.clock.passed += 14 * HOUR
        await rig.settle()
        for name, before in stored["targets"].items():
            after, expected = await rig.target(name), before["target"]
            standing = [only(each, "kind", "severity", "since") for each in expected["verdict"]["alarms"]]

            assert after["counters"]["rounds"] > expected["counters"]["rounds"]
            assert holds(after["verdict"], only(expected["verdict"], "attribution", "identity", "accepted"))
            assert after["verdict"]["baseline_size"] >= expected["verdict"]["baseline_size"] > 0
            assert all(any(holds(alert, each) for alert in after["verdict"]["alarms"]) for each in standing)
        assert (await rig.chat())[0] == 403

    assert webhook.titles() == []


async def test_numbers_that_0_2_kept_from_a_failed_follow_up_are_gone(tmp_path, provider, monkeypatch):
    database, stored = restore("0.2.0", tmp_path, provider.url)
    address = b"203, 113, 77"
    assert address in database.read_bytes()

    rig = Rig(tmp_path, hourly(tmp_path, provider.url, **stored["configuration"]))
    async with paused_at(stored, rig, monkeypatch):
        await rig.until(lambda target: True, "routed")
        members = await download(rig, "since=30d", "routed")

    answers = {each["outcome"]: each["answer"] for each in probes_in(members) if each["kind"] == "follow_up"}
    assert answers["short_list"] == "" and answers["accepted"]
    assert not any(address in each for each in members.values())
    assert not any(address in each.read_bytes() for each in database.parent.glob("servedby.db*"))


async def test_traffic_that_0_2_verified_must_earn_that_again(tmp_path, provider, monkeypatch):
    database, stored = restore("0.2.0", tmp_path, provider.url)
    edit(
        database,
        "UPDATE targets SET status = json_set(status, '$.verdict.traffic', 'verified')",
    )

    rig = Rig(tmp_path, hourly(tmp_path, provider.url, **stored["configuration"]))
    async with paused_at(stored, rig, monkeypatch):
        assert (await rig.until(lambda target: True))["verdict"]["traffic"] == "consistent"


@pytest.mark.parametrize("wider", [{}, {"requests": 12, "requests without tools": 12}])
async def test_a_ticket_of_0_2_about_requests_of_one_size_stands_until_its_cause_ends(
    wider, tmp_path, provider, monkeypatch
):
    database, stored = restore("0.2.0", tmp_path, provider.url)
    share = {"score": 10, "odd_at": stored["now"], "subject": "other-model", "raised": True}
    groups = wider | {"requests without tools (under 2 KB)": 12}
    shares = json.dumps({group: share | {"odd": odd, "seen": odd} for group, odd in groups.items()})
    edit(
        database,
        f"UPDATE targets SET memory = json_set(memory, '$.memories.reported_model.shares', json('{shares}'))",
    )

    async def is_standing_after(requests):
        for _ in range(requests):
            assert (await rig.chat(model=model))[0] == 200
            await rig.settle()
        return "reported_model" in [each["kind"] for each in (await rig.target(name))["verdict"]["alarms"]]

    name, model = "routed", "sim-cirrus-flash"
    rig = Rig(tmp_path, hourly(tmp_path, provider.url, **stored["configuration"]))
    async with paused_at(stored, rig, monkeypatch):
        assert await is_standing_after(1)
        assert not await is_standing_after(21)


def edit(database, statement):
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        assert connection.execute(statement).rowcount


async def test_rounds_with_a_body_that_is_now_refused_can_still_be_exported(tmp_path, provider, monkeypatch):
    database, stored = restore("0.1.0", tmp_path, provider.url)
    change = "json_set(document, '$.cause.settings.body.topK', 40)"
    edit(database, f"UPDATE journal SET document = {change} WHERE kind = 'round'")

    async with paused_at(stored, Rig(tmp_path, hourly(tmp_path, provider.url)), monkeypatch) as rig:
        await rig.until(lambda target: True)
        members = await download(rig, "since=30d")

    assert {probe["request"]["topK"] for probe in probes_in(members)} == {40}
    verify(members.save(tmp_path / "evidence.zip"))


@pytest.mark.parametrize(
    ("failed", "told", "problem"),
    [(1, "round", None), (2, "4 rounds", "probes_failing"), (9, "9 rounds", "probes_failing")],
)
async def test_failing_probes_keep_their_ticket_and_are_not_multiplied(
    failed, told, problem, tmp_path, provider, monkeypatch
):
    database, stored = restore("0.1.0", tmp_path, provider.url)
    edit(database, f"UPDATE targets SET status = json_set(status, '$.failed_rounds', {failed})")

    async with paused_at(stored, Rig(tmp_path, hourly(tmp_path, provider.url)), monkeypatch) as rig:
        target = await rig.until(lambda target: True)

    assert target["problem"] == problem
    assert target["alerts"][-1]["summary"].startswith(f"The latest {told} failed")
