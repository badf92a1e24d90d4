"""Jobs: one for each request, sharing the tasks that do the work."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

import sqlalchemy as sa

from convkernels.algorithms.contract import Effort
from convkernels.form import Form
from convtune.schemas.requests import DEFAULT_PRIORITY
from convtune.store.database import Database, Row, chunks, now
from convtune.store.errors import QueueFull
from convtune.store.fleet import read_platforms
from convtune.store.records import Entry, Failure, Job, Platform, Versions
from convtune.store.results import TUNED, list_problems
from convtune.store.tables import entries, jobs, platforms, tasks
from convtune.store.tickets import Tickets

# A rank is the priority and then the position in the job, so that jobs of equal priority take
# turns and a short one never waits for the end of a long one. DBOS takes 1 to 2^31 - 1.
_POSITIONS = 2**17
_MAX_FAILURES = 1000
_ENTRIES_A_PRUNING = 20_000
_UPDATE_TASK = tasks.update().where(tasks.c.id == sa.bindparam("task"))


class _Demand(NamedTuple):
    """What a job asks of its tasks."""

    full: bool
    force: bool
    versions: dict[str, str]


class Jobs:
    def __init__(self, database: Database, tickets: Tickets, max_queued_tasks: int) -> None:
        self._database = database
        self._tickets = tickets
        self._max_queued_tasks = max_queued_tasks

    def submit(
        self,
        platform: Platform,
        submitted: Sequence[Entry],
        *,
        name: str | None = None,
        versions: Versions | None = None,
        effort: Effort = "full",
        force: bool = False,
        priority: int = DEFAULT_PRIORITY,
    ) -> Job:
        """Queue what is neither tuned nor queued. `versions` are those that the caller named."""
        job_id, demand = uuid4().hex, _Demand(effort == "full", force, dict(versions or {}))
        form_keys = [Form.of(entry.problem).key for entry in submitted]
        rows: list[dict[str, Any]] = [
            {"job_id": job_id, "position": position, "problem": problem.key, "layer": layer}
            | {
                "repeats": repeats,
                "rank": priority * _POSITIONS + min(position + 1, _POSITIONS - 1),
            }
            for position, (problem, layer, repeats) in enumerate(submitted)
        ]
        first = dict(zip(reversed(form_keys), reversed(rows), strict=True))
        with self._database.write() as connection:
            tuned = {} if force else _tuned(connection, platform, list(first), demand.full)
            missing = {key: row for key, row in first.items() if key not in tuned}
            task_ids = self._find_tasks(connection, platform.id, missing, demand)
            for key, row in zip(form_keys, rows, strict=True):
                row |= {
                    "task_id": task_ids.get(key),
                    "status": "done" if key in tuned else "pending",
                }
            moment = now(connection)
            connection.execute(
                jobs.insert(),
                {"id": job_id, "name": name, "device": platform.device, "priority": priority}
                | {"total": len(rows), "done": sum(key in tuned for key in form_keys), "failed": 0}
                | {"status": "queued" if missing else "done", "created_at": moment}
                | {"finished_at": None if missing else moment, **demand._asdict()},
            )
            for part in chunks(rows):
                connection.execute(entries.insert(), part)
            pairs = zip(submitted, form_keys, strict=True)
            aliases = {entry.problem: tuned[key] for entry, key in pairs if key in tuned}
            list_problems(connection, platform.device, aliases)
            self._tickets.issue(connection, platform.id)
            return _read(connection, jobs.select().filter_by(id=job_id))[0]

    def get(self, job_id: str) -> Job | None:
        with self._database.read() as connection:
            found = _read(connection, jobs.select().filter_by(id=job_id), with_failures=True)
        return found[0] if found else None

    def recent(self, limit: int = 50, before: str | None = None) -> list[Job]:
        """Newest first and without their failures, from just after the job `before`."""
        order = (jobs.c.created_at, jobs.c.id)
        query = jobs.select().order_by(*(column.desc() for column in order)).limit(limit)
        with self._database.read() as connection:
            if before:
                last = connection.execute(sa.select(*order).filter_by(id=before)).first()
                query = query.where(sa.tuple_(*order) < tuple(last) if last else sa.false())
            return _read(connection, query)

    def cancel(self, job_id: str) -> Job | None:
        """A task goes on while other jobs need it. A finished job stays as it is."""
        with self._database.write() as connection:
            unfinished = jobs.update().filter_by(id=job_id, finished_at=None)
            connection.execute(unfinished.values(status="cancelled", finished_at=now(connection)))
            pending = {"job_id": job_id, "status": "pending"}
            task_ids = set(connection.scalars(sa.select(entries.c.task_id).filter_by(**pending)))
            connection.execute(
                entries.update().filter_by(**pending).values(status="cancelled", task_id=None)
            )
            queues = {queue for ids in chunks(task_ids) for queue in _withdraw(connection, ids)}
            for queue in queues:
                self._tickets.issue(connection, queue)
        return self.get(job_id)

    def queue_lengths(self) -> dict[str, int]:
        """The tasks of each device, running ones included."""
        count = sa.select(sa.func.count()).where(tasks.c.platform == platforms.c.id)
        lengths = Counter[str]()
        with self._database.read() as connection:
            for device, length in connection.execute(
                sa.select(platforms.c.device, count.scalar_subquery())
            ):
                lengths[device] += length
        return dict(lengths)

    def prune(self, older_than_s: float) -> int:
        """Delete some of the jobs that finished long ago, and say how many."""
        with self._database.write() as connection:
            old = jobs.select().where(jobs.c.finished_at < now(connection) - older_than_s)
            ids, size = [], 0
            for job in connection.execute(old.limit(1000)).all():
                if size < _ENTRIES_A_PRUNING:
                    ids.append(job.id)
                    size += job.total
            return connection.execute(jobs.delete().where(jobs.c.id.in_(ids))).rowcount

    def _find_tasks(
        self,
        connection: sa.Connection,
        platform: str,
        wanted: Mapping[str, Mapping[str, Any]],
        demand: _Demand,
    ) -> dict[str, int]:
        """A task's id for each wanted form, which maps to its first entry."""
        joined = {}
        for keys in chunks(wanted):
            for task in connection.execute(tasks.select().where(tasks.c.form.in_(keys))):
                enough = task.full >= demand.full and task.force >= demand.force
                if task.platform == platform and (enough or task.worker is None):
                    joined[task.form] = task
        changes = [
            _demanding(
                task,
                min(task.rank, wanted[form]["rank"]),
                _Demand(
                    task.full or demand.full,
                    task.force or demand.force,
                    json.loads(task.versions) | demand.versions,
                ),
            )
            for form, task in joined.items()
        ]
        if changes:
            connection.execute(_UPDATE_TASK, changes)
        shared = demand._asdict() | {"versions": json.dumps(demand.versions, sort_keys=True)}
        new = [
            {"platform": platform, "form": form, "problem": row["problem"], "rank": row["rank"]}
            | {"losses": 0, **shared}
            for form, row in wanted.items()
            if form not in joined
        ]
        ids = {form: task.id for form, task in joined.items()}
        if new:
            queued = connection.scalar(sa.select(sa.func.count()).select_from(tasks)) or 0
            if queued + len(new) > self._max_queued_tasks:
                raise QueueFull(
                    f"{len(new):,} new tasks beside the {queued:,} that are queued would pass "
                    f"the limit of {self._max_queued_tasks:,}"
                )
            inserted = connection.execute(tasks.insert().returning(tasks.c.form, tasks.c.id), new)
            ids |= {task.form: task.id for task in inserted}
        return ids


