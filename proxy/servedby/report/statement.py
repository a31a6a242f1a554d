"""Tokens and their cost by day, upstream and model, to lay beside an invoice."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from sqlalchemy import Connection

from servedby.config.schema import Price, Target
from servedby.incidents.documents import Incident, IncidentDay, Range
from servedby.report.documents import Disputes, Item, Service, Statement, StatementLine
from servedby.store import charges, traffic
from servedby.store.charges import Kind
from servedby.store.traffic import Product
from servedby.totals import Totals
from servedby.units import DAY
from servedby.web.markup import moment

_Priced = list[tuple[Price | None, Totals]]


@dataclass
class _Day:
    """One product's day. Several targets may audit one product, so their findings are kept apart."""

    traffic: _Priced = field(default_factory=list)
    probes: _Priced = field(default_factory=list)
    disputed: defaultdict[tuple[Kind, str], _Priced] = field(default_factory=lambda: defaultdict(list))
    wrong: defaultdict[str, list[IncidentDay]] = field(default_factory=lambda: defaultdict(list))


class Books:
    """All that was billed since the start of a day in UTC."""

    def __init__(
        self,
        connection: Connection,
        targets: Sequence[Target],
        incidents: Mapping[str, list[Incident]],
        since: float,
        only: Collection[Product] | None,
    ) -> None:
        self._since = since
        self._is_whole = only is None
        self._days: defaultdict[Product, defaultdict[int, _Day]] = defaultdict(lambda: defaultdict(_Day))

        # Today's price is used for traffic that had none at the time.
        prices = traffic.prices_of(targets)
        for day, upstream, model, price, totals in traffic.by_day(connection, since, only):
            self._days[upstream, model][day].traffic.append((price or prices.get((upstream, model)), totals))

        for charge in charges.read(connection, since):
            if only is None or (charge.upstream, charge.model) in only:
                found = self._days[charge.upstream, charge.model][charge.day]
                kept = (
                    found.probes if charge.kind is Kind.PROBES else found.disputed[charge.kind, charge.target]
                )
                kept.append((charge.price or prices.get((charge.upstream, charge.model)), charge.totals))

        for name, own in incidents.items():
            for incident in own:
                for each in incident.days:
                    if each.day * DAY >= since:
                        self._days[incident.upstream, incident.model][each.day].wrong[name].append(each)

    def statement(self) -> Statement:
        days, totals, by_upstream = [], [], defaultdict(list)
        for product, found in sorted(self._days.items()):
            days += [_line(moment(day * DAY, "%Y-%m-%d"), product, [each]) for day, each in found.items()]
            totals.append(_line("", product, list(found.values())))
            by_upstream[product[0]].append(found.values())

        upstreams = [
            _line("", (name, ""), list(chain(*models)))
            for name, models in by_upstream.items()
            if self._is_whole and len(models) > 1
        ]
        return Statement(self._since, sorted(days, key=lambda line: line.day), totals, upstreams)

    def disputed(self, product: Product, until: float) -> list[StatementLine]:
        """The days until then with padding or lost cache, followed by their total if there are several."""
        days = {day: each for day, each in self._days[product].items() if each.disputed and day * DAY < until}
        lines = [_line(moment(day * DAY, "%Y-%m-%d"), product, [days[day]]) for day in sorted(days)]
        return lines + [_line("", product, list(days.values()))] * (len(days) > 1)

    def service(self, product: Product) -> Service:
        days = list(self._days.get(product, {}).values())
        totals = Totals.sum(each for day in days for _, each in day.traffic)

        failed = _ratio(totals.failed, totals.failed + totals.succeeded)
        if failed is not None:
            failed += (1 - failed) * (_ratio(totals.unusable_replies, totals.checked_replies) or 0)
        calls = totals.valid_tool_calls + totals.invalid_tool_calls
        return Service(
            requests=max(totals.requests, totals.succeeded + totals.failed),
            failed_share=failed,
            first_token_seconds=_ratio(totals.first_token_seconds, totals.first_tokens),
            output_tokens_per_second=_ratio(totals.timed_tokens, totals.timed_seconds),
            cache_share=_ratio(totals.cached_tokens, totals.input_tokens),
            valid_tool_call_share=_ratio(totals.valid_tool_calls, calls),
            price_per_million=_real_price(_line("", product, days), totals),
        )


