import html
import itertools
import json
import re

import aiohttp
import pytest

from servedby.errors import UserError
from servedby.evidence.verify import verify
from servedby.simulator.provider import Provider
from servedby.store import journal, retention
from tests.audit.apps import SECRET, app_request, following, prose, serve_apps, traffic
from tests.evidence.conftest import Members
from tests.report.test_report import chat, recover
from tests.support.rig import DAY, HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL

EVIDENCE = "/api/v1/targets/flagship/evidence"


async def download(rig, query="", name="flagship"):
    async with aiohttp.request(
        "GET", f"{rig.admin}/api/v1/targets/{name}/evidence?{query}", headers=rig.operator
    ) as reply:
        assert reply.status == 200, await reply.text()
        return Members.of(await reply.read())


def probes_in(members):
    return [
        probe for name in sorted(members) if name.startswith("probes/") for probe in json.loads(members[name])
    ]


def report_of(members):
    return html.unescape(members["report.html"].decode().partition("<body>")[2])


async def test_the_command_writes_a_private_archive_and_explains_what_it_cannot(tmp_path, provider):
    (tmp_path / "token").write_text("s3cret")
    token = {"SERVEDBY_ADMIN_TOKEN": "s3cret"}
    admin = {"listen": "127.0.0.1:0", "token_file": "token"}
    config = hourly(tmp_path, provider.url, target={"name": "verify"}, admin=admin)

    async with Rig(tmp_path, config) as rig:
        await rig.idle("verify")
        assert (await rig.call("GET", "/api/v1/targets/verify/evidence"))[0] == 401

        written = await rig.command("evidence", "verify", "--output", f"{tmp_path}/new/", env=token)
        (path,) = tmp_path.glob("new/evidence-verify-*.zip")
        assert path.name in written.stdout and path.stat().st_mode & 0o777 == 0o600
        assert verify(path).summary.subject.target == "verify"

        rig.clock.passed += 600
        empty = await rig.command("evidence", "verify", "--since", "5m", env=token)
        assert (empty.returncode, "no round in the last 5m" in empty.stderr) == (1, True)
        assert "give the archive" in (await rig.command("evidence", "verify")).stderr
        assert rig.app.database.error is None


async def test_a_pruned_journal_still_verifies_and_names_its_gap(tmp_path, provider, monkeypatch):
    for module in (journal, retention):
        monkeypatch.setattr(module, "SEGMENT_LENGTH", 2)

    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        for _ in range(11):
            length = (await rig.next_round())["journal_length"]
        await retention.prune(rig.app.database, rig.clock.now(), DAY / 24, started_at=0)
        await rig.command("evidence", "flagship", "--since", "5200w", "-o", tmp_path / "pruned.zip")

    replay = verify(tmp_path / "pruned.zip").replay
    assert replay.trusted_states and replay.entries < length == replay.last.position + 1


async def test_an_incidents_report_opens_with_the_claim(tmp_path, provider, check):
    async with Rig(
        tmp_path, hourly(tmp_path, provider.url, target={"price": {"input": 1e6, "output": 0}})
    ) as rig:
        await rig.next_round()
        assert (await rig.call("GET", f"{EVIDENCE}?incident=1"))[1] == {
            "error": "flagship has had no incident"
        }

        provider.swap(IMPOSTOR)
        await rig.next_round()
        usage = await chat(rig, 3)
        await rig.next_round()
        provider.swap(MODEL)
        await recover(rig)
        await rig.next_round()

        await rig.command("evidence", "flagship", "--incident", "latest", "-o", tmp_path / "claim.zip")
        assert "a number up to 1" in (await rig.call("GET", f"{EVIDENCE}?incident=2"))[1]["error"]
        assert "before it begins" in (await rig.call("GET", f"{EVIDENCE}?since=1h&until=2h"))[1]["error"]

    members = Members.of((tmp_path / "claim.zip").read_bytes())
    result = check(members)
    (incident,) = result.summary.incidents
    assert (result.summary.since, result.replay.last.at) == (incident.last_good_at, incident.ended_at)

    entries = json.loads(members["journal/0000000000.json"])["entries"]
    first_bad = next(entry for entry in entries if entry["at"] == incident.first_bad_at)
    assert "answers to probes from inside an incident" in report_of(members)
    claim = report_of(members).partition("Each probe asks")[0]
    for fact in (
        provider.origin.removeprefix("http://"),
        f"came from {IMPOSTOR}, not from {MODEL}",
        "(the last good answer)",
        "3 requests",
        f"{3 * usage['prompt_tokens']}.00, at the configured price",
        f">{first_bad['cause']['probes'][0]['request_id']}<",
    ):
        assert fact in claim


