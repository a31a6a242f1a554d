"""Faults around the real process, under steady traffic. No request may fail, and auditing must recover."""

import contextlib
import resource
import sqlite3

import pytest

from tests.e2e.recovery import assert_recovers_with_no_false_verdict, more_answers
from tests.support.serving import Served, settings, simulated_bank
from tests.support.site import Site
from tests.support.traffic import SteadyTraffic
from tests.support.waiting import eventually
from tests.support.webhook import Webhook

YEAR = 365 * 86_400
SQLITE_WRITE_VERSION = 18  # A byte of the header. A value that SQLite does not know makes the file read-only.


@pytest.fixture
def proxy(tmp_path, provider):
    return Served(tmp_path, settings(tmp_path, provider.url))


@pytest.fixture
def database(tmp_path):
    return tmp_path / "data" / "servedby.db"


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


async def test_a_full_disk_and_then_a_locked_database(proxy, database):
    async with proxy, SteadyTraffic(proxy):
        await more_answers(proxy)

        # No file can grow, the log included.
        before = resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        await proxy.until_metric("servedby_database_up", 0)
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, before)
        await assert_recovers_with_no_false_verdict(proxy)

        with contextlib.closing(sqlite3.connect(database, timeout=30)) as squatter:
            squatter.execute("BEGIN EXCLUSIVE")
            await proxy.until_metric("servedby_database_up", 0)
            assert (await proxy.target())["verdict"]["identity"] == "match"
        await assert_recovers_with_no_false_verdict(proxy)


async def test_a_read_only_and_then_a_corrupt_database(proxy, provider, database):
    async with proxy:
        await more_answers(proxy)
    overwrite(database, SQLITE_WRITE_VERSION, b"\x09")

    probes = provider.probes
    async with proxy, SteadyTraffic(proxy):
        await proxy.until_metric("servedby_database_up", 0)
        assert provider.probes == probes, "what can't be charged is not sent"
        overwrite(database, SQLITE_WRITE_VERSION, b"\x02")
        await assert_recovers_with_no_false_verdict(proxy)

    overwrite(database, 100, b"\xa5" * 50_000)
    damaged, probes = database.read_bytes(), provider.probes
    async with proxy, SteadyTraffic(proxy):
        await proxy.until_metric("servedby_fault", 1, fault="database_corrupt")
    assert (database.read_bytes(), provider.probes) == (damaged, probes)


async def test_two_processes_on_one_data_folder_share_the_rounds_and_the_budget(tmp_path, provider):
    config = settings(tmp_path, provider.url, target={"budget": {"probes_per_day": 15}})
    first, second = Served(tmp_path, config, name="first"), Served(tmp_path, config, name="second")

    async with first, second, SteadyTraffic(first), SteadyTraffic(second):
        views = [
            await each.until(lambda target: target["problem"] == "budget_spent") for each in (first, second)
        ]

    assert [view["counters"]["probes"] for view in views] == [{"accepted": 15}] * 2
    assert provider.probes == 15


async def test_a_bank_site_that_is_down_truncated_stalled_and_then_redeployed(tmp_path, provider):
    files = {"unified_reference.jsonl": simulated_bank()}
    with Site({"unified_reference.jsonl": simulated_bank() + b"\n"}) as site:
        site.fault = "down"
        config = settings(tmp_path, provider.url, bank={"source": site.url, "refresh": "1s"})

        async with Served(tmp_path, config) as proxy, SteadyTraffic(proxy):
            await more_answers(proxy)
            site.fault = "truncated"
            await eventually(lambda: site.part_requests)
            site.fault = "stalled"
            await eventually(site.stalled.is_set)
            await more_answers(proxy)
            assert (await proxy.metrics()).total("servedby_bank_loaded") == 0

            site.publish(files)
            site.fault = None
            await assert_recovers_with_no_false_verdict(proxy)


async def test_an_upstream_that_fails_probes_in_every_way_while_a_notifier_hangs(tmp_path, provider):
    outcomes = {
        "unauthorized": {"unauthorized"},
        "rate_limited": {"rate_limited"},
        "overloaded": {"server_error"},
        "html": {"malformed"},
        "endless_stream": {"too_large", "timeout"},
        "endless_reasoning": {"too_large", "timeout"},
    }
    async with Webhook() as notifier:
        notifier.hangs = True
        config = settings(tmp_path, provider.url, target={"timeout": "3s"}, notify=[{"url": notifier.url}])

        async with Served(tmp_path, config) as proxy, SteadyTraffic(proxy):
            provider.fault("unauthorized")
            await eventually(lambda: notifier.calls)

            for fault, expected in outcomes.items():
                provider.switch(fault=fault, retry_after=1)
                await proxy.until(lambda target: not target["round_requested"])
                await proxy.call("POST", "/api/v1/targets/flagship/probe")
                await proxy.until(
                    lambda target, any_of=expected: (target["last_failure"] or "").split(":")[0] in any_of
                )

            provider.fault(None)
            await proxy.call("POST", "/api/v1/targets/flagship/probe")
            # The endless streams were one token without end.
            await assert_recovers_with_no_false_verdict(proxy, true_tickets={"unusable_replies"})


async def test_a_clock_that_jumps_a_year_each_way(tmp_path, provider):
    error = tmp_path / "clock-error"
    error.symlink_to("0")  # A link can be replaced and read in one step.
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, time\nreal = time.time\ntime.time = lambda: real() + int(os.readlink({str(error)!r}))\n"
    )

    proxy = Served(tmp_path, settings(tmp_path, provider.url), env={"PYTHONPATH": str(tmp_path)})
    async with proxy, SteadyTraffic(proxy):
        for seconds in (0, YEAR, -YEAR):
            (tmp_path / "next").symlink_to(str(seconds))
            (tmp_path / "next").replace(error)
            await assert_recovers_with_no_false_verdict(proxy)

        target = await proxy.target()

    assert target["budget"][0]["used"] >= target["counters"]["probes"]["accepted"]
