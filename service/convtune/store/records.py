"""What goes into the store and comes out of it. Times are seconds since the epoch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal, NamedTuple

from convkernels.algorithms.contract import Effort
from convkernels.choose import Ban
from convkernels.problem import Problem
from convkernels.result import Result
from convkernels.target import Target
from convkernels.variant import Variant
from convtune.schemas.responses import JobStatus

EntryStatus = Literal["pending", "done", "failed", "cancelled"]


def digest(*parts: object) -> str:
    return blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=12).hexdigest()


def platform_id(target: Target) -> str:
    return digest(target.id, target.versions)


@dataclass(frozen=True)
class Platform:
    """A device with one set of versions. Each has its own queue."""

    id: str
    target: Target
    started_at: float
    """When its newest worker started."""
    live_workers: int

    @property
    def device(self) -> str:
        return self.target.id


@dataclass(frozen=True)
class Worker:
    id: str
    platform: str
    device: str
    host: str
    index: int
    """Of its GPU on that host."""
    pid: int
    url: str
    secret: str = field(repr=False)
    """Opens its private endpoint. Never shown to callers."""
    started_at: float = 0
    heartbeat_at: float = 0
    alive: bool = True
    problem: str | None = None
    """The key of what it is tuning."""


class Entry(NamedTuple):
    """One problem of a job, with its place in a workload."""

    problem: Problem
    layer: str | None = None
    repeats: int = 1
    """The layer's `count`."""


class Failure(NamedTuple):
    key: str
    reason: str


@dataclass(frozen=True)
class Job:
    id: str
    name: str | None
    device: str
    status: JobStatus
    total: int
    done: int
    """Entries that are tuned. `done + failed` reaches `total`, unless the job is cancelled."""
    failed: int
    priority: int
    effort: Effort
    force: bool
    created_at: float
    finished_at: float | None
    notice: str | None
    """Why an unfinished job makes no progress: no live worker."""
    failures: Sequence[Failure] = ()

    @property
    def finished(self) -> bool:
        return self.finished_at is not None


@dataclass(frozen=True)
class Task:
    """One canonical problem on one queue, as a worker gets it."""

    id: int
    problem: Problem
    effort: Effort
    force: bool
    losses: int
    """How many workers have died on it."""
    known: Sequence[Result]
    upcoming: Sequence[tuple[str, Effort]]
    """The problem keys and efforts of the tasks that come next."""


@dataclass(frozen=True)
class Pin:
    id: int
    device: str
    key: str
    algorithm: Variant
    reason: str | None
    created_at: float


@dataclass(frozen=True)
class StoredBan:
    id: int
    device: str | None
    """None bars it on every device."""
    ban: Ban
    reason: str | None
    created_at: float


class Changes(NamedTuple):
    revision: int
    forms: frozenset[str] | None
    """The forms whose results or pins changed. None means that anything may have."""


Sort = Literal["key", "time_us", "gain", "over_floor", "tuned_at"]


@dataclass(frozen=True)
class Listed:
    """A tuned problem and its fastest verified measurement, before pins and bans."""

    key: str
    device: str
    op: str
    dtype: str
    layout: str
    layer_family: str
    family: str | None
    """The winner's outermost family."""
    algorithm: Variant | None
    time_us: float | None
    workspace_bytes: int | None
    baseline_us: float | None
    """The time of cuDNN's first choice."""
    gain: float | None
    """baseline_us / time_us"""
    over_floor: float | None
    """time_us over the least that the hardware allows."""
    tuned_at: float


class Page(NamedTuple):
    problems: list[Listed]
    next: str | None
    """Pass it as `after` for the next page."""


class Merged(NamedTuple):
    """How much an import added or updated."""

    results: int
    pins: int
    bans: int


Versions = Mapping[str, str]
