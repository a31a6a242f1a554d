"""Fitting in a child process.

A thread would not do: parsing holds the interpreter's lock for seconds, which would stall forwarding, and
the memory that it takes would stay with the serving process.
"""

import asyncio
import contextlib
import os
import sys
import threading
import time
from asyncio.subprocess import PIPE

import msgspec

from servedby.bank.fit import Fit, fit_snapshot
from servedby.bank.snapshot import Snapshot
from servedby.errors import UserError

NICENESS = 5  # Forwarding gets three times the child's share of a contested core, and a fit still ends.
PARENT_CHECK_SECONDS = 0.5


async def fit_in_child(snapshot: Snapshot) -> Fit:
    # -P keeps the working directory's modules out of the child.
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    request = await asyncio.to_thread(snapshot.to_bytes)

    try:
        child = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
        )
    except OSError as error:
        raise UserError(f"cannot start a process to fit the bank: {error.strerror}") from error

    try:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, child.pid, os.nice(0) + NICENESS)
        output, complaints = await child.communicate(request)
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.wait()

    if child.returncode:
        last_line = complaints.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_line or f"it ended with status {child.returncode}, perhaps for lack of memory"
        raise UserError(f"{snapshot.main.name}: fitting failed: {cause}")

    result: Fit | str = await asyncio.to_thread(msgspec.msgpack.decode, output, type=Fit | str)
    if isinstance(result, str):
        raise UserError(result)
    return result


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(PARENT_CHECK_SECONDS)
    os._exit(1)


def _main(parent: int) -> None:
    """Read a snapshot from stdin, and write its fit, or the reason that there is none, to stdout."""
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()

    result: Fit | str
    try:
        result = fit_snapshot(Snapshot.from_bytes(sys.stdin.buffer.read()))
    except UserError as error:
        result = str(error)
    sys.stdout.buffer.write(msgspec.msgpack.encode(result))


if __name__ == "__main__":
    _main(int(sys.argv[1]))
