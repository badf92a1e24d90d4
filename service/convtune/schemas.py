"""What travels over HTTP. Shared by the front end and its clients, so it imports only pydantic.

Requests refuse unknown fields. Responses ignore them, so that an older client can read a newer
service.
"""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from convkernels.choose import Source
from convkernels.errors import InvalidProblem
from convkernels.problem import MAX_EXTENT, Problem
from convkernels.result import Attributes, Measure, Result
from convkernels.target import DeviceKind, Target
from convkernels.variant import Name, Variant
from convkernels.vocabulary import AnyCompute, AnyDtype, Dtype, Layout, WholeNumber, spelled

SAFETENSORS = "application/x-safetensors"
JSON_LINES = "application/x-ndjson"
ALGORITHM_HEADER = "Convtune-Algorithm"
TIME_HEADER = "Convtune-Time-Us"
MAX_PRIORITY = 10_000
MAX_SCALE = 3.4e38  # Scales reach kernels as float32.

Layouts = Literal[Layout, "any"]
JobStatus = Literal["queued", "running", "done", "failed", "cancelled"]


def _words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _named_values(value: Any) -> Any:
    """`a:1,b:2`, or a JSON object as text, to a dict."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return from_json(value)
    pairs = [word.replace("=", ":", 1).partition(":") for word in _words(value)]
    if not all(text for _, _, text in pairs):
        raise ValueError(f"{value!r:.60} is not of the form name:value,name:value")
    if len({name for name, _, _ in pairs}) < len(pairs):
        raise ValueError("gives a name twice")
    return {name: text for name, _, text in pairs}


def _variant(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return from_json(value) if value.lstrip().startswith("{") else Variant.parse(value)
    except InvalidProblem as error:
        raise ValueError(error.cause) from None


def _problem(value: Any) -> Any:
    return Problem.from_key(value) if isinstance(value, str) else value


AnyVariant = Annotated[Variant, BeforeValidator(_variant, json_schema_input_type=Variant | str)]
"""A variant as an object, or as it prints."""
AnyProblem = Annotated[Problem, BeforeValidator(_problem, json_schema_input_type=Problem | str)]
"""A problem as an object, or its key."""
AttributeList = Annotated[Attributes, BeforeValidator(_words)]
Version = Annotated[
    str,
    StringConstraints(pattern=r"^[\w.+-]{1,64}$"),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]
Versions = Annotated[dict[Name, Version], BeforeValidator(_named_values), Field(max_length=200)]
DeviceId = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]{1,200}$")]
Note = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$", max_length=1000)]
Scale = Annotated[float, Field(ge=-MAX_SCALE, le=MAX_SCALE, allow_inf_nan=False)]


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def query(self) -> dict[str, str]:
        """The fields that differ from their defaults, as query parameters."""

        def text(value: Any) -> str:
            if isinstance(value, dict):
                return ",".join(f"{name}:{item}" for name, item in value.items())
            return ",".join(value) if isinstance(value, list) else str(value)

        fields = self.model_dump(mode="json", exclude_defaults=True)
        return {name: text(value) for name, value in fields.items()}


class Response(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Where(Request):
    device: DeviceId | None = Field(None, description="needless while the service knows only one")
    versions: Versions | None = Field(
        None, description="component:version,...; left out, the newest worker's"
    )


class Wishes(Where):
    """The constraints of `/best` and `/run`."""

    require: AttributeList = Field(frozenset(), description="attributes, comma-separated")
    exclude: AttributeList = Field(frozenset(), description="attributes, comma-separated")
    workspace_limit: Annotated[ByteSize, Field(ge=0)] | None = Field(
        None, description="bytes, or with a unit: 64MiB"
    )
    max_error: Measure | None = Field(None, description="largest error over the reference's RMS")
    shared_batch: Annotated[WholeNumber, Field(ge=1, le=MAX_EXTENT)] | None = Field(
        None, description="answer from the tuning at this batch size"
    )


class Defaults(Request):
    """Values for the fields that a body's problems leave out."""

    dtype: AnyDtype | None = None
    layout: Annotated[Layouts, BeforeValidator(spelled(Layouts))] | None = None
    compute: AnyCompute | None = None
    op: str | None = Field(None, description="forward, backward_data, backward_filter or all")


class TuneOptions(Where, Defaults):
    """The query of `POST /tune`."""

    effort: Literal["fast", "full"] = "full"
    force: bool = Field(False, description="measure again what is already known")
    priority: Annotated[WholeNumber, Field(ge=0, le=MAX_PRIORITY)] | None = Field(
        None, description="lower runs first; 100 if left out"
    )
    wait: Measure = Field(0, description="seconds to wait for the job to finish")


class Paging(Request):
    after: Note | None = Field(None, description="the `next` of the page before")
    limit: Annotated[int, Field(ge=1, le=1000)] = 100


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


class RunScales(Request):
    """Each is also read under its long name, as in `input_scale`."""

    input: Scale = Field(1, validation_alias=AliasChoices("input", "input_scale"))
    filter: Scale = Field(1, validation_alias=AliasChoices("filter", "filter_scale"))
    residual: Scale = Field(1, validation_alias=AliasChoices("residual", "residual_scale"))
    output: Scale = Field(1, validation_alias=AliasChoices("output", "output_scale"))

    @field_validator("output")
    @classmethod
    def _divides(cls, value: float) -> float:
        if abs(value) < 1.2e-38:
            raise ValueError("divides the result, so it cannot be zero")
        return value


class RunOptions(Wishes):
    """The query of `POST /run`, beside the problem if the body is safetensors."""

    algorithm: AnyVariant | None = Field(None, description="as it prints: name[a=1](inner)")
    scales: Annotated[RunScales, BeforeValidator(_named_values)] | None = Field(
        None, description="input:0.5,filter:0.25,residual:1,output:2"
    )

    def query(self) -> dict[str, str]:
        named = {"algorithm": str(self.algorithm)} if self.algorithm else {}
        return super().query() | named


class RunRequest(Request):
    problem: AnyProblem
    tensors: dict[str, Any] = Field(description="nested lists, in the layout's own axis order")
    algorithm: AnyVariant | None = None
    scales: RunScales | None = None


class RunResult(Response):
    """JSON has no Inf or NaN, so they are the strings `Infinity`, `-Infinity` and `NaN`."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    tensors: dict[str, Any]
    algorithm: Variant
    time_us: float


class NewPin(Request):
    problem: AnyProblem = Field(validation_alias=AliasChoices("problem", "key"))
    algorithm: AnyVariant
    device: DeviceId | None = None
    reason: Note | None = None


class Pin(Response):
    id: int
    key: str
    device: str
    algorithm: Variant
    reason: str | None = None


class Pins(Response):
    pins: list[Pin]
    next: str | None = None


class NewBan(Request):
    """Bars a whole family, or one variant, alone or inside a rewrite."""

    family: Name | None = None
    algorithm: AnyVariant | None = None
    device: DeviceId | None = Field(None, description="left out: every device")
    versions: Versions = Field({}, description="bar only results that require these")
    reason: Note | None = None

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if (self.family is None) == (self.algorithm is None):
            raise InvalidProblem("family", "give either a family or an algorithm")
        return self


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
