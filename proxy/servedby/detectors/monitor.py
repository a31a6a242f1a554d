"""One target's verdict: a pure step that runs every detector over what has happened.

The only clock and chance here are the time and the seed in the context, so a journal replays to the same
verdicts. The monitor reads detectors' findings, and never their memories.
"""

import dataclasses
import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import asdict, replace

from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import (
    Accepted,
    Answer,
    Context,
    Detector,
    Disputed,
    FailedStep,
    Finding,
    Grade,
    NewBank,
    NewSettings,
    Observation,
    ProbeReplies,
    Topic,
    Want,
)
from servedby.detectors.table import DETECTORS, Memories
from servedby.detectors.verdict import DetectorFault, Event, EventKind, TrafficState, Verdict, events_between
from servedby.fingerprint.challenges import Wording
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.packing import Packed, pack, unpack
from servedby.fingerprint.scoring import POOL_SIZE, Analysis
from servedby.fingerprint.sifting import sift

T = TypeVar("T")

VERSION = 2  # Raise this whenever this file would make something else of the same findings.

# Rounds for a doubt are drawn from a credit that each round tops up a little. A full credit lasts long enough
# to prove a thin mixture, while an endpoint that is always in doubt gets one extra round in eight.
DOUBT_COST = 8
FULL_CREDIT = 36 * DOUBT_COST

_ABOUT_THE_MODEL = frozenset(kind for kind, each in DETECTORS.items() if each.topic is Topic.MODEL)
_TRAFFIC_ORDER = list(TrafficState)


class MonitorState(Struct, frozen=True, omit_defaults=True):
    """`MonitorState()` is a target that has never answered. Its size does not grow with the target's age."""

    memories: Memories = field(default_factory=Memories)
    verdict: Verdict = field(default_factory=Verdict)
    traffic: dict[str, TrafficState] = {}  # What each detector says of the traffic.

    setup: str | None = None  # The policy's, when the baseline began.
    wordings: tuple[Wording, ...] = ()  # The bank's at that time, if it had any.

    seen: bytes = b""  # Digests of earlier answers.
    latest: tuple[Packed, ...] = ()  # The last few answers that were evidence.
    credit: int = FULL_CREDIT


class Step(Struct, frozen=True):
    """The dictionaries are keyed by the detector's kind, and speak of this step alone."""

    state: MonitorState
    events: tuple[Event, ...] = ()
    wants: Want = Want.NOTHING
    evidence: int = 0  # How many of a round's answers were evidence.
    analysis: Analysis | None = None  # What the bank makes of the latest few answers.
    grades: dict[str, Grade] = {}
    disputed: dict[str, Disputed] = {}
    errors: dict[str, Exception] = {}  # The monitor does no I/O, so its caller logs these.
    faults: tuple[FailedStep, ...] = ()  # And it journals these.
    findings: dict[str, Finding[Any]] = {}  # The last of each detector that had one.
    fields: frozenset[str] = frozenset()  # Those of the verdict to which a finding gave a value.


def decode_state(text: str | bytes, kinds: Collection[str] = DETECTORS.keys()) -> MonitorState:
    """Read a stored state. A detector that is not among ``kinds`` gets an empty memory."""
    fields = msgspec.json.decode(text, type=dict[str, Raw])
    stored = msgspec.json.decode(fields.get("memories", b"{}"), type=dict[str, Raw])
    memories = {kind: memory for kind, memory in stored.items() if kind in kinds}
    return msgspec.json.decode(msgspec.json.encode(fields | {"memories": memories}), type=MonitorState)


def observe_round(
    state: MonitorState,
    answers: Sequence[Answer],
    context: Context,
    reference: Sequence[Answer] = (),
    wordings: tuple[Wording, ...] = (),
    replies: ProbeReplies | None = None,
) -> Step:
    """Take a round's answers, the reference's to the same challenges, and the wordings in use."""
    run = _Run(state, context)
    if answers and context.policy.setup != state.setup:
        run.update(setup=context.policy.setup, wordings=wordings, credit=FULL_CREDIT)
        run.feed(NewSettings(is_first=state.setup is None))
    if replies:
        run.feed(replies)

    evidence = 0
    for answer in run.sift(answers, reference):
        run.feed(answer)
        if answer.is_evidence:
            evidence += 1
            run.note_evidence(answer)

    run.update(credit=min(run.state.credit + bool(answers), FULL_CREDIT))
    return run.finish(evidence, has_reading=evidence > 0)


def observe(
    state: MonitorState, observation: Observation, context: Context, replies: ProbeReplies | None = None
) -> Step:
    """Take anything else that a detector may match on, such as a window of traffic."""
    run = _Run(state, context)
    if replies:
        run.feed(replies)
    run.feed(observation)
    return run.finish()


def change_bank(state: MonitorState, context: Context) -> Step:
    """Only a first bank judges the answers that had none. An older verdict gets no fresher."""
    run, before = _Run(state, context), state.verdict
    run.feed(NewBank(is_first=before.judged_at is None))
    run.verdict = replace(run.verdict, judged_at=before.judged_at or before.answered_at)
    return run.finish(has_reading=bool(state.latest))


