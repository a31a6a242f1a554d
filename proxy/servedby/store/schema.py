"""Brings a database up to this version's schema, and refuses one that a newer version wrote."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from servedby.errors import UserError
from servedby.store.statements import serialise

MIGRATIONS = Path(__file__).parent / "migrations"


def refuse_newer(revision: str | None, name: str) -> None:
    if revision is not None and revision not in _revisions():
        raise UserError(
            f"{name} was written by a newer servedby (schema {revision}) and was left untouched; "
            "upgrade servedby, or restore a backup from before the upgrade"
        )


def is_current(connection: Connection) -> bool:
    if not inspect(connection).has_table("alembic_version"):
        return False

    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    refuse_newer(revision, "the database")
    return revision == _revisions()[-1]


def upgrade(connection: Connection) -> None:
    """Migrate inside the caller's transaction, so that a crash leaves the old schema or the new."""
    serialise(connection, "schema")

    # Alembic takes time and memory to import, and most starts have nothing to migrate.
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")


def _revisions() -> list[str]:
    """Each migration's file name starts with its revision."""
    return sorted(path.name.partition("_")[0] for path in MIGRATIONS.glob("versions/[0-9]*.py"))
