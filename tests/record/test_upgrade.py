"""The record and the evidence of a database that version 0.1.0 wrote."""

import contextlib

import pytest

from servedby.evidence.verify import verify
from tests.evidence.test_export import download, report_of
from tests.record.test_report import recover, report
from tests.support.postgres import Postgres
from tests.support.rig import HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL
from tests.test_stored_database import move_to_postgres, paused_at, restore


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
    assert (old_result.summary.subject.host, old_result.summary.probes_without_endpoint) == ("", 27)
    assert "did not record to which host" in report_of(mixed)
    assert mixed_result.replay.skipped == 11 and mixed_result.replay.entries > 0
    assert new_result.replay.skipped == 0 and new_result.summary.probes_without_endpoint == 0


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_a_standing_page_is_an_incident_that_goes_on_and_ends(backend, tmp_path, provider, monkeypatch):
    database, stored = restore("0.1.0-paging", tmp_path, provider.url)
    config = hourly(tmp_path, provider.url, **stored["configuration"])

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
