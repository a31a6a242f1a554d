"""Which incidents should be open now. One event is one incident, however many alarms it sets off."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from urllib.parse import quote

import msgspec

from servedby.audit.schedule import Trigger
from servedby.audit.status import TargetStatus, TargetView
from servedby.detectors.alert import Severity

AFTERMATH_ANSWERS = 15  # When a swap is undone, its lesser signals take some answers longer to clear.


class Fault(StrEnum):
    """What can be wrong with the proxy as a whole."""

    BANK_MISSING = "bank_missing"
    BANK_STALE = "bank_stale"
    RELOAD_FAILED = "reload_failed"
    DATABASE_CORRUPT = "database_corrupt"


class Incident(msgspec.Struct, frozen=True):
    key: str
    severity: Severity
    title: str
    body: str
    # False while it is too early to tell, or a page covers it. Such an incident neither opens nor resolves.
    ripe: bool = True


def target_url(admin_url: str, name: str) -> str:
    return f"{admin_url}/targets/{quote(name, safe='')}"


def fault_incident(fault: Fault, detail: str, *, ripe: bool = True) -> Incident:
    return Incident(fault.value, Severity.TICKET, _words(fault).capitalize(), detail, ripe)


def target_incidents(views: Iterable[TargetView], admin_url: str) -> Iterator[Incident]:
    for view in views:
        name, alarms = view.target.name, view.status.verdict.alerts
        link = target_url(admin_url, name)

        pages = [alarm for alarm in alarms if alarm.severity is Severity.PAGE]
        if pages:
            body = "\n".join([*(alarm.summary for alarm in pages), link])
            yield Incident(f"page:{name}", Severity.PAGE, f"{name}: {_words(pages[0].kind)}", body)

        stands_alone = _tickets_stand_alone(view.status)
        for alarm in alarms:
            if alarm.severity is Severity.TICKET:
                title, body = f"{name}: {_words(alarm.kind)}", f"{alarm.summary}\n{link}"
                yield Incident(f"{alarm.kind}:{name}", Severity.TICKET, title, body, ripe=stands_alone)

        if gap := view.gap:
            yield Incident(
                f"blind:{name}", Severity.TICKET, f"{name}: {_words(gap.kind)}", f"{gap.summary}\n{link}"
            )


def _tickets_stand_alone(status: TargetStatus) -> bool:
    """Not while a pending round may turn a first sign into a page, nor during a page or just after it."""
    since_page, request = status.verdict.answers_since_page, status.schedule.request
    follows_page = since_page is not None and since_page < AFTERMATH_ANSWERS
    return not follows_page and not (request and request.trigger is Trigger.CONFIRMATION)


def _words(kind: str) -> str:
    return kind.replace("_", " ")
