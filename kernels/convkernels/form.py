"""Form: the canonical shape of a problem, and all that an algorithm sees of it.

Three tensors take part in a convolution: the image x [N, C, D, H, W], the filter w [K, C/groups,
*window] and the features y [N, K, *y_size]. Each term joins one element of each:

    x[n, group * C/groups + c, o * stride + tap * dilation - pad]    w[k, c, tap]    y[n, k, o]

and exists only where x's position is in range. A form names the tensor that is computed from the
other two. So a transposed forward computes x, and padding after the end, output padding and
cropping are all implied by the two sizes. There are always three spatial axes; unused ones lead.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import gcd, prod
from typing import Any, Literal, NamedTuple, Self

from convkernels.problem import Problem
from convkernels.view import View
from convkernels.vocabulary import Activation, Compute, Dtype, Layout

Operand = Literal["x", "w", "y"]
Role = Literal["x", "w", "y", "bias", "residual", "grad_bias"]
Views = dict[Role, View]
Triple = tuple[int, int, int]

AXIS_ORDER: dict[Layout, tuple[int, ...]] = {
    "channels_first": (0, 1, 2, 3, 4),
    "channels_last": (0, 2, 3, 4, 1),
    "NCHW4": (0, 1, 2, 3, 4, 5),
}


class Axis(NamedTuple):
    """One spatial axis."""

    x: int = 1
    y: int = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    """Before x's first position; negative crops."""

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def pad_after(self) -> int:
        """How far the last window reaches past x's end; negative where it stops short."""
        return (self.y - 1) * self.stride + self.span - self.pad - self.x


_UNUSED = Axis()


