"""How urgently a target needs a person, and what that person should do."""

import shlex
from enum import StrEnum

import msgspec

from servedby.alerts.kinds import advice as advice_for
from servedby.audit.status import Gap, TargetView
from servedby.detectors.alert import Severity
from servedby.detectors.base import Topic
from servedby.detectors.table import DETECTORS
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


def condition(view: TargetView) -> Condition:
    verdict = view.status.verdict
    if verdict.severity is Severity.PAGE:
        return Condition.PAGE
    if verdict.alerts or view.gap is not None:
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
    kinds = [alarm.kind for alarm in view.status.verdict.alerts]
    name = shlex.quote(view.target.name)
    evidence = f"servedby evidence {name} --since 7d"
    found = (DETECTORS[kind] for kind in kinds)
    steps = list({Advice(each.advice, evidence if each.topic is Topic.MODEL else None): 0 for each in found})

    if view.gap is not None:
        can_probe = view.gap.kind != Gap.BUDGET_SPENT
        steps.append(Advice(advice_for(view.gap), f"servedby probe {name}" if can_probe else None))
    if kinds:
        text = "If the change is legitimate, accept it. That clears the alarms and starts a new baseline."
        steps.append(Advice(text, f"servedby accept {name} --reason '...'"))
    return steps