def _tuned(
    connection: sa.Connection, platform: Platform, form_keys: Sequence[str], full: bool
) -> dict[str, int]:
    """The ids of the forms that need no tuning."""
    where = {"device": platform.device, "platform": platform.id}
    return {
        row.key: row.id
        for keys in chunks(form_keys)
        for row in connection.execute(TUNED, where | {"keys": keys})
        if row.full >= full
    }


def _demanding(task: Row, rank: int, demand: _Demand) -> dict[str, Any]:
    """The values for _UPDATE_TASK. A running task keeps its effort and its ticket."""
    running = task.worker is not None
    return {
        "task": task.id,
        "rank": rank,
        "ticket": task.ticket if running or rank == task.rank else None,
        "full": task.full if running else demand.full,
        "force": task.force if running else demand.force,
        "versions": json.dumps(demand.versions, sort_keys=True),
    }


def _withdraw(connection: sa.Connection, task_ids: Sequence[int]) -> set[str]:
    """Fit tasks to the jobs that are left to them. Returns their platforms."""
    left: dict[int, list[Row]] = {}
    for row in connection.execute(
        sa.select(entries.c.task_id, entries.c.rank, jobs.c.full, jobs.c.force, jobs.c.versions)
        .join_from(entries, jobs)
        .where(entries.c.task_id.in_(task_ids))
    ):
        left.setdefault(row.task_id, []).append(row)
    found = connection.execute(tasks.select().where(tasks.c.id.in_(task_ids))).all()
    changes = []
    for task in found:
        if rows := left.get(task.id):
            versions = {name: version for row in rows for name, version in row.versions.items()}
            demand = _Demand(any(r.full for r in rows), any(r.force for r in rows), versions)
            changes.append(_demanding(task, min(row.rank for row in rows), demand))
    if changes:
        connection.execute(_UPDATE_TASK, changes)
    connection.execute(tasks.delete().where(tasks.c.id.in_({*task_ids} - {*left})))
    return {task.platform for task in found}


def _read(
    connection: sa.Connection, query: sa.Select[Any], *, with_failures: bool = False
) -> list[Job]:
    rows = connection.execute(query).all()
    waiting = any(row.finished_at is None for row in rows)
    live = [p for p in read_platforms(connection) if p.live_workers] if waiting else []
    found = []
    for row in rows:
        fields = row._asdict()
        wanted, notice, failures = fields.pop("versions").items(), None, []
        served = (p.device == row.device and wanted <= p.target.versions.items() for p in live)
        if row.finished_at is None and not any(served):
            notice = f"no live worker has the device {row.device}"
            notice += " with the versions asked for" if wanted else ""
        if with_failures and row.failed:
            failed = sa.select(entries.c.problem, entries.c.reason).order_by(entries.c.position)
            failed = failed.filter_by(job_id=row.id, status="failed").limit(_MAX_FAILURES)
            failures = [Failure(*failure) for failure in connection.execute(failed)]
        fields["effort"] = "full" if fields.pop("full") else "fast"
        found.append(Job(**fields, notice=notice, failures=failures))
    return found
