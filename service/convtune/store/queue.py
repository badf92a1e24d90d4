"""Tasks, as workers take them, finish them and lose them."""

import json
from collections import Counter
from collections.abc import Sequence

import sqlalchemy as sa

from convkernels.algorithms.contract import Effort
from convkernels.problem import Problem
from convkernels.result import Result
from convtune.store.database import Database, Row, now
from convtune.store.fleet import read_platforms
from convtune.store.records import Task, Worker
from convtune.store.results import Results, record
from convtune.store.tables import entries, jobs, tasks, workers
from convtune.store.tickets import HEAD, Tickets

_QUEUED_AGAIN = {"worker": None, "ticket": None}
_CLAIM = tasks.update().where(tasks.c.ticket == sa.bindparam("held")).returning(tasks)
_RANK = sa.select(tasks.c.rank).filter_by(id=sa.bindparam("task"), worker=sa.bindparam("worker"))
_START_JOBS = (
    jobs.update()
    .where(jobs.c.id.in_(sa.select(entries.c.job_id).filter_by(task_id=sa.bindparam("task"))))
    .where(jobs.c.status == "queued")
    .values(status="running")
)


class Queue:
    def __init__(self, database: Database, tickets: Tickets) -> None:
        self._database = database
        self._tickets = tickets

    def claim(self, ticket: str, worker: Worker) -> Task | None:
        """The task of a ticket, now this worker's, or None if the ticket is void."""
        with self._database.write() as connection:
            row = connection.execute(_CLAIM, {"held": ticket, "worker": worker.id}).first()
            if row is None:
                return None
            connection.execute(_START_JOBS, {"task": row.id})
            self._tickets.issue(connection, row.platform)
            head = connection.execute(HEAD, {"platform": row.platform})
            upcoming = [(task.problem, _effort(task)) for task in head]
        known = Results(self._database).of(worker.device, row.form)
        problem = Problem.from_key(row.problem)
        return Task(row.id, problem, _effort(row), row.force, row.losses, known, upcoming)

    def holds(self, task: Task, worker: Worker) -> bool:
        """False once the task is cancelled or has gone to another worker."""
        with self._database.read() as connection:
            return connection.scalar(_RANK, {"task": task.id, "worker": worker.id}) is not None

    def is_next(self, task: Task, worker: Worker) -> bool:
        """Whether the worker still holds the task, and nothing more urgent is queued."""
        with self._database.read() as connection:
            rank = connection.scalar(_RANK, {"task": task.id, "worker": worker.id})
            first = connection.execute(HEAD, {"platform": worker.platform}).first()
            return rank is not None and (first is None or rank <= first.rank)

    def finish(
        self, task: Task, worker: Worker, found: Sequence[Result], failure: str | None = None
    ) -> None:
        """Store the results and settle the task's jobs, all or nothing. It may be repeated."""
        with self._database.write() as connection:
            held = connection.execute(tasks.delete().filter_by(id=task.id, worker=worker.id))
            keys = _settle(connection, task.id, failure) if held.rowcount else set()
            if found or not failure:
                aliases = [task.problem, *map(Problem.from_key, keys - {task.problem.key})]
                record(
                    connection, worker.platform, aliases, found, None if failure else task.effort
                )

    def hand_back(self, worker: Worker, task: Task | None = None) -> None:
        """Queue one of a worker's tasks again, or all of them."""
        update = tasks.update().filter_by(worker=worker.id).values(_QUEUED_AGAIN)
        with self._database.write() as connection:
            connection.execute(update.filter_by(id=task.id) if task else update)
            self._tickets.issue(connection, worker.platform)

    def recover(self, max_losses: int) -> list[str]:
        """Queue the tasks of dead workers again, or fail them. Returns their problems' keys."""
        with self._database.write() as connection:
            live = sa.select(workers.c.id).where(workers.c.expires_at > now(connection))
            query = tasks.select().where(tasks.c.worker.is_not(None), tasks.c.worker.not_in(live))
            lost = connection.execute(query).all()
            for task in lost:
                if task.losses + 1 < max_losses:
                    update = tasks.update().filter_by(id=task.id)
                    connection.execute(update.values(losses=task.losses + 1, **_QUEUED_AGAIN))
                else:
                    connection.execute(tasks.delete().filter_by(id=task.id))
                    reason = f"{max_losses} workers died while tuning it, the last {task.worker}"
                    _settle(connection, task.id, reason)
                self._tickets.issue(connection, task.platform)
            return [task.problem for task in lost]

    def reroute(self) -> int:
        """Move tasks whose platform has no live worker, as after an upgrade, to one that has.

        Tasks whose jobs named versions move only to a platform that has those. Returns how many.
        """
        moved = 0
        with self._database.write() as connection:
            known = read_platforms(connection)
            live = [platform for platform in known if platform.live_workers]
            for old in known[len(live) :]:
                heirs = [platform for platform in live if platform.device == old.device]
                stranded = {"platform": old.id, "worker": None}
                query = sa.select(tasks.c.versions).filter_by(**stranded).distinct()
                for versions in connection.scalars(query).all() if heirs else ():
                    wanted = json.loads(versions).items()
                    if heir := next(
                        (p for p in heirs if wanted <= p.target.versions.items()), None
                    ):
                        move = tasks.update().filter_by(versions=versions, **stranded)
                        moved += connection.execute(
                            move.values(platform=heir.id, ticket=None)
                        ).rowcount
                        self._tickets.issue(connection, heir.id)
                        self._tickets.issue(connection, old.id)
        return moved


def _effort(task: Row) -> Effort:
    return "full" if task.full else "fast"


def _settle(connection: sa.Connection, task_id: int, failure: str | None) -> set[str]:
    """Tell its jobs how a task ended. Returns the keys under which they submitted it."""
    outcome = "failed" if failure else "done"
    settled = connection.execute(
        entries.update()
        .filter_by(task_id=task_id)
        .values(task_id=None, status=outcome, reason=failure)
        .returning(entries.c.job_id, entries.c.problem)
    ).all()
    for job_id, count in Counter(row.job_id for row in settled).items():
        update = jobs.update().filter_by(id=job_id)
        counted = update.values({outcome: jobs.c[outcome] + count, "status": "running"})
        job = connection.execute(counted.returning(jobs.c.total, jobs.c.done, jobs.c.failed)).one()
        if job.done + job.failed == job.total:
            status = "failed" if job.failed else "done"
            connection.execute(update.values(status=status, finished_at=now(connection)))
    return {row.problem for row in settled}
