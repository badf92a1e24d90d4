"""The part of an image that one tile reads, as patch.cuh lays it out in shared memory."""

from functools import cached_property, lru_cache
from math import gcd, prod
from typing import NamedTuple

from convkernels.algorithms.implicit_gemm.cost import Runs, Work
from convkernels.algorithms.implicit_gemm.geometry import UNIT_BYTES, Image, Tile, tiles_of
from convkernels.errors import Unavailable
from convkernels.steps.division import ceil_div

_MAX_VECTOR, _MAX_RUN = 4, 12


class Movers(NamedTuple):
    threads: int
    registers: int
    """That each may spend on loads in flight."""


class Patch:
    def __init__(
        self, image: Image, tile: Tile, groups: int, units: int, movers: Movers, panel: int = 0
    ) -> None:
        """Of `groups` groups, `units` units each.

        With a `panel`, a warpgroup reads it by descriptor, and may take so many units as one.
        """
        if image.wrapped and tile[0] > 1:
            raise Unavailable("the samples form one row here")
        self.image, self.tile, self.groups, self.units = image, tile, groups, units
        depth, height, width = image.reaches
        self.extents = tile[0], depth.extent(tile[1]), height.extent(tile[2]), width.extent(tile[3])
        self.rows = self.extents[0] * self.extents[1] * self.extents[2]
        self.row = ceil_div(self.extents[3], width.step) * width.step
        every, pixels = groups * units, self.rows * self.row

        self.copy_bytes, self.vector, self.unit_lanes = image.copy_bytes, 1, every
        self.panel, self.line_pitch = 1, 0
        # Taps can move a line only by whole octets of pixels.
        aligned = pixels if pixels == prod(tile) else self.row
        if gcd(image.line_vector, tile[3]) > 1 and aligned % image.per_unit == 0:
            self.vector, self.unit_lanes = gcd(image.line_vector, tile[3]), 1
            self.copy_bytes = image.view.item_bytes * self.vector
            self._lay_out_lines(every, pixels, gcd(aligned // image.per_unit, 8) if panel else 0)
        else:
            if image.fold > 1:
                self.unit_lanes = 1
            elif image.planar:
                advance = tile[3] * width.step if tile[3] < width.positions else 0
                self.vector = gcd(image.row_vector, _MAX_VECTOR, advance)
                self.unit_lanes = 3 if every == 3 and self.vector > 2 else gcd(every, self.vector)
            self._lay_out_units(every, pixels, panel)

        vectors = ceil_div(width.origin % self.vector + self.extents[3], self.vector)
        self.tasks = self.rows * vectors * (groups if image.fold > 1 else every)
        self.tasks *= UNIT_BYTES // (image.copy_bytes or UNIT_BYTES)
        self.held = self.batches = self.run = 1
        self.registers = 0
        self._share_out(*movers)

    def _lay_out_units(self, units: int, pixels: int, panel: int) -> None:
        # ldmatrix reads one unit of eight neighbouring pixels: no bank may come twice. That takes
        # a swizzle, an odd pitch, or a plane for each unit, which cp.async fills at half speed.
        if self.copy_bytes and panel > 1:
            self.panel = self.pixel_pitch = panel
            self.unit_pitch, self.size = pixels * panel, pixels * units
        elif not panel and (units % 2 or self.copy_bytes):
            self.pixel_pitch, self.unit_pitch = units | 1, 1
            self.size = pixels * self.pixel_pitch
        else:
            shift = 8 // units if not self.image.planar and units in (2, 4) else 1
            self.pixel_pitch, self.unit_pitch = 1, pixels + (shift - pixels) % 8
            self.size = units * self.unit_pitch

    def _lay_out_lines(self, units: int, pixels: int, panel: int) -> None:
        """`pixel_pitch` is then from one unit of a line, or one panel of them, to the next."""
        lines, length = units * self.image.per_unit, pixels // self.image.per_unit
        if panel:
            self.panel = self.line_pitch = panel
            self.pixel_pitch, self.size = lines * self.panel, lines * length
        else:
            self.line_pitch, self.pixel_pitch = length | 1, 1
            self.size = lines * self.line_pitch
        self.unit_pitch = self.image.per_unit * self.line_pitch

    def _share_out(self, threads: int, registers: int) -> None:
        image = self.image
        if image.copy_bytes:
            height = self.extents[2]
            runs = {ceil_div(height, parts) for parts in range(ceil_div(height, _MAX_RUN), 7)}
            self.run = min(
                sorted({1, *runs}), key=lambda run: ceil_div(self._starts(run), threads) * (4 + run)
            )
        elif not self.copy_bytes:
            words = ceil_div(self.vector * image.fold_vector * image.view.item_bytes, 4)
            rounds = ceil_div(self.tasks, threads)
            self.batches = ceil_div(rounds, max(1, registers // (image.loads * words)))
            self.held = ceil_div(rounds, self.batches)
            self.registers = self.held * image.loads * words

    def _starts(self, run: int) -> int:
        """How often a place is worked out, if each serves a run of so many rows."""
        return self.tasks // self.extents[2] * ceil_div(self.extents[2], run)

    def place(self, d: int, h: int, w: int, unit: int) -> int:
        """Where a unit lies from the start of a window."""
        step = self.image.reaches[2].step
        dealt = w % step * (self.row // step) + w // step
        pixel = (d * self.extents[2] + h) * self.row + dealt
        return (
            pixel // 8 if self.line_pitch else pixel * self.pixel_pitch
        ) + unit * self.unit_pitch

    def numbers(self) -> tuple[int, ...]:
        """What patch.cuh's Patch takes, in its order."""
        image, view = self.image, self.image.view
        return (
            *(view.shape[0], *view.shape[2:], image.groups, image.channels),
            *view.strides,
            *self.extents,
            *self.tile[1:],
            *(reach.step for reach in image.reaches),
            *(reach.skip for reach in image.reaches),
            *(reach.origin for reach in image.reaches),
            *(self.groups, self.units, image.fold, image.fold_gap),
            *(self.row, self.pixel_pitch, self.unit_pitch),
            *(self.copy_bytes, self.vector, self.unit_lanes, self.held),
            *(image.wrapped, self.panel, image.fold_vector, self.line_pitch, self.run),
        )

    @cached_property
    def conflicts(self) -> float:
        """The mean passes of an ldmatrix: eight pixels that span two rows may meet in a bank."""
        width, pitch = self.tile[3], self.row * self.image.reaches[1].step
        if self.line_pitch or width % 8 == 0 or (pitch - width) % 8 == 0:
            return 1.0
        return 1 + min(1.0, (8 - gcd(width, 8)) / width)

    @cached_property
    def work(self) -> Work:
        """Of loading it once."""
        image, runs, warp_tasks = self.image, self._runs(), self.tasks / 32
        if self.line_pitch:
            each = max(1.0, self.copy_bytes / 4, 32 * self.vector / self.tile[3])
            lookups = image.per_unit * warp_tasks * each
            moved = Work(pipe=self.size / 8, lookups=lookups, copies=2.5 * warp_tasks)
            return moved._replace(l2_bytes=runs.sectors, reads=runs.lines)
        if self.copy_bytes:
            lines = self.tasks if self.unit_pitch > 1 and self.panel == 1 else runs.lines
            copies = 0.2 * warp_tasks + 0.8 * self._starts(self.run) / 32
            return Work(
                pipe=self.copy_bytes / 2 * warp_tasks,
                copies=copies,
                narrow=warp_tasks * (self.copy_bytes < 16),
                l2_bytes=runs.sectors,
                reads=lines,
            )
        apart = image.view.strides[4] * image.reaches[2].skip * image.view.item_bytes
        if image.planar:
            lines = max(1.5 * self.unit_lanes, 32 / max(self.extents[3], 8), apart / 4)
        else:
            lines = 1 + min(apart if image.fold > 1 else UNIT_BYTES, 128) / 4
        return Work(
            pipe=self.rows * self.row * self.groups * self.units / 8,
            lookups=warp_tasks * image.loads * lines,
            gathers=warp_tasks * (40 + image.loads * (2 + self.vector * image.fold_vector)),
            l2_bytes=runs.sectors,
            reads=runs.lines,
            trips=self.batches - 1,
        )

    def _runs(self) -> Runs:
        """The contiguous pieces that it reads."""
        image, (samples, depth, height, width) = self.image, self.extents
        _, all_channels, full_depth, full_height, full_width = image.view.shape
        height, skip = min(height, full_height), image.reaches[2].skip
        rows, item = samples * min(depth, full_depth) * height, image.view.item_bytes
        reach = (width - 1) * skip + image.fold
        if image.wrapped:
            rows *= ceil_div(width, full_width)
        reach = min(reach, full_width)
        channels = min(self.units * image.per_unit, image.channels)
        if image.planar:
            count, pitch = rows * channels * self.groups, full_width * item
            if reach == full_width and image.reaches[1].skip == 1:
                return Runs(count / height, pitch * height, pitch * full_height)
            return Runs(count, reach * item, gcd(pitch, image.reaches[2].origin * item))
        if channels * self.groups == all_channels and (skip == 1 or image.fold > 1):
            return Runs(rows, reach * all_channels * item, all_channels * item)
        pixels = rows * (reach if image.fold > 1 else min(width, full_width))
        if channels < image.channels:
            return Runs(pixels * self.groups, channels * item, image.channels * item)
        return Runs(pixels, channels * self.groups * item, all_channels * item)


# The tilings of one search share most of their patches.
patch_of = lru_cache(maxsize=256)(Patch)


def best_tiles(image: Image, capacity: int, channels: int, multiple: int = 1) -> list[Tile]:
    """Tiles for warps that take `capacity` positions, least waste first.

    The other tensor, which is not read through the window, has so many `channels`.
    """
    units = min(image.units, 4)
    others = min(channels, 128) * units / image.units

    def waste(tile: Tile) -> float:
        patch = Patch(image, tile, 1, units, Movers(256, 2**20))
        load = patch.work
        rows = capacity if multiple == 1 else prod(tile) + capacity / 8
        products = rows * units * (image.taps * patch.conflicts / 6 + 0.3)
        moves = load.l2_bytes / 32 + 2 * load.reads + 4 * load.copies + load.gathers / 8
        if image.planar:
            moves += 4 * others * prod(tile[:3]) / (tile[2] if tile[3] >= image.grid[3] else 1)
        return prod(image.tile_counts(tile)) * (products + moves)

    tiles = sorted(set(tiles_of(image, capacity, multiple)))
    largest = max(map(prod, tiles), default=0)
    return sorted((tile for tile in tiles if 2 * prod(tile) > largest), key=waste)
