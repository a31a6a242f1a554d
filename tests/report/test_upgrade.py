"""The report and the evidence of a database that a released version wrote."""

import contextlib
import sqlite3

import pytest

from servedby.evidence.verify import verify
from tests.evidence.test_export import download, report_of
from tests.report.test_report import recover, report
from tests.support.postgres import Postgres
from tests.support.rig import HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL
from tests.support.small_bank import fresh_answers
from tests.test_stored_database import move_to_postgres, paused_at, restore, upgraded


async def test_a_past_incident_appears_and_later_entries_recompute_at_once(tmp_path, provider, monkeypatch):
    _, stored = restore("0.1.0", tmp_path, provider.url)
    times = {each["event"]["kind"]: each["event"]["at"] for each in stored["events"]}
    provider.swap(IMPOSTOR)

    async with paused_at(stored, Rig(tmp_path, hourly(tmp_path, provider.url)), monkeypatch) as rig:
        found, old = await report(rig), await download(rig, "incident=1")
        await rig.settle()
        await rig.next_round()
        mixed, new = await download(rig), await download(rig, "since=10m")

    (incident,) = found["incidents"]
    assert (incident["served"], incident["ending"], incident["ended_at"]) == (
        [IMPOSTOR],
        "accepted",
        times["accepted"],
    )
    assert 0 < times["attribution_changed"] - incident["first_bad_at"] < 1
    assert incident["first_bad_at"] - incident["last_good_at"] == pytest.approx(HOUR, rel=0.15)
    assert found["seconds"] == pytest.approx(
        {"verified": 5.3 * HOUR, "doubted": 2.1 * HOUR, "wrong": 0, "unwatched": 0}, abs=300
    )

    old_result, mixed_result, new_result = (
        verify(each.save(tmp_path / "evidence.zip")) for each in (old, mixed, new)
    )
    assert old_result.summary.subject.host == "" and "an unrecorded host" in report_of(old)
    assert mixed_result.replay.skipped == 11 and mixed_result.replay.entries > 0
    assert new_result.replay.skipped == 0


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_a_standing_page_is_an_incident_that_goes_on_and_ends(backend, tmp_path, provider, monkeypatch):
    database, stored = restore("0.1.0-paging", tmp_path, provider.url)
    config = hourly(tmp_path, provider.url, **stored["configuration"])

    # The other targets draw on the provider's random numbers too, in an order that depends on the load.
    # Now and then an honest answer is unlike its model and counts as bad, so this target gets fixed ones.
    provider.replay((str(list(numbers)) for numbers in fresh_answers(MODEL, 60)), model=MODEL)

    with Postgres() if backend == "postgresql" else contextlib.nullcontext() as server:
        if server:
            config["database"] = server.url
            move_to_postgres(database, server.url)

        async with paused_at(stored, Rig(tmp_path, config), monkeypatch) as rig:
            (before,) = (await report(rig))["incidents"]
            await rig.settle()
            await recover(rig)
            (after,) = (await report(rig))["incidents"]

    assert (before["expected"], before["served"], before["ended_at"]) == (MODEL, [IMPOSTOR], None)
    assert before["last_good_at"] < before["first_bad_at"] == after["first_bad_at"] < before["last_bad_at"]
    assert (after["last_bad_at"], after["ending"]) == (before["last_bad_at"], "recovered")


async def test_an_old_mix_counts_to_its_end_and_drift_that_named_no_model_has_no_lower_figure(
    tmp_path, provider, monkeypatch
):
    database, stored = restore("0.2.0", tmp_path, provider.url)
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("""
            UPDATE spells SET document = json_set(document, '$.foreign_share', 0.4)
            WHERE target = 'flagship' AND incident = 1
        """)
        connection.execute("""
            UPDATE spells SET document = json_set(document, '$.basis', 'drift', '$.served', NULL)
            WHERE target = 'accepted'
        """)
        # Seven requests after the mix's first good answer, and five between the bad answers of the drift.
        connection.execute("""
            INSERT INTO traffic_slices
            SELECT upstream, model, possible_until + 60, possible_until + 61, 7, 70, 70, 0
            FROM spells WHERE target = 'flagship' AND incident = 1
            UNION SELECT upstream, model, certain_from, certain_until, 5, 50, 50, 0
            FROM spells WHERE target = 'accepted'
        """)

    config = hourly(tmp_path, provider.url, **stored["configuration"])
    async with paused_at(stored, Rig(tmp_path, config), monkeypatch) as rig:
        mix, drift = [(await report(rig, name=name))["incidents"][0] for name in ("flagship", "accepted")]

    assert mix["requests"]["most"] == stored["targets"]["flagship"]["incidents"][0]["requests"]["most"] + 7
    assert (drift["requests"]["least"], drift["requests"]["most"]) == (0, 5)


@pytest.mark.parametrize(("release", "backend"), [("0.1.0-paging", "sqlite"), ("0.2.0", "postgresql")])
async def test_the_statement_has_the_probes_from_before_the_upgrade(
    release, backend, tmp_path, provider, monkeypatch
):
    database, stored = restore(release, tmp_path, provider.url)
    rig = Rig(tmp_path, hourly(tmp_path, provider.url, **stored["configuration"]))
    async with upgraded(backend, database, stored, rig, monkeypatch):
        totals = (await rig.get("/api/v1/report?since=30d"))["statement"]["totals"]

    counters = [each["target"]["counters"] for each in stored["targets"].values()]
    spent = sum(each["input_tokens"] + each["output_tokens"] for each in counters)
    assert sum(line["probes"]["tokens"] for line in totals) == spent > 0


async def test_old_probes_count_at_the_upstream_that_got_them(tmp_path, provider, monkeypatch):
    database, stored = restore("0.2.0", tmp_path, provider.url)
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("""
            UPDATE journal SET kind = 'restart', document = json_set(
                document, '$.cause', json_object('kind', 'restart', 'earlier_upstream', 'old')
            )
            WHERE kind = 'acceptance'
        """)

    config = hourly(tmp_path, provider.url, **stored["configuration"])
    async with paused_at(stored, Rig(tmp_path, config), monkeypatch) as rig:
        totals = (await rig.get("/api/v1/report?since=30d"))["statement"]["totals"]

    moved = {line["upstream"]: line["probes"]["tokens"] for line in totals if line["model"] == IMPOSTOR}
    counters = stored["targets"]["accepted"]["target"]["counters"]
    assert moved["old"] + moved["main"] == counters["input_tokens"] + counters["output_tokens"] > moved["old"]
