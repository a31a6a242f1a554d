"""Keeps a running proxy's bank current, and keeps the last good one whatever goes wrong."""

import asyncio
import time
from collections.abc import Awaitable, Callable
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
        self._enrolled_seen: object = None
        self._reconfigured = asyncio.Event()

    def reconfigure(self, settings: BankSettings) -> None:
        """The present bank serves until the new settings give one. A reload also re-reads a local source."""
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
        await self._attempt(self._load_cached(loader))

        failures = 0
        while True:
            self._enrolled_seen = await asyncio.to_thread(self._enrolled.signature)
            failures = 0 if await self._attempt(self._refresh(loader)) else failures + 1
            self.settled.set()

            longest = LONGEST_RETRY_WITH_BANK if self.bank else LONGEST_RETRY_WITHOUT_BANK
            retry = backoff(failures, FIRST_RETRY_SECONDS, min(longest, settings.refresh))
            await self._watch_enrolled(loader, retry or settings.refresh)

    async def _load_cached(self, loader: Loader) -> None:
        if cached := await loader.cached_revision():
            bank = await loader.build(cached[0])
            self.checked_at = cached[1]
            self._adopt(bank)

    async def _refresh(self, loader: Loader) -> None:
        bank = await loader.refresh()
        self.checked_at, self.error = time.time(), None
        self._adopt(bank)

    async def _rebuild(self, loader: Loader) -> None:
        if self.bank:
            self._adopt(await loader.with_enrolled(self.bank.made_from))

    async def _watch_enrolled(self, loader: Loader, seconds: float) -> None:
        """Wait until a refresh is due, and meanwhile follow the enrolled batches."""
        due = time.monotonic() + seconds
        while (left := due - time.monotonic()) > 0:
            await asyncio.sleep(min(left, ENROLLED_POLL_SECONDS))
            signature = await asyncio.to_thread(self._enrolled.signature)
            if signature != self._enrolled_seen:
                self._enrolled_seen = signature
                await self._attempt(self._rebuild(loader))
                if self.error:
                    return  # Only a full refresh can show that all is well again.

    async def _attempt(self, step: Awaitable[None]) -> bool:
        try:
            await step
        except UserError as error:
            self.error = str(error)
            log.warning("bank not refreshed" if self.bank else "no bank yet", error=self.error)
        except Exception as error:
            self.error = f"unexpected {type(error).__name__} while loading the bank; see the log"
            log.exception("bank not refreshed")
        else:
            return True
        return False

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
