from tests.databases import database, postgres  # noqa: F401
