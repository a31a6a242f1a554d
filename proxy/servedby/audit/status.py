"""A target's present state: the stored part, and the view of it that metrics, pages and the guard read."""

import math
from enum import StrEnum
from typing import Self

import msgspec
from msgspec.structs import replace

from servedby.audit.budget import ProbeSize
from servedby.audit.journal import Methods
from servedby.audit.schedule import CLOCK_TOLERANCE, JITTER, NextRun, Schedule, Trigger
from servedby.audit.settings import Subject
from servedby.config.schema import OnMismatch, Target
from servedby.config.values import Duration
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.verdict import TrafficState, Verdict
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.scoring import Analysis
from servedby.incidents.tracker import Tracker
from servedby.store import leases
from servedby.store.spending import DaySpend

# The names of the jobs that other parts ask about.
ROUND = "round"
FOLLOW_UP = "follow_up"
CONTEXT_CHECK = "context_check"

# A verdict is stale once this many intervals have brought no evidence.
FRESH_INTERVALS = 3
FRESH_AT_LEAST = 10.0

FAILING_AFTER_ROUNDS = 4  # Retries come quickly, so fewer failures may be just a few bad minutes.

# Follow-ups that have spent the budget free it again within a day, which is four intervals by default. That
# wait raises no ticket.
BUDGET_WAIT_INTERVALS = 5


class Gap(StrEnum):
    """The kinds of alert that say why a target is not being audited."""

    PROBES_FAILING = "probes_failing"
    BUDGET_SPENT = "budget_spent"
    NO_RECENT_ROUND = "no_recent_round"
    FOLLOW_UPS_FAILING = "follow_ups_failing"


class Difference(StrEnum):
    """How this replica differs from the one that audits a target."""

    SETTINGS = "settings"
    BANK = "bank"


class WaitCause(StrEnum):
    RATE_LIMITED = "rate_limited"
    APPS_RATE_LIMITED = "apps_rate_limited"
    QUEUED = "queued"
    PROBE_RUNNING = "probe_running"


class Wait(msgspec.Struct, frozen=True):
    """Why a target's round has brought no answer yet."""

    cause: WaitCause
    until: float  # When it may go. For a probe that is running, when it times out.
    target: str = ""  # The one that got the 429.

    @property
    def summary(self) -> str:
        match self.cause:
            case WaitCause.RATE_LIMITED:
                return f"The upstream told {self.target} to wait, which pauses all probes with the same key."
            case WaitCause.APPS_RATE_LIMITED:
                return "The upstream has told apps to wait, and probes leave its rate limit to them."
            case WaitCause.QUEUED:
                return "The round is waiting for other targets' probes at this upstream to end."
            case WaitCause.PROBE_RUNNING:
                return "A probe has been sent, and the upstream has not finished answering it."


class JobStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a job's latest runs went. A round's next time is in the ``Schedule``, and not here."""

    started_at: float | None = None
    answered_at: float | None = None
    failure: str | None = None  # Why a probe of the latest run brought no answer.
    failures: int = 0  # Runs in a row that brought no answer at all.
    was_sent: bool = True  # False if the latest run was stopped before it sent anything.

    stretch: float = 1.0  # The time until the next run, in intervals.
    due_at: float | None = None  # Set if the next run must come before its interval ends.
    paused_until: float = 0.0  # After a 429 for a key that only this job uses.


_NEVER_RUN = JobStatus()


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


class StoredStatus(msgspec.Struct, frozen=True):
    subject: Subject | None = None
    since: float | None = None  # When the audit of this subject began.
    verdict: Verdict = Verdict()
    analysis: Analysis | None = None  # Of the latest answers, cut to its leading candidates.

    # Digests of the settings and the bank in force, and the replica that put them there.
    settings: str | None = None
    bank: str | None = None
    owner: str | None = None

    jobs: dict[str, JobStatus] = {}
    round_seconds: float = 0.0
    budget_refusal: str | None = None
    # Optional fields that the upstream refused. Probes leave them out.
    rejected_fields: frozenset[str] = frozenset()
    writes_drafts: bool = False  # Then no probe is stopped early, since that could keep only a draft.

    effort: str | None = None  # The bank's when the baseline began. Probes use it if the target sets none.
    effort_is_refused: bool = False

    acceptance: AcceptedChange | None = None  # The latest.
    guard_suspended_until: float = 0.0
    blocked_until: float = 0.0

    schedule: Schedule = Schedule()
    probe_size: ProbeSize = ProbeSize()
    counters: Counters = Counters()
    incidents: Tracker = msgspec.field(default_factory=Tracker)

    methods: Methods | None = None  # Those of the journal's latest entry.
    entries: int = 0  # The length of the journal, and so the next entry's position.
    latest_round: int | None = None  # The position of this target's latest round with an answer.
    reference_round: int | None = None  # That of the reference's round that it was last compared with.

    @property
    def failed_rounds(self) -> int:
        return self.job(ROUND).failures

    @property
    def last_failure(self) -> str | None:
        return self.job(ROUND).failure

    def job(self, name: str) -> JobStatus:
        return self.jobs.get(name, _NEVER_RUN)

    def started_over(self) -> Self:
        """A status that keeps only the totals and the history, for a target whose subject has changed."""
        return type(self)(counters=self.counters, incidents=self.incidents, entries=self.entries)

    def aged(self, now: float) -> Self:
        """The status as of ``now``.

        Nothing is written when follow-ups stop, so `verified` expires when it is read.
        """
        verdict, checked = self.verdict, self.verdict.checked
        if checked is None or not checked.share or now <= checked.until:
            return self

        untested = (("no follow-up has tested any request lately", 1.0),)
        traffic = TrafficState.CONSISTENT if verdict.traffic is TrafficState.VERIFIED else verdict.traffic
        checked = replace(checked, share=0.0, untested=untested)
        return replace(self, verdict=replace(verdict, traffic=traffic, checked=checked))

    def is_ahead_of(self, reference: "StoredStatus | None") -> bool:
        """Whether there is a reference, and it has no answer that this target has not been compared with."""
        return reference is not None and reference.latest_round in (None, self.reference_round)

    def next_turn(self, interval: float, now: float, *, reference_is_behind: bool) -> NextRun:
        schedule = replace(self.schedule, anchor=self.schedule.anchor or self.since or now)
        return schedule.next_turn(interval, now, reference_is_behind=reference_is_behind)


def lease_of(target: str, job: str) -> str:
    """The name of the lease that is held while a job runs."""
    return leases.of_target(f"{target}/{job}")


def decode_status(text: str | None) -> StoredStatus:
    return StoredStatus() if text is None else msgspec.json.decode(text, type=StoredStatus)


class TargetView(msgspec.Struct, frozen=True):
    target: Target
    status: StoredStatus
    spent: DaySpend
    now: float
    reference_is_behind: bool = False
    difference: Difference | None = None  # Another replica then audits the target, and this one follows.
    is_removed: bool = False  # It has left the configuration. Only reports and evidence see such a target.
    key_paused_until: float = 0.0
    wait: Wait | None = None
    reference_is_silent: bool = False  # It has a reference, and that ``is_silent``.

    @property
    def next_turn(self) -> NextRun:
        return self.status.next_turn(
            self.target.interval, self.now, reference_is_behind=self.reference_is_behind
        )

    @property
    def next_round_at(self) -> float:
        """When the next round can really go. It is now for as long as a round is under way."""
        turn, wait = self.next_turn, self.wait
        is_held = wait and wait.cause is not WaitCause.PROBE_RUNNING and turn.trigger is not Trigger.OPERATOR
        return max(turn.at, self.now, wait.until if wait and is_held else 0)

    def due_at(self, job: str, interval: float) -> float:
        """When a job that is not a round is due. A start that lies ahead means a clock that was set back."""
        status = self.status.job(job)
        if status.started_at is None or status.started_at > self.now + CLOCK_TOLERANCE:
            return self.status.since or self.now
        due_at = min(status.started_at + status.stretch * interval, status.due_at or math.inf)
        return max(due_at, status.paused_until)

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
    def is_silent(self) -> bool:
        """Its latest round failed, or it has had no usable answer lately."""
        answered_at = self.status.verdict.answered_at
        is_recent = answered_at is not None and abs(self.now - answered_at) <= self.fresh_for
        return not is_recent or self.status.failed_rounds > 0

    @property
    def reference_trouble(self) -> str:
        """Why drift is not being tested against the reference, as a sentence. It is empty if all is well."""
        if not self.reference_is_silent:
            return ""
        cause = f"The reference, {self.target.reference}, has given no usable answer lately"
        if self.status.verdict.drift is DriftState.CHANGED:
            return f"{cause}, and the drift alarm can't end until it does."
        return f"{cause}, so the two are not being compared."

    @property
    def guard_is_suspended(self) -> bool:
        return self.now < self.status.guard_suspended_until

    @property
    def is_blocked_by_hand(self) -> bool:
        return self.now < self.status.blocked_until

    @property
    def guard_acts(self) -> bool:
        """Whether there is cause. What the guard then does is up to `on_mismatch`, or to a block by hand.

        The verdict's age does not matter, or an upstream could lift the guard by not answering probes.
        """
        return self.is_blocked_by_hand or (
            self.status.verdict.calls_for_guard and not self.guard_is_suspended
        )

    @property
    def guard_action(self) -> OnMismatch:
        """What the guard does to requests now."""
        if self.is_blocked_by_hand and self.target.on_mismatch is not OnMismatch.FAILOVER:
            return OnMismatch.BLOCK
        return self.target.on_mismatch if self.guard_acts else OnMismatch.OBSERVE

    @property
    def checked_share(self) -> float | None:
        """The share of recent input tokens that follow-ups speak for. None if they are off."""
        checked = self.status.verdict.checked
        return None if self.target.follow_up is None else checked.share if checked else 0.0

    @property
    def untested(self) -> tuple[tuple[str, float], ...]:
        """The main reasons for the rest, each with its share."""
        checked = self.status.verdict.checked
        return checked.untested if checked and self.target.follow_up else ()

    @property
    def follow_up_gap(self) -> Alert | None:
        """Why follow-ups are not doing their work. While probes fail, none is sent, and ``gap`` says why."""
        if (settings := self.target.follow_up) is None:
            return None
        job, checked = self.status.job(FOLLOW_UP), self.status.verdict.checked

        intervals = 1 + JITTER if job.was_sent else BUDGET_WAIT_INTERVALS
        is_overdue = abs(self.now - (job.answered_at or 0)) > intervals * settings.interval
        summary = checked.trouble if checked else ""
        if job.failure and (summary or (job.failures >= FAILING_AFTER_ROUNDS and is_overdue)):
            summary = f"{summary or 'Follow-ups keep failing.'} The latest: {job.failure}."

        since = job.answered_at or self.status.since or self.now
        return (
            Alert(Gap.FOLLOW_UPS_FAILING.value, Severity.TICKET, since, summary=summary) if summary else None
        )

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
            summary += f" {self.wait.summary}" if self.wait else ""
        else:
            return None
        return Alert(kind.value, Severity.TICKET, since, summary=summary)
