"""Connections and transactions, alike on SQLite and PostgreSQL.

Writes take turns: SQLite has one writer anyway, and on PostgreSQL an advisory lock gives the same
order. So a write may read, decide and then change rows, and revisions commit in sequence.
"""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from convtune.store.errors import DatabaseDown, UnusableDatabase
from convtune.store.tables import state

type Row = sa.Row[*tuple[Any, ...]]

_WRITE_LOCK = int.from_bytes(b"convtune")
_BUSY_S = 30
_POSTGRES_OPTIONS = {
    "connect_timeout": 3,
    # A peer that vanishes without closing its socket is noticed within ten seconds.
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}


def database_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text) if "://" in text else sa.URL.create("sqlite", database=text)
    except (sa.exc.ArgumentError, ValueError):
        raise UnusableDatabase("the database URL cannot be parsed") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise UnusableDatabase("the database must be a postgresql:// URL or a SQLite file")
    return url.set(drivername="sqlite", database=str(Path(url.database).expanduser().absolute()))


class Database:
    def __init__(self, url: sa.URL, *, durable: bool = True) -> None:
        """Unless `durable`, a power cut may undo SQLite's last transactions, each one whole."""
        self.url = url
        self.file = Path(url.database or "") if url.drivername == "sqlite" else None
        self._turn = threading.Lock()
        options = {"timeout": _BUSY_S, "isolation_level": "IMMEDIATE"}
        self.engine = sa.create_engine(
            url,
            connect_args=options if self.file else _POSTGRES_OPTIONS,
            pool_pre_ping=not self.file,
            pool_timeout=_BUSY_S,
            hide_parameters=True,
        )

        def configure(connection: sqlite3.Connection, _: object) -> None:
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")

        if self.file:
            sa.event.listen(self.engine, "connect", configure)

    def __str__(self) -> str:
        return str(self.file or self.url.set(drivername="postgresql", query={}))

    @contextmanager
    def reachable(self) -> Iterator[None]:
        """Turns the driver's errors for an outage into DatabaseDown."""
        try:
            yield
        except sa.exc.TimeoutError as error:
            raise DatabaseDown(f"the database {self} is too busy") from error
        except sa.exc.DBAPIError as error:
            if not (error.connection_invalidated or isinstance(error, sa.exc.OperationalError)):
                raise
            cause = str(error.orig).strip().partition("\n")[0]
            raise DatabaseDown(f"the database {self} is unavailable: {cause}") from error

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Also for a write of one statement that depends on no other row."""
        with self.reachable(), self.engine.begin() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        # Threads wait here rather than in the database, where each would hold a connection.
        if not self._turn.acquire(timeout=_BUSY_S):
            raise DatabaseDown(f"the database {self} is too busy")
        try:
            with self.read() as connection:
                # The time-out takes the lock away from a process that froze while holding it.
                connection.exec_driver_sql(
                    "BEGIN IMMEDIATE"
                    if self.file
                    else "SELECT set_config('idle_in_transaction_session_timeout', '10s', true),"
                    f" pg_advisory_xact_lock({_WRITE_LOCK})"
                )
                yield connection
        finally:
            self._turn.release()


def now(connection: sa.Connection) -> float:
    """The database's clock, which all nodes share."""
    seconds = (
        "(julianday('now') - 2440587.5) * 86400"
        if connection.dialect.name == "sqlite"
        else "extract(epoch FROM clock_timestamp())"
    )
    return float(connection.exec_driver_sql(f"SELECT {seconds}").scalar_one())


def next_revision(connection: sa.Connection, *, reset: bool = False) -> int:
    """Announce a change to front ends. With `reset` they drop everything that they have cached."""
    values = dict.fromkeys(["revision", "reset"] if reset else ["revision"], state.c.revision + 1)
    return int(connection.scalar(state.update().values(values).returning(state.c.revision)))


def upsert(
    connection: sa.Connection,
    table: sa.Table,
    rows: Sequence[dict[str, Any]],
    on: Sequence[str] = (),
) -> None:
    """Insert rows, or update those that exist, by the unique columns `on` or the primary key."""
    if not rows:
        return
    on = on or table.primary_key.columns.keys()
    insert = (
        sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)
    )
    changes = {name: insert.excluded[name] for name in rows[0] if name not in on}
    connection.execute(insert.on_conflict_do_update(index_elements=on, set_=changes), rows)


def chunks[T](values: Iterable[T], size: int = 1000) -> Iterator[tuple[T, ...]]:
    """Batches short enough for `IN`."""
    return batched(values, size)
