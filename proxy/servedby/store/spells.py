"""The spells of incidents, and the traffic that each carried. Retention leaves both alone."""

from collections import defaultdict
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, select

from servedby.config.schema import Price
from servedby.store import tables, traffic
from servedby.store.statements import encode, put
from servedby.store.tables import spells
from servedby.totals import Totals

NOT_YET = 1e11  # The end of a spell that is still open.


class Bounds(NamedTuple):
    """The columns by which a spell's traffic and evidence are found."""

    upstream: str
    model: str
    certain_from: float
    certain_until: float
    possible_from: float
    possible_until: float
    evidence_from: float
    evidence_until: float


class Carried(NamedTuple):
    """The traffic of one day of a spell, at one price."""

    day: int
    price: Price | None  # The one that was configured at the time.
    certain: Totals
    possible: Totals  # It includes the certain part.


def save(
    connection: Connection, target: str, incident: int, number: int, bounds: Bounds, spell: object
) -> None:
    key = {"target": target, "incident": incident, "number": number}
    put(connection, spells, **key, document=encode(spell), **bounds._asdict())


def read(connection: Connection, since: float, target: str | None) -> list[tuple[str, str, list[Carried]]]:
    """The target, document and traffic of each spell of the incidents that reach into the period."""
    later = spells.alias()
    recent = select(later).filter_by(target=spells.c.target, incident=spells.c.incident)
    chosen: list[ColumnElement[bool]] = [recent.where(later.c.possible_until > since).exists()]
    if target:
        chosen.append(spells.c.target == target)

    slices, day = tables.traffic, traffic.day(connection)
    is_inside = and_(
        slices.c.started_at >= spells.c.certain_from, slices.c.ended_at <= spells.c.certain_until
    )
    keys = (*spells.primary_key, day, slices.c.price)
    sums = select(*keys, *traffic.sums(is_inside), *traffic.sums())
    sums = sums.join_from(spells, slices, carried_traffic()).where(*chosen).group_by(*keys)

    width = len(Totals.__struct_fields__)
    carried = defaultdict(list)
    for name, incident, number, when, price, *counts in connection.execute(sums):
        certain, possible = traffic.totals_of(counts[:width]), traffic.totals_of(counts[width:])
        carried[name, incident, number].append(Carried(when, traffic.read_price(price), certain, possible))

    documents = select(*spells.primary_key, spells.c.document).where(*chosen).order_by(*spells.primary_key)
    return [
        (row.target, row.document, carried[row.target, row.incident, row.number])
        for row in connection.execute(documents)
    ]


def edges(connection: Connection, upstream: str, model: str, since: float) -> set[float]:
    """The times at which these spells begin and end."""
    times = (spells.c.certain_from, spells.c.certain_until, spells.c.possible_from, spells.c.possible_until)
    query = select(*times).filter_by(upstream=upstream, model=model).where(spells.c.possible_until > since)
    return {at for row in connection.execute(query) for at in row}


def unended(connection: Connection) -> set[str]:
    """The targets that have an open spell."""
    return set(connection.scalars(select(spells.c.target).where(spells.c.evidence_until == NOT_YET)))


def carried_traffic() -> ColumnElement[bool]:
    """Whether a slice of traffic may have fallen in a spell."""
    return traffic.overlaps(
        spells.c.upstream, spells.c.model, spells.c.possible_from, spells.c.possible_until
    )