def _real_price(line: StatementLine, totals: Totals) -> float | None:
    """If most replies state their own cost, that is used. Otherwise the configured price is."""
    billed = _sum([line.new_input, line.cached_input, line.cache_write, line.output])
    cost = billed.cost
    if 2 * totals.stated_tokens > billed.tokens:
        cost = totals.stated_cost * billed.tokens / totals.stated_tokens
    return None if cost is None else _ratio(1e6 * cost, billed.tokens - line.disputed.padding.tokens)


def _line(day: str, product: Product, days: Sequence[_Day]) -> StatementLine:
    priced = [each for found in days for each in found.traffic]
    totals = Totals.sum(each for _, each in priced)
    items = {
        "new_input": _sum(_item(price, _new_input(each)) for price, each in priced),
        "cached_input": _sum(
            _item(price, each.cached_tokens, cached=each.cached_tokens) for price, each in priced
        ),
        "cache_write": _sum(
            _item(price, each.cache_write_tokens, written=each.cache_write_tokens) for price, each in priced
        ),
        "output": _sum(_item(price, 0, each.output_tokens) for price, each in priced),
        "estimated": _sum(
            _item(price, each.estimated_input_tokens, each.estimated_output_tokens) for price, each in priced
        ),
        "probes": _sum(_billed(*each) for found in days for each in found.probes),
    }
    return StatementLine(
        day=day,
        upstream=product[0],
        model=product[1],
        requests=totals.requests,
        **items,
        cost=_sum(items.values()).cost,
        reasoning_tokens=totals.reasoning_tokens,
        uncounted_requests=max(totals.unreported - totals.estimates, 0),
        stated_cost=totals.stated_cost if totals.stated_tokens else None,
        disputed=_disputes(days),
    )


def _disputes(days: Sequence[_Day]) -> Disputes:
    """Targets of one product judge the same requests, so each day counts the largest finding alone."""
    worst = (
        max(day.wrong.values(), key=lambda found: sum(each.requests.most for each in found), default=[])
        for day in days
    )
    wrong = [each for found in worst for each in found]
    requests, costs = [each.requests for each in wrong], [each.cost for each in wrong if each.cost]
    is_open = any(each.is_open for each in costs)
    cost = Range(sum((each.least for each in costs), 0.0), sum((each.most for each in costs), 0.0), is_open)
    return Disputes(
        padding=_sum(_largest(day, Kind.PADDING) for day in days),
        lost_cache=_sum(_largest(day, Kind.LOST_CACHE) for day in days),
        wrong_model_requests=Range(
            sum(each.least for each in requests),
            sum(each.most for each in requests),
            any(each.is_open for each in requests),
        ),
        wrong_model_cost=cost if len(costs) == len(wrong) else None,
    )


def _largest(day: _Day, kind: Kind) -> Item:
    traffic_of_day = Totals.sum(each for _, each in day.traffic)
    by_target = (
        _sum(_disputed(kind, price, each, traffic_of_day) for price, each in priced)
        for (found, _), priced in day.disputed.items()
        if found is kind
    )
    return max(by_target, key=lambda item: item.tokens, default=Item(0, 0.0))


def _disputed(kind: Kind, price: Price | None, tokens: Totals, day: Totals) -> Item:
    read = tokens.input_tokens
    if price is None:
        return Item(read + tokens.output_tokens)
    if kind is Kind.LOST_CACHE:
        return Item(read, price.of(read, 0, 0, tokens.cache_write_tokens) - price.of(read, 0, read))

    # Padded input is taken to be cached as often as the rest of that day's input.
    share = read / day.input_tokens if day.input_tokens else 0
    return _item(price, read, tokens.output_tokens, share * day.cached_tokens, share * day.cache_write_tokens)


def _new_input(totals: Totals) -> int:
    return max(totals.input_tokens - totals.cached_tokens - totals.cache_write_tokens, 0)


def _billed(price: Price | None, each: Totals) -> Item:
    return _item(price, each.input_tokens, each.output_tokens, each.cached_tokens, each.cache_write_tokens)


def _item(price: Price | None, read: int, output: int = 0, cached: float = 0, written: float = 0) -> Item:
    return Item(read + output, price.of(read, output, cached, written) if price else None)


def _sum(items: Iterable[Item]) -> Item:
    """The cost is unknown if any tokens lack a price."""
    counted = [each for each in items if each.tokens]
    costs = [each.cost for each in counted if each.cost is not None]
    return Item(sum(each.tokens for each in counted), sum(costs, 0.0) if len(costs) == len(counted) else None)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None
