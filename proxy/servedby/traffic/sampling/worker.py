"""Measures exchanges in a thread of its own, behind a bounded queue that drops and counts."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from servedby.token_bucket import TokenBucket
from servedby.traffic.body import MOST_COPIED_BYTES
from servedby.traffic.faults import log_fault
from servedby.traffic.inflate import inflate_whole
from servedby.traffic.memory import Hold, Memory
from servedby.traffic.sampling.measure import Measurement, Measurer, Recorded

MOST_WAITING = 256
CLOSING_SECONDS = 2.0

# Seconds of processor time. The thread shares the GIL with forwarding, so past a first burst it gets a tenth
# of a core, which is enough for about a hundred agents' exchanges a second.
PROCESSOR_TIME = TokenBucket(10.0, rate=0.1)

# Gets the exchange with its request inflated, and its measurement. That is None after a fault.
Done = Callable[[Recorded, Measurement | None], None]


class _Job(Struct):
    exchange: Recorded
    encoding: str  # Of the request.
    done: Done
    hold: Hold


class Worker:
    """Call it on the event loop, which is also where the results arrive, in the order of the calls."""

    def __init__(self, memory: Memory) -> None:
        self.measurer = Measurer()
        self.waiting = 0
        self.measured = 0
        self.dropped = 0  # For want of room in the queue, of memory or of processor time, or by a fault.

        self._memory = memory
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._full_at = 0.0
        self._thread: threading.Thread | None = None

    def offer(self, exchange: Recorded, encoding: str, done: Done) -> bool:
        """Return whether it will be measured. Its request is as it was sent, in this content encoding."""
        hold = self._memory.hold()
        size = len(exchange.request) + (len(exchange.reply) if isinstance(exchange.reply, bytes) else 0)
        has_time = PROCESSOR_TIME.left(self._full_at, time.monotonic()) > 0
        if self.waiting >= MOST_WAITING or not has_time or not hold.resize(size):
            self.dropped += 1
            return False

        if self._thread is None:
            loop = asyncio.get_running_loop()
            self._thread = threading.Thread(target=self._work, args=(loop,), name="measuring", daemon=True)
            self._thread.start()
        self.waiting += 1
        self._jobs.put(_Job(exchange, encoding, done, hold))
        return True

    async def close(self) -> None:
        """Finish what waits, so that its estimates reach the ledger."""
        if thread := self._thread:
            self._thread = None
            self._jobs.put(None)
            await asyncio.to_thread(thread.join, CLOSING_SECONDS)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while job := self._jobs.get():
            start, measurement = time.thread_time(), None
            try:
                if job.encoding:
                    request = inflate_whole(job.exchange.request, job.encoding, MOST_COPIED_BYTES)
                    job.exchange = replace(job.exchange, request=request or b"")
                measurement = self.measurer.measure(job.exchange)
            except Exception as error:
                log_fault("measuring an exchange", error)

            try:
                loop.call_soon_threadsafe(self._finish, job, measurement, time.thread_time() - start)
            except RuntimeError:  # The loop has closed.
                return
            del job  # An app's text must not stay here until the next exchange comes.

    def _finish(self, job: _Job, measurement: Measurement | None, seconds: float) -> None:
        job.hold.release()
        self.waiting -= 1
        self._full_at = PROCESSOR_TIME.take(self._full_at, time.monotonic(), seconds)
        self.measured += measurement is not None
        self.dropped += measurement is None
        try:
            job.done(job.exchange, measurement)
        except Exception as error:
            log_fault("recording a measurement", error)
