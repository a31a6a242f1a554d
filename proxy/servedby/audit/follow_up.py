"""One follow-up, from top to bottom: choose, begin, send, record.

It runs beside the target's rounds, and needs no lease: beginning moves the time of the next one.
"""

import asyncio
import math
import random
from collections.abc import Collection, Iterable
from typing import Protocol

import structlog
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit.budget import Reservation, follow_up_false_alarm_rate, probe_cost
from servedby.audit.journal import FollowUpSent, Round, latest_rounds
from servedby.audit.round import record_long_probe
from servedby.audit.schedule import CLOCK_TOLERANCE, JITTER, Trigger
from servedby.audit.settings import TargetSettings
from servedby.audit.state import States, TargetState, read_monitor
from servedby.audit.status import TargetStatus, TargetView
from servedby.config.schema import Target
from servedby.detectors.traffic import follow_up
from servedby.dialects.app_request import AppRequest, ReplyFacts
from servedby.errors import UserError
from servedby.probes.kinds.follow_up import ControlProbe, FollowUpProbe
from servedby.probes.result import ProbeResult
from servedby.probes.sender import Sender

log = structlog.get_logger()

GATHER_SECONDS = 60.0  # Requests are held from this long before a follow-up is due, to choose among.
RECHECK_SECONDS = 600.0  # After the budget said no.


class HeldRequests(Protocol):
    """The data plane's part."""

    def hold_for(self, models: Collection[tuple[str, str]]) -> None: ...

    def held(self, upstream: str, model: str) -> list[AppRequest]: ...

    def drop(self, upstream: str, model: str, requests: Collection[AppRequest]) -> None: ...


def models_to_hold(views: Iterable[TargetView]) -> set[tuple[str, str]]:
    """The upstreams and models whose follow-up is about to be due."""
    soon = (
        each
        for each in views
        if follow_up_due(each.target, each.status, each.now) < each.now + GATHER_SECONDS
    )
    return {(each.target.upstream, each.target.model) for each in soon}


def follow_up_ready_at(view: TargetView, requests: HeldRequests) -> float:
    """Never without a request, or while raw probes fail. Those that settle a doubt or learn come first."""
    target, status = view.target, view.status
    if (
        not requests.held(target.upstream, target.model)
        or not status.verdict.answered_at
        or status.failed_rounds
    ):
        return math.inf

    waits = view.next_turn.trigger is not Trigger.SCHEDULE and view.next_turn.at <= view.now
    return math.inf if waits else follow_up_due(target, status, view.now)


def follow_up_due(target: Target, status: TargetStatus, now: float) -> float:
    if target.follow_up is None:
        return math.inf

    latest, interval = status.followed_up_at, target.follow_up.interval
    if latest is None or latest > now + interval + CLOCK_TOLERANCE:
        return status.since or now
    return min(latest + interval, status.follow_up_wanted_at or math.inf)


