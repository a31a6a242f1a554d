"""What an HTTP error says: its kind, its message, and the fields that it rejects."""

import re

from servedby.dialects.base import Dialect
from servedby.dialects.reader import read_reply
from servedby.probes.kinds.base import LIMIT_FIELD, ProbeRequest
from servedby.probes.result import Outcome, ProbeFailure

_OUTCOMES = {401: Outcome.UNAUTHORIZED, 403: Outcome.UNAUTHORIZED, 429: Outcome.RATE_LIMITED}


def status_failure(status: int, body: bytes, dialect: Dialect) -> ProbeFailure:
    if 300 <= status < 400:
        words = "a redirect, which is never followed; check the URL"
    elif body.lstrip().startswith(b"<"):
        words = "a web page"
    else:
        words = read_reply(dialect, body).error or body.decode(errors="replace").strip() or "no message"

    outcome = _OUTCOMES.get(status, Outcome.SERVER_ERROR if status >= 500 else Outcome.HTTP_ERROR)
    return ProbeFailure(outcome, f"HTTP {status}: {words}")


def rejected_fields(
    failure: ProbeFailure, body: bytes, request: ProbeRequest, dialect: Dialect
) -> tuple[str, ...]:
    """The optional fields and headers of a request that an error names, under whatever status.

    An output limit that is too large is often named by another of its names, or only by its value.
    """
    if failure.outcome is Outcome.UNAUTHORIZED:  # Bedrock takes either key header, but not both.
        return dialect.key_headers[1:] if set(dialect.key_headers) <= request.headers.keys() else ()
    if failure.outcome not in (Outcome.HTTP_ERROR, Outcome.UPSTREAM_ERROR, Outcome.SERVER_ERROR):
        return ()

    words = set(re.findall(r"\w+", f"{failure.detail} {body.decode(errors='replace')}".lower()))
    names_limit = str(request.output_limit(dialect) or "") in words or any(map(LIMIT_FIELD.fullmatch, words))

    def is_named(field: str, value: object) -> bool:
        names = {field.lower(), *(value if isinstance(value, dict) else ())}
        return names_limit if LIMIT_FIELD.fullmatch(field) else bool(names & words)

    options = dialect.options(request.body)
    return tuple(
        each for each in request.optional_fields if each in options and is_named(each, options[each])
    )
