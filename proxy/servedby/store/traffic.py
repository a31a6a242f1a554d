"""Totals of forwarded traffic in slices of time, which put a size on an incident. No text is kept."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import asdict, astuple
from sqlalchemy import ColumnElement, Connection, and_, case, func, select

from servedby.store.statements import insert_into
from servedby.store.tables import traffic

LONGEST_SLICE = 3600


class TrafficTotal(msgspec.Struct, frozen=True):
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # A part of the input.

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Slice(NamedTuple):
    upstream: str
    model: str
    started_at: float


def add(connection: Connection, slices: Mapping[Slice, tuple[float, TrafficTotal]]) -> None:
    """Each slice comes with its end."""
    # Sorted, so that two replicas lock the same rows in the same order.
    for key, (end, total) in sorted(slices.items()):
        statement = insert_into(connection, traffic).values(**key._asdict(), ended_at=end, **asdict(total))
        changes: dict[str, Any] = {name: traffic.c[name] + amount for name, amount in asdict(total).items()}
        changes["ended_at"] = case((traffic.c.ended_at < end, end), else_=traffic.c.ended_at)
        connection.execute(statement.on_conflict_do_update(index_elements=traffic.primary_key, set_=changes))


def total(connection: Connection, upstream: str, model: str, since: float, until: float) -> TrafficTotal:
    """Of every slice that is at least partly in the period."""
    query = select(*sums()).where(overlaps(upstream, model, since, until))
    return TrafficTotal(*map(int, connection.execute(query).one()))


def overlaps(upstream: Any, model: Any, since: Any, until: Any) -> ColumnElement[bool]:
    """The arguments are values or columns. The lower bound on the start lets the index be used."""
    return and_(
        traffic.c.upstream == upstream,
        traffic.c.model == model,
        traffic.c.started_at > since - 2 * LONGEST_SLICE,
        traffic.c.started_at < until,
        traffic.c.ended_at > since,
    )


def sums(only: ColumnElement[bool] | None = None) -> list[ColumnElement[int]]:
    """In the order of a `TrafficTotal`."""
    columns = (traffic.c[name] for name in TrafficTotal.__struct_fields__)
    return [func.coalesce(func.sum(each if only is None else case((only, each))), 0) for each in columns]
