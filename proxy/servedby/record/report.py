"""Adds up the record over a period that ends now."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import astuple
from sqlalchemy import Connection

from servedby.audit.incidents import Spell
from servedby.audit.status import TargetView, decode_status
from servedby.config.schema import Price, Target
from servedby.config.values import Duration
from servedby.detectors.alert import Severity
from servedby.fingerprint.identity import IdentityState
from servedby.record.documents import (
    Incident,
    ModelOffers,
    Offer,
    PeriodReport,
    Range,
    TargetReport,
    TimeSplit,
)
from servedby.record.times import Times
from servedby.store import record, targets
from servedby.store.spending import DaySpend
from servedby.store.traffic import TrafficTotal

_Measured = tuple[Spell, TrafficTotal, TrafficTotal]


def removed_targets(connection: Connection, configured: Sequence[str], now: float) -> list[TargetView]:
    """Those that have a history and have left the configuration, as far as the database describes them."""
    views = []
    for name, text in targets.read_others(connection, configured):
        status = decode_status(text)
        if status.subject and status.entries:
            interval = Duration(status.record.interval or 0)
            target = Target(
                name=name, upstream=status.subject.upstream, model=status.subject.model, interval=interval
            )
            views.append(TargetView(target, status, DaySpend(), now, is_removed=True))
    return views


def incidents_since(
    connection: Connection, views: Sequence[TargetView], since: float
) -> dict[str, list[Incident]]:
    """By target, oldest first."""
    grouped: defaultdict[str, defaultdict[int, list[_Measured]]] = defaultdict(lambda: defaultdict(list))
    for name, text, least, most in record.read_spells(connection, since, _only(views)):
        spell = msgspec.json.decode(text, type=Spell)
        grouped[name][spell.incident].append((spell, least, most))

    chosen = (view.target for view in views)
    return {each.name: [_incident(spells, each) for spells in grouped[each.name].values()] for each in chosen}


def report(
    connection: Connection, views: Sequence[TargetView], since: float, now: float, running_since: float
) -> PeriodReport:
    """``running_since`` is when this replica started, which it may not have stored yet."""
    spans = record.read_spans(connection, since, _only(views))
    began = record.first_spans(connection)
    incidents = incidents_since(connection, views, since)
    running = Times([*record.read_runs(connection), (running_since, now)])

    reports, offers = [], defaultdict(list)
    for view in views:
        target, status = view.target, view.status
        past = _TargetTimes(
            spans[target.name, True], spans[target.name, False], incidents[target.name], running, now
        )
        start = max(since, began.get(target.name, since))
        seconds, wrong = past.split(start)
        expected = None if status.verdict.identity is IdentityState.UNLISTED else status.verdict.expected

        each = TargetReport(
            name=target.name,
            upstream=target.upstream,
            model=target.model,
            expected=expected,
            is_removed=view.is_removed,
            since=start,
            seconds=seconds,
            shares=_shares(seconds),
            incidents=incidents[target.name],
            wrong_seconds_by_hour=wrong.by_hour(),
        )
        if view.is_removed and not each.has_data and len(views) > 1:
            continue

        # What an earlier endpoint did under this target's name is not this upstream's doing.
        reports.append(each)
        own_since = status.since or now
        shares = _shares(past.split(own_since)[0]) if own_since > start else each.shares
        count = sum(incident.first_bad_at >= own_since for incident in each.incidents)
        offers[expected or target.model].append(Offer(target.name, target.upstream, shares, count))

    models = [
        ModelOffers(model, sorted(sellers, key=lambda offer: (offer.shares.wrong, -offer.shares.verified)))
        for model, sellers in sorted(offers.items())
        if len({offer.upstream for offer in sellers}) > 1
    ]
    return PeriodReport(since, now, reports, models)


class _TargetTimes:
    """A spell is found some answers after it began, so it overrules the verdicts that stood at the time."""

    def __init__(
        self,
        verified: list[record.Interval],
        unverified: list[record.Interval],
        incidents: Iterable[Incident],
        running: Times,
        now: float,
    ) -> None:
        spells = [spell for incident in incidents for spell in incident.spells]
        self._now = now
        self._verified = Times(verified) & running
        self._watched = Times(verified + unverified) & running
        self._wrong = Times((spell.first_bad_at, spell.until(now)) for spell in spells)
        self._questioned = Times((spell.since, spell.until(now)) for spell in spells)

    def split(self, since: float) -> tuple[TimeSplit, Times]:
        """The seconds from then until now, and the times that were wrong."""
        period = Times([(since, self._now)])
        watched, standing = self._watched & period, self._verified & period
        wrong = watched & self._wrong
        verified = standing.seconds - (standing & self._questioned).seconds

        parts = (
            verified,
            watched.seconds - verified - wrong.seconds,
            wrong.seconds,
            period.seconds - watched.seconds,
        )
        return TimeSplit(*(round(part, 3) + 0.0 for part in parts)), wrong


def _shares(seconds: TimeSplit) -> TimeSplit:
    whole = sum(astuple(seconds))
    return TimeSplit(*(part / whole for part in astuple(seconds))) if whole else TimeSplit(0, 0, 0, 1)


def _incident(measured: Sequence[_Measured], target: Target) -> Incident:
    spells, leasts, mosts = zip(*measured, strict=True)
    least, most = sum(leasts, TrafficTotal()), sum(mosts, TrafficTotal())
    first, last = spells[0], spells[-1]

    # A price that the operator has added since then serves too.
    is_same_product = (target.upstream, target.model) == (first.upstream, first.model)
    price = first.price or (target.price if is_same_product else None)
    return Incident(
        id=first.incident,
        upstream=first.upstream,
        model=first.model,
        endpoint=last.endpoint,
        severity=Severity.PAGE if any(each.severity is Severity.PAGE for each in spells) else Severity.TICKET,
        expected=first.expected,
        served=list(dict.fromkeys(each.served for each in spells if each.served)),
        last_good_at=first.last_good_at,
        first_bad_at=first.first_bad_at,
        last_bad_at=last.last_bad_at,
        ended_at=last.ended_at,
        ending=last.ending,
        requests=Range(least.requests, most.requests),
        input_tokens=Range(least.input_tokens, most.input_tokens),
        output_tokens=Range(least.output_tokens, most.output_tokens),
        cost=Range(_cost(price, least), _cost(price, most)) if price else None,
        spells=list(spells),
    )


def _cost(price: Price, total: TrafficTotal) -> float:
    return price.of(total.input_tokens, total.output_tokens, total.cached_tokens)


def _only(views: Sequence[TargetView]) -> str | None:
    return views[0].target.name if len(views) == 1 else None
