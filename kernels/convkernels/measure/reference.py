"""The float64 evaluation that everything else is held against. It shares no code with any
algorithm's contraction, and the tests hold it against PyTorch."""

from collections.abc import Mapping
from itertools import product

import numpy as np

from convkernels.arrays import Array, array_at
from convkernels.form import Axis, Form, Role
from convkernels.plan import UNSCALED
from convkernels.program import Scales
from convkernels.steps.epilogue import apply_epilogue


def logical(form: Form, role: Role, stored: Array) -> Array:
    """A tensor's stored elements as float64 in the form's logical order, 5-D but for a bias."""
    view = form.views()[role]
    stored = np.ascontiguousarray(stored)
    assert stored.nbytes == view.nbytes
    with np.errstate(invalid="ignore"):
        values = array_at(stored.ctypes.data, view).astype(np.float64)
    if values.ndim == 6:
        values = np.moveaxis(values, 5, 2).reshape(len(values), -1, *values.shape[2:5])
    return values


def reference(
    form: Form, inputs: Mapping[Role, Array], scales: Scales = UNSCALED
) -> dict[Role, Array]:
    """The unrounded outputs for logical inputs."""
    with np.errstate(all="ignore"):
        sums = _contract(form, inputs)
        if form.result != "w":
            bias = inputs.get("bias")
            if bias is not None and form.bias == "channel":
                bias = bias.reshape(-1, 1, 1, 1)
            return {form.result: apply_epilogue(form, sums, bias, inputs.get("residual"), scales)}
        outputs: dict[Role, Array] = {"w": sums}
        if form.bias:
            summed = inputs[form.bias_operand]
            outputs["grad_bias"] = summed if form.bias == "full" else summed.sum(axis=(0, 2, 3, 4))
        return outputs


def joined(axis: Axis, tap: int) -> tuple[slice, slice] | None:
    """The positions of x and of y that a tap joins."""
    shift = tap * axis.dilation - axis.pad
    first, last = (
        max(0, -(shift // axis.stride)),
        min(axis.y - 1, (axis.x - 1 - shift) // axis.stride),
    )
    if first > last:
        return None
    x = slice(first * axis.stride + shift, last * axis.stride + shift + 1, axis.stride)
    return x, slice(first, last + 1)


def _contract(form: Form, inputs: Mapping[Role, Array]) -> Array:
    result = np.zeros(form.shape(form.result))
    tensors = {**inputs, form.result: result}
    x, y = (tensors[r].reshape(form.batch, form.groups, -1, *form.along(r)) for r in ("x", "y"))
    w = tensors["w"].reshape(form.groups, form.y_per_group, *form.shape("w")[1:])
    if form.flip:
        w = w[..., ::-1, ::-1, ::-1]
    subscripts = {"x": "ngcdhw", "w": "gkc", "y": "ngkdhw"}
    first, second = form.factors
    equation = f"{subscripts[first]},{subscripts[second]}->{subscripts[form.result]}"
    landing = [
        [(tap, *pair) for tap in range(axis.window) if (pair := joined(axis, tap))]
        for axis in form.axes
    ]
    for per_axis in product(*landing):
        tap, in_x, in_y = zip(*per_axis, strict=True)
        parts = {"x": x[(..., *in_x)], "w": w[(..., *tap)], "y": y[(..., *in_y)]}
        wide = form.x_per_group * form.y_per_group >= 64
        parts[form.result] += np.einsum(equation, parts[first], parts[second], optimize=wide)
    return result
