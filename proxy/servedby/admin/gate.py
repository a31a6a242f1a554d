"""Whether a job may rely on a target. `servedby gate` turns the result into its exit code."""

from servedby.admin.documents import Gate, GateDocument
from servedby.admin.target_document import TargetDocument
from servedby.audit.status import Gap
from servedby.config.values import Duration
from servedby.detectors.alert import Severity
from servedby.detectors.verdict import TrafficState
from servedby.fingerprint.identity import IdentityState
from servedby.report.documents import PeriodReport
from servedby.report.sentences import period_finding
from servedby.web.markup import moment


def judge(target: TargetDocument, max_age: float | None = None) -> GateDocument:
    """Without ``max_age``, a verdict may be as old as the target's own interval allows."""
    verdict, age = target.verdict, target.age_seconds
    reason = " ".join([target.summary, *(alert.summary for alert in target.alerts if alert.topic is None)])

    # A page stands however old it is, or an upstream could soften it by not answering probes.
    if any(alert.severity is Severity.PAGE for alert in target.alerts):
        return GateDocument(Gate.MISMATCH, reason)
    if age is not None and not (target.fresh if max_age is None else age <= max_age):
        return GateDocument(Gate.CANNOT_TELL, f"the verdict is {Duration(age)} old")
    if age is not None and verdict.identity is IdentityState.MISMATCH:
        return GateDocument(Gate.MISMATCH, reason)

    is_match = age is not None and verdict.identity is IdentityState.MATCH
    is_untested = any(alert.kind == Gap.FOLLOW_UPS_FAILING for alert in target.alerts)
    is_clear = verdict.traffic is not TrafficState.DIVERGES and not is_untested
    return GateDocument(Gate.MATCH if is_match and is_clear else Gate.CANNOT_TELL, reason)


def judge_period(report: PeriodReport, present: GateDocument) -> GateDocument:
    """The worse of the period's result and the present one."""
    has_incident, finding = period_finding(report)
    if has_incident:
        return GateDocument(Gate.MISMATCH, finding)
    if present.result is not Gate.MATCH:
        return present
    if finding:
        return GateDocument(Gate.CANNOT_TELL, finding)
    return GateDocument(Gate.MATCH, f"no doubt since {moment(report.since)} UTC. {present.reason}")
