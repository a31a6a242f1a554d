"""When a target served the wrong model: a pure step from each journal entry to the spell that it is part of.

A spell opens when a page or a confirmed mismatch stands, and ends when none does. Both come some answers
after the change itself, so a spell also keeps the answers on either side of its start and of its end.
"""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from servedby.audit.journal import Acceptance, Entry, FollowUpSent, Restart, Round, probes_of
from servedby.config.schema import Price, Target
from servedby.detectors import attribution, identity
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Topic
from servedby.detectors.monitor import Step
from servedby.detectors.rules import Models
from servedby.detectors.table import DETECTORS
from servedby.detectors.traffic import follow_up
from servedby.detectors.verdict import TrafficState, Verdict
from servedby.fingerprint.drift import LONGEST, DriftState
from servedby.fingerprint.identity import IdentityState

SAME_INCIDENT_WITHIN = 86_400
RECENT_FOR = 7 * 86_400  # How long the overview shows an incident that is over.

_MISMATCH = identity.DETECTOR.kind


class Basis(StrEnum):
    """What tells a spell's good answers from its bad ones."""

    IDENTITY = "identity"
    DRIFT = "drift"  # It judges a window of answers at once, so its dates are a window less exact.
    FOLLOW_UPS = "follow_ups"


class Ending(StrEnum):
    RECOVERED = "recovered"
    ACCEPTED = "accepted"
    RECONFIGURED = "reconfigured"


class Spell(Struct, frozen=True, kw_only=True):
    incident: int  # Counted for each target, from 1.
    number: int  # Within its incident, from 1.

    upstream: str
    model: str
    endpoint: str | None = None  # Version 0.1 recorded none.
    price: Price | None = None

    basis: Basis
    severity: Severity
    expected: str | None = None
    served: str | None = None  # A bank id, `unknown` or `not_model`.
    foreign_share: float | None = None

    last_good_at: float | None  # None: it was wrong from the first answer.
    first_bad_at: float
    last_bad_at: float
    first_good_at: float | None = None
    ended_at: float | None = None
    ending: Ending | None = None

    @property
    def since(self) -> float:
        """The earliest that it can have begun, as far as the audit saw."""
        return self.last_good_at or self.first_bad_at

    def until(self, now: float) -> float:
        """The latest that it can have ended."""
        return self.first_good_at or self.ended_at or now


class Onset(Struct, frozen=True, omit_defaults=True):
    """Where a spell would start, if one opened now."""

    last_good_at: float | None = None
    first_bad_at: float | None = None


class Record(Struct, frozen=True, omit_defaults=True):
    """The part of a target's record that the next entry builds on."""

    spell: Spell | None = None  # The latest, open or not.
    onsets: dict[Basis, Onset] = {}
    answer_times: tuple[float, ...] = ()  # Of drift's longest window.
    restarted_at: float = 0.0
    dated_at: float = 0.0  # The latest time at which a spell could start or end.
    endpoint: str | None = None
    interval: float | None = None  # It says when a verdict is stale, also after the target is removed.

    @property
    def open_spell(self) -> Spell | None:
        return self.spell if self.spell and self.spell.ended_at is None else None

    def recent_spell(self, now: float) -> Spell | None:
        """The latest, if it ended lately and was this endpoint's."""
        ended_at = self.spell and self.spell.ended_at
        return self.spell if ended_at and ended_at > max(now - RECENT_FOR, self.restarted_at) else None


class _Sign(Struct, frozen=True):
    is_good: bool
    clears: bool  # No suspicion is left from earlier answers.
    at: float  # The latest time for which it speaks.


def is_verified(verdict: Verdict) -> bool:
    """A match, with no alert about the model and nothing against the traffic."""
    has_alert = any(_topic(each) is Topic.MODEL or each.severity is Severity.PAGE for each in verdict.alerts)
    diverges = verdict.traffic is TrafficState.DIVERGES
    return verdict.identity is IdentityState.MATCH and not has_alert and not diverges


def record_after(record: Record, entry: Entry, step: Step, target: Target) -> Record:
    spell = record.open_spell
    record = replace(record, interval=float(target.interval))
    if isinstance(entry.cause, Restart):
        ended = spell and replace(spell, ended_at=entry.at, ending=Ending.RECONFIGURED)
        return Record(
            ended or record.spell, restarted_at=entry.at, dated_at=entry.at, interval=record.interval
        )

    record = replace(
        record,
        answer_times=(*record.answer_times, *[entry.at] * step.evidence)[-LONGEST:],
        endpoint=next((each.endpoint for each in probes_of(entry) if each.endpoint), record.endpoint),
    )
    alerts = [
        each for each in entry.verdict.alerts if each.severity is Severity.PAGE or each.kind == _MISMATCH
    ]
    signs = _signs(record, entry, step, alerts)
    onsets = {basis: _onset(record.onsets.get(basis, Onset()), signs.get(basis), entry.at) for basis in Basis}

    if signs or isinstance(entry.cause, Acceptance):
        record = replace(record, dated_at=entry.at)
    if spell is None and not alerts:
        return replace(record, onsets=onsets)

    spell = spell or _open(replace(record, onsets=onsets), entry, alerts, target)
    if any(_topic(each) is Topic.TRAFFIC for each in alerts) and not _is_about_probes(alerts):
        spell = replace(spell, basis=Basis.FOLLOW_UPS)
    if sign := signs.get(spell.basis):
        endpoint = spell.endpoint or (None if sign.is_good else record.endpoint)
        spell = _extend(replace(spell, endpoint=endpoint), sign, entry, alerts)
    if alerts:
        return replace(record, spell=spell, onsets=onsets)

    is_accepted = isinstance(entry.cause, Acceptance)
    ended = replace(spell, ended_at=entry.at, ending=Ending.ACCEPTED if is_accepted else Ending.RECOVERED)
    return replace(record, spell=ended, onsets=dict.fromkeys(Basis, Onset(entry.at)))


