"""Waiting for what other processes do, with a deadline and never a fixed sleep."""

import asyncio
import inspect
import socket
import time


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
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
