"""What happened to each target's latest requests: whether they are failing, and how a failover is going."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from enum import StrEnum
from http import HTTPStatus

import msgspec

from servedby.config.schema import Target
from servedby.http.failing import Failing
from servedby.traffic.outcomes import RequestOutcome

RECENT_SECONDS = 600.0
RECENT_REQUESTS = 20
RECENT_FAILOVERS = 100

# SDKs try a request three times, so one unlucky request must not be enough.
FEWEST_FAILURES = 5

_REFUSED_KEY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)

# Any other 4xx is about one request, and says nothing of the next.
_REMEDIES: dict[int, str] = {
    **dict.fromkeys(
        _REFUSED_KEY, "Check the apps' keys at this upstream, or a spare's own key in a failover."
    ),
    HTTPStatus.PAYMENT_REQUIRED: "Check the account's credit.",
    HTTPStatus.NOT_FOUND: "Check that the upstream still has this model, and the path that apps use.",
    HTTPStatus.TOO_MANY_REQUESTS: "Send fewer requests, or raise the account's limit or credit.",
}
_USUAL_REMEDY = "Check the upstream's status and the route to it. If it lasts, move apps to another upstream."

_CAUSES = {
    RequestOutcome.REPLY_ERROR: "the upstream sent an error in place of an answer",
    RequestOutcome.UNREACHABLE: "the upstream could not be reached",
    RequestOutcome.TIMEOUT: "the upstream timed out",
    RequestOutcome.BROKEN: "the connection to the upstream broke",
    RequestOutcome.INCOMPLETE: "the upstream's stream ended early",
}


class FailoverResult(StrEnum):
    SERVED = "served"

    # The request went to the spare.
    SPARE_REFUSED_KEY = "spare_refused_key"
    SPARE_REFUSED_REQUEST = "spare_refused_request"
    SPARE_FAILED = "spare_failed"

    # The request went nowhere.
    KEY_NOT_ALLOWED = "key_not_allowed"
    KEY_UNREADABLE = "key_unreadable"
    OTHER_API = "other_api"
    STORED_STATE = "stored_state"
    UNFIT_BODY = "unfit_body"
    MODEL_UNKNOWN = "model_unknown"
    SPARE_DOUBTED = "spare_doubted"
    BUSY = "busy"


_EXPLANATIONS = {
    FailoverResult.SERVED: ("the spare answered", ""),
    FailoverResult.SPARE_REFUSED_KEY: (
        "the spare refused its own key",
        "Check the spare target's key, and its access to the model.",
    ),
    FailoverResult.SPARE_REFUSED_REQUEST: (
        "the spare refused the request",
        "Check the spare's model and credit, and that it takes the fields that apps send.",
    ),
    FailoverResult.SPARE_FAILED: (
        "the spare failed, or limited the rate",
        "Check the spare's status and its limits, or name another spare.",
    ),
    FailoverResult.KEY_NOT_ALLOWED: (
        "the app's key may not borrow the spare's",
        "Name the app's key in `failover_keys`, and reload.",
    ),
    FailoverResult.KEY_UNREADABLE: ("a key could not be read", "Run `servedby config check` to see which."),
    FailoverResult.OTHER_API: (
        "the request was not in the spare's API, or was a WebSocket",
        "Give the spare the `api` that apps use, and have them use HTTP.",
    ),
    FailoverResult.STORED_STATE: (
        "the request depends on something that is stored at the first upstream",
        "Have the app send its whole conversation, or start a new one.",
    ),
    FailoverResult.UNFIT_BODY: (
        "the request's body was too large, was unreadable or held its key",
        "The app's error says which. Change the request.",
    ),
    FailoverResult.MODEL_UNKNOWN: (
        "the guard could not tell which model the request was for",
        "The app's error says why. Change the request, or suspend the guard.",
    ),
    FailoverResult.SPARE_DOUBTED: (
        "the spare has a mismatch or a block of its own",
        "Name another spare, or suspend the guard.",
    ),
    FailoverResult.BUSY: (
        "too many large requests were waiting at once",
        "Apps try again by themselves. If it lasts, add a replica.",
    ),
}


class FailoverCount(msgspec.Struct, frozen=True):
    result: FailoverResult
    requests: int
    cause: str
    remedy: str


class _Result(msgspec.Struct, frozen=True, gc=False):
    at: float  # On the monotonic clock.
    outcome: RequestOutcome
    status: int
    in_a_row: int  # Failures up to this one, and 0 for a success.


class Results:
    """It lives in this replica's memory, and belongs to the event loop's thread."""

    def __init__(self, targets: Iterable[Target]) -> None:
        self.failover_totals: Counter[tuple[str, FailoverResult]] = Counter()
        self.reconfigure(targets)

    def reconfigure(self, targets: Iterable[Target]) -> None:
        """Forget the latest requests, because the new configuration may have mended what failed."""
        self._models = {target.name: (target.upstream, target.model) for target in targets}
        self._latest = {key: deque[_Result](maxlen=RECENT_REQUESTS) for key in self._models.values()}
        self._failovers: dict[str, deque[tuple[float, FailoverResult]]] = {}

    def add(self, upstream: str, model: str, outcome: RequestOutcome, status: int) -> None:
        """``status`` is the upstream's, or 0 if it sent none."""
        latest = self._latest.get((upstream, model))
        if latest is None:
            return
        if outcome is RequestOutcome.OK:
            if latest:  # Until something fails, there is nothing to weigh successes against.
                latest.append(_Result(time.monotonic(), outcome, status, 0))
        elif outcome in _CAUSES or outcome is RequestOutcome.SERVER_ERROR or status in _REMEDIES:
            latest.append(
                _Result(time.monotonic(), outcome, status, latest[-1].in_a_row + 1 if latest else 1)
            )

    def add_failover(self, target: str, result: FailoverResult) -> None:
        self.failover_totals[target, result] += 1
        self._failovers.setdefault(target, deque(maxlen=RECENT_FAILOVERS)).append((time.monotonic(), result))

    def failing(self, target: str) -> Failing | None:
        """None unless at least half of its latest requests failed, or the last few all did."""
        now, latest = time.monotonic(), self._latest.get(self._models.get(target, ("", "")), ())
        recent = [each for each in latest if now - each.at < RECENT_SECONDS]
        failed = [each for each in recent if each.in_a_row]
        if not failed:
            return None

        in_a_row, has_recovered = recent[-1].in_a_row, failed[-1] not in recent[-FEWEST_FAILURES:]
        is_frequent = len(failed) >= max(FEWEST_FAILURES, len(recent) / 2) and not has_recovered
        if not (is_frequent or in_a_row >= FEWEST_FAILURES):
            return None

        [((outcome, status), _)] = Counter((each.outcome, each.status) for each in failed).most_common(1)
        return Failing(
            requests=len(recent),
            failed=len(failed),
            in_a_row=in_a_row,
            since=time.time() - (now - failed[0].at),
            cause=_CAUSES.get(outcome, f"the upstream answered {status}"),
            remedy=_REMEDIES.get(status, _USUAL_REMEDY),
            wants_probe=status not in (*_REFUSED_KEY, HTTPStatus.TOO_MANY_REQUESTS),
        )

    def failovers(self, target: str) -> list[FailoverCount]:
        """What became of the latest requests that were to go to its spare, the most frequent first."""
        since = time.monotonic() - RECENT_SECONDS
        counts = Counter(result for at, result in self._failovers.get(target, ()) if at > since)
        return [FailoverCount(each, count, *_EXPLANATIONS[each]) for each, count in counts.most_common()]


def result_at_spare(outcome: RequestOutcome, status: int) -> FailoverResult | None:
    """None if the app hung up before the spare had answered."""
    if status in _REFUSED_KEY:
        return FailoverResult.SPARE_REFUSED_KEY
    if outcome is RequestOutcome.CLIENT_ERROR:
        return FailoverResult.SPARE_REFUSED_REQUEST
    if outcome is RequestOutcome.CANCELLED and not status:
        return None
    is_served = outcome in (RequestOutcome.OK, RequestOutcome.CANCELLED) and status < HTTPStatus.BAD_REQUEST
    return FailoverResult.SERVED if is_served else FailoverResult.SPARE_FAILED