def covered_by_acceptance(verdict: Verdict, kind: str | None = None) -> tuple[str, ...]:
    """The detectors that must hear of it when the operator accepts one kind of alert, or all that stand.

    Several detectors notice one change of model, and some are slower than others. So accepting a finding
    about the model also reaches those that have not raised their alert yet.
    """
    standing = {alert.kind for alert in verdict.alerts}
    chosen = standing if kind is None else standing & {kind}

    # A mismatch has no alert of its own until it is confirmed, or if only a new bank brought it about.
    is_mismatch = verdict.identity is IdentityState.MISMATCH and not verdict.accepted
    if chosen & _ABOUT_THE_MODEL or (is_mismatch and kind in (None, EventKind.BANK_CHANGED_VERDICT)):
        followers = {each.kind for each in DETECTORS.values() if each.follows_model}
        chosen = chosen | ((_ABOUT_THE_MODEL | followers) - standing)
    return tuple(each for each in DETECTORS if each in chosen)


def accept(state: MonitorState, context: Context, reason: str, kinds: Collection[str]) -> Step:
    """Have these detectors take what they now see as legitimate. A later change is not covered."""
    before = state.verdict
    has_alert = any(alert.kind in _ABOUT_THE_MODEL for alert in before.alerts)
    is_about_model = not _ABOUT_THE_MODEL.isdisjoint(kinds)

    run = _Run(replace(state, credit=FULL_CREDIT) if is_about_model else state, context)
    run.feed(Accepted(in_question=has_alert or before.identity is IdentityState.MISMATCH), kinds)
    step = run.finish()

    label = (before.attribution or "") if is_about_model else ""
    accepted = Event(EventKind.ACCEPTED, context.at, after=label, summary=f"Accepted: {reason}")
    return replace(step, events=(accepted, *run.events))


def frozen_wordings(state: MonitorState) -> tuple[Wording, ...] | None:
    """The wordings that a baseline holds later probes to, whatever the bank offers. None if there is none."""
    return state.wordings if state.verdict.baseline_size else None


