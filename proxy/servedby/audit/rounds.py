"""A round's two transactions: before it is sent, and after it has come back.

The first takes the lease and charges the budget. The second records the answers, only if the lease is still
ours, and gives it up. A replica that dies in between has spent money, but leaves no half or doubled round.
"""

import secrets

import msgspec
from msgspec.structs import replace

from servedby.audit.dossier import Dossier
from servedby.audit.entries import Round
from servedby.audit.purse import Purse
from servedby.audit.questions import Questions, choose_questions
from servedby.audit.schedule import Turn, backoff
from servedby.audit.status import TargetStatus, decode_status
from servedby.bank.bank import Bank
from servedby.config.schema import PROBES_PER_ROUND, Target
from servedby.fingerprint.challenges import Challenge
from servedby.fingerprint.identity import IdentityState
from servedby.probes.result import ProbeResult
from servedby.probes.sender import request_settings
from servedby.store import leases, targets

SEED_BITS = 48  # Exact in any reader of JSON.


class Permit(msgspec.Struct, frozen=True):
    """The right to send one round, already paid for."""

    holder: str
    turn: Turn
    purse: Purse
    questions: Questions


def due_at(target: Target, status: TargetStatus, reference: TargetStatus | None, now: float) -> float:
    """A target with a reference waits a while for a round of it that it has not been compared with."""
    if reference is None or reference.latest_round != status.reference_round:
        return status.schedule.due_at(target.interval, now)

    schedule = replace(status.schedule, anchor=status.schedule.anchor or status.since or now)
    return schedule.due_at(target.interval, now, awaits_reference=True)


def begin(
    dossier: Dossier, bank: Bank | None, own_challenges: tuple[Challenge, ...], purse: Purse
) -> Permit | None:
    """Take the target's round if it is due, nobody else is running it, and the budget allows it."""
    connection, target, now = dossier.connection, dossier.target, dossier.now
    holder = _take_turn(dossier)
    if holder is None:
        return None

    dossier.catch_up(bank)
    turn = dossier.status.schedule.turn(target.interval, now)
    purse = replace(purse, trigger=turn.trigger)
    refusal = purse.charge(connection, PROBES_PER_ROUND)
    if turn.is_scheduled:
        dossier.update(budget_refusal=refusal)
    if refusal is not None:
        dossier.update(schedule=dossier.status.schedule.refused(turn, target.interval))
        leases.release(connection, holder)
        return None

    reference = _reference_status(dossier)
    reference_round = reference.latest_round if reference else None
    return Permit(holder, turn, purse, choose_questions(dossier, bank, own_challenges, reference_round))


def finish(dossier: Dossier, bank: Bank | None, permit: Permit, probes: tuple[ProbeResult, ...]) -> None:
    if not leases.release(dossier.connection, permit.holder):
        return

    dossier.catch_up(bank)
    permit.purse.settle(dossier, probes)

    answered = any(probe.accepted for probe in probes)
    failure = next((_describe(probe) for probe in probes if not probe.accepted), None)
    dossier.update(failed_rounds=0 if answered else dossier.status.failed_rounds + 1, last_failure=failure)
    _reschedule(dossier, permit.turn, retry_after=max(probe.retry_after or 0 for probe in probes))

    questions = permit.questions
    cause = Round(
        trigger=permit.turn.trigger,
        settings=request_settings(dossier.target),
        policy=dossier.policy(bank, questions.setup),
        seed=secrets.randbits(SEED_BITS),
        probes=tuple(replace(probe, numbers=()) for probe in probes),  # They are read from the text.
        reference_probes=questions.reference_probes,
    )
    entry = dossier.record(cause, bank)
    dossier.remember(setup=questions.setup)
    dossier.update(latest_round=entry.position, reference_round=questions.reference_round)

    looks_foreign = entry.analysis and entry.analysis.prediction not in (None, entry.verdict.expected)
    if looks_foreign or entry.verdict.identity is not IdentityState.MISMATCH:
        dossier.update(mismatch_is_inherited=False)

    if answered:
        longest = PROBES_PER_ROUND * dossier.target.timeout  # The clock may have jumped meanwhile.
        seconds = min(max(dossier.now - permit.turn.started_at, 0), longest)
        judged_at = dossier.now if bank else dossier.status.last_judged_at
        dossier.update(last_round_at=dossier.now, last_judged_at=judged_at, round_seconds=seconds)


def skip(dossier: Dossier, reason: str) -> None:
    """Count the round that is due as failed, with nothing sent, unless another replica has taken it."""
    holder = _take_turn(dossier)
    if holder is None:
        return
    leases.release(dossier.connection, holder)

    dossier.catch_up(None)
    dossier.update(failed_rounds=dossier.status.failed_rounds + 1, last_failure=reason)
    _reschedule(dossier, dossier.status.schedule.turn(dossier.target.interval, dossier.now), retry_after=0)


def _take_turn(dossier: Dossier) -> str | None:
    """The new holder of the target's lease, if a round is due and nobody else is running it."""
    target, now = dossier.target, dossier.now
    if due_at(target, dossier.status, _reference_status(dossier), now) > now:
        return None

    holder = secrets.token_hex(8)
    return holder if leases.acquire(dossier.connection, f"target:{target.name}", holder, now) else None


def _reference_status(dossier: Dossier) -> TargetStatus | None:
    name = dossier.target.reference
    return decode_status(targets.read_status(dossier.connection, name)) if name else None


def _reschedule(dossier: Dossier, turn: Turn, retry_after: float) -> None:
    pause = backoff(dossier.target.interval, dossier.status.failed_rounds, retry_after)
    dossier.update(schedule=dossier.status.schedule.after(turn, dossier.now, pause))


def _describe(probe: ProbeResult) -> str:
    return f"{probe.outcome}: {probe.detail}" if probe.detail else probe.outcome.value
