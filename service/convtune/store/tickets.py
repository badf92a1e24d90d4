"""Hands tasks to DBOS, which delivers each to one worker of its platform.

A ticket is the id of a DBOS workflow. Only the head of each queue holds tickets: an enqueue costs
about a millisecond under the write lock, and DBOS cannot change a priority. So a large job is a
bulk insert, and a task that is cancelled or changes its rank only loses its ticket, whose workflow
then finds nothing to do.
"""

from uuid import uuid4

import sqlalchemy as sa
from dbos import DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

from convtune.store.database import Database
from convtune.store.tables import tasks

APPLICATION = "convtune"
# Fixed: DBOS's default is a hash of the code, which would strand queued work across an upgrade.
APPLICATION_VERSION = "1"
WORKFLOW = "tune"
WINDOW = 32

HEAD = (
    sa.select(tasks.c.id, tasks.c.ticket, tasks.c.rank, tasks.c.problem, tasks.c.full)
    .where(tasks.c.platform == sa.bindparam("platform"), tasks.c.worker.is_(None))
    .order_by(tasks.c.rank, tasks.c.id)
    .limit(WINDOW)
)
_SET_TICKET = tasks.update().where(tasks.c.id == sa.bindparam("task"))


class Tickets:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._client = DBOSClient(
            system_database_engine=database.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
            lazy=True,
        )

    def register(self, platform: str, poll_s: float) -> None:
        """A worker takes one task at a time."""
        with self._database.reachable():
            self._client.register_queue(
                platform,
                worker_concurrency=1,
                polling_interval_sec=poll_s,
                on_conflict="always_update",
            )

    def issue(self, connection: sa.Connection, platform: str) -> None:
        """Give a ticket to each task at the head of the queue that lacks one."""
        for task in connection.execute(HEAD, {"platform": platform}).all():
            if task.ticket is None:
                ticket = uuid4().hex
                connection.execute(_SET_TICKET, {"task": task.id, "ticket": ticket})
                options = EnqueueOptions(
                    workflow_name=WORKFLOW,
                    queue_name=platform,
                    workflow_id=ticket,
                    app_version=APPLICATION_VERSION,
                    priority=task.rank,
                )
                self._client.enqueue_in_transaction(connection, options, ticket)
