"""The shapes that the JSON API serves. The status page and the command line present the same ones.

`status` and `gate` read these, and must start quickly. So this module imports nothing that needs numpy or
SQLAlchemy, and a target's whole document is in ``target_document``.
"""

from enum import StrEnum
from typing import Annotated, Generic, Literal, TypeVar

import msgspec

from servedby.detectors.alert import Proof, Severity

T = TypeVar("T")


class Page(msgspec.Struct, Generic[T], frozen=True):
    items: list[T]
    next: int | None  # The `cursor` of the following page.


class Allowance(msgspec.Struct, frozen=True):
    """One unit of a budget, over the last 24 hours."""

    unit: str  # probes, tokens or cost
    used: float
    limit: float | None
    left: float | None


class Condition(StrEnum):
    """A target's verdicts in one word, most urgent first."""

    PAGE = "page"
    TICKET = "ticket"  # Or else a round, a check or traffic fails, or there is a block by hand.
    UNSURE = "unsure"
    ACCEPTED = "accepted"  # Not the expected model, and an operator has said that this is in order.
    UNCHANGED = "unchanged"  # No bank knows the expected model, but the answers are as they were.
    MATCH = "match"

    @property
    def needs_attention(self) -> bool:
        return self in (Condition.PAGE, Condition.TICKET)


class AlertDocument(msgspec.Struct, frozen=True):
    kind: str
    severity: Severity | None  # None for a failure that is shown at once, long before it is worth a ticket.
    since: float
    summary: str
    advice: str
    runbook: str  # Relative to the status page.
    topic: str | None  # None unless a detector raised it.
    proof: Proof | None = None


class Advice(msgspec.Struct, frozen=True):
    text: str
    command: str | None = None


class Remark(msgspec.Struct, frozen=True):
    """A sentence below a target's headline."""

    text: str
    tone: Literal["plain", "warn", "bad"] = "plain"
    link: str | None = None  # Where to read more, relative to the status page.


class TargetSummary(msgspec.Struct, frozen=True):
    """The part of a target's document that the commands read."""

    name: str
    condition: Condition
    summary: str
    remarks: list[Remark]
    limits: list[str]  # What can't be checked at this target, and why.
    details: list[str]  # Its states, its age and its budget, as the terminal prints them.
    alerts: list[AlertDocument]  # The verdict's, and why the target is not being audited.
    advice: list[Advice]
    round_requested: bool  # An operator has asked for a round, and it has not ended yet.
    last_failure: str | None


class AcceptReply(TargetSummary, frozen=True):
    outcome: str  # What the acceptance has changed.


class BankDocument(msgspec.Struct, frozen=True):
    digest: str
    scorer: str
    models: int
    checked_at: float | None  # When its source last answered.


class UnauditedModel(msgspec.Struct, frozen=True):
    upstream: str
    model: str
    requests: int
    configuration: str


class StatusDocument(msgspec.Struct, frozen=True):
    version: str
    now: float
    ready: bool
    bank: BankDocument | None
    bank_is_loading: bool
    faults: list[AlertDocument]
    conditions: dict[Condition, int]  # How many targets are in each.
    budget: list[Allowance]  # The one that all targets share.
    currency: str | None
    unaudited: list[UnauditedModel]
    upstreams_with_other_keys: list[str]


class Gate(StrEnum):
    MATCH = "match"
    MISMATCH = "mismatch"
    CANNOT_TELL = "cannot_tell"


class GateDocument(msgspec.Struct, frozen=True):
    result: Gate
    reason: str


class RoundRequested(msgspec.Struct, frozen=True):
    position: int  # The round will be at this position of the journal, or later.


class AcceptRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    reason: Annotated[str, msgspec.Meta(max_length=1000, pattern=r"\S")]
    kind: Annotated[str, msgspec.Meta(max_length=200)] | None = None  # None accepts all that stands.


class GuardOrder(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    duration: str


class TokenHint(msgspec.Struct, frozen=True):
    """Where a command on the proxy's own machine finds the generated token. See ``admin.token``."""

    folder: str
    host: str  # The proxy's own IP address, at which this call reached it.
    proof: str


class ErrorDocument(msgspec.Struct, frozen=True, omit_defaults=True):
    error: str
    token_hint: TokenHint | None = None
