"""Queries and bodies. An unknown field is an error."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from convkernels.errors import InvalidProblem
from convkernels.problem import Parsed, Problem, Size
from convkernels.result import Attributes, Measure
from convkernels.variant import Name, Variant
from convkernels.vocabulary import AnyCompute, AnyDtype, Layout, WholeNumber, spelled
from convtune import workloads
from convtune.text_values import ByteCount, named_values, words
from convtune.workloads.model import AnyOps

DEFAULT_PRIORITY, MAX_PRIORITY = 100, 10_000
MAX_SCALE = 3.4e38  # Scales reach kernels as float32.

Layouts = Literal[Layout, "any"]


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
AttributeList = Annotated[Attributes, BeforeValidator(words)]
Version = Annotated[
    str,
    StringConstraints(pattern=r"^[\w.+-]{1,64}$"),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]
Versions = Annotated[dict[Name, Version], BeforeValidator(named_values), Field(max_length=200)]
DeviceId = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]{1,200}$")]
Note = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$", max_length=1000)]
Scale = Annotated[float, Field(ge=-MAX_SCALE, le=MAX_SCALE, allow_inf_nan=False)]


class Request(Parsed):
    model_config = ConfigDict(defer_build=True)

    def query(self) -> dict[str, str]:
        """The fields that differ from their defaults, as query parameters."""

        def text(value: Any) -> str:
            if isinstance(value, dict):
                return ",".join(f"{name}:{item}" for name, item in value.items())
            return ",".join(value) if isinstance(value, list) else str(value)

        fields = self.model_dump(mode="json", exclude_defaults=True)
        return {name: text(value) for name, value in fields.items()}


class Where(Request):
    device: DeviceId | None = Field(None, description="needless while the service knows only one")
    versions: Versions | None = Field(
        None, description="component:version,...; left out, the newest worker's"
    )


class Wishes(Where):
    """The constraints of `/best` and `/run`."""

    require: AttributeList = Field(frozenset(), description="attributes, comma-separated")
    exclude: AttributeList = Field(frozenset(), description="attributes, comma-separated")
    workspace_limit: ByteCount | None = Field(None, description="bytes, or with a unit: 64MiB")
    max_error: Measure | None = Field(None, description="largest error over the reference's RMS")
    shared_batch: Size | None = Field(None, description="answer from the tuning at this batch size")


class Defaults(Request):
    """Values for the fields that a body's problems leave out."""

    dtype: AnyDtype | None = None
    layout: Annotated[Layouts, BeforeValidator(spelled(Layouts))] | None = None
    compute: AnyCompute | None = None
    op: AnyOps | None = None

    def for_workload(self) -> workloads.Defaults:
        """`layout=any` asks about two problems, and is not a layout."""
        layout = None if self.layout == "any" else self.layout
        return workloads.Defaults(dtype=self.dtype, layout=layout, compute=self.compute, op=self.op)


class BestOptions(Wishes, Defaults):
    """The query of `POST /best`."""


class Wait(Request):
    wait: Measure = Field(0, description="seconds to wait for the job to finish")


class TuneOptions(Wait, Where, Defaults):
    """The query of `POST /tune`."""

    effort: Literal["fast", "full"] = "full"
    force: bool = Field(False, description="measure again what is already known")
    priority: Annotated[WholeNumber, Field(ge=0, le=MAX_PRIORITY)] = Field(
        DEFAULT_PRIORITY, description="lower runs first"
    )


class Paging(Request):
    after: Note | None = Field(None, description="the `next` of the page before")
    limit: Annotated[int, Field(ge=1, le=1000)] = 100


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
    scales: Annotated[RunScales, BeforeValidator(named_values)] | None = Field(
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


class NewPin(Request):
    problem: AnyProblem = Field(validation_alias=AliasChoices("problem", "key"))
    algorithm: AnyVariant
    device: DeviceId | None = None
    reason: Note | None = None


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
