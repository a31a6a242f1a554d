"""The default database: one SQLite file in the data folder."""

import contextlib
import fcntl
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event
from sqlalchemy.exc import DBAPIError

from servedby.errors import UserError
from servedby.store.schema import is_current

T = TypeVar("T")

FILE_NAME = "servedby.db"
LOCK_WAIT_SECONDS = 10
SMALLEST_PAGE = 512  # Every SQLite file is a whole number of these.

_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class CorruptFile(UserError):
    """The file is damaged. It is never replaced: a new one could learn a substitute model as the baseline."""


class SqliteFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._corruption: tuple[str, object] | None = None  # What was wrong, and the file's signature then.
        self._users: IO[bytes] | None = None  # Every process that has the database open shares its lock.

    def check(self) -> None:
        """Raise CorruptFile for an emptied file, and from the first sign of damage until it is mended."""
        if self.path.exists() and ((size := self.path.stat().st_size) == 0 or size % SMALLEST_PAGE):
            raise self.note_corruption("it was emptied or cut short")
        if not (corruption := self._corruption):
            return

        if self.path.exists() and (self._signature() == corruption[1] or not self._is_sound()):
            raise self.note_corruption(corruption[0])
        self._corruption = None

    def note_corruption(self, cause: str) -> CorruptFile:
        self._corruption = cause, self._signature()
        return CorruptFile(
            f"the database {self.path} is corrupt ({cause}), so auditing has stopped. Stop servedby, move "
            f"{FILE_NAME} and its -wal and -shm files away, put a backup in its place if you have one, and "
            "start again. Without a backup, every baseline is learned anew from whatever model serves then"
        )

    def connect(self) -> Engine:
        if not self.path.exists():
            self._create()
        if self._users is None:
            with contextlib.suppress(OSError):  # A database that can't be written may still be read.
                self._users = self.path.with_suffix(".users").open("ab")
                fcntl.flock(self._users, fcntl.LOCK_SH)

        engine = create_engine(
            URL.create("sqlite", database=str(self.path)),
            connect_args={"timeout": LOCK_WAIT_SECONDS, "isolation_level": None},
            hide_parameters=True,
        )
        event.listen(engine, "connect", _use_write_ahead_log)
        event.listen(engine, "begin", _begin)
        return engine

    def has_other_users(self) -> bool:
        """A lock ends with its process, even a killed one. Ask inside a write, so that no two ask at once."""
        if self._users is None:
            return True
        try:
            fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        finally:
            fcntl.flock(self._users, fcntl.LOCK_SH)
        return False

    def close(self) -> None:
        users, self._users = self._users, None
        if users is not None:
            users.close()

    def check_version(self) -> None:
        """Refuse a newer version's file. Any other fault is reported later, and does not stop `serve`."""
        self.peek(lambda connection: is_current(connection, str(self.path)))

    def peek(self, read: Callable[[Connection], T]) -> T | None:
        """Read without creating or upgrading anything. None if there is no file that can be read."""
        engine = create_engine("sqlite://", creator=self._open_read_only, poolclass=NullPool)
        with contextlib.suppress(DBAPIError, OSError, CorruptFile):
            self.check()  # SQLite would delete the log of an emptied file, which may hold its data.
            with engine.connect() as connection:
                return read(connection)
        return None

    def _create(self) -> None:
        """The file appears with its header in place, so that an empty one is always a damaged one."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.with_suffix(".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.path.exists():
                return  # Another process was first.

            for log in ("-wal", "-shm"):  # Those of a file that was moved away.
                Path(f"{self.path}{log}").unlink(missing_ok=True)
            new = self.path.with_suffix(".new")
            new.touch(mode=0o600)
            with contextlib.closing(sqlite3.connect(new)) as connection:
                _use_write_ahead_log(connection, None)
            new.replace(self.path)

    def _open_read_only(self) -> sqlite3.Connection:
        return sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=ro", uri=True, timeout=0)

    def _is_sound(self) -> bool:
        with contextlib.suppress(sqlite3.Error), contextlib.closing(self._open_read_only()) as connection:
            return bool(connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",))
        return False

    def _signature(self) -> object:
        return self.path.exists() and ((stat := self.path.stat()).st_ino, stat.st_size, stat.st_mtime_ns)


def is_corruption(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPT


def _use_write_ahead_log(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")


def _begin(connection: Connection) -> None:
    """Writers take the lock up front: one that reads first could not wait for it later."""
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
