"""Changes a target's dossier in one transaction, logs what that wrote, and brings the board up to date."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

import structlog
from sqlalchemy import Connection

from servedby.audit.board import Board
from servedby.audit.clock import Clock
from servedby.audit.dossier import Dossier
from servedby.audit.entries import Entry, Round
from servedby.audit.purse import Purse
from servedby.audit.schedule import Trigger
from servedby.bank.bank import Bank
from servedby.config.schema import Config, Target
from servedby.store.database import Database, StoreError

log = structlog.get_logger()

T = TypeVar("T")


class Clerk:
    """Holds the configuration and the bank that are in force."""

    def __init__(self, config: Config, database: Database, board: Board, clock: Clock) -> None:
        self.config = config
        self.bank: Bank | None = None
        self.news = asyncio.Event()  # Set by whatever may have made a round due.

        self._database = database
        self._board = board
        self._clock = clock

    async def edit(self, target: Target, change: Callable[[Dossier], T]) -> T:
        config = self.config

        def transaction(connection: Connection) -> tuple[T, list[Entry]]:
            with Dossier.open(connection, config, target, self._clock.now) as dossier:
                return change(dossier), dossier.written

        result, written = await self._database.write(transaction)
        for entry in written:
            _log(target, entry)

        with contextlib.suppress(StoreError):  # The change is made, whether or not we can read it back.
            await self._board.refresh(target.name)
        self.news.set()
        return result

    def purse(self, target: Target, trigger: Trigger = Trigger.SCHEDULE) -> Purse:
        sharing = self.config.targets if self.config.budget.is_set else (target,)
        sizes = {each.name: self._board.status(each.name).probe_size for each in sharing}
        return Purse(self.config, target, self._clock.steady(), sizes, trigger)


def _log(target: Target, entry: Entry) -> None:
    if isinstance(entry.cause, Round):
        log.info(
            "round",
            target=target.name,
            trigger=entry.cause.trigger.value,
            outcomes=[probe.outcome.value for probe in entry.cause.probes],
            prediction=entry.analysis and entry.analysis.prediction,
            identity=entry.verdict.identity.value,
            drift=entry.verdict.drift.value,
        )
    for event in entry.events:
        log.info(event.kind.value, target=target.name, summary=event.summary)
