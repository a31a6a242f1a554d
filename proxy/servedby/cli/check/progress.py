"""A check while it runs: each probe's progress on stderr, and the keys and signals that cancel it."""

import asyncio
import os
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from servedby.check.agent import AgentTest
from servedby.check.report import Mode
from servedby.check.rounds import LiveRound
from servedby.check.run import Work
from servedby.check.tokenizer import TokenizerProbe
from servedby.cli.shared.terminal import err, printable
from servedby.probes.result import Progress, Stage

BAR_WIDTH = 24


def exit_code_for(number: int) -> int:
    """As a shell reports a process that this signal ended."""
    return 128 + number


async def until_cancelled(work: Coroutine[Any, Any, None]) -> int | None:
    """Run ``work``. Return the exit code if q, Ctrl-C or SIGTERM cancelled it."""
    task = asyncio.create_task(work)
    received: list[int] = []

    def cancel(number: int) -> None:
        # Only the first counts: a second would interrupt the saving of what has arrived.
        if not received and task.cancel():
            received.append(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, cancel, number)

    with _on_q(partial(cancel, signal.SIGINT)), suppress(asyncio.CancelledError):
        await task
    return exit_code_for(received[0]) if received else None


@contextmanager
def watch(work: Work) -> Iterator[None]:
    """Animate on a terminal. Anywhere, leave one line for each probe."""
    live = Live(console=err, get_renderable=partial(_under_way, work), transient=True, redirect_stdout=False)
    try:
        if err.is_interactive:
            live.start(refresh=True)
        elif isinstance(work, AgentTest):
            work.on_request = lambda: err.print(_agent_status(work), style="dim")
        yield
    finally:
        live.stop()
        if isinstance(work, LiveRound):
            for label, expected, progress in _probes(work):
                line = Text.assemble(f"Round {work.index}, {label}: ", _status(progress, expected))
                err.print(line, style="dim", soft_wrap=True)


def _has_keyboard() -> bool:
    """A background job that touched the terminal would be stopped."""
    try:
        return sys.stdin is not None and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def _on_q(cancel: Callable[[], None]) -> Iterator[None]:
    if not _has_keyboard():
        yield
        return

    keyboard, loop = sys.stdin.fileno(), asyncio.get_running_loop()
    before = termios.tcgetattr(keyboard)

    def on_key() -> None:
        keys = os.read(keyboard, 64)
        if not keys or b"q" in keys.lower():
            cancel()

    tty.setcbreak(keyboard, termios.TCSANOW)
    loop.add_reader(keyboard, on_key)
    try:
        yield
    finally:
        loop.remove_reader(keyboard)
        termios.tcsetattr(keyboard, termios.TCSANOW, before)


def _under_way(work: Work) -> RenderableType:
    hint = "q cancels" if _has_keyboard() else "Ctrl-C cancels"
    if isinstance(work, TokenizerProbe):
        return Text(f"Tokenizer: {len(work.record.observations)} requests counted ({hint})")
    if isinstance(work, AgentTest):
        return Text(f"{_agent_status(work)} ({hint})")

    table = Table.grid(padding=(0, 2))
    for label, expected, progress in _probes(work):
        bar = ProgressBar(expected, progress.count if progress else 0, width=BAR_WIDTH)
        table.add_row(f"  {label}", bar, _status(progress, expected))
    return Group(Text(f"Round {work.index}: {time.time() - work.started_at:.0f} s ({hint})"), table)


def _agent_status(test: AgentTest) -> str:
    return f"Agent test: {test.doing}"


def _probes(live: LiveRound) -> Iterator[tuple[str, int, Progress | None]]:
    for mode, statuses in live.tries.items():
        side = "" if list(live.tries) == [Mode.RAW] else f"{mode} "
        for place, (challenge, tries) in enumerate(zip(live.challenges, statuses, strict=True), start=1):
            again = f", try {len(tries)}" if len(tries) > 1 else ""
            yield f"{side}probe {place}{again}", challenge.expected_count, tries[-1]


def _status(progress: Progress | None, expected: int) -> Text:
    if progress is None:
        return Text("not sent yet")
    if progress.stage is Stage.CANCELLED:
        return Text(f"cancelled after {progress.count} numbers")
    if (result := progress.result) is None:
        return Text(f"{progress.count} of {expected}" if progress.count else progress.stage)
    if not result.accepted:
        return Text(printable(f"failed: {result.detail}"), style="red not dim")
    seconds = result.finished_at - result.started_at
    return Text(f"{min(progress.count, expected)} of {expected} numbers in {seconds:.1f} s")
