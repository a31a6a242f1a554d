"""Tells an outside watcher that the proxy is alive, so that its death is noticed too."""

import aiohttp
import structlog

from servedby.secret import Secret

log = structlog.get_logger()

HEARTBEAT_SECONDS = 60.0
_TIMEOUT = aiohttp.ClientTimeout(total=10)


async def beat(url: Secret) -> str | None:
    """Send one heartbeat. Returns why it failed, in words that never quote the URL."""
    try:
        async with aiohttp.ClientSession(timeout=_TIMEOUT) as session, session.get(url.reveal()) as reply:
            failure = None if reply.ok else f"HTTP {reply.status}"
    except (aiohttp.ClientError, TimeoutError) as error:
        failure = type(error).__name__

    if failure:
        log.warning("heartbeat not delivered", cause=failure)
    return failure
