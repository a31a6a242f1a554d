"""All that the JSON API says of one target."""

import msgspec

from servedby.admin.documents import Allowance, TargetSummary
from servedby.audit.status import AcceptedChange, Counters, Difference, WaitCause
from servedby.config.schema import OnMismatch
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.scoring import Analysis
from servedby.incidents.spell import Spell
from servedby.traffic.results import FailoverCount


class GuardDocument(msgspec.Struct, frozen=True):
    on_mismatch: OnMismatch
    acting: bool
    suspended_until: float | None
    action: OnMismatch  # What it does now. A block by hand can differ from `on_mismatch`.
    blocked_until: float | None  # The end of a block that an operator has set.
    failover: str | None  # The spare target.
    summary: str | None
    failovers: list[FailoverCount]  # What became of the latest requests, as this replica saw them.


class FollowUpDocument(msgspec.Struct, frozen=True):
    interval_seconds: float
    due_at: float  # After this time, the next follow-up only waits for an app's request.
    failure: str | None  # Why the latest one brought no answer.


class ContextCheckDocument(msgspec.Struct, frozen=True):
    tokens: int
    checked_at: float | None
    failure: str | None  # Why the latest one brought no answer.


class TargetDocument(TargetSummary, frozen=True):
    upstream: str
    model: str
    reference: str | None
    interval_seconds: float

    verdict: Verdict
    acceptance: AcceptedChange | None  # None unless it is still in force.
    open_spell: Spell | None
    recent_spell: Spell | None  # The last spell of an incident that ended lately.
    difference: Difference | None  # If it is set, the verdict comes from another replica.
    analysis: Analysis | None
    fresh: bool  # A bank judged it lately.
    stale: bool  # There is a verdict, and it is out of date. Without a bank, both can be false.
    age_seconds: float | None  # The age of the identity verdict.
    last_round_at: float | None
    next_round_at: float
    wait: WaitCause | None  # Why a round that is due has brought no answer yet.

    problem: str | None
    problem_summary: str | None

    # These three are None where the setting is off.
    checked_share: float | None  # The share of recent input tokens that follow-ups speak for.
    follow_up: FollowUpDocument | None
    context_check: ContextCheckDocument | None

    guard: GuardDocument
    budget: list[Allowance]
    counters: Counters
    journal_length: int
