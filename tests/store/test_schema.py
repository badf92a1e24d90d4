import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from convtune.settings import Settings
from convtune.store import DatabaseDown, Store, UnusableDatabase, inspect_database, schema
from convtune.store.database import Database, database_url
from convtune.store.tables import metadata
from tests.databases import PASSWORD
from tests.store.samples import DEVICE, Hand, entries, form_key, ok
from tests.store.test_transfer import VERSION_1, export, merge

OPEN_ON_CUE = """
import sys
from convtune.settings import Settings
from convtune.store import Store
print(flush=True)
input()
Store(Settings(database=sys.argv[1]))
"""


def ours(name, kind, _):
    """On SQLite, DBOS's tables lie beside ours."""
    return kind != "table" or name in metadata.tables


def contents(url):
    engine = sa.create_engine(database_url(url))
    found = sa.MetaData()
    found.reflect(engine)
    with engine.connect() as connection:
        rows = {name: connection.execute(t.select()).all() for name, t in found.tables.items()}
    engine.dispose()
    return rows


def test_the_migrations_build_the_models(store):
    with store.database.read() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": ours})
        assert compare_metadata(context, metadata) == []


def test_data_stored_under_the_first_schema_is_still_read(database):
    first = Database(database_url(database))
    schema.upgrade(first, "0001")
    with first.write() as connection:
        for statement in Path(__file__).with_name("schema_0001.sql").read_text().splitlines():
            connection.exec_driver_sql(statement)
    first.engine.dispose()
    with closing(Store(Settings(database=database))) as store:
        [platform] = store.fleet.platforms()
        assert store.results.winners(platform, [form_key(1)]) == {form_key(1): ok("ours", 10)}
        assert store.rules.pinned(DEVICE, [form_key(2)])
        assert export(store) == VERSION_1


def test_a_later_migration_keeps_results_and_queued_jobs(
    store, platform, database, tmp_path, monkeypatch
):
    merge(store, VERSION_1)
    job = store.jobs.submit(platform, entries(5))
    monkeypatch.setattr(schema, "MIGRATIONS", shutil.copytree(schema.MIGRATIONS, tmp_path / "next"))
    head = schema.ScriptDirectory(str(schema.MIGRATIONS)).get_current_head()
    script = schema.MIGRATIONS / "versions" / "next.py"
    source = (
        f"from alembic import op\nrevision, down_revision = 'next', {head!r}\n"
        "def upgrade():\n    op.execute('ALTER TABLE results ADD COLUMN watts REAL')\n"
    )
    before = contents(database)
    script.write_text(source + "    raise KeyboardInterrupt\n")
    with pytest.raises(KeyboardInterrupt):
        Store(Settings(database=database))
    assert contents(database) == before
    script.write_text(source)
    assert "will be migrated" in inspect_database(Settings(database=database))
    with closing(Store(Settings(database=database))) as upgraded:
        assert Hand(upgraded, platform).drain() == [5]
        assert upgraded.jobs.get(job.id).status == "done"
    assert [row.watts for row in contents(database)["results"]] == [None] * 3


def test_processes_migrate_at_once(database):
    command = [sys.executable, "-c", OPEN_ON_CUE, database]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [subprocess.Popen(command, bufsize=0, **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    assert [(p.communicate()[1], p.returncode) for p in processes] == [(b"", 0)] * 3
    assert contents(database)["state"] == [(0, 0)]


def test_a_newer_database_is_refused_untouched(store, database):
    merge(store, VERSION_1)
    with store.database.write() as connection:
        connection.exec_driver_sql("UPDATE convtune_version SET version_num = '9999'")
    store.close()
    before = contents(database)
    for attempt in (Store, inspect_database):
        with pytest.raises(UnusableDatabase, match="newer release") as refusal:
            attempt(Settings(database=database))
        assert PASSWORD not in str(refusal.value)
    assert contents(database) == before


def test_files_that_are_not_ours_are_refused_untouched(tmp_path):
    text, foreign = tmp_path / "notes.txt", tmp_path / "foreign.db"
    text.write_text("not a database\n" * 100)
    with closing(sqlite3.connect(foreign)) as connection:
        connection.execute("CREATE TABLE jobs (title TEXT)")
    for file, message in [(text, "not a database"), (foreign, "another program's tables")]:
        before = file.read_bytes()
        with pytest.raises(UnusableDatabase, match=message):
            Store(Settings(database=str(file)))
        assert file.read_bytes() == before


@pytest.mark.parametrize("url", ["mysql://u:hush@host/db", "sqlite://", "postgresql://u:hush@h:x/"])
def test_a_bad_url_is_refused_without_showing_it(url):
    with pytest.raises(UnusableDatabase) as refusal:
        Store(Settings(database=url))
    assert "hush" not in str(refusal.value)


def test_a_wrong_password_is_named_and_not_shown(postgres):
    with pytest.raises(DatabaseDown, match="password authentication failed") as refusal:
        Store(Settings(database=postgres.url("postgres").replace(PASSWORD, "hush")))
    assert "hush" not in str(refusal.value)


def test_a_new_file_is_private_and_may_have_any_name(tmp_path):
    file = tmp_path / "new folder" / "50% of?#all.db"
    assert "will be created" in inspect_database(Settings(database=str(file)))
    with closing(Store(Settings(database=str(file)))) as store:
        assert merge(store, VERSION_1) == (2, 1, 1)
        store.jobs.submit(store.fleet.platforms()[0], entries(5))
    assert list(file.parent.iterdir()) == [file]
    assert file.stat().st_mode & 0o077 == 0
