"""A notice, and how it is sent to one apprise URL."""

import asyncio
import concurrent.futures
import hashlib
import re
import threading
from enum import StrEnum
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from servedby.config.schema import Notifier
from servedby.detectors.alert import Severity
from servedby.errors import UserError

DELIVERY_SECONDS = 30.0
EVERY_NOTIFIER = "*"

# Chat services read these as mentions and links, and a notice may quote an upstream's text.
_ACTIVE_MARKUP = re.compile(r"(@|<(?=[!#h])|\](?=\())")

# A pager keeps each alert open until it is resolved by its key. This is apprise's attribute for that key.
_PAGER_KEYS = {
    "FireHydrant": "dedup",
    "GoAlert": "dedup",
    "ilert": "dedup",
    "incident.io": "dedup",
    "OpsiMate": "dedup",
    "Pager Duty": "dedup",
    "PagerTree": "thirdparty",
    "SIGNL4": "external_id",
    "Splunk On-Call": "entity_id",
    "Squadcast": "dedup",
}

_TOP_PRIORITY = 1  # P1 at Opsgenie and Jira. apprise calls this one "low", and P5 "emergency".


class Tone(StrEnum):
    """The values are apprise's."""

    PAGE = "failure"
    TICKET = "warning"
    RESOLVED = "success"
    TRIAL = "info"


class Notice(msgspec.Struct, frozen=True):
    title: str
    body: str
    tone: Tone
    key: str = "servedby-trial"  # The same for an announcement and its resolution.
    severity: Severity = Severity.TICKET
    is_taken_over: bool = False  # This ticket grew into a page, and the page's resolution speaks for both.
    finding: str = ""  # The body without what to do about it, for the resolution to repeat.
    told: frozenset[str] = frozenset()  # The notifiers that it was queued for, or EVERY_NOTIFIER.
    stood_in: frozenset[str] = frozenset()  # The deployments that have had this alert.
    stood_at: float = 0.0  # When one of them last had it, to the hour.

    def is_for(self, notifier: Notifier) -> bool:
        return self.severity is Severity.PAGE or notifier.min_severity == "ticket"

    def resolved(self, why: str = "") -> Self:
        """What was found may still be true, as after an acceptance. So only the alert has ended."""
        title = f"[servedby resolved] {self.title.partition('] ')[2]}"
        body = f"{why} This alert no longer stands:\n{self.finding or self.body}".lstrip()
        return replace(self, title=title, body=body, tone=Tone.RESOLVED)


def identify(notifier: Notifier) -> str:
    """Return a name that hides the URL, and stays the same if notifiers are reordered or a file rotates."""
    source = notifier.url.reveal() if notifier.url else notifier.url_env or str(notifier.url_file)
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def service_name(notifier: Notifier) -> str:
    """Check a notifier's URL, and name the service that it is for."""
    return str(_service(notifier).service_name)


async def deliver(notifier: Notifier, notice: Notice) -> bool:
    """apprise blocks and can't be interrupted, so it gets a thread that may be left behind."""
    outcome: concurrent.futures.Future[bool] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()
    threading.Thread(target=lambda: outcome.set_result(_send(notifier, notice)), daemon=True).start()

    try:
        async with asyncio.timeout(DELIVERY_SECONDS):
            return await asyncio.wrap_future(outcome)
    except TimeoutError:
        return False


def _service(notifier: Notifier) -> Any:
    import apprise  # It is slow to import, and only those who configure a notifier need it.

    url = notifier.read_url()
    if url is None:
        raise UserError("give one of url, url_env and url_file")
    service = apprise.Apprise.instantiate(url.reveal())
    if service is None:
        raise UserError("not a URL that apprise knows, such as slack://TOKEN/#channel or json://host/path")
    return service


def _send(notifier: Notifier, notice: Notice) -> bool:
    import apprise

    try:
        service = _service(notifier)
    except UserError:
        return False

    name = str(service.service_name)
    if name in _PAGER_KEYS:
        service.action = "map"  # From the tone to "open" or "resolve".
        setattr(service, _PAGER_KEYS[name], notice.key)
        if name == "Pager Duty":
            service.details["notice"] = notice.body  # Its summary is cut at 1,024 characters.
    elif name in ("Opsgenie", "Jira"):
        if notice.tone is Tone.RESOLVED:
            return _close_by_alias(service, notice)
        service.action, service.alias = "new", notice.key
        if notice.tone is Tone.PAGE and not _sets_priority(notifier):
            service.priority = _TOP_PRIORITY
    elif notice.is_taken_over:
        return True

    title, body = (
        _ACTIVE_MARKUP.sub("\\1\N{ZERO WIDTH SPACE}", text) for text in (notice.title, notice.body)
    )
    tone, plain = apprise.NotifyType(notice.tone.value), apprise.NotifyFormat.TEXT
    return bool(apprise.Apprise(service).notify(body=body, title=title, notify_type=tone, body_format=plain))


def _sets_priority(notifier: Notifier) -> bool:
    url = notifier.read_url()
    return url is not None and re.search(r"[?&;]priority=[^&;]", url.reveal(), re.IGNORECASE) is not None


def _close_by_alias(service: Any, notice: Notice) -> bool:
    """apprise closes only what the same object opened. By its alias, any replica can close an alert."""
    import requests
    from apprise.plugins.jira import JIRA_API_LOOKUP
    from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP

    regions = JIRA_API_LOOKUP if service.service_name == "Jira" else OPSGENIE_API_LOOKUP
    url = f"{regions[service.region_name]}/{notice.key}/close"
    is_closed, _ = service._fetch(requests.post, url, {"note": notice.title}, {"identifierType": "alias"})
    return bool(is_closed)
