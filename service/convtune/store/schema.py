"""Brings a database up to this release's schema."""

import time
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from dbos import DBOS

from convtune.settings import Settings
from convtune.store.database import Database, database_url
from convtune.store.errors import DatabaseDown, UnusableDatabase
from convtune.store.tables import metadata

MIGRATIONS = Path(__file__).with_name("migrations")
VERSION_TABLE = "convtune_version"


def migrate(database: Database) -> None:
    """Safe beside other processes that do the same. A newer database is left untouched."""
    if database.file:
        _create_privately(database.file)
    behind = _is_behind(database)
    if database.file:
        _turn_on_wal(database)
    if behind:
        upgrade(database, "head")
    with database.reachable():
        DBOS.migrate(database.url.render_as_string(hide_password=False))


def upgrade(database: Database, revision: str) -> None:
    """In one transaction."""
    with database.write() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, revision)


def inspect_database(settings: Settings) -> str:
    """One line about the configured database, which is not changed."""
    database = Database(database_url(settings.database))
    if database.file and not database.file.exists():
        return f"{database} will be created at the first start"
    try:
        condition = (
            "will be migrated at the next start" if _is_behind(database) else "is up to date"
        )
    finally:
        database.engine.dispose()
    return f"{database} {condition}"


def _is_behind(database: Database) -> bool:
    try:
        with database.read() as connection:
            context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
            current = context.get_current_revision()
            foreign = current is None and _holds_foreign_tables(connection)
    except sa.exc.DBAPIError as error:
        raise UnusableDatabase(f"{database} cannot be opened: {error.orig}") from None
    if foreign:
        raise UnusableDatabase(f"{database} holds another program's tables: name an empty one")
    scripts = ScriptDirectory(str(MIGRATIONS))
    if current not in (None, *(script.revision for script in scripts.walk_revisions())):
        raise UnusableDatabase(
            f"{database} was written by a newer release (schema {current}): upgrade convtune"
        )
    return current != scripts.get_current_head()


def _holds_foreign_tables(connection: sa.Connection) -> bool:
    names = sa.inspect(connection).get_table_names()
    return VERSION_TABLE not in names and not metadata.tables.keys().isdisjoint(names)


def _create_privately(file: Path) -> None:
    """The file holds the workers' secrets."""
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch(mode=0o600)
    except OSError as error:
        raise UnusableDatabase(f"{file} cannot be created: {error.strerror}") from None


def _turn_on_wal(database: Database, tries: int = 100) -> None:
    """The switch does not wait for other connections, as other statements do."""
    for left in reversed(range(tries)):
        try:
            with database.read() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            return
        except DatabaseDown:
            if not left:
                raise
            time.sleep(0.05)
