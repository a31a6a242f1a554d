import asyncio
import contextlib
import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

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


DAMAGE = {
    "header": lambda data: b"\xa5" * len(data),
    "pages": lambda data: data[:4096].ljust(len(data), b"\xa5"),
    "emptied": lambda data: b"",
    "one byte left": lambda data: data[:1],
    "one page left": lambda data: data[:4096],
    "last page cut": lambda data: data[:-100],
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_corrupt_file_stays_in_place_and_nothing_is_written_until_a_backup_is(tmp_path, damage):
    path = await create(tmp_path)
    backup = path.read_bytes()
    path.write_bytes(damaged := DAMAGE[damage](backup))

    sqlite.SqliteFile(tmp_path).check_version()
    database = Database(None, tmp_path)
    for _ in range(2):
        with pytest.raises(StoreError):
            await database.write(targets.save, "flagship", {})
    assert database.is_corrupt and "put a backup in its place" in database.error
    assert path.read_bytes() == damaged

    path.write_bytes(backup)
    await database.write(targets.save, "other", {})
    assert await database.read(targets.read_status, "flagship") == '{"kept":true}'
    assert (database.is_corrupt, database.error) == (False, None)
    await database.close()


async def test_damage_in_one_table_stops_writes_to_the_others_too(tmp_path):
    path = await create(tmp_path)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        [(page,)] = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = 'notices'")
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xa5" * 4096)

    database = Database(None, tmp_path)
    await database.write(targets.save, "flagship", {})
    with pytest.raises(StoreError, match="is corrupt"):
        await database.read(outbox.waiting)
    path.touch()
    with pytest.raises(StoreError, match="is corrupt"):
        await database.write(targets.save, "flagship", {})

    path.rename(tmp_path / "moved away")
    await database.write(targets.save, "other", {})
    assert await database.read(targets.read_status, "flagship") is None
    await database.close()


async def test_an_outage_is_not_called_corruption(tmp_path):
    (tmp_path / "file").touch()
    database = Database(None, tmp_path / "file" / "data")
    with pytest.raises(StoreError):
        await database.write(targets.save, "flagship", {})
    await database.close()

    assert database.error and not database.is_corrupt


async def test_several_may_create_the_file_at_once(tmp_path):
    databases = [Database(None, tmp_path) for _ in range(4)]
    await asyncio.gather(*(each.write(targets.save, str(id(each)), {}) for each in databases))

    assert [await databases[0].read(targets.read_status, str(id(each))) for each in databases] == ["{}"] * 4
    await asyncio.gather(*(each.close() for each in databases))


async def test_only_its_owner_can_read_the_file(tmp_path):
    assert (await create(tmp_path)).stat().st_mode & 0o077 == 0


async def test_marking_a_notice_twice_does_not_drop_the_next(database):
    await database.write(outbox.enqueue, "slack", 1, "opened")
    (first,) = await database.read(outbox.waiting)
    await database.write(outbox.mark_delivered, *first)
    await database.write(outbox.enqueue, "slack", 2, "resolved")
    await database.write(outbox.mark_delivered, *first)

    assert len(await database.read(outbox.waiting)) == 1


async def test_many_writes_at_once_are_all_kept(database):
    """Past the count at which psycopg would prepare a statement, on sessions that PgBouncer shares."""
    await asyncio.gather(*(database.write(outbox.enqueue, "slack", at, "opened") for at in range(60)))

    assert len(await database.read(outbox.waiting)) == 60


async def test_a_wait_for_a_lock_is_limited(database):
    def limit(connection):
        is_sqlite = connection.dialect.name == "sqlite"
        return connection.exec_driver_sql(
            "PRAGMA busy_timeout" if is_sqlite else "SHOW lock_timeout"
        ).scalar()

    assert await database.write(limit) in (10_000, "30s")
