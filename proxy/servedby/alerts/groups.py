"""Which alerts stand for a target, and which of them are one event that people hear of once.

This is decided here alone. The dispatcher's notices and the Prometheus rules both follow it.
"""

from collections.abc import Container, Iterator
from urllib.parse import quote

import msgspec

from servedby.alerts import kinds
from servedby.audit.schedule import Trigger
from servedby.audit.status import TargetView
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Topic
from servedby.detectors.table import DETECTORS

AFTERMATH_ANSWERS = 15  # When a swap is undone, its lesser signals take some answers longer to clear.
LONGEST_CONFIRMATION = 3600.0  # A confirming round may wait for a reference that never answers.


class AlertGroup(msgspec.Struct, frozen=True):
    """One notice, or one alert in Prometheus. The first alert gives it its title and its rule."""

    key: str
    alerts: tuple[Alert, ...]
    # False while it is too early to tell, or another group covers it. It then neither opens nor resolves.
    is_due: bool = True

    @property
    def kind(self) -> str:
        """Empty for a page and for the tickets about the model, whose kinds come and go while they stand."""
        first = self.alerts[0]
        return "" if first.severity is Severity.PAGE or kinds.topic(first) is Topic.MODEL else first.kind

    @property
    def topic(self) -> Topic | None:
        """A page is about traffic only while the probes raise none."""
        topics = [kinds.topic(alert) for alert in self.alerts]
        return Topic.MODEL if Topic.MODEL in topics else topics[0]


def target_url(admin_url: str, name: str) -> str:
    return f"{admin_url}/targets/{quote(name, safe='')}"


def page_covers(key: str, standing: Container[str]) -> bool:
    """Whether the key is that of a detector's ticket, and its target's page is among ``standing``."""
    prefix, _, name = key.partition(":")
    return (prefix == "shift" or prefix in DETECTORS) and f"page:{name}" in standing


def target_alerts(view: TargetView) -> list[Alert]:
    """All that stands for a target: its detectors' pages, their tickets, and why it is not being audited."""
    found = sorted(view.status.verdict.alerts, key=lambda alert: alert.severity is not Severity.PAGE)
    return [*found, *filter(None, (view.gap, view.follow_up_gap))]


def target_groups(view: TargetView) -> Iterator[AlertGroup]:
    name, alerts = view.target.name, view.status.verdict.alerts
    if pages := tuple(alert for alert in alerts if alert.severity is Severity.PAGE):
        yield AlertGroup(f"page:{name}", pages)

    tickets = [alert for alert in alerts if alert.severity is Severity.TICKET]
    if shift := tuple(alert for alert in tickets if kinds.topic(alert) is Topic.MODEL):
        yield AlertGroup(f"shift:{name}", shift, any(_is_due(alert, view) for alert in shift))

    for alert in tickets:
        if alert not in shift:
            is_covered = bool(shift) and alert.kind in DETECTORS and DETECTORS[alert.kind].follows_model
            yield AlertGroup(f"{alert.kind}:{name}", (alert,), _is_due(alert, view) and not is_covered)

    if gap := view.gap:
        yield AlertGroup(f"gap:{name}", (gap,))
    if gap := view.follow_up_gap:
        yield AlertGroup(f"{gap.kind}:{name}", (gap,))
    if view.is_blocked_by_hand:
        block = Alert(kinds.BLOCKED_BY_HAND, Severity.TICKET, view.now, summary="An operator set a block.")
        yield AlertGroup(f"{block.kind}:{name}", (block,))


def _is_due(ticket: Alert, view: TargetView) -> bool:
    """Whether to announce a ticket.

    It waits while a round may turn it into a page, and until a page is well over.
    """
    verdict, request = view.status.verdict, view.status.schedule.request
    since_page = verdict.answers_since_page
    if verdict.severity is Severity.PAGE or (since_page is not None and since_page < AFTERMATH_ANSWERS):
        return False

    is_confirming = request is not None and request.trigger in (Trigger.CONFIRMATION, Trigger.TRAFFIC)
    return not is_confirming or view.now - ticket.since > LONGEST_CONFIRMATION
