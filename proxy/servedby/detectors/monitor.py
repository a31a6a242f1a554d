"""One target's verdicts: a pure step that runs every detector over what has happened.

There is no clock, I/O or chance here but the time and the seed in the context, so a journal replays to the
same verdicts.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import (
    Accepted,
    Answer,
    Context,
    Detector,
    Finding,
    NewBaseline,
    NewSettings,
    Observation,
    Topic,
    Want,
)
from servedby.detectors.rules import Models
from servedby.detectors.table import DETECTORS, Memories
from servedby.detectors.traffic import follow_up
from servedby.detectors.verdict import Event, EventKind, Suppression, TrafficState, Verdict, events_between
from servedby.fingerprint.challenges import Wording
from servedby.fingerprint.packing import Packed, pack, unpack
from servedby.fingerprint.scoring import POOL_SIZE, Analysis
from servedby.fingerprint.sifting import sift

VERSION = 2  # Raise this whenever this file or the rules would make something else of the same journal.

# Rounds for a doubt are drawn from a credit that each round tops up a little. A full one lasts to prove a
# thin mixture, while an endpoint that is always in doubt gets one extra round in eight.
DOUBT_COST = 8
FULL_CREDIT = 36 * DOUBT_COST

_ABOUT_THE_MODEL = frozenset(kind for kind, each in DETECTORS.items() if each.topic is Topic.MODEL)


class MonitorState(Struct, frozen=True, omit_defaults=True):
    """`MonitorState()` is a target that has never answered. Its size does not grow with the target's age."""

    memories: Memories = field(default_factory=Memories)
    alerts: dict[str, Alert] = {}  # By kind, as is
    traffic: dict[str, TrafficState] = {}  # what each detector says of the traffic.

    setup: str | None = None  # As in the policy under which the baseline began,
    wordings: tuple[Wording, ...] = ()  # and the bank's wordings at that time, if it had any.

    seen: bytes = b""  # Digests of earlier answers.
    latest: tuple[Packed, ...] = ()  # The last few that were evidence.
    answered_at: float | None = None
    judged_at: float | None = None
    answers_since_page: int | None = None

    credit: int = FULL_CREDIT
    reference_changed_too: bool = False  # So a mismatch is the vendor's doing, and the guard does not act.


class Step(Struct, frozen=True):
    state: MonitorState
    events: tuple[Event, ...] = ()
    wants: Want = Want.NOTHING
    evidence: int = 0  # How many of a round's answers were evidence,
    analysis: Analysis | None = None  # and what the bank makes of the latest few.


def observe_round(
    state: MonitorState,
    answers: Sequence[Answer],
    context: Context,
    reference: Sequence[Answer] = (),
    wordings: tuple[Wording, ...] = (),
) -> Step:
    """Take a round's answers, the reference's to the same challenges, and the wordings in use."""
    run = _Run(state, context)
    if answers and context.policy.setup != state.setup:
        reason = "this is the first answer" if state.setup is None else "the probes' settings changed"
        run.update(setup=context.policy.setup, wordings=wordings, credit=FULL_CREDIT)
        run.feed(NewSettings())
        run.feed(run.models.new_baseline(reason))

    evidence = 0
    for answer in run.sift(answers, reference):
        before = run.models
        run.feed(answer)
        if answer.is_evidence:
            evidence += 1
            run.note_evidence(answer)
            for consequence in run.models.consequences(before):
                run.feed(consequence)

    run.update(credit=min(run.state.credit + bool(answers), FULL_CREDIT))
    return run.finish(evidence, has_reading=evidence > 0)


def observe(state: MonitorState, observation: Observation, context: Context) -> Step:
    """Take anything else that a detector may match on, such as a window of traffic."""
    run = _Run(state, context)
    run.feed(observation)
    return run.finish()


def change_bank(state: MonitorState, context: Context) -> Step:
    """Only a first bank judges the answers that had none. An older verdict gets no fresher."""
    run = _Run(state, context)
    run.feed(run.models.new_bank(is_first=state.judged_at is None))
    run.update(judged_at=state.judged_at or state.answered_at)
    return run.finish(has_reading=bool(state.latest))


def accept(state: MonitorState, context: Context, reason: str) -> Step:
    """Take the model now answering as legitimate. No other model is covered."""
    run = _Run(replace(state, credit=FULL_CREDIT), context)
    run.feed(Accepted(run.models.identity.is_mismatch or not _ABOUT_THE_MODEL.isdisjoint(state.alerts)))
    run.feed(run.models.new_baseline("the change was accepted"))

    attribution = run.models.attribution
    label = attribution.attribution.label if attribution.attribution and attribution.settled else ""
    accepted = Event(EventKind.ACCEPTED, context.at, after=label, summary=f"Accepted: {reason}")
    return Step(run.state, (accepted, *run.events), run.finish().wants)


def frozen_wordings(state: MonitorState) -> tuple[Wording, ...] | None:
    """The wordings that a baseline holds later probes to, whatever the bank offers. None if there is none."""
    return state.wordings if Models(state.memories).drift.drift.baseline else None


