"""How long the pages, the API, the commands, a scrape and an export take over a long history, on SQLite.

    python -m benchmarks.admin_latency [--targets 100] [--years 1]

The rows are copies. The proxy audits one simulated target for a day, and those rounds are then repeated once
an hour for every target, interleaved in time as real ones are, with an event every hundred rounds. Only the
target whose pages are timed gets each round's whole document. The others' rows have every indexed and plotted
column and an empty document, which saves some 7 kB a row. The file is in the system's cache when it is timed.

Every target also has a doubt every 50 rounds and an incident of six hours every month, and carries traffic in
three slices an hour. As retention leaves it, that traffic is kept for 90 days and around each incident.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import os
import resource
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import sqlalchemy

from servedby.detectors.alert import Severity
from servedby.incidents.incident import save_spell
from servedby.incidents.spell import IDENTITY, Ending, Spell
from servedby.logs import configure_logging
from servedby.simulator.provider import Provider
from servedby.store.journal import SEGMENT_LENGTH
from tests.support.rig import DAY, HOUR, MovableClock, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, Served

TIMED = "flagship"
ROUNDS_AN_EVENT = 100
ROUNDS_A_DOUBT = 50
HOURS_A_MONTH = 730
REQUESTS = 10
RUNS = 3

PATHS = (
    "/",
    f"/targets/{TIMED}",
    f"/targets/{TIMED}?since=365d",
    f"/targets/{TIMED}?since=3650d",
    f"/targets/{TIMED}?older=rounds&cursor=100",
    "/api/v1/status",
    "/api/v1/targets?limit=200",
    f"/api/v1/targets/{TIMED}/timeline?since=365d",
    f"/api/v1/targets/{TIMED}/rounds",
    f"/api/v1/targets/{TIMED}/events",
    "/api/v1/report?since=1y",
    "/report?since=1y",
    f"/api/v1/targets/{TIMED}/gate?since=30d",
    "/runbooks",
    "/metrics",
)
COMMANDS = ("status", "status --json", f"status {TIMED}", f"gate {TIMED}", f"suspend {TIMED} --end", "report")

MULTIPLY = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -500000;
CREATE TEMP TABLE day AS SELECT * FROM journal WHERE kind = 'round';
CREATE UNIQUE INDEX temp.day_position ON day (position);
CREATE TEMP TABLE event AS SELECT document FROM events LIMIT 1;
CREATE TEMP TABLE hours AS
    WITH RECURSIVE counted(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM counted WHERE n + 1 < {hours})
    SELECT n, {now} - ({hours} - 1 - n) * 3600 AS at, n % (SELECT count(*) FROM day) AS source FROM counted;
DELETE FROM journal; DELETE FROM checkpoints; DELETE FROM events; DELETE FROM spans;

INSERT INTO journal
    SELECT name, n, hours.at, kind, bank, decision, prediction, probability, attribution, identity, drift,
        drift_score, iif(name = '{timed}', json_set(document, '$.position', n, '$.at', hours.at), ''),
        traffic
    FROM hours CROSS JOIN day ON day.position = source CROSS JOIN names;
INSERT INTO events (target, position, at, document)
    SELECT name, n, at, json_set(document, '$.at', at)
    FROM hours CROSS JOIN names CROSS JOIN event WHERE n % {rounds_an_event} = 0;
INSERT INTO checkpoints
    SELECT name, n, memory FROM hours, targets WHERE n % {segment} = 0;
INSERT INTO spending (target, minute, extra, probes, tokens, cost)
    SELECT name, minute, extra, probes, tokens, cost FROM spending, names WHERE name != '{timed}';
INSERT INTO targets SELECT names.name, 1, status, memory FROM targets, names WHERE names.name != '{timed}';
INSERT INTO spans (target, position, is_verified, started_at, renewed_at, ended_at)
    SELECT name, n, 0, at, at, at + 60 FROM hours, names WHERE n % {rounds_a_doubt} = 0 UNION ALL
    SELECT name, n + 1, 1, at + 60, at + 60, at + {rounds_a_doubt} * 3600 FROM hours, names
    WHERE n % {rounds_a_doubt} = 0;
INSERT INTO runs SELECT n, at, at + 24 * 3600 - 5, 1 FROM hours WHERE n % 24 = 0;
INSERT INTO traffic_slices (upstream, model, started_at, ended_at, requests, input_tokens, output_tokens,
        cached_tokens)
    SELECT 'main', name, at + value, at + value + 1200, 100, 200000, 30000, 0
    FROM names, hours, json_each('[0, 1200, 2400]') WHERE n > {hours} - 90 * 24 OR n % {month} < 12;
UPDATE targets SET status = json_set(status, '$.entries', {hours});
"""


async def audit_for_a_day(folder, provider):
    clock = MovableClock()
    clock.passed = -DAY
    async with Rig(folder, hourly(folder, provider.url), clock) as rig:
        while (await rig.idle())["next_round_at"] < time.time():
            await rig.next_round()
        clock.passed = 0
        await rig.call("POST", f"/api/v1/targets/{TIMED}/probe")
        await rig.until(lambda target: not target["round_requested"])


