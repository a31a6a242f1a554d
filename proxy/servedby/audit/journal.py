"""The journal. Each entry holds one input to a target's monitor, whole, and what the monitor made of it.

``apply`` is the only way in which a monitor's state moves, in the proxy and when evidence is verified.
"""

from collections.abc import Iterable
from typing import ClassVar, Self

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit.schedule import Trigger
from servedby.bank.bank import Bank
from servedby.conversations.kind import RequestKind
from servedby.detectors import monitor
from servedby.detectors.base import Answer, Context, FailedStep, Policy, ProbeReplies, ProbeReply
from servedby.detectors.lost_context import Recall
from servedby.detectors.monitor import MonitorState, Step
from servedby.detectors.table import DETECTORS
from servedby.detectors.traffic.follow_ups.follow_up import FollowUp
from servedby.detectors.verdict import Event, EventKind, Verdict
from servedby.detectors.window import Window
from servedby.dialects.base import RequestSettings
from servedby.dialects.follow_ups.app_request import ReplyFacts
from servedby.fingerprint.challenges import Wording
from servedby.fingerprint.discriminant.scorer import FIT_VERSION
from servedby.fingerprint.numbers import read_answer
from servedby.fingerprint.scoring import Analysis
from servedby.probes.result import ProbeResult
from servedby.replies.result import ReplyCheck
from servedby.store import journal
from servedby.store.journal import NO_EVIDENCE, RESTART, ROUND, Point

LEADING_CANDIDATES = 5


class Methods(msgspec.Struct, frozen=True):
    """The versions of the code behind a verdict. Another version may rightly conclude otherwise."""

    monitor: int
    fit: int
    detectors: dict[str, int] = {}

    def __str__(self) -> str:
        return f"monitor {self.monitor}, fit {self.fit}"


METHODS = Methods(monitor.VERSION, FIT_VERSION, {kind: each.version for kind, each in DETECTORS.items()})


