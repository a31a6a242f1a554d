"""Hourly totals of forwarded traffic, which put a size on a period in the evidence. No text is kept."""

from collections.abc import Mapping

import msgspec
from sqlalchemy import Connection, func, select

from servedby.store.statements import accumulate
from servedby.store.tables import traffic


class TrafficTotal(msgspec.Struct, frozen=True):
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


def add(connection: Connection, at: float, totals: Mapping[tuple[str, str], TrafficTotal]) -> None:
    # Sorted, so that two replicas lock the same rows in the same order.
    for upstream, model in sorted(totals):
        amounts = msgspec.structs.asdict(totals[upstream, model])
        accumulate(connection, traffic, upstream=upstream, model=model, hour=int(at // 3600), **amounts)


def total_since(connection: Connection, upstream: str, model: str, since: float) -> TrafficTotal:
    """The total from the start of the hour that holds ``since``."""
    sums = (func.coalesce(func.sum(traffic.c[name]), 0) for name in TrafficTotal.__struct_fields__)
    query = select(*sums).where(
        traffic.c.upstream == upstream, traffic.c.model == model, traffic.c.hour >= int(since // 3600)
    )
    return TrafficTotal(*map(int, connection.execute(query).one()))
