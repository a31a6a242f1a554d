"""Runs transactions off the event loop, and reconnects by itself after an outage."""

import asyncio
import secrets
import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import structlog
from sqlalchemy import Connection, Engine, delete, insert
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from servedby.errors import UserError
from servedby.secret import Secret
from servedby.store import schema, tables
from servedby.store.postgres import PostgresServer
from servedby.store.sqlite import CorruptFile, SqliteFile, is_corruption

log = structlog.get_logger()

# Longer than any wait for a lock. A frozen server or disk raises no error of its own.
STALL_SECONDS = 45.0
LONG_READ_SECONDS = 600.0
CLOSE_SECONDS = 3.0

P = ParamSpec("P")
T = TypeVar("T")


class StoreError(UserError):
    """The database can't be used just now. The transaction was kept whole or not at all."""


class Database:
    """Connects and migrates on first use, so that the proxy can start without it."""

    def __init__(self, url: Secret | None, data_dir: Path) -> None:
        self._backend = PostgresServer(url) if url else SqliteFile(data_dir)
        self._engine: Engine | None = None
        self._opening = threading.Lock()

        # Separate threads, so that pages still load while writers wait for a lock.
        self._readers = ThreadPoolExecutor(2, "database-reader")
        self._writers = ThreadPoolExecutor(3, "database-writer")

        self.error: str | None = None  # Why it last failed, until a write succeeds again.
        self.is_corrupt = False  # The error will not pass by itself, and its text says what to do.
        self.is_busy = False  # After `close`: a frozen transaction would keep the interpreter from exiting.

    async def read(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kw: P.kwargs) -> T:
        return await self._submit(lambda connection: work(connection, *args, **kw), writes=False)

    async def read_at_length(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """For an export, which can take minutes without the database being at fault."""
        return await self._submit(lambda each: work(each, *args, **kw), writes=False, limit=LONG_READ_SECONDS)

    async def write(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kw: P.kwargs) -> T:
        return await self._submit(lambda connection: work(connection, *args, **kw), writes=True)

    def may_be_shared(self) -> bool:
        """False if it is certain that no other process has it open. Ask inside a write."""
        return not isinstance(self._backend, SqliteFile) or self._backend.has_other_users()

    async def close(self) -> None:
        """Wait a little for running transactions. One that is cut off is lost whole, as in a crash."""
        closing = threading.Thread(target=self._shut_down, daemon=True)
        closing.start()
        await asyncio.to_thread(closing.join, CLOSE_SECONDS)
        self.is_busy = closing.is_alive()

    def _shut_down(self) -> None:
        self._writers.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
        self._disconnect()
        if isinstance(self._backend, SqliteFile):
            self._backend.close()

    async def _submit(self, work: Callable[[Connection], T], *, writes: bool, limit: float = 0) -> T:
        threads, limit = self._writers if writes else self._readers, limit or STALL_SECONDS
        try:
            async with asyncio.timeout(limit):
                result = await asyncio.wrap_future(threads.submit(self._transact, work, writes))
        except (StoreError, TimeoutError) as error:
            cause = str(error) or f"the database has not answered for {limit:.0f} s"
            is_corrupt = isinstance(error.__cause__, CorruptFile)
            if self.error is None or is_corrupt != self.is_corrupt:
                log.error("database unavailable; traffic flows, auditing waits", cause=cause)
            self.error, self.is_corrupt = cause, is_corrupt
            raise StoreError(cause) from error

        if writes and self.error is not None:
            log.info("database is back")
            self.error, self.is_corrupt = None, False
        return result

    def _transact(self, work: Callable[[Connection], T], writes: bool) -> T:
        try:
            with self._open().connect().execution_options(writes=writes) as connection, connection.begin():
                if writes and self.error is not None:
                    _prove_writable(connection)
                return work(connection)
        except (SQLAlchemyError, sqlite3.Error, OSError) as error:
            self._disconnect()  # A connection remembers a file as read-only, or holds one that was replaced.
            cause = error.orig if isinstance(error, DBAPIError) else error
            first_line = str(cause).partition("\n")[0]
            if is_corruption(cause) and isinstance(self._backend, SqliteFile):
                corrupt = self._backend.note_corruption(first_line)
                raise StoreError(str(corrupt)) from corrupt
            raise StoreError(f"the database failed: {first_line}") from error

    def _open(self) -> Engine:
        with self._opening:
            try:
                if isinstance(self._backend, SqliteFile):
                    self._backend.check()
                engine = self._engine = self._engine or _migrated(self._backend.connect())
            except UserError as error:
                self._disconnect()
                raise StoreError(str(error)) from error
            return engine

    def _disconnect(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.dispose()


def _migrated(engine: Engine) -> Engine:
    try:
        with engine.begin() as connection:
            is_current = schema.is_current(connection)
        if not is_current:
            with engine.execution_options(writes=True).begin() as connection:
                schema.upgrade(connection)
    finally:
        engine.dispose()
    return engine


def _prove_writable(connection: Connection) -> None:
    """A transaction that happens to change nothing succeeds on a full disk too, and would end the outage."""
    name = secrets.token_hex(8)
    connection.execute(insert(tables.leases).values(name=name, holder=name, until=0))
    connection.execute(delete(tables.leases).filter_by(name=name))
