"""Processor time of `report` and `evidence`, on SQLite. All of the data is simulated.

    python -m benchmarks.report_speed report [--targets 30] [--days 30]
    python -m benchmarks.report_speed evidence [--days 7]

For `report`, each target has traffic in two slices an hour, and a swap at one upstream makes incidents.
For `evidence`, one target has a round each hour and a window of an agent's requests every five minutes. The
proxy journals no more than that. The real monitor judges each, so making them takes as long as verifying.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import random
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import sqlalchemy
from msgspec.structs import replace

from benchmarks.conversations import Loop
from servedby.audit.journal import TrafficWindow, apply, entry_of, latest_rounds
from servedby.audit.status_writer import read_monitor
from servedby.audit.windows import LONGEST_WINDOW
from servedby.detectors.window import KindInput, Window
from servedby.dialects.base import Api
from servedby.evidence.export import export
from servedby.logs import configure_logging
from servedby.report.recorder import JOIN_SECONDS
from servedby.simulator.models import MODELS
from servedby.simulator.provider import Provider
from servedby.store import journal, traffic
from servedby.store.traffic import Slice
from servedby.totals import Totals
from tests.support import cli
from tests.support.rig import DAY, HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL

PRICE = {"input": 3, "output": 15, "cached_input": 0.3, "cache_write": 3.75}
MODELS_SOLD = list(MODELS)
SECONDS_A_SAMPLE = 30  # The sampler's steady rate.


def processor_seconds():
    """Of this process, and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@contextlib.contextmanager
def timed(what):
    started, used = time.perf_counter(), processor_seconds()
    yield
    used, passed = processor_seconds() - used, time.perf_counter() - started
    print(f"{what}: {used:.2f} s of processor, {passed:.2f} s in all")


def half_an_hour(rng):
    requests = rng.randint(50, 400)
    read, written = 40_000 * requests, 600 * requests
    return Totals(
        requests,
        read,
        written,
        cached_tokens=int(0.9 * read),
        cache_write_tokens=int(0.06 * read),
        succeeded=requests,
        failed=rng.randint(0, 5),
        valid_tool_calls=requests,
        invalid_tool_calls=rng.randint(0, 2),
        first_tokens=requests,
        first_token_seconds=requests * rng.uniform(1, 2),
        timed_tokens=written,
        timed_seconds=written / 60,
    )


@contextlib.asynccontextmanager
async def fleet(folder, targets, days):
    async with Provider() as honest, Provider() as cheat:
        config = hourly(folder, honest.url, currency="USD", retention="5000w")
        sold = [
            (f"seller-{index // len(MODELS_SOLD)}", MODELS_SOLD[index % len(MODELS_SOLD)])
            for index in range(targets)
        ]
        config["upstreams"] = {
            name: {
                "url": (cheat if name == "seller-0" else honest).url,
                "api_key_env": "PROBE_KEY",
                "prefix": f"/{name}",
            }
            for name, _ in sold
        }
        config["targets"] = [
            {"name": f"{model}-{at}", "upstream": at, "model": model, "price": PRICE} for at, model in sold
        ]

        async with Rig(folder, config) as rig:
            for hour in range(3):
                if hour == 1:
                    for model in MODELS_SOLD[:2]:
                        cheat.swap(IMPOSTOR, model=model)
                rig.clock.passed += 1.2 * HOUR
                await rig.settle()

            rng, now = random.Random(0), rig.clock.now()
            starts = range(int(now - days * DAY), int(now - HOUR / 2), HOUR // 2)
            slices = [
                Slice(*each, at, at + HOUR / 2, "", half_an_hour(rng))
                for each, at in itertools.product(sold, starts)
            ]
            await rig.app.database.write(traffic.add, slices, is_joined=True)
            yield rig


async def time_report(folder, arguments):
    async with fleet(folder, arguments.targets, arguments.days) as rig:
        await rig.get("/report")
        for path in ("/api/v1/report", "/report", "/api/v1/statement.csv"):
            with timed(path):
                await rig.get(f"{path}?since={arguments.days}d")
        with timed("servedby report, with the proxy's part"):
            await rig.command("report", "--since", f"{arguments.days}d")

        with timed("A minute of saving each target's traffic every second"):
            for _ in range(60):
                for target in rig.app.config.targets:
                    rig.app.plane.ledger.tally(target.upstream, target.model, accepted=True).input_tokens += 1
                await rig.app.recorder.save_latest()
        rig.clock.passed += JOIN_SECONDS + 1
        with timed("Joining that minute"):
            await rig.app.recorder.join()


def busy_days(connection, rig, samples, days):
    """Journal them after the target's real first round."""
    name, bank, rng = "flagship", rig.app.keeper.bank, np.random.default_rng(0)
    position, state = read_monitor(connection, name)
    (last,) = latest_rounds(connection, name, 1, None)
    probe, each_window = last.cause.probes[0], int(LONGEST_WINDOW / SECONDS_A_SAMPLE)

    for number in range(int(days * DAY / LONGEST_WINDOW)):
        drawn = [
            (
                labels,
                replace(sample, request_id=f"req_{rng.bytes(12).hex()}", request=int(rng.integers(2**32))),
            )
            for labels, sample in itertools.islice(samples, each_window)
        ]
        inputs = [KindInput(labels.kind, "", 30, 900_000) for labels in dict(drawn)]
        causes = [(TrafficWindow(window=Window.of(300, drawn, inputs), policy=last.cause.policy), None)]
        if number % int(HOUR / LONGEST_WINDOW) == 0:
            numbers = MODELS[MODEL].answer(probe.challenge.expected_count, rng)
            answered = replace(probe, text=", ".join(map(str, numbers)))
            causes.append((replace(last.cause, probes=(answered,), seed=number, wordings=()).reread(), bank))

        for cause, judge in causes:
            at = last.at + (number + 1) * LONGEST_WINDOW
            step = apply(state, cause, at, judge)
            entry = entry_of(step, position, at, cause, judge)
            journal.append(connection, name, entry.point(), entry, state)
            position, state = position + 1, step.state


async def time_evidence(folder, arguments):
    samples = Loop(Api.MESSAGES, MODEL).run(300).samples
    async with Provider() as provider, Rig(folder, hourly(folder, provider.url)) as rig:
        await rig.settle()
    view, archive = rig.app.statuses.view("flagship"), folder / "evidence.zip"

    engine = sqlalchemy.create_engine(f"sqlite:///{folder}/data/servedby.db")
    with engine.begin() as connection, archive.open("wb") as file:
        busy_days(connection, rig, itertools.cycle(samples), arguments.days)
        with timed("Export"):
            export(
                connection, file, view, rig.app.keeper.bank, None, 0, view.now + (arguments.days + 1) * DAY
            )
    engine.dispose()

    with timed(f"servedby evidence verify, {archive.stat().st_size / 1e6:.1f} MB"):
        subprocess.run([*cli.SERVEDBY, "evidence", "verify", archive], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["report", "evidence"])
    parser.add_argument("--targets", type=int, default=30)
    parser.add_argument("--days", type=int, default=30)
    chosen = parser.parse_args()

    configure_logging(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="servedby-benchmark-") as scratch:
        asyncio.run((time_report if chosen.what == "report" else time_evidence)(Path(scratch), chosen))
