"""For each kind of alert: what to do about it, and its Prometheus rule, which also names its runbook."""

from enum import StrEnum

from servedby.audit.status import Gap
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Topic
from servedby.detectors.table import DETECTORS


class ProxyKind(StrEnum):
    """The kinds of alert about the proxy itself."""

    DATABASE_DOWN = "database_down"
    DATABASE_CORRUPT = "database_corrupt"
    BANK_MISSING = "bank_missing"
    BANK_STALE = "bank_stale"
    RELOAD_FAILED = "reload_failed"
    SETTINGS_DIFFER = "settings_differ"
    BANK_DIFFERS = "bank_differs"
    NOTICES_UNDELIVERED = "notices_undelivered"


BLOCKED_BY_HAND = "blocked_by_hand"

# A detector's advice is beside the detector.
_ADVICE: dict[str, str] = {
    Gap.PROBES_FAILING: "Check the probe key, the model's name and the upstream, then probe again.",
    Gap.BUDGET_SPENT: "Raise the budget or lengthen the interval. Probing resumes within a day anyway.",
    Gap.NO_RECENT_ROUND: "Unless the alert names the cause, read the log and the latest rounds, and probe.",
    Gap.FOLLOW_UPS_FAILING: "Traffic is not being tested. Fix the cause, or ask the provider about it.",
    BLOCKED_BY_HAND: "Ask whoever set the block whether it is still needed. It ends by itself.",
    ProxyKind.DATABASE_DOWN: "Check the data folder or the database server. Auditing resumes by itself.",
    ProxyKind.DATABASE_CORRUPT: "Check the disk, and restore a backup of the database.",
    ProxyKind.BANK_MISSING: "Run `servedby bank fetch` where the proxy runs, and check `bank.source`.",
    ProxyKind.BANK_STALE: "Check the route to `bank.source`. The last good bank is still in use.",
    ProxyKind.RELOAD_FAILED: "Fix the configuration and reload. Until then, a restart may fail.",
    ProxyKind.SETTINGS_DIFFER: "Give every replica the same configuration, and reload.",
    ProxyKind.BANK_DIFFERS: "Give every replica the same `bank` settings and the same enrolled batches.",
    ProxyKind.NOTICES_UNDELIVERED: "Run `servedby notify test`, then fix or remove the notifier that fails.",
}


def topic(alert: Alert) -> Topic | None:
    """The topic of the alert's detector. It is None for other alerts, and for a newer replica's detectors."""
    return DETECTORS[alert.kind].topic if alert.kind in DETECTORS else None


def advice(alert: Alert) -> str:
    return DETECTORS[alert.kind].advice if alert.kind in DETECTORS else _ADVICE.get(alert.kind, "")


def rule(alert: Alert) -> str:
    """The name under which Prometheus fires it."""
    if alert.severity is Severity.PAGE:
        return "ServedbyModelChanged"
    if alert.kind in _ADVICE:
        return "Servedby" + alert.kind.title().replace("_", "")
    return "ServedbyModelShifted" if topic(alert) is Topic.MODEL else "ServedbyLesserSignal"


def runbook(alert: Alert) -> str:
    """Its address, relative to the status page."""
    return f"runbooks#{rule(alert).lower()}"
