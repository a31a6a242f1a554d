"""The words in which a group of alerts is announced."""

import hashlib

from servedby.alerts import kinds
from servedby.alerts.groups import AlertGroup, target_url
from servedby.alerts.notify import Notice, Tone
from servedby.audit.status import Gap, TargetView
from servedby.config.schema import OnMismatch
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Topic
from servedby.incidents.sentences import spell_news
from servedby.probes.remedies import remedy

_TRAFFIC_PAGES = {
    "follow_up": "apps' traffic gets another model than the probes",
    "signature": "the replies are signed by another model",
}

_GUARD_DOES = {
    OnMismatch.HEADER: "marks the replies to this model's requests (header)",
    OnMismatch.BLOCK: "refuses this model's requests (block)",
    OnMismatch.FAILOVER: (
        "sends this model's requests to {spare} (failover), unless that is wrong or blocked too"
    ),
}


def notice_of(group: AlertGroup, admin_url: str, view: TargetView | None = None) -> Notice:
    """``view`` is None for a group about the proxy itself."""
    first = group.alerts[0]
    subject, link = first.kind.replace("_", " "), f"{admin_url}/"
    summaries = [alert.summary for alert in group.alerts]
    lines = [*summaries]

    if view is None:
        subject = subject.capitalize()
    else:
        if first.severity is Severity.PAGE and group.topic is Topic.TRAFFIC:
            subject = _TRAFFIC_PAGES.get(first.kind, subject)
        subject, link = f"{view.target.name}: {subject}", target_url(admin_url, view.target.name)
        lines += [_spell(view) if not group.kind else "", _guard(view, first.severity)]

    lines += [_advice(first, view), link, f"Runbook: {admin_url}/{kinds.runbook(first)}"]
    tone = Tone.PAGE if first.severity is Severity.PAGE else Tone.TICKET

    # The address is part of the key, because two deployments may share their targets' names and a pager.
    key = "servedby-" + hashlib.sha256(f"{admin_url} {group.key}".encode()).hexdigest()[:24]
    title, body = f"[servedby {first.severity}] {subject}", "\n".join(filter(None, lines))
    return Notice(title, body, tone, key, first.severity, finding="\n".join([*summaries, link]))


def why_resolved(key: str, view: TargetView | None) -> str:
    """``view`` is that of the target which the group's key names, if it is still configured."""
    prefix, _, name = key.partition(":")
    if view is None:
        return "The target has left the configuration, so it is no longer watched." if name else ""
    spell = view.status.incidents.spell
    return f"Incident {spell.incident} {spell_news(spell)}" if spell and prefix == "page" else ""


def _advice(alert: Alert, view: TargetView | None) -> str:
    failure = view.status.last_failure if view and alert.kind == Gap.PROBES_FAILING else None
    return remedy(failure) if failure else kinds.advice(alert)


def _spell(view: TargetView) -> str:
    spell = view.status.incidents.open_spell
    if spell is None or spell.number == 1:
        return ""
    which = f"spell {spell.number} of incident {spell.incident}"
    return f"The swap came back within a day, so this is another spell of the same incident: {which}."


def _guard(view: TargetView, severity: Severity) -> str:
    action, spare = view.target.on_mismatch, view.target.failover
    if view.guard_action is not OnMismatch.OBSERVE:
        return f"The guard is acting: it {_GUARD_DOES[view.guard_action].format(spare=spare)}."
    if action is OnMismatch.OBSERVE or severity is not Severity.PAGE:
        return ""
    if view.guard_is_suspended:
        return "The guard is suspended, so requests pass."

    # A page is announced once, and the guard may need a few more answers than the page did.
    return f"Once the other model is confirmed, the guard {_GUARD_DOES[action].format(spare=spare)}."
