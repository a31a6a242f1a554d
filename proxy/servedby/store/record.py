"""What the report is made of. It is small, and retention leaves it alone."""

from collections import defaultdict
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, insert, select, update

from servedby.store import tables, traffic
from servedby.store.statements import encode, insert_into
from servedby.store.tables import runs, spans, spells
from servedby.store.traffic import TrafficTotal

NOT_YET = 1e11  # The end of a spell that is still open.

Interval = tuple[float, float]


def note_verdict(
    connection: Connection, target: str, position: int, at: float, stale_at: float, is_verified: bool
) -> None:
    """A verdict holds from ``at`` until it is stale, unless another comes first."""
    latest = select(spans).filter_by(target=target).order_by(spans.c.position.desc()).limit(1)
    last = connection.execute(latest).first()

    # A clock that has gone back starts another span, and must not shorten this one.
    if last and last.renewed_at <= at <= last.ended_at:
        goes_on = last.is_verified == is_verified
        end = max(stale_at, at) if goes_on else at
        if end != last.ended_at:
            row = update(spans).filter_by(target=target, position=last.position)
            connection.execute(row.values(renewed_at=at, ended_at=end))
        if goes_on:
            return

    if stale_at > at:
        times = {"started_at": at, "renewed_at": at, "ended_at": stale_at}
        connection.execute(
            insert(spans).values(target=target, position=position, is_verified=is_verified, **times)
        )


def read_spans(
    connection: Connection, since: float, target: str | None
) -> dict[tuple[str, bool], list[Interval]]:
    """By target, and by whether its verdict was a verified one."""
    query = select(spans.c.target, spans.c.is_verified, spans.c.started_at, spans.c.ended_at)
    query = query.where(spans.c.ended_at > since)

    found = defaultdict(list)
    for name, is_verified, start, end in connection.execute(
        query.filter_by(target=target) if target else query
    ):
        found[name, is_verified].append((start, end))
    return found


def first_spans(connection: Connection) -> dict[str, float]:
    """When each target first had a verdict."""
    first = select(spans.c.started_at).filter_by(target=tables.targets.c.name).order_by(spans.c.position)
    query = select(tables.targets.c.name, first.limit(1).scalar_subquery())
    return {name: at for name, at in connection.execute(query) if at is not None}


def note_running(connection: Connection, replica: str, started_at: float, now: float) -> None:
    statement = insert_into(connection, runs).values(replica=replica, started_at=started_at, ended_at=now)
    connection.execute(statement.on_conflict_do_update(index_elements=["replica"], set_={"ended_at": now}))


def read_runs(connection: Connection) -> list[Interval]:
    return [(start, end) for start, end in connection.execute(select(runs.c.started_at, runs.c.ended_at))]


def save_spell(connection: Connection, target: str, spell: Any) -> None:
    """``spell`` is an `audit.incidents.Spell`."""
    key = {"target": target, "incident": spell.incident, "number": spell.number}
    row = {"upstream": spell.upstream, "model": spell.model, "document": encode(spell)}
    row["certain_from"], row["certain_until"] = spell.first_bad_at, spell.last_bad_at
    row["possible_from"], row["possible_until"] = spell.since, spell.until(NOT_YET)

    statement = insert_into(connection, spells).values(key | row)
    connection.execute(statement.on_conflict_do_update(index_elements=list(key), set_=row))


def read_spells(
    connection: Connection, since: float, target: str | None
) -> list[tuple[str, str, TrafficTotal, TrafficTotal]]:
    """Each spell's target and document, with the least and the most traffic that it can have carried.

    They are in order, and are all the spells of each incident that reaches into the period.
    """
    later = spells.alias()
    recent = select(later).filter_by(target=spells.c.target, incident=spells.c.incident)
    slices = tables.traffic
    is_inside = and_(
        slices.c.started_at >= spells.c.certain_from, slices.c.ended_at <= spells.c.certain_until
    )
    query = (
        select(spells.c.target, spells.c.document, *traffic.sums(is_inside), *traffic.sums())
        .join_from(spells, slices, carried_traffic(), isouter=True)
        .where(recent.where(later.c.possible_until > since).exists())
        .group_by(*spells.primary_key)
        .order_by(*spells.primary_key)
    )
    width = len(TrafficTotal.__struct_fields__)
    return [
        (name, document, TrafficTotal(*map(int, sums[:width])), TrafficTotal(*map(int, sums[width:])))
        for name, document, *sums in connection.execute(
            query.where(spells.c.target == target) if target else query
        )
    ]


def carried_traffic() -> ColumnElement[bool]:
    """Whether a slice of traffic may have fallen in a spell."""
    return traffic.overlaps(
        spells.c.upstream, spells.c.model, spells.c.possible_from, spells.c.possible_until
    )