class _Cause(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    policy: Policy = Policy(expect=None, false_alarm_rate=0.0)
    seed: int = 0

    trigger_of_doubt: ClassVar[Trigger] = Trigger.CONFIRMATION

    def step(self, state: MonitorState, context: Context) -> Step:
        raise NotImplementedError

    def stored(self) -> Self:
        """As the journal keeps it."""
        return self

    def reread(self) -> Self:
        """The reverse of ``stored``."""
        return self


class Probed(_Cause, frozen=True, kw_only=True, tag="job"):
    """The run of any job that has no entry of its own. Its replies get the checks that any reply gets."""

    job: str
    probes: tuple[ProbeResult, ...]

    def step(self, state: MonitorState, context: Context) -> Step:
        replies = _replies(self.probes)
        return monitor.observe(state, replies, context) if replies else Step(state)


class Round(_Cause, frozen=True, kw_only=True, tag=ROUND):
    trigger: Trigger
    settings: RequestSettings
    probes: tuple[ProbeResult, ...]
    reference_probes: tuple[ProbeResult, ...] = ()
    wordings: tuple[Wording, ...] = ()  # The bank's, given only where they start a baseline.

    def step(self, state: MonitorState, context: Context) -> Step:
        own, trusted = answers(self.probes), answers(self.reference_probes)
        return monitor.observe_round(state, own, context, trusted, self.wordings, _replies(self.probes))

    def stored(self) -> Self:
        """Without the numbers, so that the text is all that a verdict rests on."""
        return replace(
            self,
            probes=tuple(replace(probe, numbers=()) for probe in self.probes),
            reference_probes=tuple(replace(probe, numbers=()) for probe in self.reference_probes),
        )

    def reread(self) -> Self:
        return replace(self, probes=_parsed(self.probes), reference_probes=_parsed(self.reference_probes))


class TrafficWindow(_Cause, frozen=True, kw_only=True, tag="traffic"):
    window: Window

    trigger_of_doubt: ClassVar[Trigger] = Trigger.TRAFFIC

    def step(self, state: MonitorState, context: Context) -> Step:
        return monitor.observe(state, self.window, context)


class FollowUpSent(_Cause, frozen=True, kw_only=True, tag="follow_up"):
    """Of the app's request, it holds only what its reply reported and its kind."""

    probes: tuple[ProbeResult, ...]
    original: ReplyFacts
    raw_input_tokens: int | None
    request: RequestKind = RequestKind()
    place: str = ""  # Of the challenge.
    adds_turn: bool = True
    is_control: bool
    waiting: tuple[tuple[RequestKind, int], ...] = ()  # The kind and input of each request that is held.

    def step(self, state: MonitorState, context: Context) -> Step:
        [probe] = self.probes
        seen = FollowUp(
            probe.numbers,
            ReplyFacts(probe.usage, probe.shape, probe.reported_model),
            self.original,
            self.raw_input_tokens,
            self.request,
            self.place,
            self.adds_turn,
            self.is_control,
            probe.request_id,
            self.waiting,
        )
        return monitor.observe(
            state, seen, context, _replies(self.probes, are_follow_ups=not self.is_control)
        )

    def stored(self) -> Self:
        return replace(self, probes=(replace(self.probes[0], numbers=()),))

    def reread(self) -> Self:
        return replace(self, probes=_parsed(self.probes))


class ContextCheck(_Cause, frozen=True, kw_only=True, tag="context_check"):
    tokens: int
    probes: tuple[ProbeResult, ...]

    def step(self, state: MonitorState, context: Context) -> Step:
        [probe] = self.probes
        if not probe.accepted:
            return Step(state)
        return monitor.observe(state, Recall(self.tokens, probe.recalled), context)


class Acceptance(_Cause, frozen=True, kw_only=True, tag="acceptance"):
    reason: str
    kinds: tuple[str, ...] = tuple(DETECTORS)  # The detectors that it reaches.

    def step(self, state: MonitorState, context: Context) -> Step:
        return monitor.accept(state, context, self.reason, self.kinds)


class BankChange(_Cause, frozen=True, kw_only=True, tag="bank_change"):
    def step(self, state: MonitorState, context: Context) -> Step:
        return monitor.change_bank(state, context)


class Restart(_Cause, frozen=True, kw_only=True, tag=RESTART):
    """The target now names another endpoint, model or expectation."""

    earlier_upstream: str = ""  # Version 0.1 did not record it.

    def step(self, state: MonitorState, context: Context) -> Step:
        summary = "The target was reconfigured, so its verdicts start over."
        return Step(MonitorState(), (Event(EventKind.BASELINE_STARTED, context.at, summary=summary),))


JobRun = Probed | Round | FollowUpSent | ContextCheck
Cause = JobRun | TrafficWindow | Acceptance | BankChange | Restart


class Entry(msgspec.Struct, frozen=True):
    position: int
    at: float
    cause: Cause
    bank: str | None  # The digest of the bank that judged it.
    analysis: Analysis | None  # Of the latest few answers. None if this entry brought no evidence.
    verdict: Verdict
    events: tuple[Event, ...]
    methods: Methods
    evidence: int | None = None  # How many of its answers were evidence. Version 0.1 did not count them.
    faults: tuple[FailedStep, ...] = ()

    def point(self) -> Point:
        analysis, verdict = self.analysis, self.verdict
        best = analysis.results[0] if analysis and analysis.results else None
        decision = analysis.decision.value if analysis else None
        return Point(
            position=self.position,
            at=self.at,
            kind=str(self.cause.__struct_config__.tag),
            bank=self.bank,
            decision=NO_EVIDENCE if isinstance(self.cause, Round) and self.evidence == 0 else decision,
            prediction=best.model if best else None,
            probability=best.probability if best else None,
            attribution=verdict.attribution,
            identity=verdict.identity,
            drift=verdict.drift,
            drift_score=verdict.drift_score,
            traffic=verdict.traffic,
        )


class RecordedEvent(msgspec.Struct, frozen=True):
    id: int
    position: int
    event: Event


def apply(
    state: MonitorState,
    cause: Cause,
    at: float,
    bank: Bank | None,
    only: frozenset[str] | None = None,
    faults: tuple[FailedStep, ...] = (),
) -> Step:
    scorer, entries = (bank.scorer, bank.entries) if bank else (None, {})
    return cause.step(state, Context(at, cause.seed, cause.policy, scorer, entries, only, faults))


def entry_of(step: Step, position: int, at: float, cause: Cause, bank: Bank | None) -> Entry:
    analysis = step.analysis
    if analysis is not None:
        leaders = analysis.results[:LEADING_CANDIDATES]
        families = {each.family: analysis.families.get(each.family, 0.0) for each in leaders}
        analysis = replace(analysis, results=leaders, families=families)

    digest, verdict = bank.digest if bank else None, step.state.verdict
    return Entry(
        position,
        at,
        cause.stored(),
        digest,
        analysis,
        verdict,
        step.events,
        METHODS,
        step.evidence,
        step.faults,
    )


def decode_entry(text: str | bytes) -> Entry:
    return msgspec.json.decode(text, type=Entry)


def latest_rounds(connection: Connection, target: str, limit: int, before: int | None) -> list[Entry]:
    return [decode_entry(text) for text in journal.latest_rounds(connection, target, limit, before)]


def latest_events(connection: Connection, target: str, limit: int, before: int | None) -> list[RecordedEvent]:
    return [
        RecordedEvent(event_id, position, msgspec.json.decode(text, type=Event))
        for event_id, position, text in journal.latest_events(connection, target, limit, before)
    ]


def probes_of(entry: Entry) -> tuple[ProbeResult, ...]:
    """Those of whatever job."""
    return entry.cause.probes if isinstance(entry.cause, JobRun) else ()


def answers(probes: Iterable[ProbeResult]) -> list[Answer]:
    return [
        Answer(
            numbers=probe.numbers,
            wording=probe.challenge.wording,
            expected_count=probe.challenge.expected_count,
            input_tokens=probe.usage.input_tokens,
            reasoning_tokens=probe.usage.reasoning_tokens,
            reported_model=probe.reported_model,
            output_tokens=probe.usage.output_tokens,
            shape=probe.shape,
            stopped_early=probe.stopped_early,
        )
        for probe in probes
        if probe.numbers
    ]


def _replies(probes: Iterable[ProbeResult], *, are_follow_ups: bool = False) -> ProbeReplies | None:
    """None if no reply came, or if an earlier version journaled them."""
    checked = (each for each in probes if each.check != ReplyCheck())
    replies = tuple(
        ProbeReply(each.request_id or "", each.reported_model or "", each.check) for each in checked
    )
    return ProbeReplies(replies, are_follow_ups) if replies else None


def _parsed(probes: Iterable[ProbeResult]) -> tuple[ProbeResult, ...]:
    return tuple(
        replace(each, numbers=(each.accepted and read_answer(each.text, each.challenge.expected_count)) or ())
        for each in probes
    )
