"""The definition of a convolution, a tap at a time, in float64 on the CPU. It takes every form."""

from collections.abc import Iterator
from itertools import product
from typing import get_args

import numpy as np

from convkernels.algorithms.contract import Algorithm
from convkernels.arrays import Array, rounded
from convkernels.form import Axis, Form, Role, Views
from convkernels.program import Program, Scales
from convkernels.steps.epilogue import apply_epilogue
from convkernels.variant import Attribute, Variant
from convkernels.vocabulary import FLOATS, Layout


class Naive(Algorithm):
    name = "naive"
    summary = "Sums the terms of the definition in float64, and takes any problem."
    devices = ("cpu",)
    dtypes = (*FLOATS, "int8")
    layouts = get_args(Layout)

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        return {"naive", "reproducible"}

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        def run(scales: Scales, *arrays: Array) -> None:
            with np.errstate(all="ignore"):
                _evaluate(form, dict(zip(views, arrays, strict=True)), scales)

        program.numpy(run, "scales", *views.values())


def _evaluate(form: Form, arrays: dict[Role, Array], scales: Scales) -> None:
    def store(role: Role, values: Array) -> None:
        if form.layout == "NCHW4":
            values = np.moveaxis(values.reshape(len(values), -1, 4, *values.shape[2:]), 2, 5)
        dtype = form.bias_dtype if role == "grad_bias" else form.result_dtype
        arrays[role][...] = rounded(values, dtype)

    inputs = {role: _widened(arrays[role]) for role in form.inputs}
    sums = _sums(form, inputs)
    if form.result != "w":
        bias = inputs["bias"][:, None, None, None] if form.bias == "channel" else inputs.get("bias")
        sums = apply_epilogue(form, sums, bias, inputs.get("residual"), scales)
    elif form.bias:
        summed = inputs[form.bias_operand]
        store("grad_bias", summed if form.bias == "full" else summed.sum(axis=(0, 2, 3, 4)))
    store(form.result, sums)


def _widened(array: Array) -> Array:
    if array.ndim == 6:
        array = np.moveaxis(array, 5, 2).reshape(len(array), -1, *array.shape[2:5])
    return array.astype(np.float64, order="C")


def _sums(form: Form, inputs: dict[Role, Array]) -> Array:
    """Each sample has matrix products of its own, so the batch does not affect its bits."""
    tensors = {**inputs, form.result: np.zeros(form.shape(form.result))}
    x = tensors["x"].reshape(form.batch, form.groups, form.x_per_group, -1)
    y = tensors["y"].reshape(form.batch, form.groups, form.y_per_group, -1)
    w = tensors["w"].reshape(form.groups, form.y_per_group, form.x_per_group, -1)
    for tap, in_x, in_y in _terms(form):
        if form.result == "y":
            y[..., in_y] += w[..., tap] @ x[..., in_x]
        elif form.result == "x":
            x[..., in_x] += w[..., tap].mT @ y[..., in_y]
        else:
            w[..., tap] = (y[..., in_y] @ x[..., in_x].mT).sum(axis=0)
    return tensors[form.result]


def _terms(form: Form) -> Iterator[tuple[int, Array, Array]]:
    """Each tap, and the positions of x and y that it joins, all as flat indices."""
    for per_axis in product(*map(_terms_along, form.axes)):
        taps, in_x, in_y = zip(*per_axis, strict=True)
        tap = int(np.ravel_multi_index(taps, form.along("window")))
        yield (
            form.taps - 1 - tap if form.flip else tap,
            np.ravel_multi_index(np.ix_(*in_x), form.along("x")).ravel(),
            np.ravel_multi_index(np.ix_(*in_y), form.along("y")).ravel(),
        )


def _terms_along(axis: Axis) -> Iterator[tuple[int, Array, Array]]:
    in_y = np.arange(axis.y)
    for tap in range(axis.window):
        in_x = in_y * axis.stride + tap * axis.dilation - axis.pad
        inside = (in_x >= 0) & (in_x < axis.x)
        if inside.any():
            yield tap, in_x[inside], in_y[inside]
