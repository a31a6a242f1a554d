"""The notices whose alerts still stand, and those that wait to be delivered."""

from sqlalchemy import Connection, delete, insert, select

from servedby.store import tables
from servedby.store.statements import encode
from servedby.store.tables import notices


def announced(connection: Connection) -> dict[str, str]:
    table = tables.announced
    return dict(connection.execute(select(table.c.key, table.c.document).order_by("key")).all())


def remember(connection: Connection, key: str, notice: object) -> None:
    forget(connection, key)
    connection.execute(insert(tables.announced), {"key": key, "document": encode(notice)})


def forget(connection: Connection, key: str) -> None:
    connection.execute(delete(tables.announced).filter_by(key=key))


def enqueue(connection: Connection, notifier: str, at: float, notice: object) -> None:
    connection.execute(insert(notices), {"notifier": notifier, "at": at, "document": encode(notice)})


def waiting(connection: Connection) -> list[tuple[int, str, str]]:
    """The id, notifier and document of every undelivered notice, oldest first."""
    query = select(notices.c.id, notices.c.notifier, notices.c.document).order_by(notices.c.id)
    return [tuple(row) for row in connection.execute(query)]


def mark_delivered(connection: Connection, notice_id: int, notifier: str, document: str) -> None:
    """SQLite reuses ids, so one that another process has marked already may be a newer notice's by now."""
    connection.execute(delete(notices).filter_by(id=notice_id, notifier=notifier, document=document))
