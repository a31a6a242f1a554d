"""Where a target stands, and the events that led there. Both are stored, and served by the API."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct, field

from servedby.detectors.alert import Alert, Severity
from servedby.detectors.traffic.follow_ups.checked_share import Checked
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.reading import in_words

FAULT_SHOWN_FOR = 24 * 3600


class TrafficState(StrEnum):
    """Whether apps get what the probes get. Where detectors differ, the last in this list stands."""

    UNCHECKED = "unchecked"
    CONSISTENT = "consistent"
    VERIFIED = "verified"
    DIVERGES = "diverges"


class Suppression(StrEnum):
    """Why a mismatch raises no alert. It covers the model now answering, and ends when that model does."""

    ACCEPTED = "accepted"
    NEW_BANK = "new_bank"


class DetectorFault(Struct, frozen=True):
    """A detector has raised an exception, which is a bug in servedby. The log has the details."""

    count: int  # Since the target's audit began.
    at: float  # Of the latest.
    error: str  # The exception's class.


class Verdict(Struct, frozen=True):
    """`Verdict()` is a target that has never answered."""

    # The confirmed attribution: a bank id, `unknown` or `not_model`. None until enough answers agree.
    attribution: str | None = None
    family: str | None = None
    probability: float | None = None
    twins: tuple[str, ...] = ()  # No number of answers can tell these from it. The probability covers them.
    attribution_changes: int = 0

    identity: IdentityState = IdentityState.UNDECIDED
    expected: str | None = None
    suspected: str | None = None
    foreign_share: float | None = None
    foreign_interval: tuple[float, float] | None = None
    clear_mismatch: bool = False  # It is worth a page, once it is confirmed.
    unusual: bool = False  # Undecided for long: the answers fit neither the expected model nor another.
    enforceable: bool = False  # A confirmed mismatch on which the guard may act.
    accepted: bool = False
    suppressed_by: Suppression | None = None

    # The reference has left the expected model too. So the mismatch is the vendor's doing.
    reference_changed_too: bool = False

    drift: DriftState = DriftState.LEARNING
    drift_score: float = 0.0
    baseline_size: int = 0
    baseline_needed: int = 0

    traffic: TrafficState = TrafficState.UNCHECKED
    checked: Checked | None = None  # None while follow-ups are off.

    # Calls and mistakes for each tool, against which other upstreams with this model are held.
    call_rates: dict[str, tuple[int, int]] = {}

    answered_at: float | None = None  # The latest answer that was evidence: neither repeated nor skewed,
    judged_at: float | None = None  # and the latest that also had a bank to judge it by.
    answers_since_page: int | None = None  # None if no page ever stood.

    alerts: tuple[Alert, ...] = field(default=(), name="alarms")

    # These are keyed by the detector's kind. `Finding` says what the first three mean.
    guarded_by: dict[str, bool] = {}
    doubts: dict[str, tuple[str, ...]] = {}
    limits: dict[str, str] = {}
    faults: dict[str, DetectorFault] = {}

    @property
    def severity(self) -> Severity | None:
        """That of the worst standing alert."""
        standing = {alert.severity for alert in self.alerts}
        return next((severity for severity in Severity if severity in standing), None)

    @property
    def calls_for_guard(self) -> bool:
        return self.enforceable or bool(self.guarded_by)

    def recent_faults(self, now: float) -> dict[str, DetectorFault]:
        return {kind: each for kind, each in self.faults.items() if now - each.at < FAULT_SHOWN_FOR}

    def alert(self, kind: str) -> Alert | None:
        return next((alert for alert in self.alerts if alert.kind == kind), None)


class EventKind(StrEnum):
    ATTRIBUTED = "attributed"
    ATTRIBUTION_CHANGED = "attribution_changed"
    IDENTITY_CHANGED = "identity_changed"
    DRIFT_CHANGED = "drift_changed"
    TRAFFIC_CHANGED = "traffic_changed"
    BASELINE_STARTED = "baseline_started"
    BASELINE_LEARNED = "baseline_learned"
    ACCEPTED = "accepted"
    BANK_CHANGED_VERDICT = "bank_changed_verdict"
    GUARD_CHANGED = "guard_changed"
    GUARD_SUSPENDED = "guard_suspended"
    PROBES_FAILING = "probes_failing"
    PROBES_RECOVERED = "probes_recovered"
    SIGNAL = "signal"
    RESOLVED = "resolved"


class Event(Struct, frozen=True):
    """One line of a target's history."""

    kind: EventKind
    at: float
    before: str = ""
    after: str = ""
    summary: str = ""


def events_between(old: Verdict, new: Verdict, at: float, unannounced: frozenset[str]) -> Iterator[Event]:
    """``unannounced`` are the kinds of alert that a change of state already tells of."""
    if old.attribution != new.attribution:
        yield _attribution_event(old, new, at)

    if old.drift is DriftState.LEARNING and new.drift is not DriftState.LEARNING:
        summary = f"Drift is now tested against {new.baseline_size} answers."
        yield Event(EventKind.BASELINE_LEARNED, at, summary=summary)

    has_learned = (old.drift, new.drift) == (DriftState.LEARNING, DriftState.STABLE)
    for name, before, after, is_news in (
        ("identity", old.identity, new.identity, True),
        ("drift", old.drift, new.drift, new.drift is not DriftState.LEARNING and not has_learned),
        ("traffic", old.traffic, new.traffic, TrafficState.DIVERGES in (old.traffic, new.traffic)),
    ):
        if before is not after and is_news:
            summary = f"{name.capitalize()} went from {before} to {after}."
            yield Event(EventKind(f"{name}_changed"), at, before.value, after.value, summary)

    for alert in new.alerts:
        earlier = old.alert(alert.kind)
        is_news = earlier is None or (earlier.after, earlier.severity) != (alert.after, alert.severity)
        if is_news and alert.kind not in unannounced:
            kind = EventKind(alert.kind) if alert.kind in tuple(EventKind) else EventKind.SIGNAL
            yield Event(kind, at, alert.before, alert.after, alert.summary)

    for alert in old.alerts:
        if new.alert(alert.kind) is None:
            summary = f"The {alert.severity} for {alert.kind.replace('_', ' ')} no longer stands."
            yield Event(EventKind.RESOLVED, at, before=alert.kind, summary=summary)


def _attribution_event(old: Verdict, new: Verdict, at: float) -> Event:
    before, after = old.attribution or "", new.attribution or ""
    earlier, now = in_words(before, old.twins), in_words(after, new.twins)
    if new.attribution_changes > old.attribution_changes:
        summary = f"The attribution changed from {earlier} to {now}."
        return Event(EventKind.ATTRIBUTION_CHANGED, at, before, after, summary)

    summary = f"Attributed to {now}."
    if before:
        summary = f"The answers now read as {now}, not {earlier}. That is no change."
    return Event(EventKind.ATTRIBUTED, at, before, after, summary)
