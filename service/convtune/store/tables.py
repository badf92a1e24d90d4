"""The schema. A change here needs a migration in migrations/versions."""

import re
from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData(naming_convention={"ix": "ix_%(table_name)s_%(column_0_N_name)s"})


class Text(sa.TypeDecorator[str]):
    """Any Python string: what a database cannot hold (NUL, lone surrogates) becomes U+FFFD."""

    impl = sa.Text
    cache_ok = True
    _unstorable = re.compile("[\0\ud800-\udfff]")

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and self._unstorable.sub("\ufffd", value)


def _id() -> sa.Column[int]:
    return sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True)


def _required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _index_where_set(column: str) -> sa.Index:
    is_set = sa.text(f"{column} IS NOT NULL")
    return sa.Index(None, column, sqlite_where=is_set, postgresql_where=is_set)


# One row. `revision` counts the changes that can alter an answer; `reset` is the last one that
# was not confined to some forms.
state = sa.Table(
    "state",
    metadata,
    _required("revision", sa.BigInteger),
    _required("reset", sa.BigInteger),
)

platforms = sa.Table(
    "platforms",
    metadata,
    sa.Column("id", Text, primary_key=True),
    _required("device", Text),
    _required("target", Text),
    _required("started_at", sa.Double),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", Text, primary_key=True),
    _required("platform", Text),
    _required("host", Text),
    _required("index", sa.Integer),
    _required("pid", sa.Integer),
    _required("url", Text),
    _required("secret", Text),
    _required("started_at", sa.Double),
    _required("heartbeat_at", sa.Double),
    sa.Column("expires_at", sa.Double),  # NULL once its death has been dealt with
)

# A canonical problem on a device. `problem` is the key of one problem that has this form.
forms = sa.Table(
    "forms",
    metadata,
    _id(),
    _required("device", Text),
    _required("key", Text),
    _required("problem", Text),
    _required("revision", sa.BigInteger, index=True),
    sa.Index(None, "key", "device", unique=True),
)

# `identity` is a digest of the variant and what it requires; `body` is the Result as JSON.
results = sa.Table(
    "results",
    metadata,
    sa.Column("form_id", sa.BigInteger, sa.ForeignKey("forms.id"), primary_key=True),
    sa.Column("identity", Text, primary_key=True),
    _required("body", Text),
    _required("measured_at", sa.Double),
)

# A finished tuning of a form under one platform's versions, with the unconstrained choice.
tunings = sa.Table(
    "tunings",
    metadata,
    sa.Column("form_id", sa.BigInteger, sa.ForeignKey("forms.id"), primary_key=True),
    sa.Column("platform", Text, sa.ForeignKey("platforms.id"), primary_key=True),
    _required("full", sa.Boolean),
    sa.Column("winner", Text),
    _required("tuned_at", sa.Double),
)

# The problems as callers named them, each with a copy of its winner, so that a listing reads no
# results. Sort columns hold 0 for "none": keyset paging cannot step over NULL.
problems = sa.Table(
    "problems",
    metadata,
    _id(),
    _required("form_id", sa.BigInteger, index=True),
    _required("key", Text),
    _required("device", Text),
    _required("op", Text),
    _required("dtype", Text),
    _required("layout", Text),
    _required("layer_family", Text),
    sa.Column("family", Text),
    sa.Column("algorithm", Text),
    sa.Column("workspace_bytes", sa.BigInteger),
    sa.Column("baseline_us", sa.Double),
    _required("time_us", sa.Double),
    _required("gain", sa.Double),
    _required("over_floor", sa.Double),
    _required("tuned_at", sa.Double),
    sa.ForeignKeyConstraint(["form_id"], ["forms.id"]),
    sa.Index(None, "key", "device", unique=True),
    sa.Index(None, "device", "family"),
    *(sa.Index(None, sort, "id") for sort in ("key", "time_us", "gain", "over_floor", "tuned_at")),
)

pins = sa.Table(
    "pins",
    metadata,
    _id(),
    _required("device", Text),
    _required("form", Text),
    _required("problem", Text),
    _required("algorithm", Text),
    sa.Column("reason", Text),
    _required("created_at", sa.Double),
    sa.Index(None, "form", "device", unique=True),
    sqlite_autoincrement=True,
)

bans = sa.Table(
    "bans",
    metadata,
    _id(),
    _required("identity", Text, index=True, unique=True),
    sa.Column("device", Text),
    _required("family", Text),
    sa.Column("algorithm", Text),
    _required("versions", sa.JSON),
    sa.Column("reason", Text),
    _required("created_at", sa.Double),
    sqlite_autoincrement=True,
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", Text, primary_key=True),
    sa.Column("name", Text),
    _required("device", Text),
    _required("versions", sa.JSON),
    _required("status", Text),
    _required("total", sa.Integer),
    _required("done", sa.Integer),
    _required("failed", sa.Integer),
    _required("priority", sa.Integer),
    _required("full", sa.Boolean),
    _required("force", sa.Boolean),
    _required("created_at", sa.Double),
    sa.Column("finished_at", sa.Double, index=True),
    sa.Index(None, "created_at", "id"),
)

# The problems of a job, in the order submitted. Only a pending entry has a task.
entries = sa.Table(
    "entries",
    metadata,
    sa.Column("job_id", Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    _required("problem", Text),
    sa.Column("layer", Text),
    _required("repeats", sa.BigInteger),
    _required("status", Text),
    sa.Column("reason", Text),
    sa.Column("task_id", sa.BigInteger, index=True),
    _required("rank", sa.Integer),
)

# Work that is queued or, if it has a worker, running. A finished task is deleted.
tasks = sa.Table(
    "tasks",
    metadata,
    _id(),
    _required("platform", Text),
    _required("form", Text, index=True),
    _required("problem", Text),
    _required("versions", Text),  # what its jobs asked for, as JSON
    _required("full", sa.Boolean),
    _required("force", sa.Boolean),
    _required("rank", sa.Integer),
    sa.Column("ticket", Text),
    sa.Column("worker", Text),
    _required("losses", sa.Integer),
    sa.Index(None, "platform", "rank", "id"),
    _index_where_set("ticket"),
    _index_where_set("worker"),
    sqlite_autoincrement=True,
)
