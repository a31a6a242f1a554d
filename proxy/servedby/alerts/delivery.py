"""Delivers one notifier's notices in order, and keeps one that its service rejects from blocking the rest."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

import msgspec
import structlog

from servedby.alerts.notify import Notice, deliver, identify
from servedby.backoff import backoff
from servedby.config.schema import Notifier

log = structlog.get_logger()

FIRST_RETRY_SECONDS = 2.0
LONGEST_RETRY_SECONDS = 300.0

# apprise does not say whether a service was down, or rejected this one notice.
TRIES_IN_ORDER = 3  # Until a notice has failed this often, later ones about the same alert wait for it.
MOST_TIMES_PASSED = 3  # A notice is given up when it has failed this often while a later one was delivered.


class Waiting(msgspec.Struct, frozen=True):
    notice: Notice
    # Its row in the outbox. A notice about a database fault has none.
    row: tuple[int, str, str] | None = None


class Delivery:
    def __init__(self, remove: Callable[[Waiting], Awaitable[None]]) -> None:
        self._remove = remove
        self._task: asyncio.Task[None] | None = None
        self._passed: Counter[Waiting] = Counter()
        self._tried: set[Waiting] = set()
        self._tried_at = 0.0

        self.failures: Counter[Waiting] = Counter()

    @property
    def is_busy(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self, notifier: Notifier, queue: list[Waiting], now: float) -> None:
        """Go through the whole queue, if it holds something new or a retry is due."""
        self.failures = Counter({each: self.failures[each] for each in queue if each in self.failures})
        self._passed &= self.failures

        pause = backoff(min(self.failures.values(), default=0), FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        if queue and (now - self._tried_at >= pause or not self._tried.issuperset(queue)):
            self._tried, self._tried_at = set(queue), now
            self._task = asyncio.create_task(self._go_through(notifier, queue))

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _go_through(self, notifier: Notifier, queue: list[Waiting]) -> None:
        logger = log.bind(notifier=identify(notifier))
        failed: list[Waiting] = []
        passed: set[Waiting] = set()

        for waiting in queue:
            earlier = [each for each in failed if each.notice.key == waiting.notice.key]
            if any(self.failures[each] < TRIES_IN_ORDER for each in earlier):
                continue
            if not await deliver(notifier, waiting.notice):
                logger.warning("notice not delivered; will retry", title=waiting.notice.title)
                self.failures[waiting] += 1
                failed.append(waiting)
                continue

            logger.info("notice delivered", title=waiting.notice.title)
            await self._remove(waiting)
            self._passed.update(set(failed) - passed)
            passed.update(failed)

            # An earlier notice about the same alert is now out of date, so it is dropped too.
            for each in [
                each for each in failed if each in earlier or self._passed[each] >= MOST_TIMES_PASSED
            ]:
                logger.error("notice given up; its service takes others", title=each.notice.title)
                failed.remove(each)
                await self._remove(each)
