"""The shapes of `servedby report --json` and of its route. Times are epoch seconds."""

from collections import defaultdict

from msgspec import Struct

from servedby.incidents.documents import Incident, Range


class TimeSplit(Struct, frozen=True):
    verified: float  # The probes matched. That alone says nothing of the apps' traffic.
    doubted: float  # Watched, and neither verified nor wrong.
    wrong: float
    unwatched: float  # The verdict was stale, or no replica was running.


class EarlierEndpoint(Struct, frozen=True, kw_only=True):
    """A part of the period in which the target named another endpoint, model or expectation."""

    upstream: str  # Empty if it was not recorded.
    since: float
    until: float
    seconds: TimeSplit
    shares: TimeSplit
    traffic_verified_share: float
    incidents: int


class TargetReport(Struct, frozen=True, kw_only=True):
    name: str
    upstream: str
    model: str
    expected: str | None  # None if the bank lacks the model, whose time is then never verified.
    is_removed: bool

    since: float  # Later than the report's own if the audit of this endpoint began later.
    seconds: TimeSplit
    shares: TimeSplit
    traffic_verified_share: float  # The part of `shares.verified` in which traffic was verified too.
    earlier: list[EarlierEndpoint]

    incidents: list[Incident]  # Those of earlier endpoints too. Each names its own upstream.
    wrong_seconds_by_hour: list[float]  # For each hour of the day, in UTC.

    @property
    def own_incidents(self) -> int:
        """How many of the incidents were the present endpoint's."""
        return len(self.incidents) - sum(each.incidents for each in self.earlier)

    @property
    def has_data(self) -> bool:
        return self.shares.unwatched < 1 or bool(self.incidents or self.earlier)


class Service(Struct, frozen=True, kw_only=True):
    """How an upstream served the apps' requests for a model. A figure is None if nothing measured it."""

    requests: int = 0
    failed_share: float | None = None  # By the upstream's fault. An unusable reply counts as failed.
    first_token_seconds: float | None = None  # The mean.
    output_tokens_per_second: float | None = None  # From the request to the reply's end.
    cache_share: float | None = None  # Of the input.
    valid_tool_call_share: float | None = None
    price_per_million: float | None = None  # The cost of a million tokens of any kind, without padding.


class Offer(Struct, frozen=True):
    """How one upstream has done with a model, since the target has pointed at it."""

    target: str
    upstream: str
    shares: TimeSplit
    incidents: int
    traffic_verified_share: float
    service: Service


class ModelOffers(Struct, frozen=True):
    model: str
    offers: list[Offer]  # The least often wrong first.


class Item(Struct, frozen=True):
    tokens: int = 0
    cost: float | None = None  # None without a price.


class Disputes(Struct, frozen=True, kw_only=True):
    """Parts of a line's cost, which may overlap. The first two are worked out from sampled requests."""

    padding: Item
    lost_cache: Item  # Its cost is what was billed above the price of cache reads.
    wrong_model_requests: Range[int]
    wrong_model_cost: Range[float] | None


class StatementLine(Struct, frozen=True, kw_only=True):
    """No token is in two of its items, and their costs add up to `cost`."""

    day: str  # As 2026-12-31, in UTC. It is empty in a total.
    upstream: str
    model: str
    requests: int  # Of apps.

    new_input: Item
    cached_input: Item
    cache_write: Item
    output: Item
    estimated: Item  # Of replies without usage.
    probes: Item
    cost: float | None

    reasoning_tokens: int  # A part of the output.
    uncounted_requests: int  # They have neither usage nor an estimate.
    stated_cost: float | None  # The sum of what replies said that they cost.
    disputed: Disputes

    @property
    def is_disputed(self) -> bool:
        found = self.disputed
        return bool(found.padding.tokens or found.lost_cache.tokens or found.wrong_model_requests.most)


class Statement(Struct, frozen=True):
    since: float  # The start of a day in UTC.
    days: list[StatementLine]
    totals: list[StatementLine]  # By upstream and model.
    upstreams: list[StatementLine] = []  # The total of each that has several models. Its `model` is empty.

    def by_product(self) -> list[tuple[StatementLine, list[StatementLine]]]:
        """Each total with its days."""
        days = defaultdict(list)
        for line in self.days:
            days[line.upstream, line.model].append(line)
        return [(total, days[total.upstream, total.model]) for total in self.totals]


class PeriodReport(Struct, frozen=True):
    since: float
    until: float
    targets: list[TargetReport]
    models: list[ModelOffers]  # Those that several upstreams sell.
    currency: str | None = None
    statement: Statement | None = None