class FollowUpRunner:
    def __init__(
        self, states: States, settings: TargetSettings, requests: HeldRequests, rng: random.Random
    ) -> None:
        assert settings.target.follow_up is not None
        self._states = states
        self._settings = settings
        self._target = settings.target
        self._follow_up = settings.target.follow_up
        self._requests = requests
        self._rng = rng

    async def run(self) -> None:
        raw, memory = await self._states.database.read(self._read)
        if raw is None:
            return

        probe = ControlProbe(raw.challenge) if memory.needs_control else await self._choose(raw, memory)
        if probe is None:
            return
        reservation = await self._states.edit(self._settings, lambda state: self._begin(state, probe))
        if reservation is None:
            return

        try:
            async with await asyncio.to_thread(self._sender, probe) as sender:
                [result] = await sender.send([probe])
        except UserError:  # The next round reports it.
            await self._states.database.write(reservation.settle, [])
        else:
            await self._record(reservation, probe, raw, result)

    def _read(self, connection: Connection) -> tuple[ProbeResult | None, follow_up.FollowUpMemory]:
        """A raw probe of the latest round. Its challenge is used again, because its count is known."""
        causes = (entry.cause for entry in latest_rounds(connection, self._target.name, 1, None))
        answered = [
            each for cause in causes if isinstance(cause, Round) for each in cause.probes if each.accepted
        ]
        memories = read_monitor(connection, self._target.name)[1].memories
        return next(iter(answered), None), getattr(memories, follow_up.DETECTOR.kind)

    async def _choose(self, raw: ProbeResult, memory: follow_up.FollowUpMemory) -> FollowUpProbe | None:
        """A kind of request at random, so that a rare one gets its turn. A doubt keeps to its own kind."""
        model, with_apps_key = (self._target.upstream, self._target.model), self._follow_up.key == "app"
        held = self._requests.held(*model)

        def by_kind() -> dict[str, list[FollowUpProbe]]:
            kinds: dict[str, list[FollowUpProbe]] = {}
            for request in held:
                probe = FollowUpProbe.of(raw.challenge, request, with_apps_key=with_apps_key)
                if probe and probe.input_tokens <= self._follow_up.max_input_tokens:
                    kinds.setdefault(probe.kind, []).append(probe)
            return kinds

        kinds, chosen = await asyncio.to_thread(by_kind), None
        if kinds:
            doubted = kinds.get(memory.last_sign.kind) if memory.last_sign else None
            chosen = self._rng.choice(doubted or self._rng.choice(list(kinds.values())))

        kept = {id(each.original) for kind in kinds.values() for each in kind if each is not chosen}
        self._requests.drop(*model, [each for each in held if id(each) not in kept])
        return chosen

    def _begin(self, state: TargetState, probe: FollowUpProbe | ControlProbe) -> Reservation | None:
        now, interval = state.now, self._follow_up.interval
        if follow_up_due(self._target, state.status, now) > now or not self._states.adopt_settings(state):
            return None

        size = state.status.probe_size
        original = probe.input_tokens if isinstance(probe, FollowUpProbe) else size.input_tokens
        estimate = probe_cost(self._target, original + size.input_tokens, size.output_tokens)
        unpaid = replace(self._states.reservation(self._settings, Trigger.FOLLOW_UP), estimate=estimate)

        paid = unpaid.charge(state.connection, 1)
        if isinstance(paid, str):
            again_at = now + min(interval, RECHECK_SECONDS)
            state.update(
                followed_up_at=now, follow_up_wanted_at=again_at, follow_up_failure=f"not sent: {paid}"
            )
            return None

        jitter = self._rng.uniform(-JITTER, JITTER) * interval
        state.update(followed_up_at=now + jitter, follow_up_wanted_at=None)
        return paid

    def _sender(self, probe: FollowUpProbe | ControlProbe) -> Sender:
        board = self._states.board
        sender = Sender.for_target(
            board.config, self._target, board.status(self._target.name).rejected_fields
        )
        if isinstance(probe, ControlProbe):
            return sender
        settings = replace(sender.settings, api=probe.original.api)
        return Sender(probe.endpoint(sender.endpoint), settings, sender.limits)

    async def _record(
        self,
        reservation: Reservation,
        probe: FollowUpProbe | ControlProbe,
        raw: ProbeResult,
        result: ProbeResult,
    ) -> None:
        bank = self._states.board.bank
        await self._states.catch_up(self._settings, bank)
        rate = follow_up_false_alarm_rate(self._states.board.config, self._target)

        is_control = isinstance(probe, ControlProbe)
        cause = FollowUpSent(
            policy=replace(self._states.policy(self._settings, bank), false_alarm_rate=rate),
            probes=(result,),
            original=probe.original.reply if isinstance(probe, FollowUpProbe) else ReplyFacts(raw.usage),
            raw_input_tokens=raw.usage.input_tokens,
            request_kind=probe.kind if isinstance(probe, FollowUpProbe) else "",
            shares_cache=self._follow_up.key == "app",
            is_control=is_control,
        )
        log.info("follow-up", target=self._target.name, outcome=result.outcome.value, control=is_control)
        await record_long_probe(
            self._states, self._settings, reservation, cause, result, "follow_up_failure", bank
        )
