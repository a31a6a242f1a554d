import asyncio
import contextlib
import sqlite3
import threading

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy.exc import DBAPIError

from servedby.errors import UserError
from servedby.store import outbox, sqlite, tables, targets
from servedby.store.database import Database, StoreError


async def create(folder):
    database = Database(None, folder)
    await database.write(targets.save, "flagship", {"kept": True})
    await database.close()
    return folder / sqlite.FILE_NAME


async def test_the_migrations_build_exactly_the_tables_that_the_queries_expect(database):
    def differences(connection):
        return compare_metadata(MigrationContext.configure(connection), tables.metadata)

    assert await database.read(differences) == []


async def test_a_failed_transaction_keeps_nothing(database):
    def fail_halfway(connection):
        targets.save(connection, "flagship", {})
        raise UserError("no")

    with pytest.raises(UserError):
        await database.write(fail_halfway)

    assert await database.read(targets.read_status, "flagship") is None


async def test_a_newer_versions_database_is_refused_untouched(tmp_path):
    path = await create(tmp_path)
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    before = path.read_bytes()

    with pytest.raises(UserError, match="newer servedby"):
        sqlite.SqliteFile(tmp_path).check_version()
    database = Database(None, tmp_path)
    with pytest.raises(StoreError, match="newer servedby"):
        await database.write(targets.save, "flagship", {})
    await database.close()

    assert path.read_bytes() == before


@pytest.mark.parametrize("intact_bytes", [0, 4096], ids=["header", "pages"])
async def test_a_corrupt_file_is_kept_and_a_new_one_started(tmp_path, intact_bytes):
    path = await create(tmp_path)
    damaged = path.read_bytes()[:intact_bytes].ljust(path.stat().st_size, b"\xa5")
    path.write_bytes(damaged)

    database = Database(None, tmp_path)
    with pytest.raises(StoreError):
        await database.write(targets.save, "flagship", {})
    await database.write(targets.save, "flagship", {})
    await database.close()

    (kept,) = tmp_path.glob("*.corrupt-*[0-9]")
    assert kept.read_bytes() == damaged
    assert (database.corrupt_copies, database.error) == (1, None)


async def test_only_its_owner_can_read_the_file(tmp_path):
    assert (await create(tmp_path)).stat().st_mode & 0o077 == 0


async def test_late_news_of_a_corrupt_file_does_not_cost_the_new_one(tmp_path):
    database, started, thaw = Database(None, tmp_path), threading.Event(), threading.Event()

    def meet_corruption(_connection, *, late=False):
        if late:
            started.set()
            thaw.wait(30)
        error = sqlite3.DatabaseError("database disk image is malformed")
        error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
        raise DBAPIError(None, None, error)

    slow = asyncio.create_task(database.read(meet_corruption, late=True))
    await asyncio.to_thread(started.wait)
    with pytest.raises(StoreError):
        await database.read(meet_corruption)
    await database.write(targets.save, "flagship", {})
    thaw.set()
    with pytest.raises(StoreError):
        await slow

    assert await database.read(targets.read_status, "flagship") == "{}"
    await database.close()


async def test_marking_a_notice_twice_does_not_drop_the_next(database):
    await database.write(outbox.enqueue, "slack", 1, "opened")
    (first,) = await database.read(outbox.waiting)
    await database.write(outbox.mark_delivered, *first)
    await database.write(outbox.enqueue, "slack", 2, "resolved")
    await database.write(outbox.mark_delivered, *first)

    assert len(await database.read(outbox.waiting)) == 1
