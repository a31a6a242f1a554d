"""How urgently a target needs a person, and what that person should do."""

import shlex
from enum import StrEnum

import msgspec

from servedby.audit.status import Problem, TargetView
from servedby.audit.verdicts import AlarmKind, Severity
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState


class Condition(StrEnum):
    """A target's verdicts in one word, most urgent first."""

    PAGE = "page"
    TICKET = "ticket"
    UNSURE = "unsure"
    ACCEPTED = "accepted"  # Not the expected model, and an operator has said that this is in order.
    UNCHANGED = "unchanged"  # No bank knows the expected model, but the answers are as they were.
    MATCH = "match"


class Advice(msgspec.Struct, frozen=True):
    text: str
    command: str | None = None


URGENCY = {condition: rank for rank, condition in enumerate(Condition)}

_MODEL_ALARMS = {AlarmKind.ATTRIBUTION_CHANGED, AlarmKind.IDENTITY_MISMATCH, AlarmKind.DRIFT}

_ADVICE: dict[AlarmKind | Problem, str] = {
    AlarmKind.BANK_CHANGED_VERDICT: "Only the bank changed. Check that the expected model is still right.",
    AlarmKind.INPUT_TOKENS: "Ask the provider whether it has added a hidden prompt, or changed the model.",
    AlarmKind.REASONING_TOKENS: "Ask the provider whether the default reasoning effort has changed.",
    AlarmKind.REPORTED_MODEL: "Look for a new version in the provider's release notes.",
    AlarmKind.CACHED_ANSWERS: "Turn off response caching for the probe key: a repeated answer shows nothing.",
    AlarmKind.SKEWED_ANSWERS: "Read the answers. A hidden prompt may be steering the numbers.",
    Problem.PROBES_FAILING: "Check the probe key, the model's name and the upstream, then try a round.",
    Problem.BUDGET_SPENT: "Raise the budget or lengthen the interval. Probing resumes as spending ages out.",
    Problem.NO_RECENT_ROUND: "Look in the proxy's log for a database fault, then try a round.",
}


def condition(view: TargetView) -> Condition:
    verdict = view.status.verdict
    if verdict.severity is Severity.PAGE:
        return Condition.PAGE
    if verdict.alarms or view.problem is not None:
        return Condition.TICKET
    if verdict.drift is DriftState.SUSPECT:
        return Condition.UNSURE

    if view.is_fresh and verdict.identity is IdentityState.MATCH:
        return Condition.MATCH
    if view.is_fresh and verdict.identity is IdentityState.MISMATCH and verdict.accepted:
        return Condition.ACCEPTED

    has_no_identity = verdict.identity is IdentityState.UNLISTED or view.identity_age is None
    return Condition.UNCHANGED if has_no_identity and verdict.drift is DriftState.STABLE else Condition.UNSURE


def advice(view: TargetView) -> list[Advice]:
    kinds = [alarm.kind for alarm in view.status.verdict.alarms]
    name = shlex.quote(view.target.name)
    steps = []

    if _MODEL_ALARMS.intersection(kinds):
        text = "Save the evidence, and ask the provider what served those requests."
        steps.append(Advice(text, f"servedby evidence {name} --since 7d"))
    steps += [Advice(_ADVICE[kind]) for kind in kinds if kind in _ADVICE]

    if view.problem is not None:
        can_probe = view.problem is not Problem.BUDGET_SPENT
        steps.append(Advice(_ADVICE[view.problem], f"servedby probe {name}" if can_probe else None))
    if kinds:
        text = "If the change is legitimate, accept it. That clears the alarms and starts a new baseline."
        steps.append(Advice(text, f"servedby accept {name} --reason '...'"))
    return steps
