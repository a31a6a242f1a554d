"""Brings a database up to this version's schema, and refuses one that a newer version wrote."""

from pathlib import Path

from sqlalchemy import Connection

from servedby.errors import UserError
from servedby.store.statements import serialise

MIGRATIONS = Path(__file__).parent / "migrations"


def is_current(connection: Connection, name: str = "the database") -> bool:
    # Alembic takes a tenth of a second to import, and many commands open no database.
    from alembic import script
    from alembic.migration import MigrationContext

    revision = MigrationContext.configure(connection).get_current_revision()
    newest_first = [each.revision for each in script.ScriptDirectory(MIGRATIONS).walk_revisions()]
    if revision not in (None, *newest_first):
        raise UserError(
            f"{name} was written by a newer servedby (schema {revision}) and was left untouched; "
            "upgrade servedby, or restore a backup from before the upgrade"
        )
    return revision == newest_first[0]


def upgrade(connection: Connection) -> None:
    """Migrate inside the caller's transaction, so that a crash leaves the old schema or the new."""
    from alembic import command, config

    serialise(connection, "schema")
    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")
