"""Tensors and axes as geometry.cuh takes them."""

from collections.abc import Sequence

from convkernels.form import Form, Views
from convkernels.steps.walk import NARROW_LIMIT, Loop
from convkernels.view import ALIGNMENT, View

# Rows of a tile and finished loops stand up to this many strides or dilations outside a tensor.
_OVERSHOOT = 8


def stride_fields(view: View) -> list[int]:
    """The fields of a Strides."""
    outer, channel, depth, height, width, *within_four = view.strides
    channels = [channel, *within_four] if within_four else [4 * channel, channel]
    return [outer, *channels, depth, height, width]


def axis_fields(form: Form) -> list[int]:
    """The fields of an Axis[3]."""
    return [field for axis in form.axes for field in axis]


def counter(size: int, track: int, step: int = 1) -> Loop:
    """A loop that moves one of six coordinates."""
    return Loop(size, tuple(step * (index == track) for index in range(6)))


def runs_along_channels(view: View) -> bool:
    """Whether neighbouring channels lie closer in memory than neighbouring positions."""
    steps = [abs(view.strides[axis]) for axis in (2, 3, 4) if view.shape[axis] > 1]
    return view.shape[1] > 1 and all(abs(view.strides[1]) < step for step in steps)


def has_packs(view: View, per_group: int, size: int) -> bool:
    """Whether a group's channels can be loaded `size` at a time."""
    outer, four, one, *along = stride_fields(view)
    aligned = all(step % size == 0 for step in (per_group, outer, four * size // 4, *along))
    return one == 1 and aligned and view.alignment >= min(size * view.item_bytes, ALIGNMENT)


def needs_64_bits(form: Form, views: Views, counts: Sequence[int]) -> bool:
    """Whether an offset, a coordinate or one of the counts can come near 2^31."""
    beyond = [_OVERSHOOT * max(axis.stride, axis.dilation) for axis in form.axes]
    offsets = [
        view.span + sum(n * abs(step) for n, step in zip(beyond, view.strides[2:], strict=False))
        for view in views.values()
    ]
    coordinates = [
        axis.x + axis.y * axis.stride + axis.span + abs(axis.pad) + n
        for axis, n in zip(form.axes, beyond, strict=True)
    ]
    return max(*offsets, *coordinates, *counts) >= NARROW_LIMIT
