"""Sends one notice to one apprise URL."""

import asyncio
import concurrent.futures
import hashlib
import re
import threading

import msgspec

from servedby.alerts.incidents import Incident
from servedby.config.schema import Notifier
from servedby.detectors.alert import Severity
from servedby.errors import UserError
from servedby.secret import Secret

DELIVERY_SECONDS = 30.0

# Chat services read these as mentions and links, and a notice may quote an upstream's text.
_ACTIVE_MARKUP = re.compile(r"(@|<(?=[!#h])|\](?=\())")


class Notice(msgspec.Struct, frozen=True):
    title: str
    body: str
    tone: str  # apprise's name: info, success, warning or failure.

    @classmethod
    def opening(cls, incident: Incident) -> "Notice":
        tone = "failure" if incident.severity is Severity.PAGE else "warning"
        return cls(f"[servedby {incident.severity}] {incident.title}", incident.body, tone)

    @classmethod
    def resolving(cls, incident: Incident) -> "Notice":
        return cls(
            f"[servedby resolved] {incident.title}", f"No longer the case:\n{incident.body}", "success"
        )


def wants(notifier: Notifier, severity: Severity) -> bool:
    return severity is Severity.PAGE or notifier.min_severity == "ticket"


def identify(notifier: Notifier) -> str:
    """A name that gives nothing away, and that lasts through a reordering or a rotated file."""
    source = notifier.url.reveal() if notifier.url else notifier.url_env or str(notifier.url_file)
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def service_name(notifier: Notifier) -> str:
    """Check a notifier's URL, and name the service that it is for."""
    import apprise  # Large, and only those who configure a notifier need it.

    service = apprise.Apprise.instantiate(_url(notifier).reveal())
    if service is None:
        raise UserError("not a URL that apprise knows, such as slack://TOKEN/#channel or json://host/path")
    return str(service.service_name)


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


def _send(notifier: Notifier, notice: Notice) -> bool:
    import apprise

    try:
        services = apprise.Apprise(_url(notifier).reveal())
    except UserError:
        return False

    title, body = (
        _ACTIVE_MARKUP.sub("\\1\N{ZERO WIDTH SPACE}", text) for text in (notice.title, notice.body)
    )
    tone, plain = apprise.NotifyType(notice.tone), apprise.NotifyFormat.TEXT
    return bool(services.notify(body=body, title=title, notify_type=tone, body_format=plain))


def _url(notifier: Notifier) -> Secret:
    url = notifier.read_url()
    if url is None:
        raise UserError("give one of url, url_env and url_file")
    return url
