"""Plans: all that a job has learnt about its convolutions, and the file that keeps it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from convkernels.problem import Problem
from convkernels.result import Description, Measure

Mode = Literal["eager", "compile", "graph", "always"]
Key = Annotated[str, AfterValidator(lambda key: Problem.from_key(key).key)]
Difference = Annotated[float, Field(allow_inf_nan=False)]


class Entry(BaseModel):
    """One op of one layer."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    answer: Description | None = None
    reason: str | None = None
    """Why there is no answer."""
    pending: bool = False
    """The next run that has a server asks again."""
    time_us: Measure | None = None
    pytorch_us: Measure | None = None
    pytorch_without_bias_us: Measure | None = None
    host_added_us: Difference = 0
    version_cost_us: Measure = 0
    """How much faster the service's best is than the best that this job can replay."""


class Plans(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    device: str
    mode: Mode = "eager"
    slack_us: Measure | None = None
    """The host time that an eager step on a GPU has to spare."""
    entries: dict[Key, Entry]
    host_added_us: dict[Key, Difference] = {}
    """By forward op, what a whole layer's plans add to the host's time in an eager step."""
