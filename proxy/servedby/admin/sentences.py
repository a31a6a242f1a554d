"""A target's headline, and what its guard does, in plain sentences."""

from collections.abc import Collection, Sequence

from servedby.admin.documents import Condition
from servedby.admin.triage import condition, is_divergence_accepted, is_stale
from servedby.alerts import kinds
from servedby.alerts.groups import target_alerts
from servedby.audit.status import TargetView
from servedby.bank.bank import Bank
from servedby.config.schema import OnMismatch
from servedby.detectors import drift
from servedby.detectors.base import Topic
from servedby.detectors.traffic.follow_ups.alarm import OTHER_TOKENIZER
from servedby.detectors.verdict import TrafficState, Verdict
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.reading import UNKNOWN, in_words
from servedby.http.failing import Failing
from servedby.incidents.sentences import MOSTLY
from servedby.traffic.results import FailoverCount, FailoverResult
from servedby.web.markup import counted, moment, or_twins, part, roughly, words

WORTH_A_HEADLINE = 0.05  # A smaller untested share of the traffic is listed below it.


def summary(
    view: TargetView, bank: Bank | None, failing: Failing | None = None, *, offers_follow_up: bool = False
) -> str:
    """The headline. It keeps probes and traffic apart, and never reassures while something is wrong."""
    state = condition(view, failing)
    diverges = view.status.verdict.traffic is TrafficState.DIVERGES
    standing = [words(alert.kind) for alert in target_alerts(view)]
    parts = (
        failing is not None and "Apps' requests are failing.",
        diverges and _divergence(view.status.verdict),
        is_divergence_accepted(view) and "That was accepted.",
        is_stale(view) and "Out of date.",
        _probes(view, state, bank),
        _drift(view, state),
        _traffic(view, state, offers_follow_up and view.target.follow_up is None),
        bool(standing) and f"Standing alarm{'s' * (len(standing) > 1)}: {', '.join(standing)}.",
    )
    return " ".join(each for each in parts if each)


def _divergence(verdict: Verdict) -> str:
    """A page about traffic names the model that apps get, unless only their token counts show it."""
    for alert in verdict.alerts:
        if alert.kind in verdict.guarded_by and alert.after != OTHER_TOKENIZER:
            return f"Traffic diverges: apps get {alert.after} in place of {alert.before}."
    return "Traffic diverges: apps may get another model than the probes do."


def guard(view: TargetView, failovers: Sequence[FailoverCount], *, spare_is_fit: bool) -> str | None:
    """Return None if the guard is neither acting nor suspended."""
    status, spare = view.status, view.target.failover
    match view.guard_action:
        case OnMismatch.OBSERVE if view.guard_is_suspended:
            return f"The guard is suspended for another {roughly(status.guard_suspended_until - view.now)}."
        case OnMismatch.OBSERVE:
            return None
        case OnMismatch.HEADER:
            action = "marking this model's replies as a mismatch"
        case OnMismatch.BLOCK:
            action = "refusing this model's requests"
        case OnMismatch.FAILOVER if spare_is_fit:
            action = _failover(spare, failovers)
        case OnMismatch.FAILOVER:
            action = f"refusing this model's requests, since the spare, {spare}, is wrong or blocked too"

    if view.is_blocked_by_hand:
        until = moment(status.blocked_until, "%Y-%m-%d %H:%M")
        return f"Blocked by hand until {until} UTC. The guard is {action}."
    if view.guard_action is not OnMismatch.HEADER and not status.verdict.enforceable:
        return f"The guard is {action}. Now and then it lets one through, to test the upstream again."
    return f"The guard is {action}."


def _failover(spare: str | None, failovers: Sequence[FailoverCount]) -> str:
    """Say what became of the latest requests, which may not be what the configuration intends."""
    total = sum(each.requests for each in failovers)
    served = sum(each.requests for each in failovers if each.result is FailoverResult.SERVED)
    if not total:
        return f"set to send this model's requests to the spare, {spare}, but none has come lately"
    latest = f"the last {counted(total, 'request')}"
    if served == total:
        return f"sending this model's requests to the spare, {spare}, which answered {latest}"
    outcome = f"the spare, {spare}, answered {served or 'none'} of {latest}"
    return f"keeping requests from this upstream, but {outcome}"


def accepted(before: Verdict, reached: Collection[str]) -> str:
    """``reached`` are the detectors that were told of the acceptance."""
    if not reached:
        return "No alarm stood, so nothing has changed."
    cleared = ", ".join(words(alert.kind) for alert in before.alerts if alert.kind in reached)
    has_new_baseline = drift.DETECTOR.kind in reached
    baseline = "A new baseline starts with the next round." if has_new_baseline else "The baseline is kept."
    return f"Accepted: {cleared or 'the mismatch'}. {baseline}"


