"""Totals of forwarded traffic in slices of time, from which incidents and the statement are counted."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict
from sqlalchemy import BigInteger, ColumnElement, Connection, Row, and_, case, cast, delete, func, select

from servedby.config.schema import Price, Target
from servedby.store.statements import encode, insert_into, serialise
from servedby.store.tables import traffic
from servedby.totals import Totals
from servedby.units import DAY, HOUR

LONGEST_SLICE = HOUR

Product = tuple[str, str]  # An upstream and a model.

_KINDS = tuple(Totals.__annotations__.values())


class Slice(NamedTuple):
    upstream: str
    model: str
    started_at: float
    ended_at: float
    price: str  # As `price_text` writes it.
    totals: Totals


def prices_of(targets: Sequence[Target]) -> dict[Product, Price]:
    """Where several targets audit one product, the first that has a price sets it."""
    return {(each.upstream, each.model): each.price for each in reversed(targets) if each.price}


def price_text(price: Price | None) -> str:
    return encode(price) if price else ""


@functools.lru_cache(maxsize=256)
def read_price(text: str) -> Price | None:
    return msgspec.json.decode(text, type=Price) if text else None


def add(connection: Connection, slices: Sequence[Slice], *, is_joined: bool = False) -> None:
    """A slice that is there already is left alone, so a write that timed out can be tried again."""
    columns = Slice._fields[:-1]
    rows = [
        dict(zip(columns, each, strict=False), is_joined=is_joined, **asdict(each.totals)) for each in slices
    ]
    if rows:
        connection.execute(insert_into(connection, traffic).on_conflict_do_nothing(), rows)


def to_join(connection: Connection, before: float) -> list[tuple[str, str, float]]:
    """Each upstream and model that has short slices from before that time, and where the first begins."""
    query = select(traffic.c.upstream, traffic.c.model, func.min(traffic.c.started_at))
    query = query.filter_by(is_joined=False).where(traffic.c.ended_at < before)
    return [tuple(row) for row in connection.execute(query.group_by(traffic.c.upstream, traffic.c.model))]


def join(
    connection: Connection, upstream: str, model: str, since: float, before: float, cuts: Collection[float]
) -> None:
    """Join slices into one for each hour and price, but never across one of the cuts."""
    serialise(connection, "traffic")
    chosen = and_(
        traffic.c.upstream == upstream,
        traffic.c.model == model,
        traffic.c.started_at.between(since - since % LONGEST_SLICE, before),
        traffic.c.ended_at < before,
    )
    amounts = (traffic.c[name] for name in Totals.__struct_fields__)
    taken = delete(traffic).where(chosen)
    rows = connection.execute(
        taken.returning(traffic.c.started_at, traffic.c.ended_at, traffic.c.price, *amounts)
    )

    in_order = sorted(cuts)
    groups: defaultdict[object, list[Slice]] = defaultdict(list)
    for start, end, price, *counts in rows:
        sides = bisect.bisect_right(in_order, start), bisect.bisect_left(in_order, end)
        part = Slice(upstream, model, start, end, price, totals_of(counts))
        groups[start // LONGEST_SLICE, sides, price].append(part)
    add(connection, list(map(joined, groups.values())), is_joined=True)


def joined(parts: Sequence[Slice]) -> Slice:
    return parts[0]._replace(
        started_at=min(each.started_at for each in parts),
        ended_at=max(each.ended_at for each in parts),
        totals=Totals.sum(each.totals for each in parts),
    )


def total(connection: Connection, upstream: str, model: str, since: float, until: float) -> Totals:
    """Add up every slice that is at least partly in the period."""
    return totals_of(connection.execute(select(*sums()).where(overlaps(upstream, model, since, until))).one())


def by_day(
    connection: Connection, since: float, only: Collection[Product] | None
) -> list[tuple[int, str, str, Price | None, Totals]]:
    """Each row is a day, an upstream, a model, a price and the totals."""
    keys = (day(connection), traffic.c.upstream, traffic.c.model, traffic.c.price)
    query = select(*keys, *sums()).where(traffic.c.started_at >= since).group_by(*keys)
    queries = [query] if only is None else [query.filter_by(upstream=at, model=name) for at, name in only]
    return [
        (number, upstream, model, read_price(price), totals_of(counts))
        for each in queries
        for number, upstream, model, price, *counts in connection.execute(each)
    ]


def day(connection: Connection) -> ColumnElement[int]:
    """The day in which a slice begins. PostgreSQL rounds in a cast, and SQLite may have no `floor`."""
    days = traffic.c.started_at / DAY
    whole = func.floor(days) if connection.dialect.name == "postgresql" else days
    return cast(whole, BigInteger).label("day")


def overlaps(upstream: Any, model: Any, since: Any, until: Any) -> ColumnElement[bool]:
    """The arguments are values or columns. The lower bound on the start lets the index be used."""
    return and_(
        traffic.c.upstream == upstream,
        traffic.c.model == model,
        traffic.c.started_at > since - 2 * LONGEST_SLICE,
        traffic.c.started_at < until,
        traffic.c.ended_at > since,
    )


def sums(only: ColumnElement[bool] | None = None) -> list[ColumnElement[Any]]:
    """In the order of `Totals`."""
    columns = (traffic.c[name] for name in Totals.__struct_fields__)
    return [func.sum(each if only is None else case((only, each))) for each in columns]


def totals_of(counts: Sequence[Any] | Row[Any]) -> Totals:
    """PostgreSQL gives the sum of integers as a decimal, and the sum of no rows is null."""
    return Totals(*(kind(count or 0) for kind, count in zip(_KINDS, counts, strict=True)))