async def test_an_archive_holds_one_endpoints_answers_even_after_its_target_is_removed(
    tmp_path, provider, check
):
    async with Provider() as successor, Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.next_round()
        await chat(rig, 2)
        rig.write(hourly(tmp_path, successor.url))
        await rig.app.reload()
        await rig.settle()
        new = await download(rig)

        rig.write(rig.config | {"targets": []})
        await rig.app.reload()
        old = await download(rig, "until=" + re.search(r"--until (\S+Z)", report_of(new))[1])
        assert probes_in(await download(rig)) == probes_in(new)
        hosts = [each.origin.removeprefix("http://") for each in (provider, successor)]

    for members, host in zip((old, new), hosts, strict=True):
        result = check(members)
        assert {probe["endpoint"] for probe in probes_in(members)} == {result.summary.subject.host} == {host}
        assert result.replay.trusted_states == []
    assert check(old).summary.traffic.requests == 2
    assert not any(hosts[0].encode() in data for data in new.values())

    with pytest.raises(UserError, match="changes the endpoint"):
        check(Members(old | new).reseal())


async def test_a_stale_targets_report_is_not_green_and_an_empty_period_is_explained(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.idle()
        assert "state good" in report_of(await download(rig))

        provider.fault("refusal")
        rig.clock.passed += 4 * HOUR
        await rig.idle()
        report = report_of(await download(rig))
        status, page = await rig.call(
            "GET", f"{EVIDENCE}?until=1d", headers={"Accept": "text/html", **rig.operator}
        )

    assert "Out of date" in report and "was match" in report and "no evidence" in report
    assert not re.search(r'class="[^"]*\bgood\b', report)
    assert status == 400 and "<h1>There is no evidence to download" in page and "has no round from" in page


async def test_a_page_from_follow_ups_is_an_incident_whose_evidence_replays(tmp_path, provider, check):
    requests = (app_request("chat", prose(300, seed), tools=True) for seed in itertools.count())
    async with following(tmp_path, provider, context_check={"tokens": 2000}) as rig:
        await serve_apps(rig, requests, traffic("verified"))
        swapped_at = rig.clock.now()
        provider.switch(applies_to="with_tools", pool={"sim-dune-max": 1})
        await serve_apps(
            rig, requests, lambda it: any(each["severity"] == "page" for each in it["verdict"]["alarms"])
        )
        members = await download(rig)

    result = check(members)
    (incident,) = result.summary.incidents
    assert incident.last_good_at < swapped_at < incident.first_bad_at < incident.last_bad_at
    assert (incident.served, result.replay.last.verdict.traffic) == (["sim-dune-max"], "diverges")
    assert {probe["kind"] for probe in probes_in(members)} == {"round", "follow_up", "context_check"}
    assert "apps' requests were answered by sim-dune-max" in report_of(members) and "diverges" in report_of(
        members
    )
    assert not any(SECRET.encode() in data for data in members.values())
    assert ">req_" in report_of(members).partition("Each probe asks")[0]

    def widen_a_window(segment):
        window = next(
            each["cause"]["window"] for each in segment["entries"] if each["cause"]["kind"] == "traffic"
        )
        window["sampled"] *= 1001

    members.edit("journal/0000000000.json", widen_a_window)
    with pytest.raises(UserError, match="more than 1,000 samples"):
        check(members.reseal())
