"""A variant's parameters, and the block of threads that they make of a form's tiles."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple, Self

from convkernels.algorithms.depthwise import boxes
from convkernels.algorithms.depthwise.boxes import BATCH, DEPTH, HEIGHT, WIDTH, Box, Padding
from convkernels.algorithms.depthwise.sweep import ceil_div
from convkernels.algorithms.depthwise.tiles import Shape, Tile
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.view import View

WARP, MAX_THREADS, SM_REGISTERS, SM_THREADS = 32, 1024, 65536, 2048
# The axes that tiles are counted along.
SPOT_AXES = (BATCH, DEPTH, HEIGHT, WIDTH)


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
        return Shape(self.vector, self.tile_h, self.tile_w, self.unroll_h, self.unroll_w)


class Arrangement(NamedTuple):
    """A choice that affects only bank conflicts."""

    lead: int
    source: Box
    tiled: Box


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
            if boxes.widest_access(view) < min(p.vector, boxes.PIECE_BYTES // view.item_bytes):
                raise Unavailable(f"needs its tensors aligned to {p.vector} channels")
        if p.buffered and form.result == "w":
            raise Unavailable("has no result to buffer")
        if not schedule.fits:
            raise Unavailable("needs more threads or registers than a block has")
        if schedule.box_count >= 2**30 or tile.channels * form.taps * prod(tile.fans) >= 2**31:
            raise Unavailable("counts boxes and taps in 32 bits")
        return schedule

    @property
    def form(self) -> Form:
        return self.tile.form

    @property
    def fits(self) -> bool:
        return self.threads <= min(MAX_THREADS, self._most_threads)

    @property
    def _most_threads(self) -> int:
        """Each of an SM's four schedulers has a quarter of the registers."""
        return SM_REGISTERS // 4 // (ceil_div(self.tile.registers, 8) * 8 * WARP) * 4 * WARP

    @cached_property
    def lanes(self) -> int:
        return self.parameters.channels // self.parameters.vector

    @cached_property
    def groups(self) -> int:
        """The chunks of a filter gradient that one block works on side by side."""
        if self.form.result != "w":
            return 1
        most = max(1, min(512, self._most_threads) // self._group_threads)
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

    @property
    def tiled_staged(self) -> bool:
        return bool(self.parameters.stages if self.form.result == "w" else self.parameters.buffered)

    @cached_property
    def grains(self) -> tuple[int, int]:
        """The columns in one access to the source, and to the tiled tensor."""
        return self.tile.grains(self.source_view, self.tiled_view)

    def shared_bytes(self, arrangement: Arrangement) -> int:
        stages = self.parameters.stages
        source, tiled = arrangement.source.shared_bytes, arrangement.tiled.shared_bytes
        if self.form.result == "w":
            return max(stages * (source + tiled), self.tile.handing_in_bytes(self.threads))
        filters = 4 * self.lanes * self.tile.filter_pitch
        return stages * source + self.parameters.buffered * tiled + filters

    def resident_blocks(self, shared_bytes: int, sm_shared_bytes: int) -> int:
        """The blocks that an SM holds at once. Each takes a KiB of shared memory for itself."""
        by_memory = (sm_shared_bytes + 1024) // (shared_bytes + 1024)
        return min(by_memory, min(self._most_threads, SM_THREADS) // self.threads, 16)

    @cached_property
    def plain(self) -> Arrangement:
        return Arrangement(WIDTH, self._box(0, Padding()), self._box(1, Padding()))

    @cached_property
    def arranged(self) -> Arrangement:
        """The order of tiles and the padding that give the fewest bank conflicts."""
        # A data gradient's planes take different taps, and so must not share a warp.
        uneven = [
            a
            for a, s in zip(SPOT_AXES[1:], self.tile.sweeps, strict=True)
            if s.rolled and s.down > 1
        ]
        leads = [a for a, n in zip(SPOT_AXES, self.spots, strict=True) if n > 1 and a not in uneven]
        if not self.parameters.stages or not leads:
            return self.plain
        options = []
        for lead in reversed(leads):
            source, tiled = self._best_box(0, lead), self._best_box(1, lead)
            options.append(Arrangement(lead, source, tiled))
        return min(
            options,
            key=lambda option: (
                3 * self.cycles(0, option.source, option.lead)
                + self.cycles(1, option.tiled, option.lead)
            ),
        )

    def addresses(self, which: int, steps: tuple[int, ...], lead: int) -> list[int]:
        """Where the first warp's tiles start in the source (0) or the tiled tensor (1), in bytes."""
        item_bytes = (self.source_view, self.tiled_view)[which].item_bytes
        return [
            item_bytes * sum(map(int.__mul__, origin, steps))
            for origin in self._origins(which, lead)
        ]

    def sectors(self, which: int, lead: int) -> int:
        """The 32-byte sectors that one warp's access touches, if it goes to global memory."""
        strides = (self.source_view, self.tiled_view)[which].strides
        return len({address // 32 for address in self.addresses(which, strides, lead)})

    def cycles(self, which: int, box: Box, lead: int) -> int:
        """What one warp's access to a box costs."""
        if which and not self.tiled_staged:
            return ceil_div(self.sectors(which, lead), 4)
        access_bytes = min(16, self.grains[which] * self.tile.vector * box.view.item_bytes)
        return boxes.wavefronts(self.addresses(which, box.pitch, lead), access_bytes)

    def _best_box(self, which: int, lead: int) -> Box:
        plain = self.plain[1 + which]
        assert isinstance(plain, Box)
        access_bytes = self.grains[which] * self.tile.vector * plain.view.item_bytes
        least = ceil_div(min(16, access_bytes), 4)
        if (which and not self.tiled_staged) or self.cycles(which, plain, lead) <= least:
            return plain
        axis = lead if lead != WIDTH else HEIGHT
        best, cycles = plain, self.cycles(which, plain, lead)
        # Only a warp that reads the same channels of several columns needs its columns apart.
        columns = (0, 1) if self.tile.seat_threads == WARP and self.tile.vector > 1 else (0,)
        for column, pieces in product(columns, (0, 1, 2, 4, 3, 5, 6, 7)):
            box = self._box(which, Padding(axis, pieces, column))
            affordable = box.shared_bytes <= 1.3 * plain.shared_bytes
            if affordable and (found := self.cycles(which, box, lead)) < cycles:
                best, cycles = box, found
            if cycles <= least:
                break
        return best

    def _origins(self, which: int, lead: int) -> list[list[int]]:
        if (which, lead) not in self._known_origins:
            self._known_origins[which, lead] = [self._origin(t, which, lead) for t in range(WARP)]
        return self._known_origins[which, lead]

    @cached_property
    def _known_origins(self) -> dict[tuple[int, int], list[list[int]]]:
        return {}

    def _origin(self, thread: int, which: int, lead: int) -> list[int]:
        """As `Seat` and `for_each_tile` in sweep.cuh place a thread."""
        slots = self.parameters.slots
        column = 0
        if self.tile.seat_threads == WARP:
            lane, rest, column = 0, thread // 4, thread % 4 * (2 if self.tile.vector == 1 else 1)
        elif self.form.layout == "channels_last":
            lane, rest = thread % self.lanes, thread // self.lanes % slots
        else:
            lane, rest = thread // slots % self.lanes, thread % slots
        origin = [0, lane * self.tile.vector // self._sharing[which], 0, 0, 0]
        for axis in (lead, *(axis for axis in reversed(SPOT_AXES) if axis != lead)):
            rest, origin[axis] = divmod(rest, self.spots[max(0, axis - 1)])
        for axis, sweep in zip(SPOT_AXES[1:], self.tile.sweeps, strict=True):
            period, phase = divmod(origin[axis], sweep.spacing)
            position = period * sweep.period + phase
            origin[axis] = position if which else position * sweep.up // sweep.down
        origin[WIDTH] += column
        return origin

    @cached_property
    def _sharing(self) -> tuple[int, int]:
        """How many lanes share a channel of the source, and of the tiled tensor."""
        fan_in, fan_out = self.tile.fans
        return fan_out, fan_in if self.form.result == "w" else 1

    def _box(self, which: int, padding: Padding) -> Box:
        view = (self.source_view, self.tiled_view)[which]
        channels, sharing = self.parameters.channels, self._sharing[which]
        steady = channels % sharing == 0
        channels = channels // sharing if steady else (channels + sharing - 2) // sharing + 1
        sizes = self.box_size[1:]
        if which == 0:
            channels *= 1 if self.form.result == "w" else self.tile.fans[0]
            pairs = zip(self.tile.sweeps, self.periods[1:], strict=True)
            sizes = tuple(sweep.source_extent(periods) for sweep, periods in pairs)
        extent = list(map(min, (self.periods[0], channels, *sizes), view.shape))
        return boxes.lay_out(view, self.form.layout, extent, steady, padding)
