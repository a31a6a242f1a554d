"""A round's two transactions: before it is sent, and after it has come back.

The first takes the lease and charges the budget. The second records the answers, only if the lease is still
ours, and gives it up. A replica that dies in between has spent money, but leaves no half or doubled round.
"""

import hashlib
import random
import secrets
from collections import Counter
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit import budget
from servedby.audit.budget import ProbeSize
from servedby.audit.dossier import Dossier
from servedby.audit.entries import Round, decode_entry
from servedby.audit.probe import Outcome, ProbeResult
from servedby.audit.prober import request_settings
from servedby.audit.schedule import Request, Trigger, backoff
from servedby.audit.status import Counters, TargetStatus, decode_status
from servedby.bank.bank import Bank
from servedby.config import PROBES_PER_ROUND, Budget, Config, Target
from servedby.fingerprint.challenges import Challenge, ChallengePool, Wording
from servedby.store import journal, leases, spending, targets
from servedby.store.spending import Spend
from servedby.store.statements import serialise


class Purse(msgspec.Struct, frozen=True):
    """What it takes to charge one round's probes."""

    config: Config
    target: Target
    trigger: Trigger
    at: float  # On the steady clock.
    estimate: Spend  # Of one probe.
    sizes: Mapping[str, ProbeSize]

    def refusal(self, connection: Connection, probes: int) -> str | None:
        serialise(connection, "budget")
        among = [self.target.name] if self.config.budget == Budget() else None
        spent = spending.last_day(connection, self.at, among)
        return budget.refusal(
            self.config, self.target, self.estimate * probes, self.trigger, spent, self.sizes
        )

    def charge(self, connection: Connection, probes: int) -> str | None:
        """Charge probes that are about to be sent, or say why they may not be."""
        if reason := self.refusal(connection, probes):
            return reason
        self.adjust(connection, self.estimate * probes)
        return None

    def adjust(self, connection: Connection, amount: Spend) -> None:
        extra = self.trigger is not Trigger.SCHEDULE
        spending.charge(connection, self.target.name, self.at, amount, extra=extra)


class Claim(msgspec.Struct, frozen=True):
    """The right to send one round, already paid for."""

    holder: str
    purse: Purse
    request: Request | None
    started_at: float
    challenges: tuple[Challenge, ...]
    setup: str
    reference_round: int | None
    reference_probes: tuple[ProbeResult, ...]


def due_at(target: Target, status: TargetStatus, reference: TargetStatus | None, now: float) -> float:
    """A target with a reference waits a while for a round of it that it has not been compared with."""
    if reference is None or reference.latest_round != status.reference_round:
        return status.schedule.due_at(target.interval, now)

    schedule = replace(status.schedule, anchor=status.schedule.anchor or status.since or now)
    return schedule.due_at(target.interval, now, awaits_reference=True)


def purse_for(dossier: Dossier, trigger: Trigger, steady: float, sizes: Mapping[str, ProbeSize]) -> Purse:
    estimate = budget.expected_cost(dossier.target, dossier.status.probe_size)
    return Purse(dossier.config, dossier.target, trigger, steady, estimate, sizes)


def begin(
    dossier: Dossier,
    bank: Bank | None,
    own_challenges: tuple[Challenge, ...],
    steady: float,
    sizes: Mapping[str, ProbeSize],
) -> Claim | None:
    """Claim the target's round if it is due, nobody else is running it, and the budget allows it."""
    connection, target, now = dossier.connection, dossier.target, dossier.now
    reference = decode_status(targets.read_status(connection, target.reference)) if target.reference else None
    if due_at(target, dossier.status, reference, now) > now:
        return None

    holder = secrets.token_hex(8)
    if not leases.acquire(connection, f"target:{target.name}", holder, now):
        return None

    dossier.catch_up(bank)
    schedule = dossier.status.schedule
    purse = purse_for(dossier, schedule.trigger(target.interval, now), steady, sizes)
    reason = purse.charge(connection, PROBES_PER_ROUND)
    if purse.trigger is Trigger.SCHEDULE:
        dossier.update(budget_refusal=reason)
    if reason is not None:
        dossier.update(schedule=schedule.refused(purse.trigger, target.interval, now))
        leases.release(connection, holder)
        return None

    pool = ChallengePool(_frozen_wordings(dossier, bank), own_challenges)
    position = reference.latest_round if reference else None
    trusted = _reference_probes(dossier, position)
    challenges = tuple(probe.challenge for probe in trusted) or pool.draw(
        random.SystemRandom(), PROBES_PER_ROUND
    )
    return Claim(holder, purse, schedule.request, now, challenges, _setup(dossier, pool), position, trusted)


