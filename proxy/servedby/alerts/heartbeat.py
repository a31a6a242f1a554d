"""Tells an outside watcher that the proxy is alive, so that its death is noticed too."""

import asyncio

import structlog

from servedby.http.client import BROKEN, describe, environment_proxy, open_session
from servedby.secret import Secret

log = structlog.get_logger()

HEARTBEAT_SECONDS = 60.0
_TIMEOUT_SECONDS = 10.0


async def beat(url: Secret) -> str | None:
    """Send one heartbeat. Returns why it failed, in words that never quote the URL."""
    try:
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS),
            await open_session(proxy=environment_proxy(url.reveal())) as session,
            session.get(url.reveal()) as reply,
        ):
            failure = None if reply.ok else f"HTTP {reply.status}"
    except BROKEN as error:
        failure = describe(error)

    if failure:
        log.warning("heartbeat not delivered", cause=failure)
    return failure
