"""A target's history: journal entries, the checkpoints between them, events, and the banks that they used."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import msgspec
from sqlalchemy import Connection, Integer, cast, func, insert, select

from servedby.store.statements import encode, insert_into
from servedby.store.tables import banks, checkpoints, events, journal

# A segment is a checkpoint and the entries up to the next. It is replayed as a whole.
SEGMENT_LENGTH = 48
ROUND = "round"
RESTART = "restart"
NO_EVIDENCE = "unscorable"  # The `decision` of a round with no answer that counts.

TIMELINE_POINTS = 750  # A month of hourly rounds. Longer periods are thinned.


class Point(msgspec.Struct, frozen=True):
    """The part of an entry that lists and plots need."""

    position: int
    at: float
    kind: str
    bank: str | None
    decision: str | None
    prediction: str | None
    probability: float | None
    attribution: str | None
    identity: str
    drift: str
    drift_score: float
    traffic: str | None = None  # Version 0.1 did not judge it.


_POINT = select(*(journal.c[name] for name in Point.__struct_fields__))


def append(
    connection: Connection,
    target: str,
    point: Point,
    entry: object,
    state_before: object,
    *,
    starts_segment: bool = False,
) -> None:
    if starts_segment or point.position % SEGMENT_LENGTH == 0:
        checkpoint = {"target": target, "position": point.position, "document": encode(state_before)}
        connection.execute(insert(checkpoints), checkpoint)

    row = {"target": target, "document": encode(entry), **msgspec.structs.asdict(point)}
    connection.execute(insert(journal), row)


def add_event(connection: Connection, target: str, position: int, at: float, event: object) -> None:
    row = {"target": target, "position": position, "at": at, "document": encode(event)}
    connection.execute(insert(events), row)


def keep_bank(connection: Connection, digest: str, snapshot: Callable[[], bytes]) -> None:
    if connection.scalar(select(banks.c.digest).where(banks.c.digest == digest)) is None:
        statement = insert_into(connection, banks).values(digest=digest, snapshot=snapshot())
        connection.execute(statement.on_conflict_do_nothing())


def read_bank(connection: Connection, digest: str) -> bytes | None:
    return connection.scalars(select(banks.c.snapshot).where(banks.c.digest == digest)).first()


def read_entry(connection: Connection, target: str, position: int) -> str | None:
    query = select(journal.c.document).where(journal.c.target == target, journal.c.position == position)
    return connection.scalars(query).first()


def latest_rounds(connection: Connection, target: str, limit: int, before: int | None = None) -> list[str]:
    query = select(journal.c.document).where(journal.c.target == target, journal.c.kind == ROUND)
    if before is not None:
        query = query.where(journal.c.position < before)
    return list(connection.scalars(query.order_by(journal.c.position.desc()).limit(limit)))


def latest_events(
    connection: Connection, target: str, limit: int, before: int | None = None
) -> list[tuple[int, int, str]]:
    """The id, journal position and document of each event, newest first."""
    query = select(events.c.id, events.c.position, events.c.document).where(events.c.target == target)
    if before is not None:
        query = query.where(events.c.id < before)
    return [tuple(row) for row in connection.execute(query.order_by(events.c.id.desc()).limit(limit))]


def first_position(connection: Connection, target: str, since: float) -> int | None:
    query = select(journal.c.position).where(journal.c.target == target, journal.c.at >= since)
    return connection.scalars(query.order_by(journal.c.at, journal.c.position).limit(1)).first()


def round_before(connection: Connection, target: str, at: float) -> float:
    """The time of the latest round up to ``at``. If there is none, ``at`` itself."""
    query = select(func.max(journal.c.at)).filter_by(target=target, kind=ROUND).where(journal.c.at <= at)
    return connection.scalar(query) or at


def last_position(connection: Connection, target: str) -> int | None:
    return connection.scalars(select(func.max(journal.c.position)).where(journal.c.target == target)).first()


def timeline(
    connection: Connection, target: str, since: float, limit: int = TIMELINE_POINTS, last: int = 2**31 - 1
) -> list[Point]:
    """The period's rounds and its last entry, and any entry with an event or a new state of the traffic.

    Past ``limit`` rounds, the period is cut into that many slices of time. Each gives its last round with
    evidence and its last without, so that thinning hides neither an outage nor a short incident.
    """
    first = first_position(connection, target, since)
    if first is None:
        return []

    is_round = (journal.c.target == target, journal.c.kind == ROUND, journal.c.position.between(first, last))
    extent = select(func.count(), func.min(journal.c.at), func.max(journal.c.at)).where(*is_round)
    count, start, end = connection.execute(extent).one()

    rounds = select(journal.c.position).where(*is_round)
    if count > limit:
        time_slice = cast((journal.c.at - start) * (limit / max(end - start, 1)), Integer)
        has_failed = journal.c.decision == NO_EVIDENCE
        rounds = select(func.max(journal.c.position)).where(*is_round).group_by(time_slice, has_failed)

    eventful = select(events.c.position).where(
        events.c.target == target, events.c.position.between(first, last)
    )
    in_period = (journal.c.target == target, journal.c.position.between(first, last))
    before = func.lag(journal.c.traffic).over(order_by=journal.c.position)
    states = (
        select(journal.c.position, journal.c.traffic, before.label("before")).where(*in_period).subquery()
    )
    changes = select(states.c.position).where(states.c.traffic.is_distinct_from(states.c.before))
    chosen = {
        connection.scalar(select(func.max(journal.c.position)).where(*in_period)),
        *connection.scalars(changes.order_by(states.c.position.desc()).limit(limit)),
        *connection.scalars(rounds),
        *connection.scalars(eventful.order_by(events.c.id.desc()).limit(limit)),
    }
    query = _POINT.where(journal.c.target == target, journal.c.position.in_(chosen))
    return [Point(*row) for row in connection.execute(query.order_by(journal.c.position))]


def restarts(connection: Connection, target: str) -> list[tuple[int, float]]:
    """The position and time of each entry from which the target was another endpoint or model."""
    query = select(journal.c.position, journal.c.at).filter_by(target=target, kind=RESTART)
    return [(position, at) for position, at in connection.execute(query.order_by(journal.c.position))]


def positions(connection: Connection, target: str, since: float, until: float) -> range:
    query = select(func.min(journal.c.position), func.max(journal.c.position))
    first, last = connection.execute(
        query.where(journal.c.target == target, journal.c.at.between(since, until))
    ).one()
    return range(0) if first is None else range(first, last + 1)


def segments(connection: Connection, target: str, wanted: range) -> Iterator[tuple[str, list[str]]]:
    """Each checkpoint with its entries, from the last one before the wanted positions up to their end."""
    query = select(checkpoints.c.position).filter_by(target=target).order_by(checkpoints.c.position)
    starts = [start for start in connection.scalars(query) if start < wanted.stop]

    for start, end in pairwise([*starts, wanted.stop]):
        if end > wanted.start:
            state = select(checkpoints.c.document).filter_by(target=target, position=start)
            entries = select(journal.c.document).where(
                journal.c.target == target, journal.c.position.between(start, end - 1)
            )
            yield (
                connection.execute(state).scalar_one(),
                list(connection.scalars(entries.order_by(journal.c.position))),
            )