def _signs(record: Record, entry: Entry, step: Step, alerts: list[Alert]) -> dict[Basis, _Sign]:
    verdict = entry.verdict
    if isinstance(entry.cause, FollowUpSent):
        memory = follow_up.DETECTOR.memory_in(step.state.memories)
        if not memory.checks or not (memory.checks[-1].at == entry.at or entry.cause.is_control):
            return {}
        check = memory.checks[-1]
        return {Basis.FOLLOW_UPS: _Sign(check.is_clean, memory.last_sign is None, check.at)}
    if not (isinstance(entry.cause, Round) and step.evidence):
        return {}

    is_steady = verdict.drift in (DriftState.LEARNING, DriftState.STABLE) and not _is_about_probes(alerts)
    signs = {Basis.DRIFT: _Sign(is_steady, is_steady, record.answer_times[0])}
    if verdict.suppressed_by:  # No answer fits the expected model, so only a further change says anything.
        signs[Basis.IDENTITY] = signs[Basis.DRIFT]
    elif verdict.identity is not IdentityState.UNLISTED and entry.bank:
        # The last time that the chart stood at zero is Page's estimate of when a change began.
        fits = Models(step.state.memories).identity.identity.fits[-step.evidence :]
        signs[Basis.IDENTITY] = _Sign(all(fits), verdict.foreign_share is None, entry.at)
    return signs


def _onset(onset: Onset, sign: _Sign | None, at: float) -> Onset:
    if sign is None:
        return onset
    if not sign.is_good:
        return Onset(onset.last_good_at, onset.first_bad_at or at)
    if sign.clears or onset.first_bad_at is None:
        return Onset(max(sign.at, onset.last_good_at or 0))
    return onset


def _open(record: Record, entry: Entry, alerts: list[Alert], target: Target) -> Spell:
    if not _is_about_probes(alerts):
        basis = Basis.FOLLOW_UPS
    else:
        basis = Basis.IDENTITY if record.onsets[Basis.IDENTITY].first_bad_at else Basis.DRIFT

    onset, earlier = record.onsets[basis], record.spell
    first_bad_at = onset.first_bad_at or entry.at
    incident, number = (earlier.incident + 1 if earlier else 1), 1
    counts_from = max(first_bad_at - SAME_INCIDENT_WITHIN, record.restarted_at)
    if earlier and earlier.ending is Ending.RECOVERED and (earlier.ended_at or 0) >= counts_from:
        incident, number = earlier.incident, earlier.number + 1

    spell = Spell(
        incident=incident,
        number=number,
        upstream=target.upstream,
        model=target.model,
        endpoint=record.endpoint,
        price=target.price,
        basis=basis,
        severity=Severity.TICKET,
        expected=entry.verdict.expected,
        last_good_at=onset.last_good_at,
        first_bad_at=first_bad_at,
        last_bad_at=first_bad_at,
    )
    return _describe(spell, entry.verdict, alerts)


def _extend(spell: Spell, sign: _Sign, entry: Entry, alerts: list[Alert]) -> Spell:
    if sign.is_good:
        return replace(spell, first_good_at=spell.first_good_at or entry.at)
    spell = replace(spell, last_bad_at=max(spell.last_bad_at, sign.at), first_good_at=None)
    return _describe(spell, entry.verdict, alerts)


def _describe(spell: Spell, verdict: Verdict, alerts: list[Alert]) -> Spell:
    """By the latest bad answer, since the verdict changes again while the target recovers."""
    if any(each.severity is Severity.PAGE for each in alerts):
        spell = replace(spell, severity=Severity.PAGE)

    naming = (_MISMATCH, attribution.DETECTOR.kind, follow_up.DETECTOR.kind)
    names = (each.after for each in alerts if each.kind in naming and each.after != follow_up.OTHER_TOKENIZER)
    share = verdict.foreign_share if verdict.identity is IdentityState.MISMATCH else spell.foreign_share
    return replace(spell, served=next(names, spell.served), foreign_share=share)


def _is_about_probes(alerts: list[Alert]) -> bool:
    return any(_topic(each) is not Topic.TRAFFIC for each in alerts)


def _topic(alert: Alert) -> Topic:
    return DETECTORS[alert.kind].topic
