from contextlib import closing

import pytest

from convtune.settings import Settings
from convtune.store import DatabaseDown, Store
from convtune.store.database import next_revision
from tests.store.samples import target


def test_a_process_that_freezes_in_a_write_loses_the_lock_and_the_write(postgres):
    settings = Settings(database=postgres.create())
    with closing(Store(settings)) as frozen, closing(Store(settings)) as other:
        with pytest.raises(DatabaseDown), frozen.database.write() as connection:
            next_revision(connection)
            other.fleet.add_platform(target())
        assert frozen.changes(None).revision == 1
        assert len(frozen.fleet.platforms()) == 1
