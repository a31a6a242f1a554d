"""A target's present state: the stored part, and the view of it that metrics, pages and the guard read."""

from enum import StrEnum

import msgspec

from servedby.audit.budget import ProbeSize
from servedby.audit.schedule import Schedule
from servedby.audit.verdicts import Verdict
from servedby.bank.bank import Bank
from servedby.bank.names import Resolution
from servedby.config.schema import Target
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.scoring import Analysis
from servedby.store.spending import DaySpend

# A verdict is stale once this many scheduled rounds have brought nothing.
FRESH_INTERVALS = 3
FRESH_AT_LEAST = 10.0

FAILING_AFTER_ROUNDS = 2  # One failed round is an upstream's bad minute.


class Problem(StrEnum):
    """Why the audit of a target has gone blind."""

    PROBES_FAILING = "probes_failing"
    BUDGET_SPENT = "budget_spent"
    NO_RECENT_ROUND = "no_recent_round"


class Subject(msgspec.Struct, frozen=True):
    """What a target's verdicts are about. When it changes they start over, and raise no alarm."""

    upstream: str
    model: str
    expect: str | None

    @classmethod
    def of(cls, target: Target) -> "Subject":
        return cls(target.upstream, target.model, target.expect)


class Counters(msgspec.Struct, frozen=True):
    """Totals since the target was first probed."""

    rounds: int = 0
    probes: dict[str, int] = {}
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0


class TargetStatus(msgspec.Struct, frozen=True):
    subject: Subject | None = None
    since: float | None = None  # When the audit of this subject began.
    verdict: Verdict = msgspec.field(default_factory=Verdict)
    analysis: Analysis | None = None  # Of the latest scored round, cut to its leading candidates.
    bank: str | None = None

    last_round_at: float | None = None  # The latest round with a usable answer,
    last_judged_at: float | None = None  # and the latest that also had a bank to judge it by.
    round_seconds: float = 0.0

    failed_rounds: int = 0  # In a row.
    last_failure: str | None = None
    budget_refusal: str | None = None
    guard_suspended_until: float = 0.0

    url_digest: str | None = None  # Of the upstream's URL, whose query may hold a key.
    mismatch_is_inherited: bool = False  # It was found at an earlier URL, and no round here bears it out.

    schedule: Schedule = Schedule()
    probe_size: ProbeSize = ProbeSize()
    counters: Counters = msgspec.field(default_factory=Counters)

    entries: int = 0  # The length of the journal, and so the next entry's position.
    latest_round: int | None = None  # Positions: of this target's latest round,
    reference_round: int | None = None  # of the latest of its reference's that it was compared with,
    last_paged: int | None = None  # and of the latest entry after which a page stood.

    def about(self, target: Target) -> "TargetStatus":
        """This status, less whatever it says about a subject that the target no longer has."""
        if self.subject == Subject.of(target):
            return self
        return TargetStatus(schedule=self.schedule, counters=self.counters, entries=self.entries)


def expectation(target: Target, bank: Bank) -> Resolution:
    """The bank's model that should be serving this target."""
    return bank.resolve_expected(target.expect) if target.expect else bank.resolve(target.model)


def decode_status(text: str | None) -> TargetStatus:
    return TargetStatus() if text is None else msgspec.json.decode(text, type=TargetStatus)


class TargetView(msgspec.Struct, frozen=True):
    target: Target
    status: TargetStatus
    spent: DaySpend
    now: float

    @property
    def fresh_for(self) -> float:
        return max(FRESH_INTERVALS * self.target.interval, FRESH_AT_LEAST) + 2 * self.status.round_seconds

    @property
    def identity_age(self) -> float | None:
        judged_at = self.status.last_judged_at
        return None if judged_at is None else abs(self.now - judged_at)

    @property
    def is_fresh(self) -> bool:
        return self.identity_age is not None and self.identity_age <= self.fresh_for

    @property
    def guard_is_suspended(self) -> bool:
        return self.now < self.status.guard_suspended_until

    @property
    def guard_acts(self) -> bool:
        verdict = self.status.verdict
        is_confirmed = verdict.identity is IdentityState.MISMATCH and verdict.enforceable
        is_current = self.is_fresh and not self.status.mismatch_is_inherited
        return is_confirmed and is_current and not self.guard_is_suspended

    @property
    def problem(self) -> Problem | None:
        """The nearest cause only, so that one fault makes one ticket."""
        status = self.status
        if status.budget_refusal is not None:
            return Problem.BUDGET_SPENT
        if status.failed_rounds >= FAILING_AFTER_ROUNDS:
            return Problem.PROBES_FAILING

        last_sign = status.last_round_at or status.since
        allowance = self.fresh_for + (self.target.timeout if status.last_round_at is None else 0)
        return Problem.NO_RECENT_ROUND if last_sign and self.now - last_sign > allowance else None
