"""Answers. Unknown fields are ignored, so that an older client can read a newer service."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from convkernels.choose import Source
from convkernels.problem import Problem
from convkernels.result import Attributes, Result
from convkernels.target import DeviceKind, Target
from convkernels.variant import Variant
from convkernels.vocabulary import Dtype, Layout

JobStatus = Literal["queued", "running", "done", "failed", "cancelled"]


class Response(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Error(Response):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    field: str | None = None
    minimum_workspace_bytes: int | None = None


class Failure(Response):
    key: str
    reason: str


class Job(Response):
    """`total` counts each op of each problem. `done` does not include `failed`."""

    id: str
    name: str | None = None
    status: JobStatus
    total: int
    done: int
    failed: int
    device: str
    failures: list[Failure] = []
    detail: str | None = Field(None, description="why the job waits, if no worker can take it")

    @property
    def finished(self) -> bool:
        return self.status not in ("queued", "running")


class Jobs(Response):
    jobs: list[Job]
    next: str | None = None


class Answer(Response):
    """`GET /best`. A guess, and an answer borrowed from another batch size, have no time."""

    key: str
    problem: Problem
    device: str
    algorithm: Variant
    source: Source
    time_us: float | None = None
    workspace_bytes: int
    attributes: Attributes
    error: float | None = None
    requires: dict[str, str] = {}
    spread_us: float | None = None
    host_us: float | None = None


class Answers(Response):
    """`POST /best`: an outcome for each problem, in order."""

    answers: list[Answer | Error]


class Results(Response):
    key: str
    problem: Problem
    device: str
    results: list[Result]


class RunResult(Response):
    """JSON has no Inf or NaN, so they are the strings `Infinity`, `-Infinity` and `NaN`."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    tensors: dict[str, Any]
    algorithm: Variant
    time_us: float


class Pin(Response):
    id: int
    key: str
    device: str
    algorithm: Variant
    reason: str | None = None


class Pins(Response):
    pins: list[Pin]
    next: str | None = None


class Ban(Response):
    id: int
    family: str
    algorithm: Variant | None = None
    device: str | None = None
    versions: dict[str, str] = {}
    reason: str | None = None


class Bans(Response):
    bans: list[Ban]
    next: str | None = None


class TunedProblem(Response):
    """A problem with results on a device, and its fastest measurement before pins and bans."""

    key: str
    problem: Problem
    device: str
    algorithm: Variant | None = None
    time_us: float | None = None
    workspace_bytes: int | None = None
    baseline_us: float | None = Field(None, description="the time of cuDNN's own first choice")
    over_floor: float | None = Field(None, description="time_us over the hardware's least")
    tuned_at: datetime


class Problems(Response):
    problems: list[TunedProblem]
    next: str | None = Field(None, description="pass as `after` for the next page")


class Family(Response):
    name: str
    summary: str
    rewrite: bool
    devices: list[DeviceKind]
    dtypes: list[Dtype]
    layouts: list[Layout]
    parameters: list[str]


class Families(Response):
    algorithms: list[Family]


class Device(Target):
    """A device model, with the versions of its newest worker."""

    model_config = ConfigDict(extra="ignore", serialize_by_alias=True)

    device_id: str = Field(alias="id")
    workers: int = Field(description="how many are alive")


class Devices(Response):
    devices: list[Device]


class Worker(Response):
    id: str
    host: str
    device: str
    versions: dict[str, str]
    alive: bool
    last_seen: datetime
    task: str | None = Field(None, description="the key of the problem that it is tuning")


class Workers(Response):
    workers: list[Worker]


class Imported(Response):
    """How many records of each kind were added or updated."""

    results: int = 0
    pins: int = 0
    bans: int = 0
