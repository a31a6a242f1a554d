"""Each day's tokens that the statement shows beside the apps' traffic."""

from enum import StrEnum
from typing import NamedTuple

from sqlalchemy import Connection, select

from servedby.config.schema import Price, Target
from servedby.store.statements import accumulate
from servedby.store.tables import charges
from servedby.store.traffic import price_text, read_price
from servedby.totals import Totals
from servedby.units import DAY

_COUNTS = [each.name for each in charges.c if not each.primary_key]


class Kind(StrEnum):
    PROBES = "probes"  # Our own requests, which are on the invoice too.
    PADDING = "padding"  # Billed, and never sent or written.
    LOST_CACHE = "lost_cache"  # Input as it was billed, which should have been read from the cache.


class Charge(NamedTuple):
    day: int
    upstream: str
    model: str
    price: Price | None
    target: str
    kind: Kind
    totals: Totals


def add(connection: Connection, target: Target, at: float, kind: Kind, totals: Totals) -> None:
    counts = {name: getattr(totals, name) for name in _COUNTS}
    if any(counts.values()):
        product = {"upstream": target.upstream, "model": target.model, "price": price_text(target.price)}
        accumulate(
            connection, charges, day=int(at // DAY), target=target.name, kind=kind, **product, **counts
        )


def read(connection: Connection, since: float) -> list[Charge]:
    rows = connection.execute(select(charges).where(charges.c.day >= since // DAY))
    return [
        Charge(day, upstream, model, read_price(price), target, Kind(kind), Totals(*counts))
        for day, upstream, model, price, target, kind, *counts in rows
    ]