def finish(dossier: Dossier, bank: Bank | None, claim: Claim, probes: tuple[ProbeResult, ...]) -> None:
    if not leases.release(dossier.connection, claim.holder):
        return

    dossier.catch_up(bank)
    _settle(dossier, claim.purse, probes)

    answered = any(probe.accepted for probe in probes)
    failure = next((_describe(probe) for probe in probes if not probe.accepted), None)
    retry_after = max((probe.retry_after or 0 for probe in probes), default=0)
    _reschedule(dossier, claim.purse.trigger, claim.started_at, claim.request, answered, failure, retry_after)

    cause = Round(
        trigger=claim.purse.trigger,
        settings=request_settings(dossier.target),
        policy=dossier.policy(bank, claim.setup),
        seed=secrets.randbits(48),  # Exact in any reader of JSON.
        probes=tuple(replace(probe, numbers=()) for probe in probes),
        reference_probes=claim.reference_probes,
    )
    entry = dossier.record(cause, bank)
    dossier.remember(setup=claim.setup)
    dossier.update(latest_round=entry.position, reference_round=claim.reference_round)

    if answered:
        dossier.update(last_round_at=dossier.now, round_seconds=_seconds(claim, dossier))
    if answered and bank is not None:
        dossier.update(last_judged_at=dossier.now)


def skip(dossier: Dossier, reason: str) -> None:
    """Count a round that could not be sent, for want of its key or its challenges. It costs nothing."""
    dossier.catch_up(None)
    _reschedule(dossier, Trigger.SCHEDULE, dossier.now, dossier.status.schedule.request, False, reason, 0)


def _reschedule(
    dossier: Dossier,
    trigger: Trigger,
    started_at: float,
    served: Request | None,
    answered: bool,
    failure: str | None,
    retry_after: float,
) -> None:
    failed_rounds = 0 if answered else dossier.status.failed_rounds + 1
    pause = backoff(dossier.target.interval, failed_rounds, retry_after)
    schedule = dossier.status.schedule.after_round(trigger, served, started_at, dossier.now, pause)
    dossier.update(schedule=schedule, failed_rounds=failed_rounds, last_failure=failure)


def _settle(dossier: Dossier, purse: Purse, probes: tuple[ProbeResult, ...]) -> None:
    """Replace the estimate by what the probes really cost. A broken first attempt stays at the estimate."""
    size, counters = dossier.status.probe_size, dossier.status.counters
    bills = [_bill(probe, size) for probe in probes]
    for probe, bill in zip(probes, bills, strict=True):
        if probe.accepted:
            size = size.including(*bill)

    sent = [bill for probe, bill in zip(probes, bills, strict=True) if probe.attempts]
    actual = sum((budget.probe_cost(dossier.target, *bill) for bill in sent), Spend())
    purse.adjust(dossier.connection, actual - purse.estimate * PROBES_PER_ROUND)

    totals = Counters(
        rounds=counters.rounds + 1,
        probes=dict(Counter(counters.probes) + Counter(probe.outcome.value for probe in probes)),
        input_tokens=counters.input_tokens + sum(bill[0] for bill in bills),
        output_tokens=counters.output_tokens + sum(bill[1] for bill in bills),
        cost=counters.cost + actual.cost,
    )
    dossier.update(probe_size=size, counters=totals)


def _bill(probe: ProbeResult, usual: ProbeSize) -> tuple[int, int]:
    """A reply with no usage may hide its reasoning, so it is taken to cost no less than the usual one."""
    input_tokens, output_tokens = probe.billed_tokens
    if probe.usage.output_tokens is None and (probe.accepted or probe.outcome is Outcome.TIMEOUT):
        return input_tokens, max(output_tokens, round(usual.output_tokens))
    return input_tokens, output_tokens


def _frozen_wordings(dossier: Dossier, bank: Bank | None) -> tuple[Wording, ...]:
    """Keep the baseline's wordings through bank refreshes, unless the bank has none of them any more."""
    frozen = dossier.memory.wordings
    if bank is not None and bank.wordings and not set(frozen) & set(bank.wordings):
        dossier.remember(wordings=bank.wordings)
    return dossier.memory.wordings


def _reference_probes(dossier: Dossier, position: int | None) -> tuple[ProbeResult, ...]:
    """The reference's latest probes, unless this target was compared with them already."""
    if dossier.target.reference is None or position is None or position == dossier.status.reference_round:
        return ()

    text = journal.read_entry(dossier.connection, dossier.target.reference, position)
    cause = decode_entry(text).cause if text else None
    return cause.probes if isinstance(cause, Round) else ()


def _setup(dossier: Dossier, pool: ChallengePool) -> str:
    """A digest of all that we control and that may shift the answers. Header values may be rotating keys."""
    target = dossier.target
    reference = dossier.config.target(target.reference) if target.reference else None
    parts = (
        request_settings(target),
        sorted(target.headers),
        pool.digest,
        reference and (reference.upstream, request_settings(reference)),
    )
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:16]


def _seconds(claim: Claim, dossier: Dossier) -> float:
    """How long the round took, within reason: the clock may have jumped meanwhile."""
    return min(max(dossier.now - claim.started_at, 0), PROBES_PER_ROUND * dossier.target.timeout)


def _describe(probe: ProbeResult) -> str:
    return f"{probe.outcome}: {probe.detail}" if probe.detail else probe.outcome.value
