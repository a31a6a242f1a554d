"""What the one runner gives every job, and how the audit says why a round has not come."""

import asyncio

import pytest
from aiohttp import web

from servedby.audit.jobs.base import Job, Plan
from servedby.audit.jobs.table import JOBS
from servedby.audit.journal import latest_rounds
from servedby.audit.status_writer import StatusWriter
from servedby.bank.bank import BankIndex
from servedby.errors import UserError
from servedby.evidence.verify import verify
from servedby.probes.kinds.token_count import TokenCountProbe
from servedby.probes.result import HIDDEN_REASONING_TOKENS
from tests.support.rig import DAY, HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL
from tests.support.waiting import eventually


class GreetingJob(Job):
    name = "greeting"

    @staticmethod
    def plan(target):
        return Plan(DAY, note="greetings")

    def probes(self):
        return [TokenCountProbe("Good morning.")]


@pytest.fixture
def greeting():
    JOBS.append(GreetingJob)
    yield
    JOBS.remove(GreetingJob)


async def events(rig, kind):
    found = (await rig.get("/api/v1/targets/flagship/events?limit=100"))["items"]
    return [each["event"]["summary"] for each in found[::-1] if each["event"]["kind"].startswith(kind)]


async def test_a_row_in_the_table_is_scheduled_charged_and_journaled(tmp_path, provider, greeting):
    def sent():
        return sum("Good morning." in str(each.body) for each in provider.received)

    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        for seconds, count in [(0, 1), (HOUR, 1), (DAY, 2)]:
            rig.clock.passed += seconds
            await rig.settle()
            assert sent() == count

        assert rig.app.statuses.view("flagship").spent.long_probes == 1
        await rig.command("evidence", "flagship", "-o", tmp_path / "evidence.zip")
    assert verify(tmp_path / "evidence.zip").replay.last.verdict.identity == "match"


async def test_the_failure_of_any_job_is_shown(tmp_path, provider, greeting, monkeypatch):
    def unreadable(self):
        raise UserError("cannot read greetings.txt")

    monkeypatch.setattr(GreetingJob, "probes", unreadable)
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.settle()
        page = await rig.get("/targets/flagship")

    assert "The latest greeting was not sent: cannot read greetings.txt" in page


async def test_a_pause_holds_for_the_key_that_got_it_and_says_so(tmp_path, provider, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "sk-other-key")
    targets = [
        {"name": "flagship", "model": MODEL},
        {"name": "limited", "model": IMPOSTOR},
        {"name": "apart", "model": MODEL, "api_key_env": "OTHER_KEY"},
    ]
    async with Rig(tmp_path, hourly(tmp_path, provider.url, targets=targets)) as rig:
        await rig.settle()
        provider.switch(IMPOSTOR, fault="rate_limited", retry_after=4 * HOUR)
        await rig.call("POST", "/api/v1/targets/limited/probe")
        await rig.settle()
        rig.clock.passed += 3.5 * HOUR
        await rig.settle()
        paused, apart = await rig.target(), await rig.target("apart")

        assert (apart["problem"], paused["problem"]) == (None, "no_recent_round")
        assert "told limited to wait" in paused["problem_summary"]
        assert paused["next_round_at"] - rig.clock.now() == pytest.approx(HOUR / 2, abs=60)


