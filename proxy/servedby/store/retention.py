"""Prunes old rounds, and keeps whatever an event or an incident rests on."""

from sqlalchemy import Connection, delete, exists, func, literal, select

from servedby.store import tables
from servedby.store.database import Database
from servedby.store.journal import SEGMENT_LENGTH, first_position, last_position, positions, round_before
from servedby.store.spells import carried_traffic
from servedby.store.spending import MINUTES_A_DAY
from servedby.units import DAY

SEGMENTS_AT_ONCE = 20  # Keeps each transaction short, so that rounds can be recorded in between.

# Records newer than this may come from a start on the same wrong clock. Less if `retention` is short.
RECENT_SECONDS = DAY


async def prune(database: Database, now: float, retention: float, started_at: float) -> None:
    """``started_at`` is when this process started, on the same clock as ``now``."""
    earlier_run = await database.read(_last_record_before, started_at - min(RECENT_SECONDS, retention / 10))
    if earlier_run is not None:
        # A clock that is ahead looks just like time spent switched off, so that time is not counted.
        now -= started_at - earlier_run

    cutoff = now - retention
    for target in await database.read(_target_names):
        while await database.write(_prune_rounds, target, cutoff):
            pass
    await database.write(_prune_the_rest, now, cutoff)


def _last_record_before(connection: Connection, limit: float) -> float | None:
    times = (
        tables.journal.c.at,
        tables.notices.c.at,
        tables.spending.c.minute * 60,
        tables.blind_spending.c.minute * 60,
        tables.traffic.c.started_at,
    )
    latest = [connection.scalar(select(func.max(at)).where(at < literal(limit))) for at in times]
    return max((float(at) for at in latest if at is not None), default=None)


def _target_names(connection: Connection) -> list[str]:
    """Every target with a history, also those that have left the configuration."""
    return list(connection.scalars(select(tables.targets.c.name)))


def _prune_rounds(connection: Connection, target: str, cutoff: float) -> bool:
    """Delete some segments that ended before ``cutoff``, and say whether more are left.

    A segment with an event stays, and so does the one before it. The start and the end of a baseline are
    events, so its rounds stay too.
    """
    boundary = first_position(connection, target, cutoff)
    if boundary is None:
        boundary = last_position(connection, target) or 0

    start = tables.checkpoints.c.position
    supports_event = exists().where(
        tables.events.c.target == target,
        tables.events.c.position.between(start, start + 2 * SEGMENT_LENGTH - 1),
    )
    expired = select(start).where(
        tables.checkpoints.c.target == target,
        start % SEGMENT_LENGTH == 0,  # One that an upgrade wrote in between goes with its neighbour.
        start + SEGMENT_LENGTH <= boundary,
        ~supports_event,
    )

    kept = _evidence_of_incidents(connection, target)
    starts = [
        first
        for first in connection.scalars(expired)
        if not any(first < each.stop and each.start < first + SEGMENT_LENGTH for each in kept)
    ][:SEGMENTS_AT_ONCE]
    for first in starts:
        for table in (tables.journal, tables.checkpoints):
            segment = table.c.position.between(first, first + SEGMENT_LENGTH - 1)
            connection.execute(delete(table).where(table.c.target == target, segment))
    return len(starts) == SEGMENTS_AT_ONCE


def _evidence_of_incidents(connection: Connection, target: str) -> list[range]:
    """The journal positions that `evidence --incident` exports."""
    spells = tables.spells
    query = select(func.min(spells.c.evidence_from), func.max(spells.c.evidence_until))
    return [
        positions(connection, target, round_before(connection, target, since), until)
        for since, until in connection.execute(query.filter_by(target=target).group_by(spells.c.incident))
    ]


def _prune_the_rest(connection: Connection, now: float, cutoff: float) -> None:
    in_use = exists().where(tables.journal.c.bank == tables.banks.c.digest)
    connection.execute(delete(tables.banks).where(~in_use))
    in_an_incident = exists().where(carried_traffic())
    connection.execute(delete(tables.traffic).where(tables.traffic.c.ended_at < cutoff, ~in_an_incident))
    connection.execute(delete(tables.charges).where(tables.charges.c.day < cutoff // DAY))
    connection.execute(delete(tables.notices).where(tables.notices.c.at < min(cutoff, now - 7 * DAY)))

    for table in (tables.spending, tables.blind_spending):
        connection.execute(delete(table).where(table.c.minute < int(now // 60) - 2 * MINUTES_A_DAY))
