"""A target's history: journal entries, the checkpoints between them, events, and the banks that they used."""

from collections.abc import Callable, Iterator

import msgspec
from sqlalchemy import Connection, func, insert, select

from servedby.store.statements import encode, insert_into
from servedby.store.tables import banks, checkpoints, events, journal

# A segment is a checkpoint and the entries up to the next. It is replayed, kept or pruned as a whole.
SEGMENT_LENGTH = 48
ROUND = "round"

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


_POINT = select(*(journal.c[name] for name in Point.__struct_fields__))


def append(connection: Connection, target: str, point: Point, entry: object, state_before: object) -> None:
    if point.position % SEGMENT_LENGTH == 0:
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


def last_position(connection: Connection, target: str) -> int | None:
    return connection.scalars(select(func.max(journal.c.position)).where(journal.c.target == target)).first()


def timeline(connection: Connection, target: str, since: float, limit: int = TIMELINE_POINTS) -> list[Point]:
    """About ``limit`` evenly spaced entries, oldest first and ending with the newest.

    Entries with events come on top of those, so that thinning hides no short incident.
    """
    first, last = first_position(connection, target, since), last_position(connection, target)
    if first is None or last is None:
        return []

    eventful = select(events.c.position).where(events.c.target == target, events.c.position >= first)
    positions = {
        *range(last, first - 1, -((last - first) // limit + 1)),
        *connection.scalars(eventful.order_by(events.c.id.desc()).limit(limit)),
    }
    query = _POINT.where(journal.c.target == target, journal.c.position.in_(positions))
    return [Point(*row) for row in connection.execute(query.order_by(journal.c.position))]


def segments(connection: Connection, target: str, since: float) -> Iterator[tuple[str, list[str]]]:
    """Each checkpoint with its entries, from the segment that holds ``since`` onwards."""
    first = first_position(connection, target, since)
    if first is None:
        return

    starts = select(checkpoints.c.position).where(
        checkpoints.c.target == target, checkpoints.c.position > first - SEGMENT_LENGTH
    )
    for start in connection.scalars(starts.order_by(checkpoints.c.position)).all():
        state = select(checkpoints.c.document).filter_by(target=target, position=start)
        entries = select(journal.c.document).where(
            journal.c.target == target, journal.c.position.between(start, start + SEGMENT_LENGTH - 1)
        )
        yield (
            connection.execute(state).scalar_one(),
            list(connection.scalars(entries.order_by(journal.c.position))),
        )
