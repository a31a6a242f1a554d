"""What needs a real process: signals, and a terminal."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

from tests.support.cli import SERVEDBY
from tests.support.probing import KEY, MODEL
from tests.support.waiting import eventually

# Makes the pseudo-terminal on stdin the controlling one, as a login does, and then runs the command.
LOGIN = [sys.executable, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"]


@pytest.fixture
def start(provider, bank_flags, tmp_path):
    processes = []

    def start(*flags, prefix=(), **streams):
        connection = ["-b", provider.url, "-k", KEY, "--output", tmp_path / "report.json"]
        environment = {**os.environ, "MODEL": "", "TERM": "xterm", "no_proxy": "*"}
        command = [*prefix, *SERVEDBY, "check", *bank_flags, *connection, *flags]
        processes.append(subprocess.Popen(command, env=environment, **streams))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
async def test_a_signal_cancels_and_what_has_arrived_is_saved(start, provider, tmp_path, number, code):
    provider.switch(pause=0.003)
    process = start(
        "-m", MODEL, "-n", "1000", "-p", "1", "--json", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )

    await eventually(lambda: provider.probes > 3)
    provider.fault("trickle", times=1)
    await eventually(lambda: provider.switches().fault_times == 0)
    process.send_signal(number)

    report = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == code
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert report["cancelled"] and report["completed_rounds"] == len(report["rounds"]) - 1 >= 1
    assert report["rounds"][0]["analysis"]["prediction"] == MODEL
    assert report["rounds"][-1]["samples"][-1]["state"] == "cancelled"


async def test_on_a_terminal_a_model_is_picked_progress_shows_and_q_cancels(start, provider, tmp_path):
    provider.switch(pause=0.5)
    screen, terminal = pty.openpty()
    process = start(prefix=LOGIN, stdin=terminal)
    shown = bytearray()

    def shows(pattern):
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 65536))
        return re.search(pattern, shown)

    try:
        await eventually(lambda: shows(b"sim-dune-max") and shows(b"part of a name"))
        os.write(screen, b"basalt\n1\n")
        await eventually(lambda: shows(b"q cancels") and shows(rb"\d of \d"))
        os.write(screen, b"q")
        await eventually(lambda: shows(b"Cancelled") and process.poll() is not None)
    finally:
        os.close(screen)
        os.close(terminal)

    [entry] = json.loads((tmp_path / "report.json").read_text())["rounds"]
    assert (process.returncode, provider.received[0].body["model"]) == (130, "sim-basalt-large")
    assert any(sample["count"] and sample["rawText"] for sample in entry["samples"])


async def test_a_signal_in_the_tool_loop_leaves_a_scorecard_that_says_so(start, provider, tmp_path):
    provider.switch(applies_to="tool_results", fault="silence", fault_hits_traffic=True)
    process = start("-m", f"{MODEL},sim-dune-max", "--agent", "--output", tmp_path / "card.html")

    await eventually(lambda: provider.requests - provider.probes == 2)
    process.send_signal(signal.SIGINT)

    assert process.wait(timeout=60) == 130
    assert "cancelled before its end" in (tmp_path / "card.html").read_text()


def test_a_closed_pipe_does_not_lose_the_round(start, tmp_path):
    process = start("-m", MODEL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    process.stdout.close()
    process.stdout = None
    process.wait(timeout=120)

    assert json.loads((tmp_path / "report.json").read_text())["scored_rounds"] == 1
