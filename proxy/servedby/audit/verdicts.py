"""What the monitor concludes about a target, in the terms that the rest of the product reads.

These shapes are stored and served by the API, so their field names and enum values are stable.
Model names in them come from a bank or an upstream: treat `before`, `after` and `summary` as text.
"""

from enum import StrEnum

from msgspec import Struct

from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState

# Attributions that name no bank model.
UNKNOWN = "unknown"
NOT_MODEL = "not_model"


class Severity(StrEnum):
    PAGE = "page"
    TICKET = "ticket"


class AlarmKind(StrEnum):
    # These three page or ticket, by how different the new model is.
    ATTRIBUTION_CHANGED = "attribution_changed"
    IDENTITY_MISMATCH = "identity_mismatch"
    DRIFT = "drift"

    # These are always tickets.
    BANK_CHANGED_VERDICT = "bank_changed_verdict"
    INPUT_TOKENS = "input_tokens"
    REASONING_TOKENS = "reasoning_tokens"
    REPORTED_MODEL = "reported_model"
    CACHED_ANSWERS = "cached_answers"
    SKEWED_ANSWERS = "skewed_answers"


class Alarm(Struct, frozen=True):
    """A condition that stands until it is resolved or accepted. A target has at most one of a kind."""

    kind: AlarmKind
    severity: Severity
    since: float
    before: str = ""
    after: str = ""
    confidence: float | None = None
    summary: str = ""


class EventKind(StrEnum):
    ATTRIBUTED = "attributed"
    ATTRIBUTION_CHANGED = "attribution_changed"
    IDENTITY_CHANGED = "identity_changed"
    DRIFT_CHANGED = "drift_changed"
    BASELINE_STARTED = "baseline_started"
    BASELINE_LEARNED = "baseline_learned"
    ACCEPTED = "accepted"
    BANK_CHANGED_VERDICT = "bank_changed_verdict"
    SIGNAL = "signal"
    RESOLVED = "resolved"


class Event(Struct, frozen=True):
    """One entry in a target's history."""

    kind: EventKind
    at: float
    before: str = ""
    after: str = ""
    summary: str = ""


class Verdict(Struct, frozen=True):
    """Where a target stands now. `Verdict()` is a target that has never been probed."""

    # The confirmed attribution: a bank id, `unknown` or `not_model`. None until a second round agrees.
    attribution: str | None = None
    family: str | None = None
    probability: float | None = None
    attribution_changes: int = 0

    identity: IdentityState = IdentityState.UNDECIDED
    expected: str | None = None
    suspected: str | None = None
    foreign_share: float | None = None
    foreign_interval: tuple[float, float] | None = None

    # A confirmed mismatch, neither accepted nor caused by a new bank: the guard may act on it.
    enforceable: bool = False
    # An operator has accepted the model now answering, so a mismatch raises no alarm.
    accepted: bool = False

    drift: DriftState = DriftState.LEARNING
    drift_score: float = 0.0
    baseline_size: int = 0
    baseline_needed: int = 0

    alarms: tuple[Alarm, ...] = ()

    @property
    def severity(self) -> Severity | None:
        """The worst standing alarm's severity."""
        standing = {alarm.severity for alarm in self.alarms}
        return next((severity for severity in Severity if severity in standing), None)
