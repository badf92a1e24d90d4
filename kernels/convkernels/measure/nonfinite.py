"""Where to plant an Inf or a NaN, and which outputs it has to reach."""

from math import prod
from typing import NamedTuple

import numpy as np

from convkernels.arrays import Array
from convkernels.form import Axis, Form, Operand
from convkernels.measure.places import grid

_MOST_AN_AXIS = 6


class Plant(NamedTuple):
    place: Array
    """One place of the first factor."""
    value: float
    touched: list[Array]
    """The outputs that it touches are all combinations of these coordinates."""

    @property
    def sampled(self) -> Array:
        """Some of the outputs that it touches."""
        ranks = [np.linspace(0, axis.size - 1, _MOST_AN_AXIS, dtype=int) for axis in self.touched]
        return grid([axis[rank] for axis, rank in zip(self.touched, ranks, strict=True)])


def plants(form: Form) -> list[Plant]:
    """The first and the last element of one sample that take part in any term.

    They lie next to other samples in memory, and next to the padding.
    """
    if form.dtype == "int8" or not all(_landing(axis)[0].size for axis in form.axes):
        return []
    # An activation may turn Inf into a number, but none may do that to NaN.
    last_value = np.inf if form.activation == "identity" else np.nan
    return [_plant(form, False, np.nan), _plant(form, True, last_value)]


def count_touched(first: Plant, last: Plant) -> int:
    """The outputs that either touches."""
    by_both = list(map(np.intersect1d, first.touched, last.touched))
    sizes = [prod(axis.size for axis in axes) for axes in (first.touched, last.touched, by_both)]
    return sizes[0] + sizes[1] - sizes[2]


def _plant(form: Form, last: bool, value: float) -> Plant:
    sample, group = form.batch // 2, (form.groups - 1) * last
    x_channels = group * form.x_per_group + np.arange(form.x_per_group)
    y_channels = group * form.y_per_group + np.arange(form.y_per_group)
    channel = (y_channels if form.result == "x" else x_channels)[-last]
    reached: list[Array] = [np.array([sample]), x_channels if form.result == "x" else y_channels]
    if form.result == "w":
        reached = [y_channels, np.array([channel % form.x_per_group])]
    place = [sample, channel]
    for axis in form.axes:
        position, joined = _joins(axis, form.factors[0], last, form.flip)
        place.append(position)
        reached.append(joined[form.result])
    return Plant(np.array([place]), value, reached)


def _landing(axis: Axis) -> tuple[Array, Array, Array]:
    """The taps that join any positions, and the first and last position of y for each."""
    taps = np.arange(axis.window)
    shift = taps * axis.dilation - axis.pad
    first = np.maximum(0, -(shift // axis.stride))
    last = np.minimum(axis.y - 1, (axis.x - 1 - shift) // axis.stride)
    lands = first <= last
    return taps[lands], first[lands], last[lands]


def _joins(
    axis: Axis, planted: Operand, last: bool, flip: bool
) -> tuple[int, dict[Operand, Array]]:
    """The planted tensor's outermost position in use, and the terms that it is part of."""
    taps, first_y, last_y = _landing(axis)
    y = last_y if last else first_y
    terms: dict[Operand, Array] = {
        "x": y * axis.stride + taps * axis.dilation - axis.pad,
        "w": axis.window - 1 - taps if flip else taps,
        "y": y,
    }
    position = int(terms[planted].max() if last else terms[planted].min())
    return position, {name: at[terms[planted] == position] for name, at in terms.items()}
