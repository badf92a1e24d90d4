"""What is known about a variant on one form and one device."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

from convkernels.variant import Attribute, Variant

Status = Literal["ok", "unavailable", "wrong", "failed", "timeout", "skipped"]
BROKEN: tuple[Status, ...] = ("wrong", "failed", "timeout")
Attributes = Annotated[frozenset[Attribute], PlainSerializer(sorted, return_type=list[Attribute])]
Measure = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Description(BaseModel):
    """What a variant declares."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    algorithm: Variant
    workspace_bytes: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    attributes: Attributes = frozenset()
    requires: dict[str, str] = Field(default_factory=dict)
    """The version of each component that it depends on."""

    def runs_with(self, versions: Mapping[str, str]) -> bool:
        return all(versions.get(name) == version for name, version in self.requires.items())


class Result(Description):
    """What tuning found. Only an `ok` result is verified, and only it has a time."""

    status: Status
    reason: str | None = None
    time_us: Measure | None = None
    """The median run."""
    spread_us: Measure | None = None
    """The interquartile range, where there were several runs."""
    host_us: Measure | None = None
    """What a call costs the host."""
    error: Measure | None = None
    """The largest difference from the float64 reference, over the reference's RMS."""
    baseline: bool = False
    """This is cuDNN's own first choice, with any epilogue or bias gradient as a second pass."""
    generation: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Counts the tunings of the form before the one that first measured this variant."""
