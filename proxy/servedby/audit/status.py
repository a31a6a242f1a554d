"""A target's present state: the stored part, and the view of it that metrics, pages and the guard read."""

from enum import StrEnum
from typing import Self

import msgspec
from msgspec.structs import replace

from servedby.audit.budget import ProbeSize
from servedby.audit.incidents import Record
from servedby.audit.journal import Methods
from servedby.audit.schedule import JITTER, Schedule, Turn
from servedby.audit.settings import Subject
from servedby.config.schema import OnMismatch, Target
from servedby.config.values import Duration
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.scoring import Analysis
from servedby.store.spending import DaySpend

# A verdict is stale once this many intervals have brought no evidence.
FRESH_INTERVALS = 3
FRESH_AT_LEAST = 10.0

FAILING_AFTER_ROUNDS = 4  # Retries come sooner than the schedule, and fewer are an upstream's bad minutes.


class Gap(StrEnum):
    """The kinds of alert that say why a target is not being audited."""

    PROBES_FAILING = "probes_failing"
    BUDGET_SPENT = "budget_spent"
    NO_RECENT_ROUND = "no_recent_round"


class Difference(StrEnum):
    """What this replica has that is not what the database holds in force for a target."""

    SETTINGS = "settings"
    BANK = "bank"


class Counters(msgspec.Struct, frozen=True):
    """Totals since the target was first probed."""

    rounds: int = 0
    probes: dict[str, int] = {}
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0


class AcceptedChange(msgspec.Struct, frozen=True):
    reason: str
    at: float


class TargetStatus(msgspec.Struct, frozen=True):
    subject: Subject | None = None
    since: float | None = None  # When the audit of this subject began.
    verdict: Verdict = Verdict()
    analysis: Analysis | None = None  # Of the latest answers, cut to its leading candidates.

    # Digests of the settings and the bank in force, and the replica that put them there.
    settings: str | None = None
    bank: str | None = None
    owner: str | None = None

    round_seconds: float = 0.0
    failed_rounds: int = 0  # In a row.
    last_failure: str | None = None  # Of a probe in the latest round.
    budget_refusal: str | None = None
    rejected_fields: frozenset[str] = frozenset()  # Optional ones, which probes therefore leave out.

    followed_up_at: float | None = None
    follow_up_wanted_at: float | None = None  # Ahead of its interval.
    follow_up_failure: str | None = None  # Why the latest follow-up brought no answer.

    context_checked_at: float | None = None
    context_failure: str | None = None  # Why the latest context check brought no answer.

    acceptance: AcceptedChange | None = None  # The latest.
    guard_suspended_until: float = 0.0
    blocked_until: float = 0.0

    schedule: Schedule = Schedule()
    probe_size: ProbeSize = ProbeSize()
    counters: Counters = Counters()
    record: Record = msgspec.field(default_factory=Record)

    methods: Methods | None = None  # Those of the journal's latest entry.
    entries: int = 0  # The length of the journal, and so the next entry's position.
    latest_round: int | None = None  # Positions: of this target's latest round with an answer,
    reference_round: int | None = None  # and of the latest of its reference's that it was compared with.

    def started_over(self) -> Self:
        """This status, less all that it says about its subject."""
        return type(self)(counters=self.counters, record=self.record, entries=self.entries)

    def is_ahead_of(self, reference: "TargetStatus | None") -> bool:
        """Whether there is a reference, and it has no answer that this target has not been compared with."""
        return reference is not None and reference.latest_round in (None, self.reference_round)

    def next_turn(self, interval: float, now: float, *, reference_is_behind: bool) -> Turn:
        schedule = replace(self.schedule, anchor=self.schedule.anchor or self.since or now)
        return schedule.next_turn(interval, now, reference_is_behind=reference_is_behind)


def decode_status(text: str | None) -> TargetStatus:
    return TargetStatus() if text is None else msgspec.json.decode(text, type=TargetStatus)


class TargetView(msgspec.Struct, frozen=True):
    target: Target
    status: TargetStatus
    spent: DaySpend
    now: float
    reference_is_behind: bool = False
    difference: Difference | None = None  # Another replica then audits the target, and this one follows.
    is_removed: bool = False  # From the configuration. Only the record and evidence see such a target.

    @property
    def next_turn(self) -> Turn:
        return self.status.next_turn(
            self.target.interval, self.now, reference_is_behind=self.reference_is_behind
        )

    @property
    def fresh_for(self) -> float:
        return max(FRESH_INTERVALS * self.target.interval, FRESH_AT_LEAST) + 2 * self.status.round_seconds

    @property
    def identity_age(self) -> float | None:
        judged_at = self.status.verdict.judged_at
        return None if judged_at is None else abs(self.now - judged_at)

    @property
    def is_fresh(self) -> bool:
        return self.identity_age is not None and self.identity_age <= self.fresh_for

    @property
    def guard_is_suspended(self) -> bool:
        return self.now < self.status.guard_suspended_until

    @property
    def is_blocked_by_hand(self) -> bool:
        return self.now < self.status.blocked_until

    @property
    def guard_acts(self) -> bool:
        """Whether there is cause. What the guard then does is up to `on_mismatch`, or to a block by hand."""
        has_cause = (self.status.verdict.enforceable and self.is_fresh) or self._traffic_diverges
        return self.is_blocked_by_hand or (has_cause and not self.guard_is_suspended)

    @property
    def guard_action(self) -> OnMismatch:
        """What the guard does to requests now."""
        if self.is_blocked_by_hand and self.target.on_mismatch is not OnMismatch.FAILOVER:
            return OnMismatch.BLOCK
        return self.target.on_mismatch if self.guard_acts else OnMismatch.OBSERVE

    @property
    def _traffic_diverges(self) -> bool:
        """Until the next follow-up is due. It needs a request that went through, so the guard then opens."""
        at, follow_up = self.status.verdict.diverged_at, self.target.follow_up
        if at is None or follow_up is None:
            return False
        return abs(self.now - at) <= max((1 + JITTER) * follow_up.interval, FRESH_AT_LEAST)

    @property
    def gap(self) -> Alert | None:
        """Why the target is not being audited. Only the nearest cause, so that one fault makes one ticket."""
        status, answered_at = self.status, self.status.verdict.answered_at
        since = answered_at or status.since or self.now

        if status.budget_refusal is not None:
            kind, summary = Gap.BUDGET_SPENT, f"Probing is paused: {status.budget_refusal}."
        elif status.failed_rounds >= FAILING_AFTER_ROUNDS:
            kind, summary = Gap.PROBES_FAILING, f"Probes bring no usable answer ({status.last_failure})."
        elif self.now - since > self.fresh_for + (0 if answered_at else self.target.timeout):
            kind, summary = Gap.NO_RECENT_ROUND, f"No usable answer for over {Duration(self.fresh_for)}."
        else:
            return None
        return Alert(kind.value, Severity.TICKET, since, summary=summary)
