"""Each target's present state: a small status that every replica polls, and the monitor's larger memory."""

from collections.abc import Collection, Mapping

from sqlalchemy import Connection, bindparam, select

from servedby.store.statements import encode, insert_into, serialise
from servedby.store.tables import targets

# It runs every second, and building a statement takes longer than running it.
_REVISIONS = select(targets.c.name, targets.c.revision).where(targets.c.name.in_(bindparam("names")))


def lock_status(connection: Connection, name: str) -> str | None:
    """Read a status, and keep other writers of this target out until the transaction ends."""
    serialise(connection, f"target:{name}")
    return read_status(connection, name)


def read_status(connection: Connection, name: str) -> str | None:
    return connection.scalars(select(targets.c.status).where(targets.c.name == name)).first()


def read(connection: Connection, name: str) -> tuple[str | None, str | None]:
    """The status and the memory, as one transaction left them."""
    row = connection.execute(select(targets.c.status, targets.c.memory).where(targets.c.name == name)).first()
    return (row.status, row.memory) if row else (None, None)


def read_others(connection: Connection, names: Collection[str]) -> list[tuple[str, str]]:
    """The name and status of each target that is not named."""
    query = select(targets.c.name, targets.c.status).where(targets.c.name.not_in(names))
    return [(name, status) for name, status in connection.execute(query.order_by(targets.c.name))]


def save(connection: Connection, name: str, status: object, memory: object | None = None) -> None:
    documents = {"status": encode(status)} | ({} if memory is None else {"memory": encode(memory)})
    statement = insert_into(connection, targets).values(name=name, revision=1, **documents)
    changes = {"revision": targets.c.revision + 1, **documents}
    connection.execute(statement.on_conflict_do_update(index_elements=["name"], set_=changes))


def changed_since(connection: Connection, known: Mapping[str, int]) -> dict[str, tuple[int, str | None]]:
    """The revision and status of each named target that is not at the given revision. 0 is no row."""
    stored = dict(connection.execute(_REVISIONS, {"names": list(known)}).all())
    changed: dict[str, tuple[int, str | None]] = {
        name: (0, None) for name, revision in known.items() if stored.get(name, 0) != revision
    }

    if changed:
        query = select(targets.c.name, targets.c.revision, targets.c.status)
        for name, revision, status in connection.execute(query.where(targets.c.name.in_(changed))):
            changed[name] = (revision, status)
    return changed
