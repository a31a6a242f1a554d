"""The counts for one model at one upstream. They are plain numbers, because every request adds to them."""

import bisect
import operator
from collections import Counter

import msgspec
from msgspec.structs import astuple

from servedby.dialects.usage import Usage
from servedby.traffic.outcomes import RequestOutcome

# From a cached embedding to ten minutes of reasoning.
BUCKET_SECONDS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0)

MOST_REPORTED_MODELS = 20  # For each model that is asked for.
OTHER_MODELS = "other"


class Totals(msgspec.Struct, frozen=True):
    requests: int = 0  # Those that the upstream accepted.
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0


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
        self.accepted = 0
        self.unobserved = 0
        self.input_tokens = 0
        self.cached_tokens = 0
        self.output_tokens = 0
        self.reasoning_tokens = 0
        self.duration = Histogram()
        self.first_token = Histogram()
        self._taken = Totals()

    def add_usage(self, usage: Usage) -> None:
        self.input_tokens += usage.input_tokens or 0
        self.cached_tokens += usage.cached_tokens or 0
        self.output_tokens += usage.output_tokens or 0
        self.reasoning_tokens += usage.reasoning_tokens or 0

    def add_reported(self, model: str) -> None:
        has_room = model in self.reported or len(self.reported) < MOST_REPORTED_MODELS
        self.reported[model if has_room else OTHER_MODELS] += 1

    def take_totals(self) -> Totals:
        """What was added since the last call."""
        now = Totals(self.accepted, self.input_tokens, self.output_tokens, self.cached_tokens)
        before, self._taken = self._taken, now
        return Totals(*map(operator.sub, astuple(now), astuple(before)))
