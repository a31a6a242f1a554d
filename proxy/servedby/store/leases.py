"""Leases let exactly one replica do a job, and another take over when it dies."""

import asyncio
import contextlib
from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, delete, or_, select, update

from servedby.store.database import Database, StoreError
from servedby.store.statements import insert_into
from servedby.store.tables import leases

LEASE_SECONDS = 10.0  # How long a dead holder delays its job.
RENEW_SECONDS = 2.0
RENEWALS_A_SWEEP = 3

_IS_REPLICA = leases.c.name.startswith("replica:")


def of_target(name: str) -> str:
    """Held while probes for the target are under way."""
    return f"target:{name}"


def of_replica(replica: str | None) -> str:
    """Held for as long as the replica runs."""
    return f"replica:{replica}"


def acquire(connection: Connection, name: str, holder: str, now: float) -> bool:
    """Take or extend a lease."""
    terms = {"holder": holder, "until": now + LEASE_SECONDS}
    is_free = or_(leases.c.holder == holder, ~_is_held(now))

    statement = insert_into(connection, leases).values(name=name, **terms)
    taking = statement.on_conflict_do_update(index_elements=["name"], set_=terms, where=is_free)
    return connection.execute(taking.returning(leases.c.name)).first() is not None


def held(connection: Connection, now: float) -> set[str]:
    """The names of the leases that somebody holds. A replica's counts until it is released or swept."""
    return set(connection.scalars(select(leases.c.name).where(_is_held(now) | _IS_REPLICA)))


def sweep(connection: Connection, now: float, overdue: Collection[str]) -> set[str]:
    """Delete the replicas' leases that were ``overdue`` at the last sweep and still are. Returns the next.

    After an outage or a jump of the clock every lease is overdue, so once is no sign that a replica died.
    """
    is_overdue = _IS_REPLICA & ~_is_held(now)
    connection.execute(delete(leases).where(is_overdue, leases.c.name.in_(overdue)))
    return set(connection.scalars(select(leases.c.name).where(is_overdue)))


def release_others(connection: Connection, database: Database, replica: str) -> None:
    """Where it is certain that the other replicas are dead, their settings need not stay in force."""
    if not database.may_be_shared():
        connection.execute(delete(leases).where(_IS_REPLICA, leases.c.holder != replica))


def renew(connection: Connection, holders: Collection[str], now: float) -> None:
    connection.execute(update(leases).where(leases.c.holder.in_(holders)).values(until=now + LEASE_SECONDS))


async def hand_back(database: Database, holder: str) -> None:
    """Spare the next holder the wait, but don't hold up a shutdown for it: the lease expires by itself."""
    with contextlib.suppress(StoreError, TimeoutError):
        async with asyncio.timeout(RENEW_SECONDS):
            await database.write(release, holder)


def release(connection: Connection, holder: str) -> bool:
    """Give a lease up. False means that another took it over, so the holder's work must be dropped."""
    return connection.execute(delete(leases).where(leases.c.holder == holder)).rowcount > 0


def _is_held(now: float) -> ColumnElement[bool]:
    """A lease that ends too far ahead was written before the clock was set back."""
    return leases.c.until.between(now, now + 3 * LEASE_SECONDS)
