"""Adds up each target's time over a period that ends now, and sets upstreams side by side."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import astuple, replace
from sqlalchemy import Connection

from servedby.audit.bookkeeping import earlier_upstream, removed_view
from servedby.audit.status import TargetView, decode_status
from servedby.config.schema import Config
from servedby.fingerprint.identity import IdentityState
from servedby.incidents.documents import Incident
from servedby.incidents.incident import incidents_since
from servedby.report.documents import (
    EarlierEndpoint,
    ModelOffers,
    Offer,
    PeriodReport,
    TargetReport,
    TimeSplit,
)
from servedby.report.statement import Books
from servedby.report.times import Times
from servedby.store import journal, spans, targets
from servedby.units import DAY


def removed_targets(connection: Connection, configured: Sequence[str], now: float) -> list[TargetView]:
    others = targets.read_others(connection, configured)
    return [view for name, text in others if (view := removed_view(name, decode_status(text), now))]


def report(
    connection: Connection, views: Sequence[TargetView], since: float, now: float, running_since: float
) -> PeriodReport:
    """Each target's time and incidents, with no statement. ``running_since`` is when this replica started."""
    verdicts = spans.read_spans(connection, since, views[0].target.name if len(views) == 1 else None)
    began = spans.first_spans(connection)
    incidents = incidents_since(connection, [view.target for view in views], since, now)
    running = Times([*spans.read_runs(connection).values(), (running_since, now)])

    reports = []
    for view in views:
        name = view.target.name
        past = _TargetTimes(verdicts[name], incidents[name], running, now)
        each = _target(connection, view, past, incidents[name], max(since, began.get(name, since)), now)
        if each.has_data or not view.is_removed or len(views) == 1:
            reports.append(each)
    return PeriodReport(since, now, reports, [])


def with_money(
    connection: Connection,
    found: PeriodReport,
    views: Sequence[TargetView],
    config: Config,
    *,
    is_whole: bool,
) -> PeriodReport:
    """Add the statement and the upstreams side by side. A whole report has models with no target too."""
    # Days past the retention keep only the traffic of incidents, so their lines would be too low.
    since = max(found.since, found.until - config.retention + min(DAY, config.retention))

    # The statement has whole days, so it needs the incidents that ended earlier on its first day too.
    since -= since % DAY
    incidents = incidents_since(connection, [view.target for view in views], since, found.until)

    products = {(each.upstream, each.model) for each in found.targets}
    products |= {(each.upstream, each.model) for own in incidents.values() for each in own}
    books = Books(connection, config.targets, incidents, since, None if is_whole else products)

    sold = defaultdict(list)
    for each in found.targets:
        sold[each.expected or each.model].append(each)
    models = [
        ModelOffers(model, sorted((_offer(each, books) for each in sellers), key=_best_first))
        for model, sellers in sorted(sold.items())
        if len({each.upstream for each in sellers}) > 1
    ]
    return replace(found, models=models, currency=config.currency, statement=books.statement())


def _offer(target: TargetReport, books: Books) -> Offer:
    service, count = books.service((target.upstream, target.model)), target.own_incidents
    return Offer(target.name, target.upstream, target.shares, count, target.traffic_verified_share, service)


def _best_first(offer: Offer) -> tuple[float, ...]:
    """Shares are rounded, so that a stray failure or a minute of doubt does not outweigh the price."""
    served = offer.service
    invalid = 0 if served.valid_tool_call_share is None else 1 - served.valid_tool_call_share
    faults = round((served.failed_share or 0) + invalid, 2)
    price = math.inf if served.price_per_million is None else served.price_per_million
    return offer.shares.wrong, faults, -round(offer.shares.verified, 1), price


class _Split(NamedTuple):
    seconds: TimeSplit
    shares: TimeSplit
    traffic_verified_share: float
    wrong: Times


class _TargetTimes:
    """A spell is found some answers after it began, so it overrules the verdicts that stood at the time."""

    def __init__(
        self, verdicts: list[spans.VerdictSpan], incidents: Iterable[Incident], running: Times, now: float
    ) -> None:
        spells = [spell for incident in incidents for spell in incident.spells]
        self._watched = Times(each[:2] for each in verdicts) & running
        self._wrong = Times((spell.first_bad_at, spell.wrong_until(now)) for spell in spells) & self._watched

        # Two verdicts overlap only after the clock has gone back.
        doubts = [each[:2] for each in verdicts if not each.is_verified]
        doubts += [(spell.not_before, spell.not_after(now)) for spell in spells]
        self._verified = self._watched - Times(doubts)
        self._tested = Times((each.started_at, min(each.ended_at, each.traffic_until)) for each in verdicts)

    def split(self, since: float, until: float) -> _Split:
        period = Times([(since, until)])
        watched, verified, wrong = self._watched & period, self._verified & period, self._wrong & period
        doubted = watched.seconds - verified.seconds - wrong.seconds
        parts = (verified.seconds, doubted, wrong.seconds, period.seconds - watched.seconds)
        seconds = TimeSplit(*(round(part, 3) + 0.0 for part in parts))

        whole = sum(astuple(seconds))
        if not whole:
            return _Split(seconds, TimeSplit(0, 0, 0, 1), 0.0, wrong)
        shares = TimeSplit(*(part / whole for part in astuple(seconds)))
        return _Split(seconds, shares, round((verified & self._tested).seconds, 3) / whole, wrong)


def _target(
    connection: Connection,
    view: TargetView,
    past: _TargetTimes,
    incidents: list[Incident],
    since: float,
    now: float,
) -> TargetReport:
    """The time of an earlier endpoint under this name is listed apart, so the present one is not blamed."""
    target, status = view.target, view.status
    earlier = []
    if status.incidents.restarted_at > since:
        earlier = list(_earlier(connection, target.name, past, incidents, since))
        since = status.incidents.restarted_at

    split = past.split(since, now)
    return TargetReport(
        name=target.name,
        upstream=target.upstream,
        model=target.model,
        expected=None if status.verdict.identity is IdentityState.UNLISTED else status.verdict.expected,
        is_removed=view.is_removed,
        since=since,
        seconds=split.seconds,
        shares=split.shares,
        traffic_verified_share=split.traffic_verified_share,
        earlier=earlier,
        incidents=incidents,
        wrong_seconds_by_hour=split.wrong.by_hour(),
    )


def _earlier(
    connection: Connection, name: str, past: _TargetTimes, incidents: list[Incident], since: float
) -> Iterator[EarlierEndpoint]:
    for (_, start), (position, end) in pairwise([(0, 0.0), *journal.restarts(connection, name)]):
        if end > since:
            split = past.split(max(start, since), end)
            yield EarlierEndpoint(
                upstream=earlier_upstream(connection, name, position),
                since=max(start, since),
                until=end,
                seconds=split.seconds,
                shares=split.shares,
                traffic_verified_share=split.traffic_verified_share,
                incidents=sum(start <= each.first_bad_at < end for each in incidents),
            )
