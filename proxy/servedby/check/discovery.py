"""Finds the API and the effort in which an upstream serves a model. ``check`` and ``init`` both use it.

It sends only what its caller was going to send anyway. Requests that are refused cost nothing.
"""

import re
from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from servedby.dialects.base import Api
from servedby.probes.result import Outcome, ProbeResult

LONGEST_WAIT_SECONDS = 60  # For a Retry-After.

# Upstreams refuse a field that they don't know in these ways. Some relays call it a server error.
_REFUSED = (Outcome.HTTP_ERROR, Outcome.UPSTREAM_ERROR, Outcome.SERVER_ERROR)
# Another API may be served on another route, and takes its key in another header.
_WRONG_API = (*_REFUSED, Outcome.MALFORMED, Outcome.UNAUTHORIZED)
_MAY_PASS = (Outcome.RATE_LIMITED, Outcome.SERVER_ERROR, Outcome.TRANSPORT)
_NO_SUCH_ROUTE = (404, 405)

# Claude Code speaks Messages, and Codex speaks Responses. Other agents mostly speak Chat Completions.
_AGENTS_APIS = {r"claude|opus|sonnet|haiku": Api.MESSAGES, r"gpt-(?!oss)|codex|\bo\d\b": Api.RESPONSES}

Send = Callable[[Api, str | None], Awaitable[ProbeResult]]  # It takes the API and the effort.


class Found(Struct, frozen=True):
    """The settings that were answered, or else those that brought the most helpful error."""

    api: Api
    effort: str | None
    result: ProbeResult


def agents_first(model: str, apis: Sequence[Api]) -> list[Api]:
    """The APIs, beginning with the one in which coding agents call this model."""
    found = (api for pattern, api in _AGENTS_APIS.items() if re.search(pattern, model, re.IGNORECASE))
    first = next(found, Api.CHAT)
    return sorted(apis, key=lambda api: api is not first)


async def find_api(send: Send, apis: Sequence[Api], effort: str | None) -> Found:
    """Try each API in turn. One that refuses the effort is tried without it too."""
    failures = []
    for api in apis:
        found = Found(api, effort, await send(api, effort))
        if effort and is_refused(found.result):
            found = Found(api, None, await send(api, None))

        if not may_be_wrong_api(found.result):
            return found
        failures.append(found)

    # An error from a route that exists is the most helpful.
    return min(failures, key=lambda found: lacks_route(found.result))


def is_refused(result: ProbeResult) -> bool:
    """Whether the route exists, and may take the same request with fewer fields."""
    return _is_among(result, _REFUSED) and result.status not in _NO_SUCH_ROUTE


def may_be_wrong_api(result: ProbeResult) -> bool:
    return _is_among(result, _WRONG_API)


def may_pass(result: ProbeResult) -> bool:
    """Whether the same request may well succeed after a short wait."""
    return _is_among(result, _MAY_PASS) and (result.retry_after or 0) <= LONGEST_WAIT_SECONDS


def lacks_route(result: ProbeResult) -> bool:
    """A route that exists answers 404 too, for a model that it lacks."""
    return result.status in _NO_SUCH_ROUTE and not re.search(r"\bmodel\b", result.detail, re.IGNORECASE)


def _is_among(result: ProbeResult, outcomes: Sequence[Outcome]) -> bool:
    """An error that came after some output was paid for, and is not followed by another request."""
    return result.outcome in outcomes and not result.output_size