@dataclass(frozen=True)
class Form:
    result: Operand
    """y is the forward contraction, x the data gradient, w the filter gradient."""
    batch: int
    groups: int
    x_per_group: int
    y_per_group: int
    axes: tuple[Axis, ...]
    """Depth, height and width."""
    dtype: Dtype
    result_dtype: Dtype
    """Also the residual's."""
    layout: Layout
    compute: Compute = "float32"
    flip: bool = False
    """The filter is stored with its taps reversed on every axis."""
    bias: Literal["channel", "full"] | None = None
    """Added to x or y; when w is computed, the kind of `grad_bias` that is computed with it."""
    bias_dtype: Dtype = "float32"
    bias_operand: Literal["x", "y"] = "y"
    """The tensor whose channels or shape the bias has, and which sums to `grad_bias`."""
    residual: bool = False
    activation: Activation = "identity"

    @classmethod
    def of(cls, problem: Problem) -> Self:
        forward, transposed = problem.op == "forward", problem.transposed
        linear: Operand = "y" if forward != transposed else "x"
        x, y = (problem.output, problem.input) if transposed else (problem.input, problem.output)
        x_per_group, axes = prod(problem.filter[1:]), []
        if problem.kind == "convolution":
            x_per_group, before = problem.filter[1], [pad[0] for pad in problem.pads]
            columns = x[2:], y[2:], problem.filter[2:], problem.stride, problem.dilation, before
            axes = [Axis(*values) for values in zip(*columns, strict=True)]
        bias = problem.bias if problem.op != "backward_data" else False
        return cls(
            result="w" if problem.op == "backward_filter" else linear,
            batch=problem.input[0],
            groups=problem.groups,
            x_per_group=x_per_group,
            y_per_group=problem.filter[0] // problem.groups,
            axes=(*[_UNUSED] * (3 - len(axes)), *axes),
            dtype=problem.dtype,
            result_dtype=problem.output_dtype,
            layout="channels_last" if problem.kind == "inner_product" else problem.layout,
            compute=problem.compute,
            flip=problem.mode == "convolution",
            bias="full" if bias == "full" else "channel" if bias else None,
            bias_dtype=problem.bias_dtype if bias else "float32",
            bias_operand="x" if transposed else "y",
            residual=forward and problem.residual,
            activation=problem.activation if forward else "identity",
        ).canonical()

    def canonical(self) -> Self:
        """Erase the differences that change neither the result nor any tensor's bytes."""
        axes = [
            Axis(x, y, window, stride if y > 1 else 1, dilation if window > 1 else 1, pad)
            for x, y, window, stride, dilation, pad in self.axes
        ]
        axes = [axis for axis in axes if axis != _UNUSED]
        changes: dict[str, Any] = {"axes": (*[_UNUSED] * (3 - len(axes)), *axes)}
        if all(axis.window == 1 for axis in axes):
            changes["flip"] = False
        if not axes and self.layout == "channels_first":
            changes["layout"] = "channels_last"
        if (self.compute, self.dtype) not in (("tf32", "float32"), ("float16", "float16")):
            changes["compute"] = "int32" if self.dtype == "int8" else "float32"
        if not self.bias:
            changes |= {"bias_dtype": "float32", "bias_operand": "y"}
        unchanged = all(getattr(self, name) == value for name, value in changes.items())
        return self if unchanged else replace(self, **changes)

    def but(self, **changes: Any) -> Self:
        """A changed copy. Its axes stay where they are, so views of this form still fit it."""
        return replace(self, **changes)

    def linear(self) -> Self:
        """The bare contraction: no bias, bias gradient, residual or activation."""
        return self.but(
            bias=None, bias_dtype="float32", bias_operand="y", residual=False, activation="identity"
        )

    @cached_property
    def key(self) -> str:
        """Equal for equal forms. Results are stored under it, so its text must not change."""
        axes = "/".join([",".join(map(str, axis)) for axis in self.axes])
        return " ".join([axes if name == "axes" else str(getattr(self, name)) for name in _FIELDS])

    @property
    def x_channels(self) -> int:
        return self.groups * self.x_per_group

    @property
    def y_channels(self) -> int:
        return self.groups * self.y_per_group

    def along(self, field: str) -> Triple:
        """One of Axis's fields for depth, height and width."""
        depth, height, width = (getattr(axis, field) for axis in self.axes)
        return depth, height, width

    @property
    def pointwise(self) -> bool:
        """Whether each position of y meets only the same one of x."""
        return all(axis == Axis(axis.x, axis.x) for axis in self.axes)

    @property
    def taps(self) -> int:
        return prod(self.along("window"))

    @property
    def rank(self) -> int:
        """The spatial axes in use, at least 1."""
        return next((3 - i for i, axis in enumerate(self.axes) if axis != Axis()), 1)

    @property
    def factors(self) -> tuple[Operand, Operand]:
        """The two tensors that are multiplied."""
        return _FACTORS[self.result]

    @property
    def has_epilogue(self) -> bool:
        """Whether anything but rounding lies between the sum and the result."""
        extras = bool(self.bias) or self.residual or self.activation != "identity"
        return self.result != "w" and (extras or self.dtype == "int8")

    @property
    def flops(self) -> int:
        pixels = self.batch * prod(self.along("y"))
        return 2 * pixels * self.y_channels * self.x_per_group * self.taps

    @property
    def terms(self) -> int:
        """An upper bound on the products that sum to one element of the result."""
        if self.result == "y":
            reach = (min(a.window, -(-a.x // a.dilation)) for a in self.axes)
            return self.x_per_group * prod(reach)
        if self.result == "x":
            reach = (
                min(a.y, -(-a.window * gcd(a.stride, a.dilation) // a.stride)) for a in self.axes
            )
            return self.y_per_group * prod(reach)
        return self.batch * prod(min(a.y, -(-a.x // a.stride)) for a in self.axes)

    def shape(self, operand: Operand) -> tuple[int, ...]:
        """An operand's logical 5-D shape."""
        if operand == "w":
            return (self.y_channels, self.x_per_group, *self.along("window"))
        channels = self.x_channels if operand == "x" else self.y_channels
        return (self.batch, channels, *self.along(operand))

    @property
    def outputs(self) -> tuple[Role, ...]:
        return (self.result, "grad_bias") if self.result == "w" and self.bias else (self.result,)

    @property
    def inputs(self) -> tuple[Role, ...]:
        return tuple(role for role in self._views if role not in self.outputs)

    def views(self) -> Views:
        """Each tensor, packed in its layout, on a buffer named after its role.

        Views are 5-D in logical order, [N, C/4, D, H, W, 4] in NCHW4. A channel bias is 1-D.
        """
        return dict(self._views)

    @property
    def nbytes(self) -> int:
        return sum(view.nbytes for view in self._views.values())

    @cached_property
    def _views(self) -> Views:
        def packed(role: Role, dtype: Dtype, like: Operand) -> View:
            shape = self.shape(like)
            if self.layout == "NCHW4":
                shape = (shape[0], shape[1] // 4, *shape[2:], 4)
            return View.packed(role, dtype, shape, AXIS_ORDER[self.layout])

        views: Views = {role: packed(role, self.dtype, role) for role in self.factors}
        views[self.result] = packed(self.result, self.result_dtype, self.result)
        bias: Role = "grad_bias" if self.result == "w" else "bias"
        if self.bias == "full":
            views[bias] = packed(bias, self.bias_dtype, self.bias_operand)
        elif self.bias:
            views[bias] = View.packed(bias, self.bias_dtype, self.shape(self.bias_operand)[1:2])
        if self.residual:
            views["residual"] = packed("residual", self.result_dtype, self.result)
        return views


_FIELDS = tuple(field.name for field in fields(Form))
_FACTORS: dict[Operand, tuple[Operand, Operand]] = {
    "y": ("x", "w"),
    "x": ("y", "w"),
    "w": ("x", "y"),
}


def roles(problem: Problem) -> dict[str, Role]:
    """The role of each named tensor. Its bytes are those of the form's view, as they are."""
    near: Role = "y" if problem.transposed else "x"
    far: Role = "x" if problem.transposed else "y"
    table: dict[str, Role] = {"input": near, "output": far, "filter": "w"}
    table |= {f"grad_{name}": role for name, role in table.items()}
    table |= {"bias": "bias", "grad_bias": "grad_bias", "residual": "residual"}
    return {name: table[name] for name in (*problem.inputs, *problem.outputs)}
