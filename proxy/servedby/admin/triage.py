"""How urgently a target needs a person, and what that person should do."""

import shlex

from msgspec.structs import replace

from servedby.admin.documents import Advice, AlertDocument, Condition
from servedby.alerts import kinds
from servedby.alerts.groups import target_alerts
from servedby.audit.status import AcceptedChange, Gap, TargetView
from servedby.config.schema import OnMismatch
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Topic
from servedby.detectors.table import DETECTORS
from servedby.detectors.verdict import TrafficState
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.http.failing import Failing
from servedby.probes.remedies import remedy
from servedby.web.markup import words


def is_stale(view: TargetView) -> bool:
    """If no bank has judged the target, its age is that of its latest answer."""
    verdict = view.status.verdict
    evidence_at = verdict.judged_at or verdict.answered_at
    return evidence_at is not None and abs(view.now - evidence_at) > view.fresh_for


def is_divergence_accepted(view: TargetView) -> bool:
    """If traffic diverges and no alert stands, an operator must have accepted it."""
    verdict = view.status.verdict
    return (
        verdict.traffic is TrafficState.DIVERGES and not verdict.alerts and view.status.acceptance is not None
    )


def acceptance_in_force(view: TargetView) -> AcceptedChange | None:
    return view.status.acceptance if view.status.verdict.accepted or is_divergence_accepted(view) else None


def _needs_attention(view: TargetView) -> bool:
    diverges = view.status.verdict.traffic is TrafficState.DIVERGES and not is_divergence_accepted(view)
    has_failed = view.status.failed_rounds or view.status.verdict.recent_faults(view.now)
    return bool(target_alerts(view) or diverges or has_failed or view.is_blocked_by_hand)


def condition(view: TargetView, failing: Failing | None) -> Condition:
    """``failing`` is what this replica has seen of the target's traffic, if that is failing."""
    verdict = view.status.verdict
    if failing or _needs_attention(view):
        return Condition.PAGE if verdict.severity is Severity.PAGE else Condition.TICKET
    if verdict.answered_at is None or is_stale(view) or verdict.drift is DriftState.SUSPECT:
        return Condition.UNSURE

    if is_divergence_accepted(view):
        return Condition.ACCEPTED
    if verdict.judged_at is None or verdict.identity is IdentityState.UNLISTED:
        is_unchanged = verdict.drift is DriftState.STABLE and not view.reference_is_silent
        return Condition.UNCHANGED if is_unchanged else Condition.UNSURE
    if verdict.identity is IdentityState.MISMATCH and verdict.accepted:
        return Condition.ACCEPTED
    return Condition.MATCH if verdict.identity is IdentityState.MATCH else Condition.UNSURE


def urgency(view: TargetView, failing: Failing | None) -> tuple[int, bool]:
    """A key to sort by. Among equals, a target with a recent incident comes first."""
    has_had_incident = view.status.incidents.recent_spell(view.now) is not None
    return list(Condition).index(condition(view, failing)), not has_had_incident


def described(alert: Alert) -> AlertDocument:
    advice, runbook, topic = kinds.advice(alert), kinds.runbook(alert), kinds.topic(alert)
    return AlertDocument(
        alert.kind, alert.severity, alert.since, alert.summary, advice, runbook, topic, alert.proof
    )


def alerts(view: TargetView, failing: Failing | None) -> list[AlertDocument]:
    """All that stands, the worst first. Failures that are no ticket yet come last, with their remedies."""
    return _audit_alerts(view) + ([_failing_traffic(failing)] if failing else [])


def _failing_traffic(failing: Failing) -> AlertDocument:
    if failing.in_a_row >= failing.failed:
        count = f"The last {failing.in_a_row:,} requests from apps"
    else:
        count = f"{failing.failed} of the last {failing.requests} requests from apps"
    summary, runbook = f"{count} failed: {failing.cause}.", "runbooks#servedbyforwardingerrors"
    return AlertDocument("traffic_failing", None, failing.since, summary, failing.remedy, runbook, None)


def _audit_alerts(view: TargetView) -> list[AlertDocument]:
    standing, status = target_alerts(view), view.status
    if not status.failed_rounds:
        return [described(alert) for alert in standing]

    # The failed rounds are the cause of either of these tickets, so one entry stands for both.
    gap = next((each for each in standing if each.kind in (Gap.PROBES_FAILING, Gap.NO_RECENT_ROUND)), None)
    since, cause = status.verdict.answered_at or status.since or view.now, status.last_failure or ""
    rounds = "round" if status.failed_rounds == 1 else f"{status.failed_rounds:,} rounds"
    summary = f"The latest {rounds} failed: {cause.removesuffix('.')}."

    failure = described(Alert(Gap.PROBES_FAILING.value, Severity.TICKET, since, summary=summary))
    others = [described(alert) for alert in standing if alert is not gap]
    return [*others, replace(failure, severity=gap.severity if gap else None, advice=remedy(cause))]


def advice(
    view: TargetView, standing: list[AlertDocument], admin_url: str, *, has_traffic: bool
) -> list[Advice]:
    def command(name: str, options: str = "") -> str:
        parts = ("servedby", name, shlex.quote(view.target.name), options, "--admin", shlex.quote(admin_url))
        return " ".join(filter(None, parts))

    def command_for(alert: AlertDocument) -> str | None:
        if alert.topic in (Topic.MODEL, Topic.TRAFFIC):
            spell = view.status.incidents.open_spell
            return command("evidence", f"--incident {spell.incident}" if spell else "--since 7d")
        return command("probe") if alert.kind in (Gap.PROBES_FAILING, Gap.NO_RECENT_ROUND) else None

    # Another model also changes token counts and names. Those alarms need no advice of their own.
    if is_about_model := any(each.topic == Topic.MODEL for each in standing):
        standing = [each for each in standing if not (each.topic and DETECTORS[each.kind].follows_model)]
    steps: list[Advice] = []
    for text, line in dict.fromkeys((alert.advice, command_for(alert)) for alert in standing):
        steps.append(Advice(text, None if any(each.command == line for each in steps) else line))

    if view.is_blocked_by_hand:
        steps.append(Advice("The block ends by itself, or you can end it now.", command("block", "--end")))
    elif has_traffic and view.guard_action in (OnMismatch.BLOCK, OnMismatch.FAILOVER):
        text = "If apps need this upstream anyway, let their requests through for a while."
        steps.append(Advice(text, command("suspend", "--for 1h")))
    elif has_traffic and view.status.verdict.severity is Severity.PAGE:
        does = "send them to the spare" if view.target.on_mismatch is OnMismatch.FAILOVER else "refuse them"
        text = f"Apps' requests still go to this upstream. If they must not, {does} for a while."
        steps.append(Advice(text, command("block", "--for 2h")))

    if is_about_model:
        text = "If the change is legitimate, accept it. That clears the alarms and starts a new baseline."
        return [*steps, Advice(text, command("accept", "--reason '...'"))]

    for kind in (alert.kind for alert in standing if alert.topic):
        text = f"If the {words(kind)} alarm has a harmless cause, accept it. The other checks go on."
        steps.append(Advice(text, command("accept", f"--kind {kind} --reason '...'")))
    return steps
