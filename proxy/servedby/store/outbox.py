"""Announced incidents, and the notices that wait to be delivered."""

from sqlalchemy import Connection, delete, insert, select

from servedby.store.statements import encode
from servedby.store.tables import incidents, notices


def open_incidents(connection: Connection) -> dict[str, str]:
    return dict(connection.execute(select(incidents.c.key, incidents.c.document)).all())


def open_incident(connection: Connection, key: str, incident: object) -> None:
    connection.execute(insert(incidents), {"key": key, "document": encode(incident)})


def close_incident(connection: Connection, key: str) -> None:
    connection.execute(delete(incidents).where(incidents.c.key == key))


def enqueue(connection: Connection, notifier: str, at: float, notice: object) -> None:
    connection.execute(insert(notices), {"notifier": notifier, "at": at, "document": encode(notice)})


def waiting(connection: Connection) -> list[tuple[int, str, str]]:
    """The id, notifier and document of every undelivered notice, oldest first."""
    query = select(notices.c.id, notices.c.notifier, notices.c.document).order_by(notices.c.id)
    return [tuple(row) for row in connection.execute(query)]


def mark_delivered(connection: Connection, notice_id: int, notifier: str, document: str) -> None:
    """SQLite reuses ids, so one that another process has marked already may be a newer notice's by now."""
    connection.execute(delete(notices).filter_by(id=notice_id, notifier=notifier, document=document))
