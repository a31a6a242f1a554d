"""Runs transactions off the event loop, and comes back by itself from a database that was away."""

import asyncio
import contextlib
import secrets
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
from servedby.store.sqlite import SqliteFile, is_corruption

log = structlog.get_logger()

# Longer than any wait for a lock. A frozen server or disk raises no error of its own.
STALL_SECONDS = 45.0
CLOSE_SECONDS = 3.0

P = ParamSpec("P")
T = TypeVar("T")


class StoreError(UserError):
    """The database can't be used just now. The transaction was kept whole or not at all."""


class Database:
    """Connects and migrates on first use, so that nothing at start-up has to wait for it."""

    def __init__(self, url: Secret | None, data_dir: Path) -> None:
        self._backend = PostgresServer(url) if url else SqliteFile(data_dir)
        self._engine: Engine | None = None
        self._opening = threading.Lock()

        # Apart, so that pages still load while writers wait for a lock.
        self._readers = ThreadPoolExecutor(2, "database-reader")
        self._writers = ThreadPoolExecutor(3, "database-writer")

        self._generation = 0  # How many files this process has set aside.

        self.error: str | None = None  # Why it last failed, until a write succeeds again.
        self.corrupt_copies = 0
        self.is_busy = False  # After `close`: a frozen transaction would keep the interpreter from exiting.

    async def read(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kw: P.kwargs) -> T:
        return await self._submit(lambda connection: work(connection, *args, **kw), writes=False)

    async def write(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kw: P.kwargs) -> T:
        return await self._submit(lambda connection: work(connection, *args, **kw), writes=True)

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

    def count_corrupt_copies(self) -> None:
        if isinstance(self._backend, SqliteFile):
            self.corrupt_copies = self._backend.corrupt_copies()

    async def _submit(self, work: Callable[[Connection], T], *, writes: bool) -> T:
        threads = self._writers if writes else self._readers
        try:
            async with asyncio.timeout(STALL_SECONDS):
                result = await asyncio.wrap_future(threads.submit(self._transact, work, writes))
        except (StoreError, TimeoutError) as error:
            cause = str(error) or f"the database has not answered for {STALL_SECONDS:.0f} s"
            if self.error is None:
                log.error("database unavailable; traffic flows, auditing waits", cause=cause)
            self.error = cause
            raise StoreError(cause) from error

        if writes and self.error is not None:
            log.info("database is back")
            self.error = None
        return result

    def _transact(self, work: Callable[[Connection], T], writes: bool) -> T:
        generation = self._generation
        try:
            with self._open().execution_options(writes=writes).begin() as connection:
                if writes and self.error is not None:
                    _write_something(connection)
                return work(connection)
        except (SQLAlchemyError, OSError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            self._start_afresh(generation, is_corrupt=is_corruption(cause))
            first_line = str(cause).partition("\n")[0]
            raise StoreError(f"the database failed: {first_line}") from error

    def _open(self) -> Engine:
        with self._opening:
            if self._engine is None:
                engine = self._backend.connect()
                try:
                    with engine.begin() as connection:
                        is_current = schema.is_current(connection)
                    if not is_current:
                        with engine.execution_options(writes=True).begin() as connection:
                            schema.upgrade(connection)
                except UserError as error:
                    raise StoreError(str(error)) from error
                finally:
                    engine.dispose()
                self._engine = engine
                self.count_corrupt_copies()
            return self._engine

    def _start_afresh(self, generation: int, *, is_corrupt: bool) -> None:
        """A connection remembers a file as read-only, or holds one that was replaced, so keep none."""
        with self._opening:
            if generation != self._generation:
                return  # The fault was in a file that another thread has replaced since.

            self._disconnect()
            if is_corrupt and isinstance(self._backend, SqliteFile):
                with contextlib.suppress(OSError):  # It then stays in place, and goes on failing.
                    self._backend.set_aside()
                    self._generation += 1
                    log.error("the database is corrupt; kept it, starting anew", path=str(self._backend.path))

    def _disconnect(self) -> None:
        if self._engine is not None:
            self._engine.dispose()
            self._engine = None


def _write_something(connection: Connection) -> None:
    """A transaction that happens to change nothing succeeds on a full disk too, and would end the outage."""
    name = secrets.token_hex(8)
    connection.execute(insert(tables.leases).values(name=name, holder=name, until=0))
    connection.execute(delete(tables.leases).filter_by(name=name))
