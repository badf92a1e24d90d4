"""What a front end and a worker's private /run endpoint say to each other.

The order travels as JSON in a header. The bodies are the tensors' raw bytes, one after another.
"""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from convkernels.errors import ConvtuneError, InvalidProblem
from convkernels.problem import Problem
from convkernels.program import Scales
from convkernels.variant import Variant

ORDER_HEADER = "Convtune-Order"

RunCode = Literal["unavailable", "wrong_result", "too_large", "bad_tensors", "timeout", "crashed"]


class RunOrder(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    key: str
    algorithm: Variant
    inputs: tuple[str, ...]
    """The tensors' names in the order of their bytes. Outputs come in the problem's own order."""
    scales: Scales = Scales()
    verify: bool = False
    """Check the variant against the reference first."""

    @model_validator(mode="after")
    def _names_the_inputs(self) -> Self:
        expected = Problem.from_key(self.key).inputs
        if sorted(self.inputs) != sorted(expected):
            raise InvalidProblem("inputs", f"must be {', '.join(expected)}")
        return self


class RunFailed(ConvtuneError):
    def __init__(self, code: RunCode, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail
