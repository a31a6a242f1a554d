"""The shapes that the JSON API serves. The status page and the command line present the same ones."""

from typing import Annotated, Generic, TypeVar

import msgspec

from servedby.admin.triage import Advice, AlertDocument, Condition
from servedby.audit.incidents import Spell
from servedby.audit.status import AcceptedChange, Counters, Difference
from servedby.config.schema import OnMismatch
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.scoring import Analysis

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


class GuardDocument(msgspec.Struct, frozen=True):
    on_mismatch: OnMismatch
    acting: bool
    suspended_until: float | None
    action: OnMismatch  # What it does now. A block by hand can differ from `on_mismatch`.
    blocked_until: float | None  # By hand.
    failover: str | None  # The spare target.
    summary: str | None


class FollowUpDocument(msgspec.Struct, frozen=True):
    interval_seconds: float
    due_at: float  # From then on, the next waits for an app's request.
    failure: str | None  # Why the latest brought no answer.


class ContextCheckDocument(msgspec.Struct, frozen=True):
    tokens: int
    checked_at: float | None
    failure: str | None  # Why the latest brought no answer.


class TargetDocument(msgspec.Struct, frozen=True):
    name: str
    upstream: str
    model: str
    reference: str | None
    interval_seconds: float

    condition: Condition
    summary: str
    alerts: list[AlertDocument]  # The verdict's, and why the target is not being audited.
    advice: list[Advice]
    verdict: Verdict
    acceptance: AcceptedChange | None  # While it is in force.
    open_spell: Spell | None
    recent_spell: Spell | None  # Of an incident that is over.
    difference: Difference | None  # The verdict is then another replica's.
    analysis: Analysis | None
    fresh: bool  # A bank judged it lately.
    stale: bool  # There is a verdict, and it is out of date. Without a bank, both can be false.
    age_seconds: float | None  # Of the identity verdict.
    last_round_at: float | None
    next_round_at: float
    round_requested: bool  # Ahead of the schedule, by an operator, and not yet finished.

    last_failure: str | None
    problem: str | None
    problem_summary: str | None
    follow_up: FollowUpDocument | None  # These two are None where the setting is off.
    context_check: ContextCheckDocument | None
    guard: GuardDocument
    budget: list[Allowance]
    counters: Counters
    journal_length: int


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
    budget: list[Allowance]  # Of all targets together.
    unaudited: list[UnauditedModel]
    upstreams_with_other_keys: list[str]


class RoundRequested(msgspec.Struct, frozen=True):
    position: int  # The round will be at this position of the journal, or later.


class AcceptRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    reason: Annotated[str, msgspec.Meta(max_length=1000, pattern=r"\S")]


class GuardOrder(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    duration: str


class ErrorDocument(msgspec.Struct, frozen=True):
    error: str
