"""Problem: one convolution or inner product, as a caller describes it."""

import json
from collections.abc import Mapping
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from convkernels import key as keys
from convkernels.errors import InvalidProblem
from convkernels.vocabulary import (
    Activation,
    AnyCompute,
    AnyDtype,
    AnyLayout,
    AnyOp,
    Dtype,
    Kind,
    Mode,
    WholeNumber,
    items,
    spelled,
    whole_number,
)

# Kernels keep a coordinate along one axis in 32 bits, with room for a tile beyond the end.
MAX_EXTENT = 2**30
MAX_ELEMENTS = 2**48

Pairs = tuple[tuple[int, int], ...]


def _read_padding(value: object) -> Any:
    if isinstance(value, str) and value.strip().lower() in ("same", "valid"):
        return "same" if value.strip().lower() == "same" else ((0, 0),)
    if isinstance(value, str) and sum(map(value.count, "[(")) > 1:
        listed = json.loads(f"[{value[:200]}]".translate(str.maketrans("()", "[]")))
        value = listed[0] if len(listed) == 1 else listed
    pairs = []
    for item in items(value):
        sides = item.split(":") if isinstance(item, str) else items(item)
        if len(sides) not in (1, 2):
            raise ValueError("give a number or a [before, after] pair for each axis")
        pairs.append((whole_number(sides[0]), whole_number(sides[-1])))
    return tuple(pairs)


def _read_bias(value: object) -> Any:
    text = str(value).strip().lower()
    meanings: dict[str, object] = {"full": "full"}
    meanings |= dict.fromkeys(("true", "1", "yes"), True)
    meanings |= dict.fromkeys(("false", "0", "no"), False)
    if text not in meanings:
        raise ValueError(f"{value!r:.60} is not one of false, true, full")
    return meanings[text]


Size = Annotated[WholeNumber, Field(ge=1, le=MAX_EXTENT)]
Sizes = Annotated[tuple[Size, ...], BeforeValidator(items)]


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: Dtype


class Parsed(BaseModel):
    """A model that callers fill in."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, fields: Mapping[str, object]) -> Self:
        """Validate JSON or text values. Raises InvalidProblem."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidProblem.of(error) from None


