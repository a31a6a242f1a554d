"""The fixed lists that label a request, and the errors that the proxy answers with itself."""

from enum import StrEnum

from aiohttp import web

from servedby.dialects.table import dialect_of_caller

BUSY = "proxy_busy"


class Route(StrEnum):
    """The labels of requests that no dialect reads. Paths hold ids, so they can't be labels themselves."""

    WEBSOCKET = "websocket"
    OTHER = "other"


class RequestOutcome(StrEnum):
    OK = "ok"

    # The upstream said no.
    CLIENT_ERROR = "client_error"
    RATE_LIMITED = "rate_limited"
    SERVER_ERROR = "server_error"
    REPLY_ERROR = "reply_error"  # An error in the body of a reply whose status was a success.

    # The upstream did not finish.
    UNREACHABLE = "unreachable"
    TIMEOUT = "timeout"
    BROKEN = "broken"  # The connection failed, or what came was not HTTP.
    INCOMPLETE = "incomplete"  # A stream closed cleanly before its last event.

    # The upstream is not to blame.
    CANCELLED = "cancelled"
    BLOCKED = "blocked"
    REJECTED = "rejected"


def outcome_of_status(status: int) -> RequestOutcome:
    if status < 400:
        return RequestOutcome.OK
    if status == 429:
        return RequestOutcome.RATE_LIMITED
    return RequestOutcome.CLIENT_ERROR if status < 500 else RequestOutcome.SERVER_ERROR


class Failure(Exception):
    """Ends a request with an error of our own. The message never quotes the request or a URL."""

    def __init__(self, outcome: RequestOutcome, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.status = status
        self.code = code

    @classmethod
    def busy(cls) -> "Failure":
        """SDKs retry a 503, which they don't do for the guard's 403."""
        return cls(RequestOutcome.BLOCKED, 503, BUSY, "too many large requests at once; try again")

    def reply(self, request: web.BaseRequest, headers: dict[str, str] | None = None) -> web.Response:
        """Write the error as JSON in the caller's dialect."""
        dialect = dialect_of_caller(request.raw_path.partition("?")[0], request.headers)
        reply = web.Response(
            status=self.status,
            body=dialect.error_body(self.status, self.code, f"servedby: {self}"),
            headers={"Content-Type": "application/json", "Server": "servedby"} | (headers or {}),
        )
        # We may not have read the whole request, so what follows on this connection can't be trusted.
        reply.force_close()
        return reply
