"""Stores spells, and reads them back as incidents, with the range of traffic that got the wrong model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from servedby.config.schema import Price, Target
from servedby.detectors.alert import Severity
from servedby.incidents.documents import Caveat, Incident, IncidentDay, Range
from servedby.incidents.spell import Ending, Spell
from servedby.store import spans, spells
from servedby.store.spells import NOT_YET, Bounds, Carried

# Closed tokenizers take up to half as many tokens again as the public one by which usage is estimated.
ESTIMATE_ERROR = 1.5

# A proxy that crashed may have carried traffic for this long after it was last heard of.
UNSAVED_SECONDS = 60.0


class Amounts(NamedTuple):
    """One end of a range."""

    requests: float = 0
    input_tokens: float = 0
    output_tokens: float = 0
    cost: float = 0

    @classmethod
    def sum(cls, parts: Iterable["Amounts"]) -> "Amounts":
        return cls(*map(sum, zip(*parts, strict=True)))


def save_spell(connection: Connection, target: str, spell: Spell) -> None:
    certain = (spell.tested.since, spell.tested.until) if spell.tested else (spell.first_bad_at,) * 2
    possible = spell.not_before, spell.not_after(NOT_YET)
    bounds = Bounds(spell.upstream, spell.model, *certain, *possible, *evidence_period([spell], NOT_YET))
    spells.save(connection, target, spell.incident, spell.number, bounds, spell)


def evidence_period(found: Sequence[Spell], now: float) -> tuple[float, float]:
    return found[0].last_good_at or found[0].first_bad_at, found[-1].ended_at or now


def incidents_since(
    connection: Connection, targets: Sequence[Target], since: float, now: float
) -> dict[str, list[Incident]]:
    """Each target's incidents that reach into the period, oldest first."""
    grouped: defaultdict[str, defaultdict[int, list[tuple[Spell, list[Carried]]]]]
    grouped = defaultdict(lambda: defaultdict(list))
    for name, text, carried in spells.read(connection, since, targets[0].name if len(targets) == 1 else None):
        spell = msgspec.json.decode(text, type=Spell)
        grouped[name][spell.incident].append((spell, carried))

    crashes = spans.crashes(connection, now) if grouped else []
    return {
        target.name: [_incident(each, target, crashes) for each in grouped[target.name].values()]
        for target in targets
    }


def _incident(measured: list[tuple[Spell, list[Carried]]], target: Target, crashes: list[float]) -> Incident:
    found = [spell for spell, _ in measured]
    first, last = found[0], found[-1]

    # Traffic is priced as it was at the time, as in the statement. This price is for traffic that had none.
    # It is also for a target that is pinned to a host, whose traffic may be stored at another host's price.
    is_same_product = (target.upstream, target.model) == (first.upstream, first.model)
    price = first.price or (target.price if is_same_product else None)
    is_pinned = "provider" in target.body

    by_day: defaultdict[int, list[tuple[Amounts, Amounts]]] = defaultdict(list)
    for spell, carried in measured:
        requests = sum(each.certain.requests for each in carried)
        share = spell.tested.least_share(requests) if spell.tested else 0.0
        for each in carried:
            paid = price if is_pinned else each.price or price
            by_day[each.day].append((_least(each, share, paid), _most(each, paid)))

    caveats = set(_caveats(measured, crashes))
    days = {day: _ranges(ends, caveats) for day, ends in sorted(by_day.items())}
    whole = _ranges([each for ends in by_day.values() for each in ends], caveats)
    return Incident(
        id=first.incident,
        upstream=first.upstream,
        model=first.model,
        endpoint=last.endpoint,
        severity=Severity.PAGE if any(each.severity is Severity.PAGE for each in found) else Severity.TICKET,
        expected=first.expected,
        served=list(dict.fromkeys(each.served for each in found if each.served)),
        last_good_at=first.last_good_at,
        first_bad_at=first.first_bad_at,
        last_bad_at=last.last_bad_at,
        ended_at=last.ended_at,
        ending=last.ending,
        requests=whole.requests,
        input_tokens=whole.input_tokens,
        output_tokens=whole.output_tokens,
        cost=whole.cost if price else None,
        caveats=[each for each in Caveat if each in caveats],
        days=[IncidentDay(day, each.requests, each.cost if price else None) for day, each in days.items()],
        spells=found,
    )


def _least(carried: Carried, share: float, price: Price | None) -> Amounts:
    """The lower end. Estimated input is priced as cache reads, because all of it may have been cached."""
    totals = carried.certain
    guessed = totals.estimated_input_tokens / ESTIMATE_ERROR
    read = totals.input_tokens + guessed
    written = totals.output_tokens + totals.estimated_output_tokens / ESTIMATE_ERROR
    cost = price.of(read, written, totals.cached_tokens + guessed, totals.cache_write_tokens) if price else 0
    return Amounts(*(share * each for each in (totals.requests, read, written, cost)))


def _most(carried: Carried, price: Price | None) -> Amounts:
    totals = carried.possible
    read = totals.input_tokens + totals.estimated_input_tokens * ESTIMATE_ERROR
    written = totals.output_tokens + totals.estimated_output_tokens * ESTIMATE_ERROR
    cost = price.of(read, written, totals.cached_tokens, totals.cache_write_tokens) if price else 0
    return Amounts(totals.requests, read, written, cost)


class _Ranges(NamedTuple):
    requests: Range[int]
    input_tokens: Range[int]
    output_tokens: Range[int]
    cost: Range[float]


def _ranges(ends: list[tuple[Amounts, Amounts]], caveats: set[Caveat]) -> _Ranges:
    least, most = Amounts.sum(each for each, _ in ends), Amounts.sum(each for _, each in ends)
    lacks_input = bool(caveats - {Caveat.ESTIMATED})
    lacks_requests = bool(caveats - {Caveat.ESTIMATED, Caveat.UNCOUNTED})
    return _Ranges(
        Range(int(least.requests), int(most.requests), lacks_requests),
        Range(int(least.input_tokens), math.ceil(most.input_tokens), lacks_input),
        Range(int(least.output_tokens), math.ceil(most.output_tokens), bool(caveats)),
        Range(float(least.cost), float(most.cost), bool(caveats)),
    )


def _caveats(measured: list[tuple[Spell, list[Carried]]], crashes: list[float]) -> Iterator[Caveat]:
    for spell, carried in measured:
        if spell.is_start_open:
            yield Caveat.START
        if spell.ending not in (None, Ending.RECOVERED) and (spell.first_good_at is None or spell.is_mix):
            yield Caveat.UNFINISHED
        if spell.may_have_gone_on:
            yield Caveat.SHORT
        if any(spell.not_before - UNSAVED_SECONDS < at < spell.not_after(NOT_YET) for at in crashes):
            yield Caveat.CRASH

        estimates = sum(each.possible.estimates for each in carried)
        if estimates:
            yield Caveat.ESTIMATED
        if sum(each.possible.unreported for each in carried) > estimates:
            yield Caveat.UNCOUNTED
