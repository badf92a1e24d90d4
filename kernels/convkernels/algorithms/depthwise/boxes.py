"""Where a box of a tensor lies in shared memory, and how wide its reads can be. See box.cuh."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convkernels.errors import Unavailable
from convkernels.form import AXIS_ORDER
from convkernels.program import Constant
from convkernels.steps.division import ceil_div
from convkernels.view import View
from convkernels.vocabulary import Layout

BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH = range(5)
PIECE_BYTES = 16


class Padding(NamedTuple):
    """Pieces of 16 bytes that are left free after each step along an axis."""

    axis: int = BATCH
    pieces: int = 0
    after_a_column: int = 0
    """Likewise for the width, in channels-last."""


NO_PADDING = Padding()


class Box(NamedTuple):
    view: View
    extent: tuple[int, ...]
    pitch: tuple[int, ...]
    run: int
    """The place, in memory order, from which the axes are contiguous."""
    run_bytes: int
    aligned: bool
    shared_bytes: int

    @property
    def runs(self) -> int:
        return prod(self.extent) * self.view.item_bytes // self.run_bytes

    @property
    def pieces(self) -> int:
        slack = 0 if self.aligned else PIECE_BYTES - self.view.item_bytes
        return self.runs * ceil_div(self.run_bytes + slack, PIECE_BYTES)

    def constants(self, name: str, staged: bool) -> dict[str, Constant]:
        values: dict[str, Constant] = {
            "SIZE": self.view.shape,
            "STRIDE": self.view.strides,
            "EXTENT": self.extent,
            "PITCH": self.pitch,
            "RUN": self.run,
            "ALIGNED": self.aligned,
            "BYTES": self.shared_bytes if staged else 0,
            "STAGED": staged,
        }
        return {f"{name}_{field}": value for field, value in values.items()}


def regular(view: View, layout: Layout) -> View:
    """The view with packed strides on its axes of size 1. Raises Unavailable if it has no runs."""
    strides, step = list(view.strides), 1
    for axis in reversed(AXIS_ORDER[layout]):
        if view.shape[axis] == 1:
            strides[axis] = step
        step = strides[axis] * view.shape[axis]
    if strides[AXIS_ORDER[layout][-1]] != 1 or min(strides) < 1:
        raise Unavailable(f"needs its tensors' axes in {layout} order")
    fields = view.buffer, view.dtype, view.shape, tuple(strides)
    return View(*fields, view.offset_bytes, view.buffer_alignment)


def lay_out(
    view: View, layout: Layout, extent: Sequence[int], steady_channels: bool, padding: Padding
) -> Box:
    """`steady_channels`: boxes start at multiples of their extent in channels, or end the axis."""
    order, shape, strides = AXIS_ORDER[layout], view.shape, view.strides
    piece = PIECE_BYTES // view.item_bytes
    gaps = [0] * len(order)
    gaps[padding.axis] += padding.pieces * piece
    gaps[WIDTH] += padding.after_a_column * piece
    run, pitch = len(order) - 1, list(strides)
    while run and not gaps[order[run - 1]]:
        inner, outer = order[run], order[run - 1]
        if extent[inner] < shape[inner] or strides[outer] != strides[inner] * shape[inner]:
            break
        run -= 1
    axis = order[run]
    length = extent[axis] * strides[axis]
    steady = axis == BATCH or (axis == CHANNEL and steady_channels) or extent[axis] == shape[axis]
    ends = [length, shape[axis] * strides[axis]] if steady else [strides[axis]]
    ends += [strides[outer] for outer in order[:run] if shape[outer] > 1]
    aligned = view.alignment % PIECE_BYTES == 0 and all(end % piece == 0 for end in ends)
    # Neighbouring runs must not share a piece.
    slack = 0 if aligned else piece - 1
    total = length + slack
    for place in reversed(range(run)):
        outer = order[place]
        pitch[outer] = total + (strides[outer] - total) % piece
        if extent[outer] > 1:
            pitch[outer] += gaps[outer]
            total = pitch[outer] * extent[outer]
    size = ceil_div((total + slack) * view.item_bytes, PIECE_BYTES) * PIECE_BYTES
    return Box(view, tuple(extent), tuple(pitch), run, length * view.item_bytes, aligned, size)


def require_vectors(view: View, vector: int) -> None:
    if widest_access(view) < min(vector, PIECE_BYTES // view.item_bytes):
        raise Unavailable(f"needs its tensors aligned to {vector} channels")


def widest_access(view: View, *steps: int) -> int:
    """The most elements that one aligned access can take, if addresses move by these steps."""
    grain = max(1, min(PIECE_BYTES, view.alignment) // view.item_bytes)
    moves = [stride for stride, size in zip(view.strides, view.shape, strict=True) if size > 1]
    while any(step % grain for step in (*steps, *(move for move in moves if move > 1))):
        grain //= 2
    return grain