def _probes(view: TargetView, state: Condition, bank: Bank | None) -> str:
    verdict = view.status.verdict
    if verdict.answered_at is None:
        return "Probes have had no usable answer yet."
    if verdict.identity is IdentityState.MISMATCH:
        if verdict.accepted:
            return f"{_mismatch(verdict)}, which was accepted."
        return f"{_mismatch(verdict)}." + ("" if verdict.alerts else " No alarm stands yet.")

    # Drift or the attribution can notice a swap before identity does. The headline must not then say "match".
    if change := next((each for each in target_alerts(view) if kinds.topic(each) is Topic.MODEL), None):
        return change.summary
    if verdict.judged_at is None:
        return "There is no bank to tell the model by."

    if verdict.identity is IdentityState.UNLISTED:
        return _unlisted(view, bank)
    if verdict.identity is IdentityState.MATCH:
        return _match(view, state)

    if verdict.unusual:
        return (
            f"The probes' answers are unusual for {verdict.expected}, but are not like another model's "
            "either. A reseller's own prompt or sampling settings can cause this."
        )
    return f"Probes can't tell yet whether this is {verdict.expected}.{_resemblance(verdict)}"


def _match(view: TargetView, state: Condition) -> str:
    verdict = view.status.verdict
    twins = verdict.twins if verdict.attribution == verdict.expected else ()
    if is_stale(view) or view.status.failed_rounds:
        return f"Earlier probes matched {_with_twins(verdict.expected, twins)}."
    if state is not Condition.MATCH:
        return f"Probes match {_with_twins(verdict.expected, twins)}."
    caveat = f", {or_twins(twins)}: no probe can tell which" if twins else ""
    return f"Probes are served by {verdict.expected}, as expected{caveat}."


def _with_twins(model: str | None, twins: Sequence[str]) -> str:
    name = in_words(model or UNKNOWN)
    return f"{name} {or_twins(twins)}" if twins else name


def _mismatch(verdict: Verdict) -> str:
    other = _with_twins(verdict.suspected, verdict.twins if verdict.suspected == verdict.attribution else ())
    if verdict.foreign_share is None or verdict.foreign_interval is None or verdict.foreign_share >= MOSTLY:
        return f"Probes are not served by {verdict.expected}: the answers look like {other}"

    low, high = verdict.foreign_interval
    share = f"about {verdict.foreign_share:.0%} ({low:.0%} to {high:.0%})"
    return f"Not all probes are served by {verdict.expected}: {share} of the answers look like {other}"


def _unlisted(view: TargetView, bank: Bank | None) -> str:
    hint = bank.expectation(view.target).hint if bank else ""
    remedy = f" ({hint}; set expect to choose one)" if hint else ""
    name = view.target.expect or view.target.model
    return f"The bank does not list {name}{remedy}.{_resemblance(view.status.verdict)}"


def _resemblance(verdict: Verdict) -> str:
    if verdict.attribution in (None, verdict.expected):
        return f" Some answers look more like {in_words(verdict.suspected)}." if verdict.suspected else ""
    return f" The probes' answers look like {_with_twins(verdict.attribution, verdict.twins)}."


def _drift(view: TargetView, state: Condition) -> str:
    """A change is told by its alert. That nothing changed is said only where identity can't be judged."""
    verdict, reference = view.status.verdict, view.target.reference
    if (
        verdict.drift is DriftState.SUSPECT
        and not verdict.alerts
        and verdict.identity is not IdentityState.MISMATCH
    ):
        return f"The answers may differ from {reference}'s." if reference else "The answers may be changing."

    has_identity = verdict.judged_at is not None and verdict.identity is not IdentityState.UNLISTED
    if has_identity or verdict.answered_at is None or state.needs_attention:
        return ""
    if verdict.drift is DriftState.STABLE and verdict.accepted:
        return "It has not changed since the acceptance."
    if verdict.drift is DriftState.STABLE:
        return f"It answers as {reference} does." if reference else "It answers as it did before."
    return "Its baseline is still being learned." if verdict.drift is DriftState.LEARNING else ""


def _traffic(view: TargetView, state: Condition, offers_follow_up: bool) -> str:
    verdict = view.status.verdict
    if verdict.answered_at is None or (verdict.identity is IdentityState.MISMATCH and not verdict.accepted):
        return ""  # Traffic is compared with the probes, which have not shown the right model.
    if view.status.failed_rounds:
        return ""  # The reader should deal with the failing probes first.
    if view.checked_share is not None and verdict.traffic is not TrafficState.DIVERGES:
        if not (view.checked_share or view.untested):
            return "Traffic is not verified: no recent request has come for follow-ups to test."
        reasons = [
            untested(reason, share) for reason, share in view.untested[:1] if share >= WORTH_A_HEADLINE
        ]
        return " ".join([_follow_ups(view.checked_share, verdict, state), *reasons])
    if verdict.traffic is TrafficState.DIVERGES:
        return "Set follow_up to test which model traffic gets." if offers_follow_up else ""
    if state.needs_attention:
        return ""

    finding = "Traffic is unchecked"
    if verdict.traffic is not TrafficState.UNCHECKED:
        finding = "Apps' replies give the right name, but which model writes them is untested"
    return finding + ("; set follow_up to test it." if offers_follow_up else ".")


def _follow_ups(share: float, verdict: Verdict, state: Condition) -> str:
    tested = f"{part(share)} of apps' recent input tokens"
    if verdict.traffic is not TrafficState.VERIFIED:
        reservation = verdict.checked.reservation if verdict.checked and share else ""
        but = f", but {reservation}" if reservation else ""
        return f"Traffic is not verified: follow-ups speak for {tested}{but}."
    if state.needs_attention:
        return f"Follow-ups speak for {tested}."
    return f"Follow-ups show the same model for {tested}."


def untested(reason: str, share: float) -> str:
    return f"Requests with {part(share)} of the input are not verified, because {reason}."