def verdict_of(state: MonitorState) -> Verdict:
    models = Models(state.memories)
    reading, judged, drift = models.attribution.attribution, models.identity, models.drift.drift
    share = judged.identity.foreign_share

    return Verdict(
        attribution=reading.label if reading else None,
        family=reading.family if reading else None,
        probability=reading.probability if reading else None,
        attribution_changes=models.attribution.changes,
        identity=judged.identity.state,
        expected=judged.expect,
        suspected=judged.identity.suspect,
        foreign_share=share.estimate if share else None,
        foreign_interval=(share.low, share.high) if share else None,
        unusual=judged.identity.is_unusual,
        enforceable=judged.counts and not state.reference_changed_too and models.names_the_substitute,
        accepted=judged.suppressed_by is Suppression.ACCEPTED,
        suppressed_by=judged.suppressed_by,
        drift=drift.state,
        drift_score=drift.score,
        baseline_size=len(drift.baseline),
        baseline_needed=drift.needed,
        traffic=max(state.traffic.values(), key=list(TrafficState).index, default=TrafficState.UNCHECKED),
        diverged_at=_diverged_at(state),
        lacks_recount=follow_up.DETECTOR.memory_in(state.memories).lacks_recount,
        answered_at=state.answered_at,
        judged_at=state.judged_at,
        answers_since_page=state.answers_since_page,
        alerts=tuple(state.alerts[kind] for kind in DETECTORS if kind in state.alerts),
    )


def _diverged_at(state: MonitorState) -> float | None:
    """When a follow-up last confirmed a standing page. A recount that awaits its control confirms nothing."""
    alert = state.alerts.get(follow_up.DETECTOR.kind)
    if alert is None or alert.severity is not Severity.PAGE:
        return None
    checks = follow_up.DETECTOR.memory_in(state.memories).checks
    return max((each.at for each in checks if each.is_foreign or each.is_off), default=None)


class _Run:
    """One step in the making."""

    def __init__(self, state: MonitorState, context: Context) -> None:
        self.state = state
        self.events: list[Event] = []
        self._context = context
        self._start = verdict_of(state)
        self._wants: dict[str, Want] = {}  # Each detector's last word.

    @property
    def models(self) -> Models:
        return Models(self.state.memories)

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

    def feed(self, seen: Observation) -> None:
        # Each observation has a seed of its own.
        self._context = dataclasses.replace(self._context, seed=self._context.seed + 1)
        standing, verdict = self.state.alerts, verdict_of(self.state)

        for kind, detector in DETECTORS.items():
            rate = min(self._context.policy.false_alarm_rate, 1.0) * detector.share
            context = dataclasses.replace(self._context, kind=kind, rate=rate, verdict=verdict)
            if finding := _find(detector, detector.memory_in(self.state.memories), seen, context):
                self._keep(kind, finding)
                verdict = verdict_of(self.state)

        alerts = self.state.alerts.items()
        self.update(alerts={kind: self._settle(alert, standing.get(kind)) for kind, alert in alerts})
        if any(alert.severity is Severity.PAGE for alert in self.state.alerts.values()):
            self.update(answers_since_page=0)

        if isinstance(seen, NewBaseline):
            summary = f"A new baseline started, because {seen.reason}."
            self.events.append(Event(EventKind.BASELINE_STARTED, self._context.at, summary=summary))

    def note_evidence(self, answer: Answer) -> None:
        state, context = self.state, self._context
        self.update(latest=(*state.latest, pack(answer.numbers))[-POOL_SIZE:], answered_at=context.at)
        if state.answers_since_page is not None and verdict_of(state).severity is not Severity.PAGE:
            self.update(answers_since_page=state.answers_since_page + 1)

        if scorer := context.scorer:
            judged = self.models.identity
            has_left = judged.is_mismatch and self.models.reference_left(judged.expect, scorer, context)
            self.update(judged_at=context.at, reference_changed_too=has_left)

    def finish(self, evidence: int = 0, *, has_reading: bool = False) -> Step:
        wants = Want(0)
        for each in self._wants.values():
            wants |= each
        if Want.PROBE in wants and self.state.credit < DOUBT_COST:
            wants &= ~Want.PROBE
        elif Want.PROBE in wants:
            self.update(credit=self.state.credit - DOUBT_COST)

        scorer, at = self._context.scorer, self._context.at
        analysis = scorer.analyse(list(map(unpack, self.state.latest))) if scorer and has_reading else None
        events = events_between(self._start, verdict_of(self.state), at, unannounced=_ABOUT_THE_MODEL)
        return Step(self.state, (*self.events, *events), wants, evidence, analysis)

    def _keep(self, kind: str, finding: Finding[Any]) -> None:
        alerts = {**self.state.alerts, kind: finding.alert}
        traffic = {**self.state.traffic, kind: finding.traffic}
        self._wants[kind] = finding.wants
        self.update(
            memories=replace(self.state.memories, **{kind: finding.memory}),
            alerts={kind: alert for kind, alert in alerts.items() if alert},
            traffic={kind: each for kind, each in traffic.items() if each is not TrafficState.UNCHECKED},
        )

    def _settle(self, alert: Alert, earlier: Alert | None) -> Alert:
        """An alert keeps its start, a page never softens, and the rules may make a new page a ticket."""
        if earlier and earlier.severity is Severity.PAGE:
            return replace(alert, since=earlier.since, severity=Severity.PAGE)

        if alert.severity is Severity.PAGE:
            is_repeat = earlier is not None and self.state.judged_at is not None
            if not self.models.may_page(alert, self._context, was_explained=is_repeat):
                alert = replace(alert, severity=Severity.TICKET)
        return replace(alert, since=earlier.since) if earlier else alert


def _find(detector: Detector[Any], memory: Any, seen: Observation, context: Context) -> Finding[Any] | None:
    finding = detector.step(memory, seen, context)
    starts_over = isinstance(seen, Accepted) or (
        isinstance(seen, NewSettings) and detector.topic is Topic.PROBES
    )
    return Finding(detector.memory()) if finding is None and starts_over else finding
