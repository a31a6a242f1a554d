"""A target's headline, and what its guard does, in plain sentences."""

from servedby.admin.triage import Condition, condition, is_divergence_accepted, is_stale, needs_attention
from servedby.alerts import kinds
from servedby.alerts.groups import target_alerts
from servedby.audit.status import TargetView
from servedby.bank.bank import Bank
from servedby.config.schema import OnMismatch
from servedby.detectors.base import Topic
from servedby.detectors.verdict import TrafficState, Verdict
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.reading import UNKNOWN, in_words
from servedby.record.sentences import MOSTLY
from servedby.web.markup import moment, roughly, words

_TRAFFIC = {
    TrafficState.UNCHECKED: "Traffic is unchecked",
    TrafficState.CONSISTENT: "Apps' replies show nothing against that",
    TrafficState.VERIFIED: "Follow-ups show that traffic gets the same model",
}


def summary(view: TargetView, bank: Bank | None, *, offers_follow_up: bool = False) -> str:
    """Probes and traffic are told apart. While the target needs attention, no sentence reassures."""
    diverges = view.status.verdict.traffic is TrafficState.DIVERGES
    standing = [words(alert.kind) for alert in target_alerts(view)]
    parts = (
        diverges and "Traffic diverges: apps may get another model than the probes do.",
        is_divergence_accepted(view) and "That was accepted.",
        is_stale(view) and "Out of date.",
        _probes(view, bank),
        _drift(view),
        _traffic(view, offers_follow_up and view.target.follow_up is None),
        bool(standing) and f"Standing alert{'s' * (len(standing) > 1)}: {', '.join(standing)}.",
    )
    return " ".join(part for part in parts if part)


def guard(view: TargetView, *, spare_is_fit: bool) -> str | None:
    """None while the guard has neither a cause nor an order."""
    status, spare = view.status, view.target.failover
    is_guarded = view.target.on_mismatch is not OnMismatch.OBSERVE
    match view.guard_action:
        case OnMismatch.OBSERVE if view.guard_is_suspended:
            return f"The guard is suspended for another {roughly(status.guard_suspended_until - view.now)}."
        case OnMismatch.OBSERVE if status.verdict.calls_for_guard and is_guarded:
            awaited = "a fresh verdict" if status.verdict.enforceable else "a new follow-up"
            return f"The guard lets requests pass until there is {awaited}."
        case OnMismatch.OBSERVE:
            return None
        case OnMismatch.HEADER:
            action = "marking this model's replies as a mismatch"
        case OnMismatch.BLOCK:
            action = "refusing this model's requests"
        case OnMismatch.FAILOVER if spare_is_fit:
            action = f"sending this model's requests to the spare, {spare}"
        case OnMismatch.FAILOVER:
            action = f"refusing this model's requests, since the spare, {spare}, is wrong or blocked too"

    if view.is_blocked_by_hand:
        until = moment(status.blocked_until, "%Y-%m-%d %H:%M")
        return f"Blocked by hand until {until} UTC. The guard is {action}."
    return f"The guard is {action}."


def _probes(view: TargetView, bank: Bank | None) -> str:
    verdict = view.status.verdict
    if verdict.answered_at is None:
        return "Probes have had no usable answer yet."
    if verdict.identity is IdentityState.MISMATCH:
        if verdict.accepted:
            return f"{_mismatch(verdict)}, which was accepted."
        return f"{_mismatch(verdict)}." + ("" if verdict.alerts else " No alert stands yet.")

    # Another test can be ahead of identity. Its own words can't contradict it.
    if change := next((each for each in target_alerts(view) if kinds.topic(each) is Topic.MODEL), None):
        return change.summary
    if verdict.judged_at is None:
        return "There is no bank to tell the model by."

    if verdict.identity is IdentityState.UNLISTED:
        return _unlisted(view, bank)
    if verdict.identity is IdentityState.MATCH:
        if is_stale(view) or view.status.failed_rounds:
            return f"Earlier probes matched {verdict.expected}."
        if condition(view) is not Condition.MATCH:
            return f"Probes match {verdict.expected}."
        return f"Probes are served by {verdict.expected}, as expected."

    if verdict.unusual:
        return (
            f"The probes' answers are unusual for {verdict.expected}, but are not like another model's "
            "either. A reseller's own prompt or sampling settings can cause this."
        )
    return f"Probes can't tell yet whether this is {verdict.expected}.{_resemblance(verdict)}"


def _mismatch(verdict: Verdict) -> str:
    other = in_words(verdict.suspected or UNKNOWN)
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
    if verdict.attribution is None or verdict.attribution == verdict.expected:
        return ""
    return f" The probes' answers look like {in_words(verdict.attribution)}."


def _drift(view: TargetView) -> str:
    """A change has its alert. No change is worth a sentence only where identity can say nothing."""
    verdict, reference = view.status.verdict, view.target.reference
    if (
        verdict.drift is DriftState.SUSPECT
        and not verdict.alerts
        and verdict.identity is not IdentityState.MISMATCH
    ):
        return f"The answers may differ from {reference}'s." if reference else "The answers may be changing."

    has_identity = verdict.judged_at is not None and verdict.identity is not IdentityState.UNLISTED
    if has_identity or verdict.answered_at is None or needs_attention(view):
        return ""
    if verdict.drift is DriftState.STABLE and verdict.accepted:
        return "It has not changed since the acceptance."
    if verdict.drift is DriftState.STABLE:
        return f"It answers as {reference} does." if reference else "It answers as it did before."
    return "Its baseline is still being learned." if verdict.drift is DriftState.LEARNING else ""


def _traffic(view: TargetView, offers_follow_up: bool) -> str:
    verdict = view.status.verdict
    if verdict.answered_at is None or (verdict.identity is IdentityState.MISMATCH and not verdict.accepted):
        return ""  # There is nothing to hold traffic to, or nothing left to find in it.
    if view.status.failed_rounds:
        return ""  # The failure comes first.
    if verdict.traffic is TrafficState.DIVERGES or needs_attention(view):
        return "Set follow_up to test which model traffic gets." if offers_follow_up else ""
    if verdict.lacks_recount and verdict.traffic is TrafficState.CONSISTENT:
        return (
            f"{_TRAFFIC[verdict.traffic]}, but follow-ups had no comparable token counts to verify it by. "
            "A Chat Completions stream has counts only if the app sets stream_options.include_usage."
        )
    return _TRAFFIC[verdict.traffic] + ("; set follow_up to test it." if offers_follow_up else ".")
