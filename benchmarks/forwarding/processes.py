"""Starts each program on its core, and reads its CPU time and its memory."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.forwarding.conversation import AGENT_MODEL
from benchmarks.forwarding.upstream import BANK_MODELS, MODEL

KEY = "sk-benchmark"
PATIENCE_SECONDS = 120

_PORTS = iter(range(12_000, 15_000))  # Below those that the kernel hands out, so a free one stays free.

# The proxy has the last core to itself. The upstream and the load share the first.
LOAD_CORE, PROXY_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events { worker_connections 8192; }
http {
    access_log off; keepalive_requests 1000000000; client_max_body_size 0;
    client_body_temp_path tmp; proxy_temp_path tmp;
    fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    upstream canned { server 127.0.0.1:%d; keepalive 64; keepalive_requests 1000000000; }
    server {
        listen 127.0.0.1:%d backlog=4096;
        location / {
            proxy_pass http://canned; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_request_buffering off;
        }
    }
}
"""


@dataclass(frozen=True)
class Process:
    pid: int
    port: int

    def cpu_seconds(self) -> float:
        """From the process's own clock, because /proc counts in hundredths of a second."""
        return time.clock_gettime(~self.pid << 3 | 2)  # What clock_getcpuclockid(3) gives on Linux.

    def resident_bytes(self) -> int:
        """With its children, if it has any."""
        tasks = Path(f"/proc/{self.pid}/task").iterdir()
        pids = [self.pid, *(child for task in tasks for child in (task / "children").read_text().split())]
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
        return pages * os.sysconf("SC_PAGE_SIZE")


class Lab(contextlib.ExitStack):
    """Everything that it starts is stopped when it exits. Logs and data go to ``folder``."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._provider_port = _free_port()
        self.admin_port = _free_port()
        self.replies = folder / "replies"  # The upstream reads its answers to agents from here.

    def __enter__(self) -> Self:
        os.sched_setaffinity(0, {LOAD_CORE})
        port = _free_port()
        command = [
            sys.executable,
            "-m",
            "benchmarks.forwarding.upstream",
            port,
            self._provider_port,
            self.replies,
        ]
        self.upstream = self.enter_context(self._run(command, port, LOAD_CORE))
        return self

    def nginx(self) -> contextlib.AbstractContextManager[Process]:
        port = _free_port()
        (self._folder / "nginx.conf").write_text(NGINX % (self.upstream.port, port))
        return self._run([program("nginx"), "-p", self._folder, "-c", "nginx.conf", "-e", "stderr"], port)

    def bare(self) -> contextlib.AbstractContextManager[Process]:
        port = _free_port()
        return self._run([sys.executable, "-m", "benchmarks.forwarding.bare", port, self.upstream.port], port)

    @contextlib.contextmanager
    def servedby(self, bank: Path, interval: str) -> Iterator[Process]:
        """The measured model is audited, guarded and followed up, so its requests take the longest way."""
        port, probed = _free_port(), BANK_MODELS[0].id
        provider = f"http://127.0.0.1:{self._provider_port}/v1"
        unlimited = {"probes_per_day": 1_000_000, "tokens_per_day": None}
        watched = {"upstream": "canned", "on_mismatch": "block", "follow_up": {"key": "app"}}
        config = {
            "listen": f"127.0.0.1:{port}",
            "admin": {"listen": f"127.0.0.1:{self.admin_port}"},
            "data_dir": f"data-{interval}",
            "bank": {"source": str(bank)},
            "upstreams": {
                "canned": {"url": f"http://127.0.0.1:{self.upstream.port}/v1", "api_key_env": "KEY"},
                "simulated": {"url": provider, "prefix": "/simulated", "api_key_env": "KEY"},
            },
            "targets": [
                watched | {"model": MODEL},
                watched | {"model": AGENT_MODEL, "api": "messages"},
                {"upstream": "simulated", "model": probed, "interval": interval, "budget": unlimited},
            ],
        }
        file = self._folder / "servedby.yaml"
        file.write_text(yaml.safe_dump(config))
        with self._run([sys.executable, "-m", "servedby", "serve", "--config", file], port) as process:
            wait_until(lambda: _is_listening(self.admin_port))
            yield process

    def metric(self, name: str, **labels: str) -> float:
        """The sum of servedby's matching samples."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.admin_port)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()

        families = text_string_to_metric_families("\n".join(line for line in lines if line.startswith(name)))
        samples = (sample for family in families for sample in family.samples)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @contextlib.contextmanager
    def _run(self, command: list[object], port: int, core: int = PROXY_CORE) -> Iterator[Process]:
        log = self._folder / f"{port}.log"
        with log.open("wb") as output:
            arguments = ["taskset", "--cpu-list", str(core), *map(str, command)]
            process = subprocess.Popen(
                arguments, stdout=output, stderr=output, env={**os.environ, "KEY": KEY}
            )

        try:
            wait_until(lambda: process.poll() is not None or _is_listening(port))
            if process.poll() is not None:
                sys.exit(f"{' '.join(arguments)} failed:\n{log.read_text()}")
            yield Process(process.pid, port)
        finally:
            process.terminate()
            process.wait()


def program(name: str) -> str:
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit(f"{name} is not installed")


def wait_until(condition: Callable[[], object], pause: float = 0.02) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _free_port() -> int:
    return next(port for port in _PORTS if not _is_listening(port))
