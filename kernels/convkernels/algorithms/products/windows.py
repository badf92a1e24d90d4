"""Between x and its windows, as [group, sample, *position, channel, *tap]: unfold and fold."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convkernels.arrays import Array
from convkernels.form import Axis, Form, Views
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.copy import copy
from convkernels.steps.epilogue import epilogue_arguments, epilogue_constants
from convkernels.steps.finish import finish, place_for_sums
from convkernels.steps.move import THREADS, Bound
from convkernels.view import View

POSITION, CHANNEL, TAP, RANK = 2, 5, 6, 9


class Landing(NamedTuple):
    """The positions that one tap joins along one axis."""

    tap: int
    x_start: int
    y_start: int
    positions: int


def landings(form: Form) -> Iterator[tuple[Landing, ...]]:
    """For each tap that reaches x at all, where it does on each axis."""

    def along(axis: Axis) -> Iterator[Landing]:
        for tap in range(axis.window):
            shift = axis.pad - tap * axis.dilation
            first = max(0, -(-shift // axis.stride))
            end = min(axis.y, -(-(axis.x + shift) // axis.stride))
            if first < end:
                yield Landing(tap, first * axis.stride - shift, first, end - first)

    return product(*map(along, form.axes))


def reads_padding(form: Form) -> bool:
    return any(axis.pad > 0 or axis.pad_after > 0 for axis in form.axes)


def overlaps(form: Form) -> bool:
    """Whether one window reaches into the next."""
    return any(axis.y > 1 and axis.span > axis.stride for axis in form.axes)


def by_group(form: Form, tensor: View) -> View:
    """x or y as [group, sample, *position, channel]."""
    return tensor.split(1, form.groups, tensor.shape[1] // form.groups).permute(1, 0, 3, 4, 5, 2)


def unfolded(form: Form, x: View) -> tuple[View, list[Bound]]:
    """A view of the windows, and the bounds outside which it is padding and must not be read."""
    view = by_group(form, x)
    tap_steps = (axis.dilation * step for axis, step in zip(form.axes, x.strides[2:], strict=True))
    shape, bounds = (*view.shape, *form.along("window")), []
    view = replace(view, shape=shape, strides=(*view.strides, *tap_steps))
    for i, axis in enumerate(form.axes):
        view = view.narrow(POSITION + i, -axis.pad, axis.y, axis.stride)
        steps = {POSITION + i: axis.stride, TAP + i: axis.dilation}
        bounds.append(Bound.on(RANK, steps, -axis.pad, axis.x))
    return view, [bound for bound in bounds if not bound.always_holds(view.shape)]


def folds_by_copy(form: Form) -> bool:
    """Whether each element of x comes from one column at most, in a pattern that a view has."""
    return not overlaps(form) and all(a.dilation == 1 and a.stride <= 2 * a.x for a in form.axes)


def fold(program: Program, form: Form, columns: View, views: Views) -> None:
    """Write x, epilogue included, from what each window contributes to it."""
    if program.target.kind == "cuda" and not folds_by_copy(form):
        _launch_fold(program, form, columns, views)
        return
    sums = place_for_sums(program, form, views, columns.dtype)
    if folds_by_copy(form):
        _spread(program, form, columns, sums)
    else:
        program.numpy(_add_up, form, columns, by_group(form, sums))
    finish(program, form, sums, views)


def _spread(program: Program, form: Form, columns: View, x: View) -> None:
    """Cover x with windows as wide as the stride. What the real ones lack is zero."""
    covering, zero = [], []
    for i, axis in enumerate(form.axes):
        width = axis.stride if axis.y > 1 else axis.window
        first, last = axis.pad // width, (axis.x - 1 + axis.pad) // width
        covering.append(Axis(axis.x, last - first + 1, width, width, 1, axis.pad - first * width))
        columns = columns.narrow(POSITION + i, first, last - first + 1).narrow(TAP + i, 0, width)
        zero += [Bound.on(RANK, {POSITION + i: 1}, first, axis.y)]
        zero += [Bound.on(RANK, {TAP + i: 1}, 0, axis.window)]
    target, skip = unfolded(form.but(axes=tuple(covering)), x)
    copy(program, columns, target, zero=zero, skip=skip)


def _add_up(form: Form, columns: Array, x: Array) -> None:
    x[...] = 0
    for landing in landings(form):
        steps = zip(landing, form.along("stride"), strict=True)
        in_x = (slice(at.x_start, at.x_start + at.positions * step, step) for at, step in steps)
        in_y = (slice(at.y_start, at.y_start + at.positions) for at in landing)
        in_columns: tuple[Any, ...] = (..., *in_y, slice(None), *(at.tap for at in landing))
        with np.errstate(all="ignore"):
            x[:, :, *in_x] += columns[in_columns]


def _launch_fold(program: Program, form: Form, columns: View, views: Views) -> None:
    x = views["x"]
    constants: dict[str, Constant] = {
        **epilogue_constants(form),
        **{field.upper(): form.along(field) for field in Axis._fields},
        "Column": columns.dtype,
        "THREADS": THREADS,
        "PER_GROUP": form.x_per_group,
        "SHAPE": x.shape,
        "X_STRIDES": x.strides,
        "ORDER": tuple(sorted(range(5), key=lambda axis: abs(x.strides[axis]))),
        "COLUMN_STRIDES": columns.strides,
    }
    kernel = Kernel(Path(__file__).with_name("fold.cu"), "fold", constants)
    grid = [-(-x.size // THREADS)]
    program.launch(kernel, grid, [THREADS], columns, x, *epilogue_arguments(form, views))
