"""The few statements that SQLite and PostgreSQL spell differently, and the encoding of documents."""

import functools
import zlib

import msgspec
from sqlalchemy import Connection, Table, func, select
from sqlalchemy.dialects import postgresql, sqlite


def serialise(connection: Connection, name: str) -> None:
    """Wait for other transactions that gave the same name. SQLite's writers are serial already."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(f"servedby:{name}".encode()))))


def insert_into(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that can take an ON CONFLICT clause."""
    return _insert(connection.dialect.name, table)


def accumulate(connection: Connection, table: Table, **row: object) -> None:
    """Insert a row, or add its amounts to the row that has the same primary key."""
    connection.execute(_accumulation(connection.dialect.name, table), row)


def _insert(dialect: str, table: Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)


@functools.cache  # Building this statement takes longer than running it.
def _accumulation(dialect: str, table: Table) -> postgresql.Insert | sqlite.Insert:
    statement = _insert(dialect, table)
    sums = {each.name: each + statement.excluded[each.name] for each in table.c if not each.primary_key}
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=sums)


def encode(document: object) -> str:
    return msgspec.json.encode(document, enc_hook=float).decode()  # The hook is for a Duration.
