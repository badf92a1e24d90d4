"""Alembic's entry point. `schema.migrate` passes in a connection that holds the write lock."""

from alembic import context

from convtune.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