class Problem(Parsed):
    """Shapes are in PyTorch's logical order whatever the layout, and describe the forward op.

    Validation normalises: every spelling becomes its full name, each per-axis field gets one entry
    an axis, `padding` becomes `[before, after]` pairs, and the dtypes left out are filled in.
    """

    kind: Annotated[Kind, BeforeValidator(spelled(Kind))] = "convolution"
    op: AnyOp = "forward"
    input: Sizes = Field(description="[N, C, *spatial]")
    filter: Sizes = Field(description="[K, C/groups, *window]; transposed: [C, K/groups, *window]")
    stride: Sizes = (1,)
    dilation: Sizes = (1,)
    padding: Annotated[Pairs | Literal["same"], BeforeValidator(_read_padding)] = ((0, 0),)
    groups: Size = 1
    transposed: bool = False
    output_padding: Annotated[
        tuple[Annotated[WholeNumber, Field(ge=0, le=MAX_EXTENT)], ...], BeforeValidator(items)
    ] = (0,)
    mode: Annotated[Mode, BeforeValidator(spelled(Mode))] = "cross_correlation"
    dtype: AnyDtype = "float32"
    bias_dtype: AnyDtype = Field("float32", description="default: dtype, or float32 for int8")
    output_dtype: AnyDtype = Field("float32", description="default: dtype")
    compute: AnyCompute = "float32"
    layout: AnyLayout = "channels_first"
    bias: Annotated[bool | Literal["full"], BeforeValidator(_read_bias)] = False
    residual: bool = False
    activation: Annotated[Activation, BeforeValidator(spelled(Activation))] = "identity"

    @classmethod
    def from_key(cls, key: str) -> Self:
        return cls.parse(keys.read(key))

    def replace(self, **changes: object) -> Self:
        """A changed and validated copy. Dtypes that were defaults follow a new `dtype`."""
        return self.parse({**keys.read(self.key), **changes})

    @property
    def key(self) -> str:
        return keys.write(self.__dict__)

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.input) - 2

    @property
    def pads(self) -> Pairs:
        assert not isinstance(self.padding, str)
        return self.padding

    @property
    def output(self) -> tuple[int, ...]:
        """The forward output's logical shape."""
        if self.kind == "inner_product":
            return (self.input[0], self.filter[0])
        axes = zip(
            self.input[2:], self._spans, self.stride, self.pads, self.output_padding, strict=True
        )
        if self.transposed:
            sizes = [(n - 1) * s + span - sum(pad) + extra for n, span, s, pad, extra in axes]
            return (self.input[0], self.filter[1] * self.groups, *sizes)
        sizes = [(n + sum(pad) - span) // s + 1 for n, span, s, pad, _ in axes]
        return (self.input[0], self.filter[0], *sizes)

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The tensors that the op reads, by name, with their logical shapes."""
        data, weights = Tensor(self.input, self.dtype), Tensor(self.filter, self.dtype)
        if self.op == "backward_data":
            return {"grad_output": Tensor(self.output, self.dtype), "filter": weights}
        if self.op == "backward_filter":
            return {"input": data, "grad_output": Tensor(self.output, self.dtype)}
        residual = {"residual": Tensor(self.output, self.output_dtype)} if self.residual else {}
        return {"input": data, "filter": weights, **self._bias("bias"), **residual}

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors that the op writes."""
        if self.op == "backward_data":
            return {"grad_input": Tensor(self.input, self.output_dtype)}
        if self.op == "backward_filter":
            return {
                "grad_filter": Tensor(self.filter, self.output_dtype),
                **self._bias("grad_bias"),
            }
        return {"output": Tensor(self.output, self.output_dtype)}

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape in memory and on the wire: its layout's own axis order."""
        shape = {**self.inputs, **self.outputs}[name].shape
        if len(shape) <= 2 or self.layout == "channels_first":
            return shape
        if self.layout == "channels_last":
            return (shape[0], *shape[2:], shape[1])
        return (shape[0], shape[1] // 4, *shape[2:], 4)

    def _bias(self, name: str) -> dict[str, Tensor]:
        shape = self.output if self.bias == "full" else self.output[1:2]
        return {name: Tensor(shape, self.bias_dtype)} if self.bias else {}

    @property
    def _spans(self) -> list[int]:
        return [(f - 1) * d + 1 for f, d in zip(self.filter[2:], self.dilation, strict=True)]

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self._check_channels()
        self._settle_axes()
        self._settle_dtypes()
        output = self.output
        if self.kind == "inner_product":
            self._check_inner_product()
        else:
            self._check_extents(output)
        for field, shape in (("input", self.input), ("filter", self.filter), ("output", output)):
            if prod(shape) > MAX_ELEMENTS:
                raise InvalidProblem(field, "has more than 2^48 elements")
        return self

    def _check_channels(self) -> None:
        least = 0 if self.kind == "inner_product" else 1
        if not least <= self.rank <= 3:
            raise InvalidProblem("input", f"must be [N, C] and {least} to 3 spatial sizes")
        if len(self.filter) != len(self.input):
            raise InvalidProblem("filter", f"must have {len(self.input)} axes, like input")
        wanted = self.filter[0] if self.transposed else self.filter[1] * self.groups
        if self.input[1] != wanted:
            raise self._channel_mismatch(wanted)
        if self.filter[0] % self.groups:
            raise InvalidProblem(
                "groups", f"{self.groups} does not divide {self.filter[0]} channels"
            )
        per_group = (self.filter[1], self.filter[0] // self.groups)
        vectorised = per_group[:1] if self.kind == "inner_product" else per_group
        if self.layout == "NCHW4" and any(channels % 4 for channels in vectorised):
            raise InvalidProblem("layout", "NCHW4 needs each group's channels to divide by 4")

    def _channel_mismatch(self, wanted: int) -> InvalidProblem:
        source = "filter[0]" if self.transposed else "filter[1] * groups"
        cause = f"takes {wanted} channels ({source}), but input has {self.input[1]}"
        if self.input[-1] in (wanted, self.filter[-1] * self.groups):
            field, shape = "input", self.input
        elif self.input[1] == self.filter[-1] * self.groups and self.filter[1] == self.filter[-2]:
            field, shape = "filter", self.filter
        elif self.input[1] % self.groups:
            return InvalidProblem(
                "groups", f"{self.groups} does not divide {self.input[1]} channels"
            )
        else:
            return InvalidProblem("filter", cause)
        logical = [shape[0], shape[-1], *shape[1:-1]]
        hint = f"If {list(shape)} is in channels-last (NHWC) order, write it as {logical}"
        return InvalidProblem(field, f"the filter {cause}. {hint}, whatever the layout")

    def _settle_axes(self) -> None:
        for field in ("stride", "dilation", "output_padding", "padding"):
            value = getattr(self, field)
            if value == "same":
                value = self._same_padding()
            elif len(value) == 1:
                value = value * self.rank
            elif len(value) != self.rank:
                raise InvalidProblem(
                    field, f"has {len(value)} entries; give one, or {self.rank}: one a spatial axis"
                )
            self.__dict__[field] = value

    def _same_padding(self) -> Pairs:
        if self.transposed:
            raise InvalidProblem("padding", "'same' is not defined for a transposed convolution")
        axes = zip(self.input[2:], self._spans, self.stride, strict=True)
        totals = [max((n - 1) // s * s + span - n, 0) for n, span, s in axes]
        return tuple((total // 2, total - total // 2) for total in totals)

    def _settle_dtypes(self) -> None:
        integer = self.dtype == "int8"
        if self.dtype == "int32":
            raise InvalidProblem("dtype", "int32 is only an output_dtype")
        if integer and self.op != "forward":
            raise InvalidProblem("op", "int8 has only the forward op")
        if self.layout == "NCHW4" and not integer:
            raise InvalidProblem("layout", "NCHW4 is for int8 only")
        for field, default in keys.dtype_defaults(self.dtype).items():
            if field not in self.model_fields_set:
                self.__dict__[field] = default
        if integer and self.compute == "float32":
            self.__dict__["compute"] = "int32"
        allowed: dict[str, set[str]] = {
            "bias_dtype": {self.dtype, "float32"},
            "output_dtype": {self.dtype, "float32", *(["int32"] if integer else [])},
            "compute": {"int32"} if integer else {"float32", "tf32", "float16"},
        }
        for field, values in allowed.items():
            if getattr(self, field) not in values:
                raise InvalidProblem(
                    field, f"must be {' or '.join(sorted(values))} for {self.dtype}"
                )

    def _check_inner_product(self) -> None:
        if self.filter[2:] != self.input[2:]:
            raise InvalidProblem("filter", "an inner product's filter must cover its input")
        for field in ("stride", "dilation", "padding", "output_padding"):
            if getattr(self, field) != Problem.model_fields[field].default * self.rank:
                raise InvalidProblem(field, "does not apply to an inner product")
        for field in ("groups", "transposed", "mode"):
            if getattr(self, field) != Problem.model_fields[field].default:
                raise InvalidProblem(field, "does not apply to an inner product")

    def _check_extents(self, output: tuple[int, ...]) -> None:
        if output[1] > MAX_EXTENT:
            raise InvalidProblem("filter", "gives more than 2^30 output channels")
        for axis, (size, span) in enumerate(zip(self.input[2:], self._spans, strict=True)):
            where, pad, extra = f"spatial axis {axis}", self.pads[axis], self.output_padding[axis]
            if extra and not self.transposed:
                raise InvalidProblem("output_padding", "applies only to a transposed convolution")
            if extra >= max(self.stride[axis], self.dilation[axis]):
                raise InvalidProblem("output_padding", "must be smaller than stride or dilation")
            if output[2 + axis] < 1 and self.transposed:
                raise InvalidProblem("padding", f"leaves no output on {where}")
            if output[2 + axis] < 1:
                raise InvalidProblem(
                    "filter",
                    f"spans {span} on {where}, more than the padded input's {size + sum(pad)}",
                )
            if max(max(size, output[2 + axis]) + sum(map(abs, pad)), span) > MAX_EXTENT:
                raise InvalidProblem("padding", f"{where} extends over more than 2^30 positions")
