"""The few statements that SQLite and PostgreSQL spell differently, and the encoding of documents."""

import functools
import zlib

import msgspec
from sqlalchemy import Connection, Insert, Table, func, select
from sqlalchemy.dialects import postgresql, sqlite


def serialise(connection: Connection, name: str) -> None:
    """Wait for other transactions that gave the same name. SQLite's writers are serial already."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(f"servedby:{name}".encode()))))


def insert_into(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that can take an ON CONFLICT clause."""
    return _insert(connection.dialect.name, table)


def put(connection: Connection, table: Table, **row: object) -> None:
    """Insert a row, or set these columns in the row that has the same primary key."""
    connection.execute(_upsert(connection.dialect.name, table, tuple(row), adds=False), row)


def accumulate(connection: Connection, table: Table, **row: object) -> None:
    """Insert a row, or add its amounts to the row that has the same primary key."""
    connection.execute(_upsert(connection.dialect.name, table, tuple(row), adds=True), row)


def _insert(dialect: str, table: Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)


@functools.cache  # Building this statement takes longer than running it.
def _upsert(dialect: str, table: Table, columns: tuple[str, ...], *, adds: bool) -> Insert:
    statement = _insert(dialect, table)
    changes = {
        name: table.c[name] + statement.excluded[name] if adds else statement.excluded[name]
        for name in columns
        if not table.c[name].primary_key
    }
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes)


def encode(document: object) -> str:
    return msgspec.json.encode(document, enc_hook=float).decode()  # The hook is for a Duration.