def multiply(database, names, hours):
    with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as connection:
        connection.execute(
            "CREATE TEMP TABLE names AS SELECT value AS name FROM json_each(?)", [json.dumps(names)]
        )
        sizes = {"hours": hours, "rounds_an_event": ROUNDS_AN_EVENT, "segment": SEGMENT_LENGTH}
        sizes |= {"rounds_a_doubt": ROUNDS_A_DOUBT, "month": HOURS_A_MONTH}
        connection.executescript(MULTIPLY.format(now=time.time(), timed=TIMED, **sizes))


def add_incidents(database, names, hours):
    engine = sqlalchemy.create_engine(f"sqlite:///{database}")
    with engine.begin() as connection:
        for name, month in itertools.product(names, range(hours // HOURS_A_MONTH)):
            start = time.time() - (hours - 2 - month * HOURS_A_MONTH) * HOUR
            spell = Spell(
                incident=month + 1,
                number=1,
                upstream="main",
                model=name,  # So that each has traffic of its own.
                basis=IDENTITY,
                severity=Severity.PAGE,
                served=IMPOSTOR,
                not_before=start,
                last_good_at=start,
                first_bad_at=start + HOUR,
                last_bad_at=start + 6 * HOUR,
                ended_at=start + 7 * HOUR,
                ending=Ending.RECOVERED,
            )
            save_spell(connection, name, spell)
    engine.dispose()


async def timed(session, path):
    """Milliseconds to the last byte, and the number of bytes."""
    start, size = time.perf_counter(), 0
    async with session.get(path, raise_for_status=True) as reply:
        async for chunk in reply.content.iter_any():
            size += len(chunk)
    return 1000 * (time.perf_counter() - start), size


async def time_pages(session, proxy):
    """The proxy's processor time includes its background work, and depends less on the machine's load."""
    stat = Path(f"/proc/{proxy.process.pid}/stat")

    def processor_milliseconds():
        user, system = stat.read_text().rpartition(")")[2].split()[11:13]
        return 1000 * (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    print("| Request | First, ms | Median, ms | Slowest, ms | Processor, ms | Size, kB |")
    print("| --- " * 6 + "|")
    for path in PATHS:
        first, size = await timed(session, path)
        before = processor_milliseconds()
        rest = [(await timed(session, path))[0] for _ in range(REQUESTS)]
        cost = (processor_milliseconds() - before) / REQUESTS

        figures = (first, statistics.median(rest), max(rest), cost, size / 1e3)
        print(f"| `{path}` |", *(f"{figure:.0f} |" for figure in figures))


async def time_commands(proxy):
    print("\n| Command | Its own processor time, ms |\n| --- | --- |")
    for command in COMMANDS:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        for _ in range(RUNS):
            result = await proxy.command(*command.split())
            assert not result.stderr, result.stderr
        cost = (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / RUNS
        print(f"| `{command}` | {1000 * cost:.0f} |")


async def time_export(session, proxy):
    """The health check shares the event loop with forwarding, so its delay is what traffic would feel."""

    async def memory():
        return (await proxy.metrics()).total("process_resident_memory_bytes") / 1e6

    before, delays = await memory(), []
    export = asyncio.create_task(timed(session, f"/api/v1/targets/{TIMED}/evidence?since=365d"))
    while not export.done():
        delays.append((await timed(session, "/healthz"))[0])
        await asyncio.sleep(0.02)

    milliseconds, size = export.result()
    print(
        f"\nA year's evidence: {size / 1e6:.0f} MB in {milliseconds / 1000:.1f} s. Meanwhile /healthz took "
        f"{statistics.median(delays):.1f} ms (median) and at most {max(delays):.0f} ms. "
        f"Resident memory went from {before:.0f} to {await memory():.0f} MB."
    )


async def main(folder, targets, years):
    names = [TIMED, *(f"target-{index}" for index in range(1, targets))]
    hours, database = round(years * 365 * DAY / HOUR), folder / "data" / "servedby.db"

    async with Provider() as provider:
        await audit_for_a_day(folder, provider)
        multiply(database, names, hours)
        add_incidents(database, names, hours)
        print(
            f"{targets:,} targets, {hours:,} simulated rounds each, {database.stat().st_size / 1e9:.1f} GB\n"
        )

        listed = [{"name": name, "model": MODEL} for name in names]
        config = hourly(folder, provider.url, targets=listed, retention="5000w")
        async with (
            Served(folder, config) as proxy,
            aiohttp.ClientSession(proxy.admin, headers=proxy.operator) as session,
        ):
            await proxy.until_metric("servedby_bank_loaded", 1)
            await time_pages(session, proxy)
            await time_commands(proxy)
            await time_export(session, proxy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--targets", type=int, default=100)
    parser.add_argument("--years", type=float, default=1)
    arguments = parser.parse_args()

    configure_logging(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="servedby-benchmark-") as scratch:
        asyncio.run(main(Path(scratch), arguments.targets, arguments.years))
