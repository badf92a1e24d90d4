"""Workload: the problems that a `/tune` body asks for, each with its layer and count."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from convkernels import key as keys
from convkernels.errors import InvalidProblem
from convkernels.problem import Parsed, Problem
from convkernels.vocabulary import OPS, AnyCompute, AnyDtype, AnyLayout, Op, WholeNumber, spelled

MAX_LAYERS = 10_000
MAX_NAME_LENGTH = 200

Ops = Literal[Op, "all"]
AnyOps = Annotated[Ops, BeforeValidator(spelled(Ops))]


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character")
    return text


Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH), AfterValidator(_storable)]


class _Fields(Parsed):
    model_config = ConfigDict(defer_build=True)


class Defaults(_Fields):
    """Values for the fields that a problem leaves out."""

    dtype: AnyDtype | None = None
    layout: AnyLayout | None = None
    compute: AnyCompute | None = None
    op: AnyOps | None = None


class LayerNotes(_Fields):
    """What a layer may say beside the fields of its problem."""

    op: AnyOps = "forward"
    name: Name | None = None
    count: Annotated[WholeNumber, Field(ge=1, le=10**9)] = 1
    needs_input_grad: bool = True
    source: Any = None
    risk: Any = None


class _Heading(_Fields):
    name: Name | None = None
    source: Any = None
    risk: Any = None


class Row(NamedTuple):
    """A layer as it was written, and where: `layers[3]`, `line 7`, or nothing for a lone one."""

    place: str
    fields: object


@dataclass(frozen=True)
class Layer:
    problems: tuple[Problem, ...]
    """One for each op that is wanted."""
    name: str | None = None
    count: int = 1

    @classmethod
    def parse(cls, fields: object, defaults: Mapping[str, object]) -> Self:
        """From a key, or from a problem's fields and a layer's notes, which may have a `key`."""
        if isinstance(fields, str):
            fields = {"key": fields}
        if not isinstance(fields, Mapping):
            raise InvalidProblem("problem", "must be an object with `input` and `filter`, or a key")
        own = {**defaults, **(keys.read(str(fields["key"])) if "key" in fields else {}), **fields}
        own.pop("key", None)
        notes = LayerNotes.parse({key: own.pop(key) for key in _NOTES if key in own})
        if notes.op != "all":
            return cls((Problem.parse({**own, "op": notes.op}),), notes.name, notes.count)
        forward = Problem.parse(own)
        backward = [] if forward.dtype == "int8" else OPS[1 if notes.needs_input_grad else 2 :]
        others = (forward.model_copy(update={"op": op}) for op in backward)
        return cls((forward, *others), notes.name, notes.count)

    def body(self) -> dict[str, Any]:
        fields = self.problems[0].model_dump(mode="json") | {"count": self.count}
        if len(self.problems) > 1:
            fields |= {"op": "all", "needs_input_grad": len(self.problems) == len(OPS)}
        return fields | ({"name": self.name} if self.name else {})


_NOTES = tuple(LayerNotes.model_fields)


@dataclass(frozen=True)
class Entry:
    """One op of one layer."""

    problem: Problem
    layer: int
    """The layer's position in the workload, from 0."""
    name: str | None
    count: int


@dataclass(frozen=True)
class Workload:
    name: str | None
    layers: tuple[Layer, ...]

    @classmethod
    def of(cls, name: str | None, rows: Iterable[Row], defaults: Defaults) -> Self:
        """Raises InvalidProblem, whose field starts with the place of the first bad row."""
        listed = list(islice(rows, MAX_LAYERS + 1))
        if not listed:
            raise InvalidProblem("problems", "there are none")
        if len(listed) > MAX_LAYERS:
            raise InvalidProblem("problems", f"there are more than {MAX_LAYERS:,}")
        given = defaults.model_dump(exclude_none=True)
        layers = []
        for place, fields in listed:
            try:
                layers.append(Layer.parse(fields, given))
            except InvalidProblem as error:
                joint = "." if place.endswith("]") else ": " if place else ""
                raise InvalidProblem(f"{place}{joint}{error.field}", error.cause) from None
        return cls(name, tuple(layers))

    @property
    def entries(self) -> list[Entry]:
        return [
            Entry(problem, index, layer.name, layer.count)
            for index, layer in enumerate(self.layers)
            for problem in layer.problems
        ]

    @property
    def problems(self) -> list[Problem]:
        return [problem for layer in self.layers for problem in layer.problems]

    def body(self) -> dict[str, Any]:
        """A workload file that leaves nothing to defaults: `expand` gives this workload back."""
        return {"name": self.name, "layers": [layer.body() for layer in self.layers]}


def expand(body: object, defaults: Defaults | None = None) -> Workload:
    """Read a problem, `{"problems": [...]}` or `{"name", "layers"}`. Raises InvalidProblem.

    Without an `op`, a workload's layer stands for all ops and any other problem for the forward.
    """
    defaults = defaults or Defaults()
    if isinstance(body, str):
        body = {"key": body}
    if not isinstance(body, Mapping):
        raise InvalidProblem("body", 'must be a problem, a key, {"problems": [...]} or a workload')
    listing = next((key for key in ("layers", "problems") if key in body), None)
    if listing is None:
        return Workload.of(None, [Row("", body)], defaults)
    heading = _Heading.parse({key: value for key, value in body.items() if key != listing})
    if not isinstance(body[listing], list | tuple):
        raise InvalidProblem(listing, "must be a list")
    if listing == "layers" and defaults.op is None:
        defaults = defaults.model_copy(update={"op": "all"})
    rows = (Row(f"{listing}[{index}]", fields) for index, fields in enumerate(body[listing]))
    return Workload.of(heading.name, rows, defaults)
