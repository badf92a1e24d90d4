"""All that the service remembers, and the only place with SQL.

Every method is synchronous and thread-safe, and raises DatabaseDown during an outage.
"""

import sqlalchemy as sa

from convtune.settings import Settings
from convtune.store.database import Database, database_url
from convtune.store.errors import (
    DatabaseDown,
    InvalidImport,
    QueueFull,
    UnknownDevice,
    UnknownVersions,
    UnusableDatabase,
)
from convtune.store.fleet import Fleet, devices_of, pick_platform
from convtune.store.jobs import Jobs
from convtune.store.listing import Listing
from convtune.store.queue import Queue
from convtune.store.records import (
    Changes,
    Entry,
    Failure,
    Job,
    Pin,
    Platform,
    Sort,
    StoredBan,
    Task,
    Worker,
)
from convtune.store.reports import Reports
from convtune.store.results import Results
from convtune.store.rules import Rules
from convtune.store.schema import inspect_database, migrate
from convtune.store.tables import forms, state
from convtune.store.tickets import Tickets
from convtune.store.transfer import Transfer

__all__ = [
    "DatabaseDown",
    "Entry",
    "Failure",
    "InvalidImport",
    "Job",
    "Pin",
    "Platform",
    "QueueFull",
    "Sort",
    "Store",
    "StoredBan",
    "Task",
    "UnknownDevice",
    "UnknownVersions",
    "UnusableDatabase",
    "Worker",
    "devices_of",
    "inspect_database",
    "pick_platform",
]

_MAX_CHANGED_FORMS = 1000


class Store:
    def __init__(self, settings: Settings, *, durable: bool = True) -> None:
        """Connects and migrates. See Database for `durable`."""
        self.database = Database(database_url(settings.database), durable=durable)
        try:
            migrate(self.database)
        except BaseException:
            self.close()
            raise
        self.tickets = Tickets(self.database)
        self.fleet = Fleet(self.database)
        self.jobs = Jobs(self.database, self.tickets, settings.max_queued_tasks)
        self.queue = Queue(self.database, self.tickets)
        self.results = Results(self.database)
        self.rules = Rules(self.database)
        self.listing = Listing(self.database)
        self.reports = Reports(self.database)
        self.transfer = Transfer(self.database)

    def changes(self, since: int | None) -> Changes:
        """What a cache filled at the revision `since` has to drop."""
        with self.database.read() as connection:
            revision, reset = connection.execute(state.select()).one()
            if since is None or not reset <= since <= revision:
                return Changes(revision, None)
            if since == revision:
                return Changes(revision, frozenset())
            changed = sa.select(forms.c.key).where(forms.c.revision > since)
            keys = connection.scalars(changed.limit(_MAX_CHANGED_FORMS)).all()
            return Changes(revision, frozenset(keys) if len(keys) < _MAX_CHANGED_FORMS else None)

    def close(self) -> None:
        self.database.engine.dispose()
