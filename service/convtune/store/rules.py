"""Pins and bans."""

from collections.abc import Iterable

import sqlalchemy as sa

from convkernels.choose import Ban
from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.variant import Variant
from convtune.store.database import Database, Row, chunks, next_revision, now, upsert
from convtune.store.records import Pin, StoredBan, digest
from convtune.store.results import touch_form
from convtune.store.tables import bans, pins

_MAX_ID = 2**63 - 1
_PINNED = sa.select(pins.c.form, pins.c.algorithm).where(
    pins.c.device == sa.bindparam("device"), pins.c.form.in_(sa.bindparam("keys", expanding=True))
)


class Rules:
    def __init__(self, database: Database) -> None:
        self._database = database

    def pin(
        self, device: str, problem: Problem, algorithm: Variant, reason: str | None = None
    ) -> Pin:
        """Replaces any pin on the same form."""
        with self._database.write() as connection:
            write_pin(connection, device, problem, algorithm, reason, now(connection))
            query = pins.select().filter_by(device=device, form=Form.of(problem).key)
            return _pin(connection.execute(query).one())

    def unpin(self, pin_id: int) -> bool:
        with self._database.write() as connection:
            row = connection.execute(
                pins.delete().filter_by(id=_id(pin_id)).returning(pins)
            ).first()
            if row:
                touch_form(connection, row.device, Problem.from_key(row.problem))
            return row is not None

    def pins(self, device: str | None = None, after: int = 0, limit: int = 1000) -> list[Pin]:
        query = pins.select().where(pins.c.id > _id(after)).order_by(pins.c.id).limit(limit)
        with self._database.read() as connection:
            rows = connection.execute(query.filter_by(device=device) if device else query)
            return [_pin(row) for row in rows]

    def pinned(self, device: str, form_keys: Iterable[str]) -> dict[str, Variant]:
        with self._database.read() as connection:
            return {
                form: Variant.parse(algorithm)
                for keys in chunks(set(form_keys))
                for form, algorithm in connection.execute(_PINNED, {"device": device, "keys": keys})
            }

    def ban(self, device: str | None, ban: Ban, reason: str | None = None) -> StoredBan:
        """A ban that exists already is returned as it is."""
        with self._database.write() as connection:
            return write_ban(connection, device, ban, reason, now(connection))[0]

    def unban(self, ban_id: int) -> bool:
        with self._database.write() as connection:
            found = connection.execute(bans.delete().filter_by(id=_id(ban_id))).rowcount > 0
            if found:
                next_revision(connection, reset=True)
            return found

    def bans(self, device: str | None = None) -> list[StoredBan]:
        """All of them, or those that hold on a device."""
        query = bans.select().order_by(bans.c.id)
        if device:
            query = query.where(bans.c.device.is_(None) | (bans.c.device == device))
        with self._database.read() as connection:
            return [_ban(row) for row in connection.execute(query)]


def write_pin(
    connection: sa.Connection,
    device: str,
    problem: Problem,
    algorithm: Variant,
    reason: str | None,
    created_at: float,
) -> None:
    where = {"device": device, "form": Form.of(problem).key}
    row = {"problem": problem.key, "algorithm": str(algorithm), "reason": reason}
    upsert(connection, pins, [where | row | {"created_at": created_at}], on=["form", "device"])
    touch_form(connection, device, problem)


def write_ban(
    connection: sa.Connection, device: str | None, ban: Ban, reason: str | None, created_at: float
) -> tuple[StoredBan, bool]:
    """The stored ban, and whether it is new."""
    what = {
        "device": device,
        "family": ban.family,
        "algorithm": ban.variant and str(ban.variant),
        "versions": dict(ban.versions),
    }
    if row := connection.execute(bans.select().filter_by(identity=digest(what))).first():
        return _ban(row), False
    next_revision(connection, reset=True)
    insert = bans.insert().values(
        identity=digest(what), reason=reason, created_at=created_at, **what
    )
    return _ban(connection.execute(insert.returning(bans)).one()), True


def _id(number: int) -> int:
    return min(max(number, 0), _MAX_ID)


def _pin(row: Row) -> Pin:
    variant = Variant.parse(row.algorithm)
    return Pin(row.id, row.device, row.problem, variant, row.reason, row.created_at)


def _ban(row: Row) -> StoredBan:
    ban = Ban(row.family, Variant.parse(row.algorithm) if row.algorithm else None, row.versions)
    return StoredBan(row.id, row.device, ban, row.reason, row.created_at)
