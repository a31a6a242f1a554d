"""Structured logs on stderr: JSON lines, or colour on a terminal."""

import atexit
import contextlib
import logging
import os
import queue
import select
import sys
import threading

import structlog
from structlog.typing import Processor

MOST_WAITING_LINES = 1000  # Room for a line from each of several hundred targets at once.
FLUSH_SECONDS = 1.0


class LogWriter:
    """A file whose ``write`` never waits and never fails, though its reader stalls or its disk is full."""

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0

        self._descriptor = descriptor
        self._waiting: queue.Queue[str | threading.Event] = queue.Queue(MOST_WAITING_LINES)

    def start(self) -> None:
        threading.Thread(target=self._run, name="log", daemon=True).start()
        atexit.register(self.finish)

    def write(self, line: str) -> None:
        try:
            self._waiting.put_nowait(line)
        except queue.Full:
            self.dropped_lines += 1

    def flush(self) -> None:
        """Loggers call this after every line, so it must not wait."""

    def finish(self) -> None:
        """Give the lines that wait a moment to get out, before the process ends."""
        written = threading.Event()
        with contextlib.suppress(queue.Full):
            self._waiting.put(written, timeout=FLUSH_SECONDS)
            written.wait(FLUSH_SECONDS)

    def _run(self) -> None:
        while True:
            line = self._waiting.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            try:
                self._write_all(line.encode(errors="backslashreplace"))
            except OSError:
                self.dropped_lines += 1

    def _write_all(self, data: bytes) -> None:
        """Not through ``sys.stderr``, whose lock a stalled write would hold against the process's exit."""
        while data:
            select.select([], [self._descriptor], [])  # Our parent may have made it non-blocking.
            data = data[os.write(self._descriptor, data) :]


STDERR = LogWriter(2)


def configure_logging(level: int = logging.INFO) -> None:
    STDERR.start()

    # Tracebacks never show local variables, which may hold keys and prompts.
    renderers: list[Processor] = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    if sys.stderr.isatty():
        renderers = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]

    stamps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
    ]
    structlog.configure(
        processors=[*stamps, *renderers],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(STDERR),  # type: ignore[arg-type]
    )

    libraries = logging.StreamHandler(STDERR)
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=stamps,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *renderers],
        )
    )
    logging.basicConfig(handlers=[libraries], level=logging.WARNING, force=True)
    logging.captureWarnings(True)

    # apprise quotes notifier URLs, which are credentials. We report its failures ourselves.
    logging.getLogger("apprise").disabled = True
