"""One follow-up, from top to bottom: choose, begin, send, record.

It runs beside the target's rounds, and needs no lease: beginning moves the time of the next one.
"""

import asyncio
import math
import random
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Protocol

import structlog
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit.budget import Reservation, follow_up_false_alarm_rate, probe_cost
from servedby.audit.journal import FollowUpSent, Round, latest_rounds
from servedby.audit.long_probe import record_long_probe
from servedby.audit.schedule import CLOCK_TOLERANCE, JITTER, Trigger
from servedby.audit.settings import TargetSettings
from servedby.audit.state import States, TargetState, read_monitor
from servedby.audit.status import TargetStatus, TargetView
from servedby.config.schema import Target
from servedby.detectors.traffic.follow_up import DETECTOR, Check, FollowUpMemory
from servedby.dialects.app_request import AppRequest, ReplyFacts
from servedby.errors import UserError
from servedby.probes.kinds.follow_up import ControlProbe, FollowUpProbe
from servedby.probes.result import ProbeResult
from servedby.probes.sender import Sender

log = structlog.get_logger()

GATHER_SECONDS = 60.0  # Requests are held from this long before a follow-up is due, to choose among.
RECHECK_SECONDS = 600.0  # After the budget said no.
REST_SECONDS = 0.5  # After no request would do, so that a stream of such requests is not read one by one.

# How long a doubt waits for a request like the one that raised it. Others would end it, and prove nothing.
ALIKE = 0.5  # The same kind, and within a factor of two in size.
PATIENCE_INTERVALS = 2
LONGEST_PATIENCE = 300.0

# A scorer repeats its mistakes on one wording, so follow-ups draw on this many probes' challenges.
RAW_PROBES = 4


class HeldRequests(Protocol):
    """The data plane's part."""

    def hold_for(self, models: Collection[tuple[str, str]]) -> None: ...

    def held(self, upstream: str, model: str) -> list[AppRequest]: ...

    def drop(self, upstream: str, model: str, requests: Collection[AppRequest]) -> None: ...


def models_to_hold(views: Iterable[TargetView], following: Container[str]) -> set[tuple[str, str]]:
    """The upstreams and models whose follow-up is about to be due, or is under way and may raise a doubt."""
    return {
        (each.target.upstream, each.target.model)
        for each in views
        if each.target.name in following
        or follow_up_due(each.target, each.status, each.now) < each.now + GATHER_SECONDS
    }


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


def choose(
    probes: Sequence[FollowUpProbe], memory: FollowUpMemory, rng: random.Random, *, last_failed: bool
) -> FollowUpProbe:
    """The request least like those checked lately, or in a doubt the one most like that which raised it."""
    shuffled = rng.sample(probes, len(probes))
    if sign := memory.last_sign:
        return min(shuffled, key=lambda probe: _distance(probe, sign))

    # A follow-up that fails leaves no check, so requests like it would be first in line for ever.
    checks = () if last_failed else memory.checks
    return max(shuffled, key=lambda probe: min((_distance(probe, each) for each in checks), default=0))


def _distance(probe: FollowUpProbe, check: Check) -> float:
    """One for another kind of request, and one for each factor of four in size."""
    tokens = probe.original.reply.usage.input_tokens
    return (probe.kind != check.kind) + abs(math.log((tokens or 1) / (check.tokens or 1), 4))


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
        view = self._states.board.view(self._target.name)
        raw_probes, memory = await self._states.database.read(self._read)
        probe: FollowUpProbe | ControlProbe | None = None
        if view and raw_probes:
            raw = self._rng.choice(raw_probes)
            probe = (
                ControlProbe(raw.challenge) if memory.needs_control else await self._take(raw, memory, view)
            )
        if probe is None:
            await asyncio.sleep(REST_SECONDS)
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

    def _read(self, connection: Connection) -> tuple[list[ProbeResult], FollowUpMemory]:
        """The latest raw probes. Their challenges are used again, because their counts are known."""
        name = self._target.name
        since = self._states.board.status(name).since or 0
        entries = latest_rounds(connection, name, RAW_PROBES, None)
        rounds = [each.cause for each in entries if isinstance(each.cause, Round) and each.at >= since]
        alike = (each for each in rounds if each.policy.setup == rounds[0].policy.setup)
        answered = [probe for each in alike for probe in each.probes if probe.accepted]
        counted = [probe for probe in answered if probe.usage.input_tokens]

        memories = read_monitor(connection, name)[1].memories
        return (counted or answered)[:RAW_PROBES], DETECTOR.memory_in(memories)

    async def _take(self, raw: ProbeResult, memory: FollowUpMemory, view: TargetView) -> FollowUpProbe | None:
        """Choose one of the held requests, and let go of it and of those that are of no use."""
        model, with_apps_key = (self._target.upstream, self._target.model), self._follow_up.key == "app"
        held, sign = self._requests.held(*model), memory.last_sign
        waited = view.now - follow_up_due(self._target, view.status, view.now)
        patience = min(PATIENCE_INTERVALS * self._follow_up.interval, LONGEST_PATIENCE)
        awaited = sign if waited < patience else None

        def usable() -> list[FollowUpProbe]:
            probes = (FollowUpProbe.of(raw.challenge, each, with_apps_key=with_apps_key) for each in held)
            fit = [each for each in probes if each and each.input_tokens <= self._follow_up.max_input_tokens]
            return [] if awaited and all(_distance(each, awaited) > ALIKE for each in fit) else fit

        probes, last_failed = await asyncio.to_thread(usable), view.status.follow_up_failure is not None
        chosen = choose(probes, memory, self._rng, last_failed=last_failed) if probes else None

        kept = {id(each.original) for each in probes if each is not chosen}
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
        sender = self._states.sender(self._settings)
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
        await record_long_probe(self._states, self._settings, reservation, cause, bank)
