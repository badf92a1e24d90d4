"""A variant's parameters, and the block of threads that they make of a form's tiles."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

from convkernels.algorithms.depthwise import boxes
from convkernels.algorithms.depthwise.boxes import (
    BATCH,
    DEPTH,
    HEIGHT,
    NO_PADDING,
    WIDTH,
    Box,
    Padding,
)
from convkernels.algorithms.depthwise.sweep import Sweep
from convkernels.algorithms.depthwise.tile import Shape, Tile
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.steps.division import ceil_div
from convkernels.view import View

WARP, MAX_THREADS, SM_REGISTERS, SM_THREADS = 32, 1024, 65536, 2048
# The axes that tiles are counted along.
SPOT_AXES = (BATCH, DEPTH, HEIGHT, WIDTH)


def most_threads(tile: Tile) -> int:
    """That an SM has registers for. Each of its four schedulers has a quarter of them."""
    return SM_REGISTERS // 4 // (ceil_div(tile.registers, 8) * 8 * WARP) * 4 * WARP


class Parameters(NamedTuple):
    vector: int
    """Channels a thread."""
    tile_h: int
    tile_w: int
    unroll_h: int
    unroll_w: int
    channels: int
    """Channels a block."""
    box_n: int
    box_d: int
    box_h: int
    """In tiles, as is `box_w`."""
    box_w: int
    slots: int
    """The seats that share the tiles of a box's channel."""
    stages: int
    """Boxes in shared memory at once. With none, threads read global memory."""
    buffered: int
    """Whether the result leaves through shared memory."""
    run: int
    """Boxes a block."""

    @property
    def shape(self) -> Shape:
        return Shape._make(self[: len(Shape._fields)])


class Side(NamedTuple):
    """The source or the tiled tensor, as a block sees it."""

    is_source: bool
    view: View
    extent: tuple[int, ...]
    staged: bool
    grain: int
    """The columns in one access."""
    access_bytes: int
    sharing: int
    """The lanes that share one of its channels."""


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    parameters: Parameters
    source_view: View
    tiled_view: View

    @classmethod
    def of(cls, kind: type[Tile], form: Form, views: Views, p: Parameters) -> Self:
        """Raises Unavailable."""
        tile = kind.of(form, p.shape)
        source, tiled = (boxes.regular(views[role], form.layout) for role in tile.roles)
        schedule = cls(tile, p, source, tiled)
        if p.channels % p.vector:
            raise Unavailable("needs a block's channels in whole vectors")
        for view in (source, tiled):
            boxes.require_vectors(view, p.vector)
        if p.buffered and form.result == "w":
            raise Unavailable("has no result to buffer")
        if not schedule.fits:
            raise Unavailable("needs more threads or registers than a block has")
        if schedule.box_count >= 2**30 or views["w"].size >= 2**31:
            raise Unavailable("counts boxes and taps in 32 bits")
        return schedule

    @property
    def form(self) -> Form:
        return self.tile.form

    @property
    def fits(self) -> bool:
        return self.threads <= min(MAX_THREADS, most_threads(self.tile))

    @cached_property
    def lanes(self) -> int:
        return self.parameters.channels // self.parameters.vector

    @cached_property
    def groups(self) -> int:
        """The chunks of a filter gradient that one block works on side by side."""
        if self.form.result != "w":
            return 1
        most = max(1, min(512, most_threads(self.tile)) // self._group_threads)
        return ceil_div(self.tile.chunks, ceil_div(self.tile.chunks, most))

    @cached_property
    def threads(self) -> int:
        return ceil_div(self.groups * self._group_threads, WARP) * WARP

    @property
    def _group_threads(self) -> int:
        return self.lanes * self.parameters.slots * self.tile.seat_threads

    @cached_property
    def periods(self) -> tuple[int, ...]:
        """A box's samples, and its periods along each spatial axis."""
        p = self.parameters
        totals = self.form.batch, *(sweep.periods for sweep in self.tile.sweeps)
        return tuple(map(min, (p.box_n, p.box_d, p.box_h, p.box_w), totals))

    @cached_property
    def box_size(self) -> tuple[int, ...]:
        return tuple(map(int.__mul__, self.periods, (1, *(s.period for s in self.tile.sweeps))))

    @cached_property
    def spots(self) -> tuple[int, ...]:
        """A box's tiles along each of SPOT_AXES."""
        each = 1, *(sweep.interleaved for sweep in self.tile.sweeps)
        return tuple(map(int.__mul__, self.periods, each))

    @cached_property
    def boxes(self) -> tuple[int, ...]:
        sizes = (self.tiled_view.shape[axis] for axis in SPOT_AXES)
        return tuple(map(ceil_div, sizes, self.box_size))

    @property
    def box_count(self) -> int:
        return prod(self.boxes)

    @property
    def splits(self) -> int:
        return ceil_div(self.box_count, self.parameters.run)

    @property
    def channel_blocks(self) -> int:
        return ceil_div(self.tile.channels, self.parameters.channels)

    @property
    def chunk_blocks(self) -> int:
        return ceil_div(self.tile.chunks, self.groups) if self.form.result == "w" else 1

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        tile, p, gradient = self.tile, self.parameters, self.form.result == "w"
        (fan_in, fan_out), grains = tile.fans, tile.grains(self.source_view, self.tiled_view)

        def side(
            is_source: bool, staged: int, sharing: int, each: int, sizes: Iterable[int]
        ) -> Side:
            view, grain = (
                (self.source_view, grains[0]) if is_source else (self.tiled_view, grains[1])
            )
            # Lanes that share a channel may be split between two blocks.
            straddle = sharing - 1 if p.channels % sharing else 0
            channels = ceil_div(p.channels + straddle, sharing) * each
            extent = tuple(map(min, (self.periods[0], channels, *sizes), view.shape))
            access_bytes = min(boxes.PIECE_BYTES, grain * tile.vector * view.item_bytes)
            return Side(is_source, view, extent, bool(staged), grain, access_bytes, sharing)

        under = map(Sweep.source_extent, tile.sweeps, self.periods[1:])
        return (
            side(True, p.stages, fan_out, 1 if gradient else fan_in, under),
            side(
                False,
                p.stages if gradient else p.buffered,
                fan_in if gradient else 1,
                1,
                self.box_size[1:],
            ),
        )

    def box(self, side: Side, padding: Padding = NO_PADDING) -> Box:
        steady = self.parameters.channels % side.sharing == 0
        return boxes.lay_out(side.view, self.form.layout, side.extent, steady, padding)

    def shared_bytes(self, source: Box, tiled: Box) -> int:
        p = self.parameters
        if self.form.result == "w":
            stage = source.shared_bytes + tiled.shared_bytes
            # A bias gradient has up to eight sums in each thread.
            adding_up = max(self.tile.handing_in_bytes(self.threads), 32 * self.threads)
            return max(p.stages * stage, adding_up)
        filters = 4 * self.lanes * self.tile.filter_pitch
        return p.stages * source.shared_bytes + p.buffered * tiled.shared_bytes + filters

    def resident_blocks(self, shared_bytes: int, sm_shared_bytes: int) -> int:
        """The blocks that an SM holds at once. Each takes a KiB of shared memory for itself."""
        by_memory = (sm_shared_bytes + 1024) // (shared_bytes + 1024)
        return min(by_memory, min(most_threads(self.tile), SM_THREADS) // self.threads, 16)
