"""The counts for one model at one upstream. They are plain numbers, because every request adds to them."""

import bisect
from collections import Counter
from collections.abc import Iterable

from servedby.config.schema import Price
from servedby.dialects.usage import Usage
from servedby.totals import Totals
from servedby.traffic.outcomes import RequestOutcome

# From a cached embedding to ten minutes of reasoning.
BUCKET_SECONDS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0)

MOST_REPORTED_MODELS = 20  # For each model that is asked for.
OTHER_MODELS = "other"

_UPSTREAMS_FAULT = set(RequestOutcome) - {
    RequestOutcome.OK,
    RequestOutcome.CLIENT_ERROR,
    RequestOutcome.CANCELLED,
    RequestOutcome.BLOCKED,
    RequestOutcome.REJECTED,
}
_KEPT_AS_THEY_ARE = (
    *("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens"),
    *("stated_cost", "stated_tokens", "checked_replies", "unusable_replies", "timed_tokens", "timed_seconds"),
    *("unreported", "estimates", "estimated_input_tokens", "estimated_output_tokens", "succeeded", "failed"),
)


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_SECONDS) + 1)  # Not cumulative. The last bucket has no bound.
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.sum += seconds


class Tally:
    def __init__(self) -> None:
        self.requests: Counter[tuple[str, RequestOutcome]] = Counter()
        self.reported: Counter[str] = Counter()
        self.accepted = self.succeeded = self.failed = 0  # Of the requests that may have run the model.
        self.unobserved = 0
        self.input_tokens = 0
        self.cached_tokens = 0
        self.output_tokens = 0
        self.reasoning_tokens = 0
        self.cache_write_tokens = 0
        self.price: Price | None = None  # The target's, if it has one.
        self.cost = 0.0  # By the price at the time of each request. Estimated tokens are included.
        self.stated_cost = 0.0
        self.stated_tokens = 0

        self.unreported = 0  # Calls to a model that the upstream accepted, and whose reply had no usage.
        self.estimates = 0  # How many of those have an estimate.
        self.estimated_input_tokens = 0
        self.estimated_output_tokens = 0

        self.checked_replies = 0
        self.unusable_replies = 0
        self.tool_calls: Counter[str] = Counter()  # By outcome.

        self.timed_tokens = 0
        self.timed_seconds = 0.0
        self.duration = Histogram()
        self.first_token = Histogram()
        self._taken = Totals()
        self._taken_at = (0, 0, 0, 0)

    def add_call(self, outcome: RequestOutcome, *, accepted: bool) -> None:
        self.accepted += accepted
        self.succeeded += outcome is RequestOutcome.OK
        self.failed += outcome in _UPSTREAMS_FAULT

    def add_usage(self, usage: Usage) -> None:
        read, written = usage.input_tokens or 0, usage.output_tokens or 0
        cached, cache_write = usage.cached_tokens or 0, usage.cache_write_tokens or 0
        self.input_tokens += read
        self.output_tokens += written
        self.cached_tokens += cached
        self.cache_write_tokens += cache_write
        self.reasoning_tokens += usage.reasoning_tokens or 0

        if self.price:
            self.cost += self.price.of(read, written, cached, cache_write)
        if usage.cost is not None:
            self.stated_cost += usage.cost
            self.stated_tokens += read + written

    def add_estimate(self, input_tokens: int, output_tokens: int) -> None:
        """For a reply that was counted as `unreported`."""
        self.estimates += 1
        self.estimated_input_tokens += input_tokens
        self.estimated_output_tokens += output_tokens
        if self.price:
            self.cost += self.price.of(input_tokens, output_tokens)

    def add_check(self, calls: Iterable[str], *, is_unusable: bool) -> None:
        """For each reply that was checked, with the outcome of each of its tool calls."""
        self.checked_replies += 1
        self.unusable_replies += is_unusable
        self.tool_calls.update(calls)

    def add_speed(self, usage: Usage, seconds: float) -> None:
        """For a reply that ended well. ``seconds`` runs from the request to the reply's end.

        The wait for the first token is included, because a model may reason unseen during that time.
        """
        if usage.output_tokens:
            self.timed_tokens += usage.output_tokens
            self.timed_seconds += seconds

    def add_reported(self, model: str) -> None:
        has_room = model in self.reported or len(self.reported) < MOST_REPORTED_MODELS
        self.reported[model if has_room else OTHER_MODELS] += 1

    def take_totals(self) -> Totals | None:
        """What was added since the last call. It is called each second, and most tallies have nothing new."""
        progress = (self.accepted + self.failed, self.checked_replies, self.estimates, self.input_tokens)
        if progress == self._taken_at:
            return None

        valid = self.tool_calls["valid"]
        now = Totals(
            **{name: getattr(self, name) for name in _KEPT_AS_THEY_ARE},
            requests=self.accepted,
            valid_tool_calls=valid,
            invalid_tool_calls=self.tool_calls.total() - valid - self.tool_calls["skipped"],
            first_tokens=sum(self.first_token.counts),
            first_token_seconds=self.first_token.sum,
        )
        before, self._taken, self._taken_at = self._taken, now, progress
        return now - before
