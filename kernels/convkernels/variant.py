"""Variant: one way to run a problem, named by data alone."""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StringConstraints, model_validator

from convkernels.errors import InvalidProblem

Attribute = Literal[
    "reproducible",
    "naive",
    "usable_depend_on_shape",
    "accuracy_depend_on_batch",
    "spreads_nonfinite",
]
MAX_DEPTH = 6

Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
Parameter = Annotated[StrictInt, Field(ge=-(2**31), lt=2**31)]


class Variant(BaseModel):
    """Prints as `merge_groups[by=4](cudnn[engine=62,tile_size=4])`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    parameters: dict[Name, Parameter] = Field(default_factory=dict, max_length=32)
    inner: "Variant | None" = None

    @classmethod
    def of(cls, name: str, /, **parameters: int) -> Self:
        return cls(name=name, parameters=parameters)

    @classmethod
    def parse(cls, text: str) -> "Variant":
        """The inverse of `str`. Raises InvalidProblem."""
        match = re.fullmatch(r"(\w+)(?:\[([^]]*)\])?(?:\((.+)\))?", text.replace(" ", ""))
        try:
            if not match or text.count("(") >= MAX_DEPTH:
                raise ValueError(text)
            pairs = [item.split("=") for item in match[2].split(",")] if match[2] else []
            return cls(
                name=match[1],
                parameters={name: int(value) for name, value in pairs},
                inner=cls.parse(match[3]) if match[3] else None,
            )
        except ValueError:
            cause = f"{text!r:.80} is not of the form name[parameter=1,...](inner)"
            raise InvalidProblem("algorithm", cause) from None

    def around(self, inner: "Variant") -> Self:
        return self.model_copy(update={"inner": inner})

    @property
    def chain(self) -> list["Variant"]:
        """This variant and those inside it, outermost first."""
        return [self, *(self.inner.chain if self.inner else [])]

    @model_validator(mode="after")
    def _check_depth(self) -> Self:
        if len(self.chain) > MAX_DEPTH:
            raise ValueError(f"variants nest at most {MAX_DEPTH} deep")
        return self

    def __getitem__(self, parameter: str) -> int:
        return self.parameters[parameter]

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        listed = ",".join(f"{name}={value}" for name, value in sorted(self.parameters.items()))
        return (
            self.name
            + (f"[{listed}]" if listed else "")
            + (f"({self.inner})" if self.inner else "")
        )
