"""Keeps a running proxy's bank current, and keeps the last good one whatever goes wrong."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog

from servedby.backoff import backoff
from servedby.bank.bank import Bank
from servedby.bank.enrolled import Enrolled
from servedby.bank.loader import Loader
from servedby.bank.site import is_site
from servedby.config.schema import BankSettings
from servedby.errors import UserError

FIRST_RETRY_SECONDS = 1.0  # Doubles with each failure, up to one of these:
LONGEST_RETRY_WITHOUT_BANK = 300.0
LONGEST_RETRY_WITH_BANK = 3600.0

ENROLLED_POLL_SECONDS = 10.0

log = structlog.get_logger()


class BankKeeper:
    def __init__(self, settings: BankSettings, data_dir: Path, on_change: Callable[[Bank], None]) -> None:
        self.bank: Bank | None = None
        self.checked_at: float | None = None  # When the source last gave a good bank, changed or not.
        self.error: str | None = None  # Why the latest attempt failed.
        self.settled = asyncio.Event()  # There is a bank, or the first attempt to get one has failed.

        self._settings = settings
        self._data_dir = data_dir
        self._on_change = on_change

        self._enrolled = Enrolled(data_dir)
        self._reconfigured = asyncio.Event()

    def reconfigure(self, settings: BankSettings) -> None:
        """The present bank is used until the new settings give one. A reload also re-reads a local source."""
        if settings != self._settings or not is_site(settings.source):
            self._settings = settings
            self._reconfigured.set()

    async def run(self) -> None:
        """Run until cancelled. Never raises."""
        while True:
            self._reconfigured.clear()
            async with asyncio.TaskGroup() as tasks:
                keeping = tasks.create_task(self._keep(self._settings))
                await self._reconfigured.wait()
                keeping.cancel()

    async def _keep(self, settings: BankSettings) -> None:
        loader = Loader(settings, self._data_dir, lambda text: log.warning("bank warning", detail=text))
        with self._noting_failure():
            if cached := await loader.cached():
                self._adopt(await loader.build(cached.revision))
                self.checked_at = cached.checked_at

        failures = 0
        while True:
            enrolled = await asyncio.to_thread(self._enrolled.signature)
            with self._noting_failure():
                bank = await loader.refresh()
                self.checked_at, self.error = time.time(), None
                self._adopt(bank)
            self.settled.set()

            failures = 0 if self.error is None else failures + 1
            longest = LONGEST_RETRY_WITH_BANK if self.bank else LONGEST_RETRY_WITHOUT_BANK
            retry = backoff(failures, FIRST_RETRY_SECONDS, min(longest, settings.refresh))
            await self._watch_enrolled(loader, enrolled, retry or settings.refresh)

    async def _watch_enrolled(self, loader: Loader, seen: object, seconds: float) -> None:
        """Wait until a refresh is due, and meanwhile rebuild the bank when the enrolled batches change."""
        due = time.monotonic() + seconds
        while (left := due - time.monotonic()) > 0:
            await asyncio.sleep(min(left, ENROLLED_POLL_SECONDS))
            if (signature := await asyncio.to_thread(self._enrolled.signature)) != seen:
                seen = signature
                with self._noting_failure():
                    if self.bank:
                        self._adopt(await loader.with_enrolled(self.bank.snapshot))
                if self.error:
                    return  # Only a full refresh can show that all is well again.

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.error = str(error)
            log.warning("bank not refreshed" if self.bank else "no bank yet", error=self.error)
        except Exception as error:
            self.error = f"unexpected {type(error).__name__} while loading the bank; see the log"
            log.exception("bank not refreshed")

    def _adopt(self, bank: Bank) -> None:
        if self.bank and (self.bank.digest, self.bank.source) == (bank.digest, bank.source):
            return

        self.bank = bank
        log.info(
            "bank loaded",
            source=bank.source,
            digest=bank.digest[:16],
            scorer=bank.scorer.name,
            models=len(bank.entries),
        )
        self.settled.set()
        self._on_change(bank)
