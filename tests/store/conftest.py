import psycopg
import pytest

from servedby.secret import Secret
from servedby.store.database import Database
from tests.support.postgres import PgBouncer, Postgres


@pytest.fixture(scope="package")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="package")
def pgbouncer(postgres):
    with PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture(params=["sqlite", "postgresql", "pgbouncer"])
async def database(request, tmp_path):
    url = None
    if request.param != "sqlite":
        url = Secret(request.getfixturevalue("pgbouncer" if request.param == "pgbouncer" else "postgres").url)
        with psycopg.connect(url.reveal()) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")

    database = Database(url, tmp_path)
    yield database
    await database.close()
