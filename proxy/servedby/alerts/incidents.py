"""Which incidents should be open now. One event is one incident, however many alarms it sets off."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from urllib.parse import quote

import msgspec

from servedby.audit.status import Problem, TargetStatus, TargetView
from servedby.audit.verdicts import Severity
from servedby.config.values import Duration

AFTERMATH_ROUNDS = 5  # When a swap is undone, its lesser signals take some rounds longer to clear.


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
        name, alarms = view.target.name, view.status.verdict.alarms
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

        if view.problem is not None:
            body = f"{describe_problem(view)}\n{link}"
            yield Incident(f"blind:{name}", Severity.TICKET, f"{name}: {_words(view.problem)}", body)


def _tickets_stand_alone(status: TargetStatus) -> bool:
    """Not while a pending round may turn a first sign into a page, nor during a page or just after it."""
    follows_page = status.last_paged is not None and status.entries - status.last_paged <= AFTERMATH_ROUNDS
    return status.schedule.request is None and not follows_page


def describe_problem(view: TargetView) -> str | None:
    status = view.status
    match view.problem:
        case Problem.BUDGET_SPENT:
            return f"Probing is paused: {status.budget_refusal}."
        case Problem.PROBES_FAILING:
            return f"The last {status.failed_rounds} rounds brought no usable answer ({status.last_failure})."
        case Problem.NO_RECENT_ROUND:
            return f"No round has brought an answer for over {Duration(view.fresh_for)}."
        case None:
            return None


def _words(kind: StrEnum) -> str:
    return kind.value.replace("_", " ")
