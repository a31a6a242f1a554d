"""Fitting in a child process.

A thread would not do: parsing holds the interpreter's lock for seconds, which would stall forwarding, and
the memory that it takes would stay with the serving process.
"""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE

import msgspec

from servedby.bank.fit import Fit, fit_snapshot
from servedby.bank.snapshot import Snapshot
from servedby.errors import UserError
from servedby.files import os_errors

NICENESS = 5  # Forwarding gets three times the child's share of a contested core, and a fit still ends.
PARENT_CHECK_SECONDS = 0.5


async def fit_in_child(snapshot: Snapshot) -> Fit:
    # -P keeps the working directory's modules out of the child.
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    with os_errors("cannot start a process to fit the bank"):
        child = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
        )

    try:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, child.pid, os.nice(0) + NICENESS)
        output, errors = await child.communicate(snapshot.to_bytes())
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()

    if child.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"fitting failed with status {child.returncode}, perhaps for lack of memory"
        raise UserError(last_line or f"{snapshot.main.name}: {cause}")
    return await asyncio.to_thread(msgspec.msgpack.decode, output, type=Fit)


if __name__ == "__main__":
    signal.signal(
        signal.SIGALRM, lambda *_: os.getppid() == int(sys.argv[1]) or sys.exit("the parent has ended")
    )
    signal.setitimer(signal.ITIMER_REAL, PARENT_CHECK_SECONDS, PARENT_CHECK_SECONDS)
    try:
        fit = fit_snapshot(Snapshot.from_bytes(sys.stdin.buffer.read()))
    except UserError as refusal:
        sys.exit(str(refusal))
    finally:
        signal.alarm(0)
    sys.stdout.buffer.write(msgspec.msgpack.encode(fit))
