"""The loads, each of which measures one proxy. A failed request ends the run."""

import contextlib
import json
import re
import selectors
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.forwarding.conversation import AGENT_MODEL, Step
from benchmarks.forwarding.processes import KEY, PATIENCE_SECONDS, Process, program
from benchmarks.forwarding.upstream import MODEL
from servedby.files import MIB

CONNECTIONS = 32
PACED_STREAMS = 200
OPEN_STREAMS = 2000
EVENTS_BEFORE_WEIGHING = 80  # Enough to fill what the observer keeps of each stream.
UPLOAD_MIB = 512
PINGS_A_SECOND = 200

PATH = "/v1/chat/completions"
BODY = json.dumps({"messages": [{"role": "user", "content": "word " * 395}], "model": MODEL})
# A closed tokenizer and a language other than English need both of the public vocabularies.
FIRST_BODY = json.dumps({"messages": [{"role": "user", "content": "Grüße " * 50}], "model": AGENT_MODEL})
HEADERS = {
    "Authorization": f"Bearer {KEY}",
    "Content-Type": "application/json",
    "Accept": "application/json",
    "Accept-Encoding": "gzip, deflate",
    "User-Agent": "benchmark/1.0",
}


@dataclass(frozen=True)
class Rate:
    count: int
    seconds: float
    cpu_seconds: float  # The proxy's own, which other work on the machine disturbs far less.


def hammer(proxy: Process, query: str, seconds: int) -> Rate:
    """As many requests as wrk can make."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(f'wrk.method = "POST"\nwrk.body = [==[{BODY}]==]\n')
        script.flush()
        command = [program("wrk"), "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "-s", script.name]
        command += [f"-H{name}: {value}" for name, value in HEADERS.items()]

        before = proxy.cpu_seconds()
        report = subprocess.check_output([*command, f"http://127.0.0.1:{proxy.port}{PATH}{query}"], text=True)

    totals = re.search(r"(\d+) requests in ([\d.]+)s", report)
    if not totals or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(report)
    return Rate(int(totals[1]), float(totals[2]), proxy.cpu_seconds() - before)


def paced_events(proxy: Process, seconds: int) -> Rate:
    """Streams as models write them, one event a packet, at a pace that every proxy can keep."""
    with _streams(proxy, PACED_STREAMS) as read_events:
        for _ in range(PACED_STREAMS):
            read_events()
        count, before, start = 0, proxy.cpu_seconds(), time.monotonic()
        while time.monotonic() - start < seconds:
            count += read_events()
        return Rate(count, seconds, proxy.cpu_seconds() - before)


def converse(proxy: Process, script: dict[int, Step]) -> int:
    """One agent, which reads each stream to its end and goes on at once. Returns the number of its reads."""
    reads = 0
    with _connect(proxy) as connection:
        for number, step in script.items():
            own = {"X-Step": str(number), "anthropic-version": "2023-06-01"}
            connection.sendall(_head("/v1/messages", len(step.request), own) + step.request)
            latest = _check(connection.recv(65536))
            while not latest.endswith(b"\r\n0\r\n\r\n"):
                latest = latest[-8:] + (connection.recv(65536) or _check(b""))
                reads += 1
    return reads


def bytes_a_stream(proxy: Process) -> float:
    before = proxy.resident_bytes()
    with _streams(proxy, OPEN_STREAMS) as read_events:
        count = 0
        while count < OPEN_STREAMS * EVENTS_BEFORE_WEIGHING:
            count += read_events()
        return (proxy.resident_bytes() - before) / OPEN_STREAMS


def bytes_for_upload(proxy: Process) -> int:
    """The most that memory grew at any point."""
    before = peak = proxy.resident_bytes()
    with _connect(proxy) as connection:
        connection.sendall(
            _head("/v1/files", UPLOAD_MIB * MIB, {"Content-Type": "multipart/form-data; boundary=x"})
        )
        for _ in range(UPLOAD_MIB):
            connection.sendall(b"-" * MIB)
            peak = max(peak, proxy.resident_bytes())
        _read_reply(connection)
    return peak - before


def first_traffic(proxy: Process) -> list[float]:
    """The latencies while the tokenizers load, which happens once in a proxy's life."""
    return latencies(proxy, after(1), first=FIRST_BODY)


def after(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def latencies(proxy: Process, is_over: Callable[[], bool], first: str = BODY) -> list[float]:
    """Sorted. Each counts from when its request was due, so a stall delays all those behind it too."""
    request, found = _request(""), []
    with _connect(proxy) as connection:
        connection.sendall(_request("", first))
        _read_reply(connection)

        due = time.perf_counter()
        while not is_over():
            due += 1 / PINGS_A_SECOND
            if (early := due - time.perf_counter()) > 0:
                time.sleep(early)
                due = time.perf_counter()  # Our own oversleeping is not the proxy's delay.
            connection.sendall(request)
            _read_reply(connection)
            found.append(time.perf_counter() - due)
    return sorted(found)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


@contextlib.contextmanager
def _streams(proxy: Process, count: int) -> Iterator[Callable[[], int]]:
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        connections = [stack.enter_context(_connect(proxy)) for _ in range(count)]
        for connection in connections:
            connection.sendall(_request("?paced"))
        for connection in connections:
            _check(connection.recv(MIB))
            selector.register(connection, selectors.EVENT_READ, connection)

        def read_events() -> int:
            pieces = [key.data.recv(65536) for key, _ in selector.select(PATIENCE_SECONDS)]
            if not pieces or not all(pieces):
                raise RuntimeError("a stream ended or stalled")
            return sum(piece.count(b"\n\n") for piece in pieces)

        yield read_events


def _connect(proxy: Process) -> socket.socket:
    return socket.create_connection(("127.0.0.1", proxy.port), PATIENCE_SECONDS)


def _head(target: str, length: int, own: dict[str, str]) -> bytes:
    headers = HEADERS | {"Host": "proxy", "Content-Length": str(length)} | own
    lines = [f"POST {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode()


def _request(query: str, body: str = BODY) -> bytes:
    return _head(PATH + query, len(body), {}) + body.encode()


def _read_reply(connection: socket.socket) -> None:
    reply = _check(connection.recv(65536))
    while not reply.endswith(b"}"):
        reply += connection.recv(65536) or _check(b"")


def _check(start: bytes) -> bytes:
    if not start.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"a request failed: {start!r}")
    return start
