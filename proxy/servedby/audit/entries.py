"""The journal's entries. Each holds one input to a target's monitor, whole, and what the monitor made of it.

``apply`` is the only way in which a monitor's state moves, in the proxy and when evidence is verified.
"""

import msgspec

from servedby.audit import monitor
from servedby.audit.methods import METHODS, Methods
from servedby.audit.monitor import Answer, MonitorState, Policy, Step
from servedby.audit.schedule import Trigger
from servedby.audit.verdicts import Event, EventKind, Verdict
from servedby.dialects.base import RequestSettings
from servedby.fingerprint.numbers import read_answer
from servedby.fingerprint.scoring import Analysis, Scorer
from servedby.probes.result import ProbeResult
from servedby.store.journal import ROUND, Point

LEADING_CANDIDATES = 5


class _Cause(msgspec.Struct, frozen=True, tag_field="kind"):
    pass


class Round(_Cause, frozen=True, tag=ROUND):
    trigger: Trigger
    settings: RequestSettings
    policy: Policy
    seed: int
    probes: tuple[ProbeResult, ...]
    reference_probes: tuple[ProbeResult, ...] = ()


class Acceptance(_Cause, frozen=True, tag="acceptance"):
    reason: str


class BankChange(_Cause, frozen=True, tag="bank_change"):
    policy: Policy


class Restart(_Cause, frozen=True, tag="restart"):
    """The target now names another upstream, model or expectation."""


Cause = Round | Acceptance | BankChange | Restart


class Entry(msgspec.Struct, frozen=True):
    position: int
    at: float
    cause: Cause
    bank: str | None  # The digest of the bank that judged it.
    analysis: Analysis | None
    verdict: Verdict
    events: tuple[Event, ...]
    methods: Methods

    def point(self) -> Point:
        analysis, verdict = self.analysis, self.verdict
        best = analysis.results[0] if analysis and analysis.results else None
        return Point(
            position=self.position,
            at=self.at,
            kind=str(self.cause.__struct_config__.tag),
            bank=self.bank,
            decision=analysis.decision if analysis else None,
            prediction=best.model if best else None,
            probability=best.probability if best else None,
            attribution=verdict.attribution,
            identity=verdict.identity,
            drift=verdict.drift,
            drift_score=verdict.drift_score,
        )


def decode_entry(text: str | bytes) -> Entry:
    return msgspec.json.decode(text, type=Entry)


def apply(state: MonitorState, cause: Cause, at: float, scorer: Scorer | None) -> Step:
    match cause:
        case Round():
            return monitor.observe(
                state,
                answers(cause.probes),
                at=at,
                seed=cause.seed,
                policy=cause.policy,
                scorer=scorer,
                reference=answers(cause.reference_probes),
            )
        case BankChange():
            assert scorer is not None
            return monitor.change_bank(state, at=at, policy=cause.policy, scorer=scorer)
        case Acceptance():
            return monitor.accept(state, at=at, reason=cause.reason)
        case Restart():
            summary = "The target was reconfigured, so its verdicts start over."
            return Step(
                MonitorState(), None, (Event(EventKind.BASELINE_STARTED, at, summary=summary),), False
            )


def entry_of(step: Step, position: int, at: float, cause: Cause, bank: str | None) -> Entry:
    analysis = step.analysis
    if analysis is not None:
        leaders = analysis.results[:LEADING_CANDIDATES]
        families = {each.family: analysis.families.get(each.family, 0.0) for each in leaders}
        analysis = msgspec.structs.replace(analysis, results=leaders, families=families)
    return Entry(
        position, at, cause, bank, analysis, monitor.verdict(step.state), tuple(step.events), METHODS
    )


def answers(probes: tuple[ProbeResult, ...]) -> list[Answer]:
    """Read the numbers from the text, so that the text is all that a verdict rests on."""
    return [
        Answer(
            numbers=numbers,
            wording=probe.challenge.wording,
            expected_count=probe.challenge.expected_count,
            input_tokens=probe.usage.input_tokens,
            reasoning_tokens=probe.usage.reasoning_tokens,
            reported_model=probe.reported_model,
        )
        for probe in probes
        if probe.accepted and (numbers := read_answer(probe.text, probe.challenge.expected_count))
    ]