async def test_a_probe_that_hangs_is_named_as_the_cause(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.settle()
        provider.fault("silence")
        rig.clock.passed += 4 * HOUR
        await eventually(lambda: provider.in_flight)
        view = rig.app.statuses.view("flagship")

    assert "has not finished answering" in view.gap.summary
    assert view.wait.until - view.now == pytest.approx(view.target.timeout, abs=30)


async def test_failing_traffic_asks_for_a_probe_and_failing_probes_are_in_the_history(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.settle()
        provider.switch(fault="overloaded", fault_hits_traffic=True)
        for _ in range(10):
            await rig.chat()
        await rig.until(lambda target: target["last_failure"])

        for _ in range(4):
            await rig.next_round()
        provider.reset()
        await rig.next_round()
        failing, recovered = await events(rig, "probes_")

    assert failing.startswith("4 rounds in a row failed (server_error: HTTP 529")
    assert recovered == "Probes are answered again, after 5 failed rounds."


async def test_an_answer_keeps_its_time_while_the_database_is_busy(tmp_path, provider, monkeypatch):
    record, arrived, freed = StatusWriter.record, asyncio.Event(), asyncio.Event()

    async def slowly(*arguments):
        arrived.set()
        await freed.wait()
        await record(*arguments)

    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.settle()
        monkeypatch.setattr(StatusWriter, "record", slowly)
        rig.clock.passed += 1.2 * HOUR
        await arrived.wait()
        answered_at = rig.clock.now()
        rig.clock.passed += 600
        freed.set()
        await rig.settle()
        entries = await rig.app.database.read(latest_rounds, "flagship", 5, None)

    assert any(abs(each.at - answered_at) < 30 for each in entries)


@pytest.mark.parametrize(("effort", "is_charged"), [("high", True), ("none", False)])
async def test_reasoning_that_a_reply_without_usage_may_hide_is_charged(
    tmp_path, provider, effort, is_charged
):
    provider.switch(reports_usage=False)
    target = {"reasoning_effort": effort, "budget": {"probes_per_day": 1}}
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target=target)) as rig:
        await rig.settle()
        assert (rig.app.statuses.view("flagship").spent.total.tokens > HIDDEN_REASONING_TOKENS) is is_charged


async def test_a_baseline_keeps_the_banks_effort_that_it_began_with(tmp_path, provider, monkeypatch):
    def efforts():
        return {each.body.get("reasoning_effort") for each in provider.received}

    monkeypatch.setattr(BankIndex, "probe_effort", lambda *_: "low")
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.settle()
        monkeypatch.setattr(BankIndex, "probe_effort", lambda *_: "medium")
        await rig.next_round()
        assert (efforts(), len(await events(rig, "baseline_started"))) == ({"low"}, 1)

        rig.write(hourly(tmp_path, provider.url, target={"stream": False}))
        await rig.app.reload()
        await rig.next_round()
        assert efforts() == {"low", "medium"}


@pytest.mark.parametrize("status", [200, 500])
async def test_an_effort_that_is_refused_by_name_is_left_out_under_any_status(
    tmp_path, provider, monkeypatch, aiohttp_raw_server, status
):
    async def relay(request):
        if "reasoning_effort" in await request.json():
            return web.json_response({"error": {"message": "unknown field reasoning_effort"}}, status=status)
        return web.Response(body=provider.respond(request.path, request.headers, await request.read()))

    monkeypatch.setattr(BankIndex, "probe_effort", lambda *_: "low")
    server = await aiohttp_raw_server(relay)
    async with Rig(tmp_path, hourly(tmp_path, str(server.make_url("/v1")))) as rig:
        await rig.settle()
        assert (await rig.target())["verdict"]["identity"] == "match"


async def test_an_effort_that_the_upstream_refuses_is_left_out_but_ends_no_baseline(
    tmp_path, provider, monkeypatch
):
    monkeypatch.setattr(BankIndex, "probe_effort", lambda *_: "low")
    for name, fails_first, efforts in [("new", True, ["low", None]), ("old", False, ["low"])]:
        async with Rig(tmp_path, hourly(tmp_path / name, provider.url)) as rig:
            start = len(provider.received)
            if not fails_first:
                await rig.settle()
            provider.fault("bad_request", times=1)
            await rig.settle()
            for _ in range(2):
                target = await rig.next_round()

        asked = [each.body.get("reasoning_effort") for each in list(provider.received)[start:]]
        assert (list(dict.fromkeys(asked)), target["verdict"]["identity"]) == (efforts, "match")
