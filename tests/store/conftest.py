import pytest

from convtune.settings import Settings
from convtune.store import Store
from tests.databases import database, postgres  # noqa: F401
from tests.store.samples import target


@pytest.fixture
def store(database):  # noqa: F811
    opened = Store(Settings(database=database, max_queued_tasks=20_000))
    yield opened
    opened.close()


@pytest.fixture
def other_store(tmp_path):
    opened = Store(Settings(database=str(tmp_path / "other.db")))
    yield opened
    opened.close()


@pytest.fixture
def platform(store):
    return store.fleet.add_platform(target())
