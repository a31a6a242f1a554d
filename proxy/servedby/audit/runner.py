"""Takes one round from its lease and its charge, through the upstream, to its record."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import structlog

from servedby.audit import rounds
from servedby.audit.clerk import Clerk
from servedby.audit.clock import Clock
from servedby.audit.dossier import Dossier
from servedby.audit.rounds import Permit
from servedby.config.schema import Target
from servedby.errors import UserError
from servedby.fingerprint.challenges import Challenge
from servedby.probes.kinds.numbers import NumberProbe, load_challenges
from servedby.probes.result import ProbeResult
from servedby.probes.sender import Sender
from servedby.store import leases
from servedby.store.database import Database, StoreError

log = structlog.get_logger()

RECORD_RETRY_SECONDS = 1.0


class Runner:
    def __init__(self, clerk: Clerk, database: Database, clock: Clock) -> None:
        self._clerk = clerk
        self._database = database
        self._clock = clock
        self._holders: set[str] = set()

    async def run(self, target: Target) -> bool:
        """Send the target's round if it is still due and ours to send, and say whether it was."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                sender, own_challenges = await asyncio.to_thread(self._prepare, target)
                await stack.enter_async_context(sender)
            except UserError as error:
                reason = str(error)
                log.warning("round not sent", target=target.name, cause=reason)
                await self._clerk.edit(target, lambda dossier: rounds.skip(dossier, reason))
                return False

            purse = self._clerk.purse(target)
            permit = await self._clerk.edit(
                target, lambda dossier: rounds.begin(dossier, self._clerk.bank, own_challenges, purse)
            )
            if permit is not None:
                async with self._holding(permit.holder):
                    await self._record(permit, await self._send(sender, permit))
            return permit is not None

    async def renew_leases(self) -> None:
        while True:
            await asyncio.sleep(leases.RENEW_SECONDS)
            if self._holders:
                with contextlib.suppress(StoreError):
                    await self._database.write(leases.renew, list(self._holders), self._clock.now())

    @contextlib.asynccontextmanager
    async def _holding(self, holder: str) -> AsyncIterator[None]:
        """Keep a lease alive, and hand it back if its round is never going to be recorded."""
        self._holders.add(holder)
        try:
            yield
        except BaseException:
            await leases.hand_back(self._database, holder)
            raise
        finally:
            self._holders.discard(holder)

    def _prepare(self, target: Target) -> tuple[Sender, tuple[Challenge, ...]]:
        """Read the key and the operator's challenges anew, so that both can change with no reload."""
        source = self._clerk.config.target(target.reference or target.name) or target
        own_challenges = load_challenges(source.challenges) if source.challenges else ()
        return Sender.for_target(self._clerk.config, target), own_challenges

    async def _send(self, sender: Sender, permit: Permit) -> tuple[ProbeResult, ...]:
        async def may_retry() -> bool:
            with contextlib.suppress(StoreError):
                return await self._database.write(permit.purse.charge, 1) is None
            return False

        return await sender.send(list(map(NumberProbe, permit.questions.challenges)), may_retry=may_retry)

    async def _record(self, permit: Permit, probes: tuple[ProbeResult, ...]) -> None:
        """The answers are paid for, so hold on to them until the database takes them."""

        def finish(dossier: Dossier) -> None:
            rounds.finish(dossier, self._clerk.bank, permit, probes)

        while True:
            with contextlib.suppress(StoreError):
                return await self._clerk.edit(permit.purse.target, finish)
            await asyncio.sleep(RECORD_RETRY_SECONDS)
