"""Devices, their versions and their workers."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import sqlalchemy as sa

from convkernels.target import Target
from convtune.store.database import Database, next_revision, now, upsert
from convtune.store.errors import UnknownDevice, UnknownVersions
from convtune.store.records import Platform, Versions, Worker, platform_id
from convtune.store.tables import platforms, tasks, workers

_LIST_DEAD_WORKERS_S = 3600

parse_target = lru_cache(maxsize=256)(Target.model_validate_json)


def pick_platform(
    known: Sequence[Platform], device: str | None, versions: Versions | None = None
) -> Platform:
    """The first of `known` that is this device and has these versions."""
    devices = sorted({platform.device for platform in known})
    if not devices:
        raise UnknownDevice("no device is known yet: start `convtune worker`")
    if device is None and len(devices) > 1:
        raise UnknownDevice(f"name a device: {', '.join(devices)}")
    if device is not None and device not in devices:
        raise UnknownDevice(f"{device!r:.80} is not one of {', '.join(devices)}")
    candidates = [platform for platform in known if device in (None, platform.device)]
    wanted = (versions or {}).items()
    for platform in candidates:
        if wanted <= platform.target.versions.items():
            return platform
    newest = candidates[0].target.versions
    differences = [
        f"{name} {version} (the newest has {newest.get(name, 'none')})"
        for name, version in wanted
        if newest.get(name) != version
    ]
    raise UnknownVersions(f"no worker of {candidates[0].device} has {', '.join(differences[:5])}")


def devices_of(known: Sequence[Platform]) -> list[Platform]:
    """The first of `known` for each device, with the live workers of all that device's versions."""
    first: dict[str, Platform] = {}
    alive = Counter[str]()
    for platform in known:
        first.setdefault(platform.device, platform)
        alive[platform.device] += platform.live_workers
    return [replace(platform, live_workers=alive[device]) for device, platform in first.items()]


def read_platforms(connection: sa.Connection) -> list[Platform]:
    live = sa.select(sa.func.count()).where(
        workers.c.platform == platforms.c.id, workers.c.expires_at > now(connection)
    )
    rows = connection.execute(sa.select(platforms, live.scalar_subquery().label("live")))
    found = [Platform(row.id, parse_target(row.target), row.started_at, row.live) for row in rows]
    return sorted(found, key=lambda platform: (not platform.live_workers, -platform.started_at))


def write_platform(connection: sa.Connection, target: Target, started_at: float) -> None:
    row = {"id": platform_id(target), "device": target.id, "target": target.model_dump_json()}
    upsert(connection, platforms, [row | {"started_at": started_at}])
    next_revision(connection, reset=True)


class Fleet:
    def __init__(self, database: Database) -> None:
        self._database = database

    def platforms(self) -> list[Platform]:
        """Those with a live worker first, and then the newest."""
        with self._database.read() as connection:
            return read_platforms(connection)

    def add_platform(self, target: Target) -> Platform:
        with self._database.write() as connection:
            write_platform(connection, target, now(connection))
            return next(p for p in read_platforms(connection) if p.id == platform_id(target))

    def workers(self) -> list[Worker]:
        """The live ones, and those that died within the last hour."""
        held = sa.select(tasks.c.problem).where(tasks.c.worker == workers.c.id)
        task = held.order_by(tasks.c.rank).limit(1)
        with self._database.read() as connection:
            query = sa.select(
                *(column for column in workers.c if column is not workers.c.expires_at),
                platforms.c.device,
                (sa.func.coalesce(workers.c.expires_at, 0) > now(connection)).label("alive"),
                task.scalar_subquery().label("problem"),
            ).join_from(workers, platforms, workers.c.platform == platforms.c.id)
            ordered = query.order_by(workers.c.host, workers.c["index"], workers.c.started_at)
            return [Worker(**row) for row in connection.execute(ordered).mappings()]

    def runners(self, device: str, requires: Versions) -> list[Worker]:
        """The live workers that can run a variant, idle ones first."""
        fitting = {
            platform.id
            for platform in self.platforms()
            if platform.device == device and requires.items() <= platform.target.versions.items()
        }
        live = [worker for worker in self.workers() if worker.alive and worker.platform in fitting]
        return sorted(live, key=lambda worker: (worker.problem is not None, random.random()))

    def live_worker_ids(self, limit: int | None = None) -> list[str]:
        with self._database.read() as connection:
            query = sa.select(workers.c.id).where(workers.c.expires_at > now(connection))
            return list(connection.scalars(query.order_by(workers.c.id).limit(limit)))

    def heartbeat(self, worker: Worker, timeout_s: float) -> None:
        """Says that a worker is alive. Also registers one that is new or was taken for dead."""
        with self._database.read() as connection:
            moment = now(connection)
            times = {"heartbeat_at": moment, "expires_at": moment + timeout_s}
            alive = workers.update().where(workers.c.id == worker.id, workers.c.expires_at > moment)
            if connection.execute(alive.values(times)).rowcount:
                return
        with self._database.write() as connection:
            row = {name: getattr(worker, name) for name in {*workers.c.keys()} - {*times}}
            upsert(connection, workers, [row | times])
            next_revision(connection, reset=True)

    def remove(self, worker_id: str) -> None:
        """For a worker that is known to have ended, so that nobody waits for its time-out."""
        with self._database.write() as connection:
            connection.execute(workers.delete().where(workers.c.id == worker_id))
            next_revision(connection, reset=True)

    def retire_dead(self) -> list[str]:
        """Tells front ends of the workers that have newly fallen silent, and returns them."""
        with self._database.write() as connection:
            moment = now(connection)
            retire = workers.update().where(workers.c.expires_at <= moment).values(expires_at=None)
            dead = list(connection.scalars(retire.returning(workers.c.id)))
            long_dead = workers.c.heartbeat_at < moment - _LIST_DEAD_WORKERS_S
            connection.execute(workers.delete().where(workers.c.expires_at.is_(None), long_dead))
            if dead:
                next_revision(connection, reset=True)
            return dead
