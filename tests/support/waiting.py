"""Waiting for what other processes do, with a deadline and never a fixed sleep."""

import asyncio
import contextlib
import inspect
import os
import random
import socket
import time

# Below the range from which the kernel picks ports, with a share for each of pytest's workers.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_unused_ports = list(range(15_000 + _WORKER, 32_000, _WORKERS))
random.SystemRandom().shuffle(_unused_ports)


async def eventually(check, timeout=60):
    """Return the first truthy result of ``check``, which may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        result = check()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result

        if time.monotonic() > deadline:
            code = check.__code__
            raise AssertionError(
                f"still {result!r} after {timeout} s: {code.co_filename}:{code.co_firstlineno}"
            )
        await asyncio.sleep(0.05)


def free_port():
    """A port that stays free: no other call in this run gets it, and no socket is given it by chance."""
    while True:
        port = _unused_ports.pop()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
