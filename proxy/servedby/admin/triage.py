"""How urgently a target needs a person, and what that person should do."""

import shlex
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from servedby.alerts import kinds
from servedby.alerts.groups import target_alerts
from servedby.audit.status import Gap, TargetView
from servedby.config.schema import OnMismatch
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Topic
from servedby.detectors.table import DETECTORS
from servedby.detectors.verdict import TrafficState
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.probes.remedies import remedy


class Condition(StrEnum):
    """A target's verdicts in one word, most urgent first."""

    PAGE = "page"
    TICKET = "ticket"  # Or else the latest round failed, or there is a block by hand.
    UNSURE = "unsure"
    ACCEPTED = "accepted"  # Not the expected model, and an operator has said that this is in order.
    UNCHANGED = "unchanged"  # No bank knows the expected model, but the answers are as they were.
    MATCH = "match"


class AlertDocument(msgspec.Struct, frozen=True):
    kind: str
    severity: Severity | None  # None for a failed round, which is shown long before it is worth a ticket.
    since: float
    summary: str
    advice: str
    runbook: str  # Relative to the status page.
    topic: Topic | None  # None unless a detector raised it.


class Advice(msgspec.Struct, frozen=True):
    text: str
    command: str | None = None


def is_stale(view: TargetView) -> bool:
    """A target that no bank has judged ages by its answers."""
    verdict = view.status.verdict
    evidence_at = verdict.judged_at or verdict.answered_at
    return evidence_at is not None and abs(view.now - evidence_at) > view.fresh_for


def is_divergence_accepted(view: TargetView) -> bool:
    """Only an acceptance takes the alert away while traffic goes on diverging."""
    verdict = view.status.verdict
    return (
        verdict.traffic is TrafficState.DIVERGES and not verdict.alerts and view.status.acceptance is not None
    )


def needs_attention(view: TargetView) -> bool:
    diverges = view.status.verdict.traffic is TrafficState.DIVERGES and not is_divergence_accepted(view)
    return bool(target_alerts(view) or diverges or view.status.failed_rounds or view.is_blocked_by_hand)


def condition(view: TargetView) -> Condition:
    verdict = view.status.verdict
    if needs_attention(view):
        return Condition.PAGE if verdict.severity is Severity.PAGE else Condition.TICKET
    if verdict.answered_at is None or is_stale(view) or verdict.drift is DriftState.SUSPECT:
        return Condition.UNSURE

    if is_divergence_accepted(view):
        return Condition.ACCEPTED
    if verdict.judged_at is None or verdict.identity is IdentityState.UNLISTED:
        return Condition.UNCHANGED if verdict.drift is DriftState.STABLE else Condition.UNSURE
    if verdict.identity is IdentityState.MISMATCH and verdict.accepted:
        return Condition.ACCEPTED
    return Condition.MATCH if verdict.identity is IdentityState.MATCH else Condition.UNSURE


def urgency(view: TargetView) -> tuple[int, bool]:
    """A key to sort by. A target that is well again comes before those that were well all along."""
    return list(Condition).index(condition(view)), view.status.record.recent_spell(view.now) is None


def described(alert: Alert) -> AlertDocument:
    advice, runbook, topic = kinds.advice(alert), kinds.runbook(alert), kinds.topic(alert)
    return AlertDocument(alert.kind, alert.severity, alert.since, alert.summary, advice, runbook, topic)


def alerts(view: TargetView) -> list[AlertDocument]:
    """All that stands, the worst first. A failed round comes last, with the remedy for its cause."""
    standing, status = target_alerts(view), view.status
    if not status.failed_rounds:
        return [described(alert) for alert in standing]

    # The failure explains these two, so it takes their place.
    gap = next((each for each in standing if each.kind in (Gap.PROBES_FAILING, Gap.NO_RECENT_ROUND)), None)
    since, cause = status.verdict.answered_at or status.since or view.now, status.last_failure or ""
    rounds = "round" if status.failed_rounds == 1 else f"{status.failed_rounds:,} rounds"
    summary = f"The latest {rounds} failed: {cause.removesuffix('.')}."

    failure = described(Alert(Gap.PROBES_FAILING.value, Severity.TICKET, since, summary=summary))
    others = [described(alert) for alert in standing if alert is not gap]
    return [*others, replace(failure, severity=gap.severity if gap else None, advice=remedy(cause))]


def advice(view: TargetView, admin_url: str, *, has_traffic: bool) -> list[Advice]:
    def command(name: str, options: str = "") -> str:
        words = ("servedby", name, shlex.quote(view.target.name), options, "--admin", shlex.quote(admin_url))
        return " ".join(filter(None, words))

    def command_for(alert: AlertDocument) -> str | None:
        if alert.topic in (Topic.MODEL, Topic.TRAFFIC):
            spell = view.status.record.open_spell
            return command("evidence", f"--incident {spell.incident}" if spell else "--since 7d")
        return command("probe") if alert.kind in (Gap.PROBES_FAILING, Gap.NO_RECENT_ROUND) else None

    # What another model brings with it, such as other token counts, needs no step of its own.
    standing = alerts(view)
    if any(each.topic is Topic.MODEL for each in standing):
        standing = [each for each in standing if not (each.topic and DETECTORS[each.kind].follows_model)]
    steps = list(dict.fromkeys(Advice(alert.advice, command_for(alert)) for alert in standing))

    if view.is_blocked_by_hand:
        steps.append(Advice("The block ends by itself, or you can end it now.", command("block", "--end")))
    elif has_traffic and view.guard_action in (OnMismatch.BLOCK, OnMismatch.FAILOVER):
        text = "If apps need this upstream anyway, let their requests through for a while."
        steps.append(Advice(text, command("suspend", "--for 1h")))
    elif has_traffic and view.status.verdict.severity is Severity.PAGE:
        does = "send them to the spare" if view.target.on_mismatch is OnMismatch.FAILOVER else "refuse them"
        text = f"Apps' requests still go to this upstream. If they must not, {does} for a while."
        steps.append(Advice(text, command("block", "--for 2h")))

    if view.status.verdict.alerts:
        text = "If the change is legitimate, accept it. That clears the alerts and starts a new baseline."
        steps.append(Advice(text, command("accept", "--reason '...'")))
    return steps
