"""A convolution as the kernels walk it: a grid of positions, each reading a window of an image."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd, prod
from typing import NamedTuple, Self

from convkernels.errors import Unavailable
from convkernels.form import Axis, Form
from convkernels.problem import MAX_EXTENT
from convkernels.steps.division import ceil_div, evenly
from convkernels.target import Target
from convkernels.view import View
from convkernels.vocabulary import FLOATS

UNIT_BYTES = 16
MAX_FOLDED = 64
_MAX_SLIDE = 7

Tile = tuple[int, int, int, int]
"""Positions along batch, depth, height and width."""


class Reach(NamedTuple):
    """One axis. Tap t of position p reads the image at `origin + skip * (p * step + offsets[t])`,
    and adds to the result at `p * phases + lands[t]`. What `skip` passes over is never loaded."""

    positions: int
    step: int = 1
    skip: int = 1
    origin: int = 0
    offsets: tuple[int, ...] = (0,)
    span: int = 1
    phases: int = 1
    lands: tuple[int, ...] = (0,)

    @classmethod
    def of(cls, axis: Axis, backward: bool) -> Self:
        reads = [tap * axis.dilation - axis.pad for tap in range(axis.window)]
        positions, step, phases = axis.y, axis.stride, 1
        if backward:
            positions, step, phases = ceil_div(axis.x, axis.stride), 1, axis.stride
        lands = tuple(read % phases for read in reads)
        if backward:
            reads = [-(read // phases) for read in reads]
        origin = min(reads)
        skip = gcd(step, *(read - origin for read in reads))
        offsets = tuple((read - origin) // skip for read in reads)
        return cls(positions, step // skip, skip, origin, offsets, max(offsets) + 1, phases, lands)

    def extent(self, positions: int) -> int:
        """The pixels that so many neighbouring positions read."""
        return (positions - 1) * self.step + self.span


@dataclass(frozen=True, eq=False)
class Image:
    """A tensor that is read through windows."""

    view: View
    reaches: tuple[Reach, ...]
    groups: int
    """After merging."""
    fold: int = 1
    """Taps along the width that count as channels."""
    fold_gap: int = 0
    wrapped: bool = False
    """The samples count as one long row, so that tiles need not fit a small plane."""
    lined: bool = False
    """It is a copy for warpgroups, which read TF32 only in lines of pixels and do not round it."""

    @classmethod
    def of(
        cls,
        view: View,
        axes: tuple[Axis, ...],
        groups: int,
        fold: int,
        backward: bool = False,
        wraps: bool = True,
    ) -> Self:
        depth, height, width = (Reach.of(axis, backward) for axis in axes)
        pixels = view.shape[0] * axes[2].x
        if not fold and axes == (Axis(), Axis(), Axis(axes[2].x, axes[2].x)) and wraps:
            wrapped = view.shape[0] > 1 and pixels <= MAX_EXTENT
            return cls(
                view, (depth, height, Reach(pixels) if wrapped else width), groups, 1, 0, wrapped
            )
        if not fold:
            return cls(view, (depth, height, width), groups)
        window = len(width.offsets)
        if window == 1 or width.phases > 1 or window * view.shape[1] // groups > MAX_FOLDED:
            raise Unavailable("this window's rows cannot be folded into channels")
        first, second = (width.origin + width.skip * offset for offset in width.offsets[:2])
        folded = Reach(width.positions, 1, width.step * width.skip, first)
        return cls(view, (depth, height, folded), groups, window, second - first)

    @cached_property
    def channels(self) -> int:
        """Of one group."""
        return self.view.shape[1] // self.groups

    @cached_property
    def per_unit(self) -> int:
        return UNIT_BYTES // self.view.item_bytes

    @cached_property
    def units(self) -> int:
        """That one group's channels fill."""
        return ceil_div(self.channels * self.fold, self.per_unit)

    @cached_property
    def taps(self) -> int:
        return prod(len(reach.offsets) for reach in self.reaches)

    @cached_property
    def phase_taps(self) -> list[int]:
        """How many taps land on each phase that has any."""
        return list(Counter(product(*(reach.lands for reach in self.reaches))).values())

    @cached_property
    def slides(self) -> bool:
        """Whether the taps down its window read neighbouring rows, and those overlap."""
        height = self.reaches[1]
        plain = all(reach.phases == 1 for reach in self.reaches)
        return plain and height.step < height.span == len(height.offsets) <= _MAX_SLIDE

    @cached_property
    def grid(self) -> Tile:
        depth, height, width = (reach.positions for reach in self.reaches)
        return 1 if self.wrapped else self.view.shape[0], depth, height, width

    @cached_property
    def planar(self) -> bool:
        return is_planar(self.view)

    @cached_property
    def copy_bytes(self) -> int:
        """The size of the asynchronous copies that can fetch it, or 0."""
        if self.planar or self.fold > 1:
            return 0
        size = widest(self.view, 1, self.channels) * self.view.item_bytes
        return size if size >= 4 else 0

    @cached_property
    def row_vector(self) -> int:
        """How many neighbours along the width one load can take."""
        return widest(self.view, 4) if self.fold == 1 and self.reaches[2].skip == 1 else 1

    @cached_property
    def line_vector(self) -> int:
        """How many pixels one asynchronous copy can take, if no tap shifts them in a row."""
        plain = self.reaches[2].span == self.reaches[2].step == 1
        if not (plain and self.planar and (self.view.item_bytes == 2 or self.lined)):
            return 1
        return gcd(self.row_vector, self.reaches[2].origin)

    @cached_property
    def fold_vector(self) -> int:
        """How many elements of a folded row one load can take."""
        view, skip = self.view, self.reaches[2].skip
        if self.fold == 1 or abs(self.fold_gap) != 1:
            return 1
        if self.planar:
            return widest(view, 4, skip)
        if view.strides[4] != self.channels or self.groups > 1:
            return 1
        rows = view.permute(0, 2, 3, 4, 1).merge(3, 4)
        return widest(rows, 3, skip * self.channels)

    @cached_property
    def loads(self) -> int:
        """The loads that fetch a folded row, or else a unit, through registers."""
        if self.fold == 1:
            return self.per_unit
        together = 1 if self.planar or self.fold_vector == 1 else self.channels
        first = self.reaches[2].origin + min(0, self.fold_gap) * (self.fold - 1)
        length = first * together % self.fold_vector + self.fold * together
        return self.channels // together * ceil_div(length, self.fold_vector)

    @property
    def read_bytes(self) -> int:
        """What is left when whole rows and pixels are skipped."""
        skips = [reach.skip for reach in self.reaches]
        return self.view.nbytes // prod(skips[:2] if self.planar or self.fold > 1 else skips)

    def tile_counts(self, tile: Tile) -> Tile:
        (n, d, h, w), (tn, td, th, tw) = self.grid, tile
        return -(-n // tn), -(-d // td), -(-h // th), -(-w // tw)


def is_planar(view: View) -> bool:
    """Whether neighbouring addresses hold pixels, and not channels."""
    return view.strides[1] != 1 or (view.shape[1] == 1 and view.strides[4] == 1)


def widest(view: View, axis: int, *lengths: int) -> int:
    """The most elements along an axis, dividing `lengths`, that one aligned access can take."""
    if view.strides[axis] != 1:
        return 1
    axes = enumerate(zip(view.shape, view.strides, strict=True))
    others = (stride for index, (size, stride) in axes if index != axis and size > 1)
    aligned = gcd(view.alignment, UNIT_BYTES) // view.item_bytes
    return gcd(aligned, view.shape[axis], *lengths, *others)


def flatten(form: Form, x: View, y: View) -> tuple[tuple[Axis, ...], View, View]:
    """Join the last axes, the batch included, for as long as the window ignores them."""
    axes = [Axis(form.batch, form.batch), *form.axes]
    views = [view.permute(1, 0, 2, 3, 4) for view in (x, y)]
    while len(axes) > 1 and all(axis == Axis(axis.x, axis.x) for axis in axes[-2:]):
        size = axes[-2].x * axes[-1].x
        try:
            joined = [view.merge(len(axes) - 1, len(axes)) for view in views]
        except Unavailable:
            break
        if size > MAX_EXTENT:
            break
        axes[-2:], views = [Axis(size, size)], joined
    while len(axes) < 4:
        place = 0 if len(axes) == 1 else 1
        axes.insert(place, Axis())
        views = [view.broadcast(place + 1) for view in views]
    x, y = (view.permute(1, 0, 2, 3, 4) for view in views)
    return tuple(axes[1:]), x, y


def has_warpgroups(form: Form, target: Target) -> bool:
    return target.architecture == 90 and form.dtype in FLOATS


def merged_groups(form: Form) -> int:
    """How many groups count as one, so that together they fill eight columns."""
    room = 8 // max(form.x_per_group, form.y_per_group)
    return max(count for count in range(1, max(room, 1) + 1) if form.groups % count == 0)


def tiles_of(image: Image, capacity: int, multiple: int = 1) -> Iterator[Tile]:
    """Tiles worth considering, of at most `capacity` positions and a `multiple` of so many."""
    batch, depth, height, width = image.grid
    widths = {2**power for power in range(2, 11) if 2**power < 2 * width}
    widths |= {ceil_div(width, parts * grain) * grain for parts in (1, 2, 3) for grain in (1, 8)}
    widths |= {ceil_div(width, ceil_div(width, capacity) * 8) * 8, ceil_div(width, 16) * 16}
    for w in (w for w in widths if w <= capacity):
        most, grain = evenly(height, capacity // w), multiple // gcd(multiple, w)
        heights = {most, ceil_div(most, grain) * grain, most // grain * grain, 1, 2, 4, 8, 16}
        heights |= {ceil_div(height, parts) for parts in (2, 3)}
        for h in (h for h in heights if 0 < h < min(2 * height, capacity // w + 1)):
            d = evenly(depth, capacity // (w * h))
            n = evenly(batch, capacity // (w * h * d))
            n -= n % (multiple // gcd(multiple, w * h * d))
            if n:
                yield n, d, h, w


def column_splits(channels: int) -> list[tuple[int, int]]:
    """Warps across a block, and eights of channels for each, that waste little. Widest first."""
    total, splits = ceil_div(channels, 8), []
    for most, each in (
        (32, 8),
        (16, 16),
        (16, 8),
        (16, 4),
        (8, 8),
        (8, 4),
        (4, 4),
        (4, 2),
        (2, 2),
        (1, 1),
    ):
        block = evenly(total, most)
        splits.append((ceil_div(block, each), evenly(block, each)))
    return list(dict.fromkeys(splits))
