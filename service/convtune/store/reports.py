"""Summaries for the dashboard. They read the copies of the winners, and never the results."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from convtune.store.database import Database
from convtune.store.records import EntryStatus
from convtune.store.tables import entries, forms, jobs, pins, problems

# The listing keeps 0 for "none".
_TIME_US = sa.func.nullif(problems.c.time_us, 0)


class Wins(NamedTuple):
    """The problems of one layer family that one algorithm family wins."""

    layer_family: str
    family: str
    problems: int
    compared: int
    """How many of them have a time for cuDNN's first choice."""
    log_gain: float
    """The sum of their gains' natural logarithms."""


class Line(NamedTuple):
    """An entry of a job, with its fastest measurement once it is tuned."""

    key: str
    layer: str | None
    repeats: int
    status: EntryStatus
    reason: str | None
    family: str | None
    algorithm: str | None
    time_us: float | None
    baseline_us: float | None
    over_floor: float | None


class Winner(NamedTuple):
    family: str
    algorithm: str
    time_us: float
    baseline_us: float | None


class PinNote(NamedTuple):
    id: int
    algorithm: str
    reason: str | None


class Reports:
    def __init__(self, database: Database) -> None:
        self._database = database

    def wins(self, device: str) -> list[Wins]:
        groups, gain = (problems.c.layer_family, problems.c.family), problems.c.gain
        logarithm = sa.func.ln(sa.func.nullif(gain, 0))
        query = (
            sa.select(*groups, sa.func.count(), sa.func.count(logarithm))
            .add_columns(sa.func.coalesce(sa.func.sum(logarithm), 0))
            .where(problems.c.device == device, problems.c.family.is_not(None))
            .group_by(*groups)
        )
        with self._database.read() as connection:
            return [Wins(*row) for row in connection.execute(query)]

    def unfinished_jobs(self, limit: int) -> list[str]:
        """The ids of the most urgent ones."""
        query = sa.select(jobs.c.id).filter_by(finished_at=None).limit(limit)
        with self._database.read() as connection:
            return list(connection.scalars(query.order_by(jobs.c.priority, jobs.c.created_at)))

    def lines(self, job_id: str) -> list[Line]:
        """In the order submitted."""
        tuned = sa.and_(
            problems.c.key == entries.c.problem,
            problems.c.device == jobs.c.device,
            entries.c.status == "done",
        )
        query = (
            sa.select(*entries.c["problem", "layer", "repeats", "status", "reason"])
            .add_columns(problems.c.family, problems.c.algorithm, _TIME_US)
            .add_columns(problems.c.baseline_us, sa.func.nullif(problems.c.over_floor, 0))
            .select_from(entries.join(jobs).outerjoin(problems, tuned))
            .where(entries.c.job_id == job_id)
            .order_by(entries.c.position)
        )
        with self._database.read() as connection:
            return [Line(*row) for row in connection.execute(query)]

    def winners(self, form_keys: Collection[str]) -> dict[tuple[str, str], Winner]:
        """Of a few forms on every device, by device and form."""
        query = (
            sa.select(forms.c.device, forms.c.key, *problems.c[Winner._fields])
            .join_from(forms, problems)
            .where(forms.c.key.in_(form_keys), problems.c.family.is_not(None))
        )
        with self._database.read() as connection:
            return {
                (device, key): Winner(*rest) for device, key, *rest in connection.execute(query)
            }

    def pin(self, device: str, form_key: str) -> PinNote | None:
        query = sa.select(*pins.c[PinNote._fields]).filter_by(device=device, form=form_key)
        with self._database.read() as connection:
            row = connection.execute(query).first()
        return PinNote(*row) if row else None