class _Run:
    """One step in the making."""

    def __init__(self, state: MonitorState, context: Context) -> None:
        self.state = state
        self.verdict = state.verdict
        self.events: list[Event] = []
        self._context = context
        self._rate = min(context.policy.false_alarm_rate, 1.0)
        self._observations = 0

        self._memories = asdict(state.memories)
        self._findings: dict[str, Finding[Any]] = {}
        self._grades: dict[str, Grade] = {}
        self._disputed: dict[str, Disputed] = {}
        self._errors: dict[str, Exception] = {}
        self._faults: list[FailedStep] = []
        self._fields: set[str] = set()

    def update(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)

    def sift(self, answers: Sequence[Answer], reference: Sequence[Answer]) -> Iterator[Answer]:
        """Mark what is no evidence. Pairs share a challenge, so that wording can't tell them apart."""
        own = sift([answer.numbers for answer in answers], self.state.seen)
        trusted = sift([answer.numbers for answer in reference], own.seen)
        self.update(seen=trusted.seen)

        pairs = {
            (reference[at].wording, reference[at].expected_count): reference[at] for at in trusted.usable
        }
        for at, answer in enumerate(answers):
            pair = pairs.pop((answer.wording, answer.expected_count), None)
            yield replace(answer, is_repeated=at in own.repeated, is_skewed=at in own.skewed, reference=pair)

    def feed(self, seen: Observation, kinds: Collection[str] = DETECTORS.keys()) -> None:
        """Give an observation to these detectors, and then pass on what they tell the others."""
        # Each observation has a seed of its own.
        self._context = dataclasses.replace(self._context, seed=self._context.seed + 1)
        self._observations += 1
        earlier, only = self.verdict, self._context.only
        findings = [
            finding
            for kind, detector in DETECTORS.items()
            if kind in kinds and (only is None or kind in only) and (finding := self._find(detector, seen))
        ]

        if self.verdict.alerts:
            explained = {kind for finding in findings for kind in finding.explains}
            alerts = tuple(_settle(each, earlier.alert(each.kind), explained) for each in self.verdict.alerts)
            self.verdict = replace(self.verdict, alerts=alerts)
            if self.verdict.severity is Severity.PAGE:
                self.verdict = replace(self.verdict, answers_since_page=0)

        for finding in findings:
            for told in finding.tells:
                self.feed(told)

    def note_evidence(self, answer: Answer) -> None:
        verdict, at = self.verdict, self._context.at
        self.update(latest=(*self.state.latest, pack(answer.numbers))[-POOL_SIZE:])

        since_page = verdict.answers_since_page
        if since_page is not None and verdict.severity is not Severity.PAGE:
            since_page += 1

        # A verdict that a failed detector left behind must go stale.
        has_failed = any(fault.kind in _ABOUT_THE_MODEL for fault in self._faults)
        was_judged = self._context.scorer is not None and not has_failed
        judged_at = at if was_judged else verdict.judged_at
        self.verdict = replace(verdict, answered_at=at, judged_at=judged_at, answers_since_page=since_page)

    def finish(self, evidence: int = 0, *, has_reading: bool = False) -> Step:
        wants = functools.reduce(operator.or_, {each.wants for each in self._findings.values()}, Want.NOTHING)
        if Want.PROBE in wants and self.state.credit < DOUBT_COST:
            wants &= ~Want.PROBE
        elif Want.PROBE in wants:
            self.update(credit=self.state.credit - DOUBT_COST)

        scorer, at = self._context.scorer, self._context.at
        analysis = scorer.analyse(list(map(unpack, self.state.latest))) if scorer and has_reading else None
        events = (*self.events, *events_between(self.state.verdict, self.verdict, at, _ABOUT_THE_MODEL))
        state = replace(self.state, memories=Memories(**self._memories), verdict=self.verdict)
        found = self._grades, self._disputed, self._errors, tuple(self._faults), self._findings
        return Step(state, events, wants, evidence, analysis, *found, frozenset(self._fields))

    def _find(self, detector: Detector[Any], seen: Observation) -> Finding[Any] | None:
        """Run one detector, and keep its finding. If it fails, it keeps its memory and its alert."""
        kind = detector.kind
        for fault in self._context.faults:
            if (fault.kind, fault.observation) == (kind, self._observations):
                self._note_fault(fault)
                return None

        context = self._context.for_detector(kind, self._rate * detector.share, self.verdict)
        try:
            finding = detector.step(self._memories[kind], seen, context)
            if finding is None and detector.starts_over_at(seen):
                finding = Finding(detector.memory())
            if finding is not None:
                self._keep(kind, finding)
        except Exception as error:
            self._errors[kind] = error
            self._note_fault(FailedStep(kind, self._observations, type(error).__name__))
            return None
        return finding

    def _keep(self, kind: str, finding: Finding[Any]) -> None:
        verdict = replace(self.verdict, **finding.part) if finding.part else self.verdict
        if (finding.alert or verdict.alerts) and finding.alert != verdict.alert(kind):
            alerts = _with({each.kind: each for each in verdict.alerts}, kind, finding.alert)
            verdict = replace(verdict, alerts=tuple(alerts[each] for each in DETECTORS if each in alerts))

        if finding.guards or kind in verdict.guarded_by:
            verdict = replace(verdict, guarded_by=_with(verdict.guarded_by, kind, finding.guards or None))
        if finding.doubts or kind in verdict.doubts:
            verdict = replace(verdict, doubts=_with(verdict.doubts, kind, finding.doubts or None))
        if finding.limit or kind in verdict.limits:
            verdict = replace(verdict, limits=_with(verdict.limits, kind, finding.limit or None))

        self.verdict = verdict
        self._memories[kind] = finding.memory
        self._set_traffic(kind, finding.traffic)

        self._findings[kind] = finding
        self._fields.update(finding.part)
        self.events += finding.events
        if finding.grade:
            earlier = self._grades.get(kind)
            self._grades[kind] = earlier.then(finding.grade) if earlier else finding.grade
        if finding.disputed:
            self._disputed[kind] = finding.disputed

    def _note_fault(self, fault: FailedStep) -> None:
        self._faults.append(fault)
        kind, earlier = fault.kind, self.verdict.faults.get(fault.kind)
        shown = DetectorFault((earlier.count if earlier else 0) + 1, self._context.at, fault.error)
        self.verdict = replace(self.verdict, faults=_with(self.verdict.faults, kind, shown))

        if self.state.traffic.get(kind) is not TrafficState.DIVERGES:  # It no longer vouches for anything.
            self._set_traffic(kind, TrafficState.UNCHECKED)

    def _set_traffic(self, kind: str, traffic: TrafficState) -> None:
        if traffic is not self.state.traffic.get(kind, TrafficState.UNCHECKED):
            said = _with(self.state.traffic, kind, None if traffic is TrafficState.UNCHECKED else traffic)
            overall = max(said.values(), key=_TRAFFIC_ORDER.index, default=TrafficState.UNCHECKED)
            self.update(traffic=said)
            self.verdict = replace(self.verdict, traffic=overall)


def _with(by_kind: Mapping[str, T], kind: str, value: T | None) -> dict[str, T]:
    """A copy in which ``kind`` has this value. None removes it."""
    if value is None:
        return {key: each for key, each in by_kind.items() if key != kind}
    return {**by_kind, kind: value}


def _settle(alert: Alert, earlier: Alert | None, explained: Collection[str]) -> Alert:
    """An alert keeps its start, and a page never softens. A new page that is explained becomes a ticket."""
    if earlier and earlier.severity is Severity.PAGE:
        return replace(alert, since=earlier.since, severity=Severity.PAGE)
    if alert.kind in explained:
        alert = replace(alert, severity=Severity.TICKET)
    return replace(alert, since=earlier.since) if earlier else alert
