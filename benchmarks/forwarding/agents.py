"""The processor time of an agent's exchange, beside nginx's: ``python -m benchmarks.forwarding.agents``.

It is that of all the proxy's threads, from the first request until the last exchange has been measured.
"""

import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from benchmarks.forwarding import loads
from benchmarks.forwarding.conversation import Step, conversation
from benchmarks.forwarding.processes import Lab, Process, wait_until
from benchmarks.forwarding.upstream import BANK_MODELS, EVENTS_A_STREAM
from servedby.simulator.bank import reference_file

AGENTS = 6
TURNS = 36  # Requests grow from 30 KB to about 370 KB.
WARM_UP_TURNS = 3

IDLE_CHECK_SECONDS = 0.3
IDLE_SHARE = 0.05  # Of a core. A proxy that uses less has nothing left in its queue.

MEASURED = "servedby_exchanges_measured_total"
DROPPED = "servedby_exchanges_dropped_total"

Script = dict[int, Step]  # By the number under which the upstream knows each reply.


def rows(lab: Lab, proxies: list[Process]) -> list[list[str]]:
    """Rows of the table. The first of the proxies is nginx, and the last is servedby."""
    numbers = itertools.count()
    warm_up, *scripts = (
        {next(numbers): step for step in conversation(seed, TURNS if seed else WARM_UP_TURNS)}
        for seed in range(AGENTS + 1)
    )
    steps = [step for script in scripts for step in script.values()]
    lab.replies.write_bytes(msgspec.msgpack.encode([step.events for step in (*warm_up.values(), *steps)]))

    for proxy in proxies:
        _run(proxy, [warm_up])
    before = [lab.metric(name) for name in (MEASURED, DROPPED)]
    costs, reads = zip(*(_run(proxy, scripts) for proxy in proxies), strict=True)
    measured, dropped = lab.metric(MEASURED) - before[0], lab.metric(DROPPED) - before[1]

    size = statistics.mean(len(step.request) for step in steps)
    return [
        [
            f"CPU for an agent's exchange ({size / 1000:.0f} KB on average, {EVENTS_A_STREAM} events)",
            *(f"{cost / len(steps) * 1e3:.2f} ms" for cost in costs),
            f"{costs[-1] / costs[0]:.2f} of nginx",
        ],
        # On a busy machine several events arrive together, which saves nginx most of its work.
        ["… packets that the app read for each", *(f"{count / len(steps):.0f}" for count in reads), ""],
        [
            f"… of {len(steps)} exchanges",
            *[""] * (len(proxies) - 1),
            f"{measured:.0f} measured, {dropped:.0f} dropped",
            "",
        ],
    ]


def _run(proxy: Process, scripts: list[Script]) -> tuple[float, int]:
    """The proxy's processor time, and the number of reads that the agents made."""
    before = proxy.cpu_seconds()
    with ThreadPoolExecutor(len(scripts)) as threads:
        reads = sum(threads.map(lambda script: loads.converse(proxy, script), scripts))

    def is_idle() -> bool:
        start = proxy.cpu_seconds()
        time.sleep(IDLE_CHECK_SECONDS)
        return proxy.cpu_seconds() - start < IDLE_SHARE * IDLE_CHECK_SECONDS

    wait_until(is_idle)
    return proxy.cpu_seconds() - before, reads


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        bank = Path(folder) / "unified_reference.jsonl"
        bank.write_bytes(reference_file(BANK_MODELS[:4], 12))  # A small bank, so that the start is quick.
        with lab.nginx() as nginx, lab.servedby(bank, "1h") as servedby:
            print(f"servedby is process {servedby.pid}, should you want to profile it.\n", flush=True)
            loads.first_traffic(servedby)
            wait_until(lambda: lab.metric("servedby_probes_total", outcome="accepted"), IDLE_CHECK_SECONDS)
            loads.print_table(["", "nginx", "servedby", "Ratio"], rows(lab, [nginx, servedby]))


if __name__ == "__main__":
    main()
