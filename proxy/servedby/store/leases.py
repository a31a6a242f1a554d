"""Leases let exactly one replica do a job, and another take over when it dies."""

import asyncio
import contextlib
from collections.abc import Collection

from sqlalchemy import Connection, bindparam, delete, or_, select, update

from servedby.store.database import Database, StoreError
from servedby.store.statements import insert_into
from servedby.store.tables import leases

LEASE_SECONDS = 10.0  # How long a dead holder delays its job.
RENEW_SECONDS = 2.0
RENEWALS_A_SWEEP = 3

_IS_REPLICA = leases.c.name.startswith("replica:")

# A lease that ends too far ahead was written before the clock was set back.
_NOW = bindparam("now", type_=leases.c.until.type)
_IS_HELD = leases.c.until.between(_NOW, _NOW + 3 * LEASE_SECONDS)

# These run all the time, and building a statement takes longer than running it.
_HELD = select(leases.c.name).where(_IS_HELD | _IS_REPLICA)
_OVERDUE = select(leases.c.name).where(_IS_REPLICA, ~_IS_HELD)
_SWEEP = delete(leases).where(_IS_REPLICA, ~_IS_HELD, leases.c.name.in_(bindparam("names")))
_RENEW = update(leases).where(leases.c.holder.in_(bindparam("holders"))).values(until=_NOW + LEASE_SECONDS)


def of_target(name: str) -> str:
    """Held while probes for the target are under way."""
    return f"target:{name}"


def of_replica(replica: str | None) -> str:
    """Held for as long as the replica runs."""
    return f"replica:{replica}"


def acquire(connection: Connection, name: str, holder: str, now: float) -> bool:
    """Take or extend a lease."""
    terms = {"holder": holder, "until": now + LEASE_SECONDS}
    is_free = or_(leases.c.holder == holder, ~_IS_HELD)

    statement = insert_into(connection, leases).values(name=name, **terms)
    taking = statement.on_conflict_do_update(index_elements=["name"], set_=terms, where=is_free)
    return connection.execute(taking.returning(leases.c.name), {"now": now}).first() is not None


def held(connection: Connection, now: float) -> set[str]:
    """The names of the leases that somebody holds. A replica's counts until it is released or swept."""
    return set(connection.scalars(_HELD, {"now": now}))


def sweep(connection: Connection, now: float, overdue: Collection[str]) -> set[str]:
    """Delete the replicas' leases that were ``overdue`` at the last sweep and still are. Returns the next.

    After an outage or a jump of the clock every lease is overdue, so once is no sign that a replica died.
    """
    connection.execute(_SWEEP, {"now": now, "names": list(overdue)})
    return set(connection.scalars(_OVERDUE, {"now": now}))


def release_others(connection: Connection, database: Database, replica: str) -> None:
    """Where it is certain that the other replicas are dead, their settings need not stay in force."""
    if not database.may_be_shared():
        connection.execute(delete(leases).where(_IS_REPLICA, leases.c.holder != replica))


def renew(connection: Connection, holders: Collection[str], now: float) -> None:
    connection.execute(_RENEW, {"now": now, "holders": list(holders)})


async def hand_back(database: Database, holder: str) -> None:
    """Spare the next holder the wait, but don't hold up a shutdown for it: the lease expires by itself."""
    with contextlib.suppress(StoreError, TimeoutError):
        async with asyncio.timeout(RENEW_SECONDS):
            await database.write(release, holder)


def release(connection: Connection, holder: str) -> bool:
    """Give a lease up. False means that another took it over, so the holder's work must be dropped."""
    return connection.execute(delete(leases).where(leases.c.holder == holder)).rowcount > 0
