"""The times for which each target had a verdict, and each proxy ran. Retention leaves them alone."""

from collections import defaultdict
from typing import NamedTuple

from sqlalchemy import Connection, insert, or_, select, update

from servedby.store import tables
from servedby.store.statements import put
from servedby.store.tables import runs, spans

# A running proxy says so at least this often, and each second while it has traffic.
HEARTBEAT_SECONDS = 10.0


class VerdictSpan(NamedTuple):
    started_at: float
    ended_at: float
    is_verified: bool  # By the probes.
    traffic_until: float  # Until then, follow-ups had verified the traffic too.


def note_verdict(connection: Connection, target: str, position: int, new: VerdictSpan) -> None:
    """A verdict holds until it is stale, unless another comes first."""
    latest = select(spans).filter_by(target=target).order_by(spans.c.position.desc()).limit(1)
    last, at = connection.execute(latest).first(), new.started_at

    # A clock that has gone back starts another span, and must not shorten this one.
    if last and last.renewed_at <= at <= last.ended_at:
        goes_on = (last.is_verified, last.traffic_until > at) == (new.is_verified, new.traffic_until > at)
        changes = {"ended_at": max(new.ended_at, at) if goes_on else at}
        if goes_on and new.traffic_until > at:
            changes["traffic_until"] = new.traffic_until
        if any(getattr(last, name) != value for name, value in changes.items()):
            row = update(spans).filter_by(target=target, position=last.position)
            connection.execute(row.values(renewed_at=at, **changes))
        if goes_on:
            return

    if new.ended_at > at:
        connection.execute(
            insert(spans).values(target=target, position=position, renewed_at=at, **new._asdict())
        )


def read_spans(connection: Connection, since: float, target: str | None) -> dict[str, list[VerdictSpan]]:
    """Each target's spans that end after ``since``."""
    query = select(spans.c.target, *(spans.c[name] for name in VerdictSpan._fields)).where(
        spans.c.ended_at > since
    )
    found = defaultdict(list)
    for name, *fields in connection.execute(query.filter_by(target=target) if target else query):
        found[name].append(VerdictSpan(*fields))
    return found


def first_spans(connection: Connection) -> dict[str, float]:
    """When each target first had a verdict."""
    first = select(spans.c.started_at).filter_by(target=tables.targets.c.name).order_by(spans.c.position)
    query = select(tables.targets.c.name, first.limit(1).scalar_subquery())
    return {name: at for name, at in connection.execute(query) if at is not None}


def note_running(
    connection: Connection, replica: str, started_at: float, now: float, *, is_stopped: bool = False
) -> None:
    put(connection, runs, replica=replica, started_at=started_at, ended_at=now, is_stopped=is_stopped)


def read_runs(connection: Connection) -> dict[str, tuple[float, float]]:
    """When each replica started, and when it was last heard of."""
    return {row.replica: (row.started_at, row.ended_at) for row in connection.execute(select(runs))}


def crashes(connection: Connection, now: float) -> list[float]:
    """When each proxy that never stopped in order was last heard of. Its last counts are lost."""
    later = runs.alias()
    was_replaced = select(later).where(later.c.started_at > runs.c.ended_at).exists()
    is_silent = runs.c.ended_at < now - 3 * HEARTBEAT_SECONDS
    query = select(runs.c.ended_at).where(~runs.c.is_stopped, or_(is_silent, was_replaced))
    return list(connection.scalars(query))
