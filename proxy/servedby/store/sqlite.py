"""The default database: one SQLite file in the data folder."""

import contextlib
import sqlite3
import time
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event
from sqlalchemy.exc import DBAPIError

from servedby.store.schema import is_current

FILE_NAME = "servedby.db"
LOCK_WAIT_SECONDS = 10

_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class SqliteFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._inode = 0

    def connect(self) -> Engine:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(mode=0o600)
        self._inode = self.path.stat().st_ino

        engine = create_engine(
            URL.create("sqlite", database=str(self.path)),
            connect_args={"timeout": LOCK_WAIT_SECONDS, "isolation_level": None},
            hide_parameters=True,
        )
        event.listen(engine, "connect", _use_write_ahead_log)
        event.listen(engine, "begin", _begin)
        return engine

    def check_version(self) -> None:
        """Refuse a newer version's file. Any other fault is for the audit plane to report and outlast."""
        read_only = f"{self.path.absolute().as_uri()}?mode=ro"
        engine = create_engine(
            "sqlite://", creator=lambda: sqlite3.connect(read_only, uri=True, timeout=0), poolclass=NullPool
        )
        with contextlib.suppress(DBAPIError), engine.connect() as connection:
            is_current(connection, str(self.path))

    def set_aside(self) -> None:
        """Keep a corrupt file under another name, which makes room for a new one."""
        if self.path.stat().st_ino != self._inode:
            return  # Another process on this folder was first.

        kept = f"{self.path}.corrupt-{time.time_ns()}"
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(kept + suffix)

    def corrupt_copies(self) -> int:
        return len(list(self.path.parent.glob(f"{FILE_NAME}.corrupt-*[0-9]")))


def is_corruption(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPT


def _use_write_ahead_log(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")


def _begin(connection: Connection) -> None:
    """Writers take the lock up front: one that reads first could not wait for it later."""
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
