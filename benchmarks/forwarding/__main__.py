"""Runs every load against each proxy, and prints the table in Markdown. It needs Linux, nginx and wrk."""

import os
import platform
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp

from benchmarks.forwarding import agents, loads
from benchmarks.forwarding.loads import Rate
from benchmarks.forwarding.processes import Lab, Process, wait_until
from benchmarks.forwarding.upstream import BANK_MODELS, EVENTS_A_STREAM
from servedby.simulator.bank import reference_file

ANSWERS_A_MODEL = 36  # With 70 models, about the size of the published bank.
REPEATS = 3
RUN_SECONDS = 2
ROUNDS_SECONDS = 20  # Long enough for the drift detector to finish its baseline and start testing.
SCRAPE_SECONDS = 0.25

NAMES = ("nginx", "Bare aiohttp", "servedby")
Row = list[str]


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    load_average = os.getloadavg()[0]

    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        bank = Path(folder) / "unified_reference.jsonl"
        bank.write_bytes(reference_file(BANK_MODELS, ANSWERS_A_MODEL))
        direct = _p99(loads.latencies(lab.upstream, loads.after(RUN_SECONDS)))

        with lab.nginx() as nginx, lab.bare() as bare, lab.servedby(bank, "1h") as servedby:
            first = loads.first_traffic(servedby)
            fitting = _while_fitting(lab, servedby)
            wait_until(lambda: lab.metric("servedby_probes_total", outcome="accepted"), SCRAPE_SECONDS)
            time.sleep(1)

            proxies = [nginx, bare, servedby]
            idle = [_added(loads.latencies(proxy, loads.after(RUN_SECONDS)), direct) for proxy in proxies]
            memory = _memory(proxies)
            speed = _speed(proxies) + agents.rows(lab, proxies)
            if not lab.metric("servedby_tokens_total") or lab.metric("servedby_unobserved_replies_total"):
                sys.exit("servedby did not observe the traffic")

        with lab.servedby(bank, "1s") as servedby:
            wait_until(lambda: lab.metric("servedby_bank_loaded"), SCRAPE_SECONDS)
            loads.first_traffic(servedby)
            scoring = loads.latencies(servedby, loads.after(ROUNDS_SECONDS))
            answers = lab.metric("servedby_probes_total", outcome="accepted")

    latency = [
        ["Added p99 latency, idle (and the worst)", *idle, ""],
        ["… in the first second of traffic", "", "", _added(first, direct), ""],
        ["… while a bank is fitted", "", "", _added(fitting, direct), ""],
        [f"… while {answers:.0f} answers are scored", "", "", _added(scoring, direct), ""],
    ]
    loads.print_table(["", *NAMES, "Ratio"], [*speed, *latency, *memory])
    print(f"\n{_machine()}; load average {load_average:.1f} before the run.")


def _while_fitting(lab: Lab, servedby: Process) -> list[float]:
    with ThreadPoolExecutor() as threads:
        loaded = threads.submit(wait_until, lambda: lab.metric("servedby_bank_loaded"), SCRAPE_SECONDS)
        found = loads.latencies(servedby, loaded.done)
        loaded.result()
    return found


def _memory(proxies: list[Process]) -> list[Row]:
    """In this order, so that no figure is flattered by memory that a larger load left free."""
    rest = [f"{proxy.resident_bytes() / 1e6:.0f} MB" for proxy in proxies]
    upload = [f"{loads.bytes_for_upload(proxy) / 1e6:.1f} MB" for proxy in proxies]
    stream = [f"{loads.bytes_a_stream(proxy) / 1e3:.0f} KB" for proxy in proxies]
    return [
        [f"Memory at rest, with a {len(BANK_MODELS)}-model bank", *rest, ""],
        [f"… more for each of {loads.OPEN_STREAMS:,} open streams", *stream, ""],
        [f"… more during a {loads.UPLOAD_MIB} MB upload", *upload, ""],
    ]


def _speed(proxies: list[Process]) -> list[Row]:
    def runs(load: Callable[[Process], Rate]) -> list[tuple[Rate, ...]]:
        """The proxies take turns, so that a noisy moment does not fall on one alone."""
        return list(zip(*([load(proxy) for proxy in proxies] for _ in range(REPEATS)), strict=True))

    small = runs(lambda proxy: loads.hammer(proxy, "", RUN_SECONDS))
    bursts = runs(lambda proxy: loads.hammer(proxy, "?burst", RUN_SECONDS))
    paced = runs(lambda proxy: loads.paced_events(proxy, RUN_SECONDS))

    def row(title: str, rates: list[tuple[Rate, ...]], figure: Callable[[Rate], float]) -> Row:
        nginx, bare, servedby = (statistics.median(map(figure, repeats)) for repeats in rates)
        return [
            title,
            *(f"{value:,.0f}" for value in (nginx, bare, servedby)),
            f"{servedby / bare:.2f} of bare aiohttp",
        ]

    def a_second(rate: Rate) -> float:
        return rate.count / rate.seconds

    def a_cpu_second(rate: Rate) -> float:
        return rate.count / rate.cpu_seconds

    return [
        row("Requests a second", small, a_second),
        row("… a second of the proxy's CPU", small, a_cpu_second),
        row("Events a second, in bursts", bursts, lambda rate: EVENTS_A_STREAM * a_second(rate)),
        row("… a second of the proxy's CPU", bursts, lambda rate: EVENTS_A_STREAM * a_cpu_second(rate)),
        row("Events a second of CPU, one a packet", paced, a_cpu_second),
    ]


def _p99(latencies: list[float]) -> float:
    return latencies[int(0.99 * len(latencies))]


def _added(latencies: list[float], direct: float) -> str:
    return f"{(_p99(latencies) - direct) * 1e3:.1f} ms ({latencies[-1] * 1e3:.0f})"


def _machine() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = names[0].partition(": ")[2] if names else platform.machine()
    versions = f"Python {platform.python_version()}, aiohttp {aiohttp.__version__}"
    return f"{processor}, {os.cpu_count()} cores, {versions}"


if __name__ == "__main__":
    main()
