"""The part of an image that one tile reads, as patch.cuh lays it out in shared memory."""

from math import gcd, prod

from convkernels.algorithms.implicit_gemm.geometry import (
    UNIT_BYTES,
    Image,
    Tile,
    ceil_div,
    tiles_of,
)

_SECTOR_BYTES = 32
_MAX_VECTOR = 4


class Patch:
    def __init__(
        self,
        image: Image,
        tile: Tile,
        groups: int,
        units: int,
        threads: int,
        registers: int,
        dense: bool = False,
    ) -> None:
        """Of `groups` groups, `units` units each. Loads in flight may take `registers`.

        If `dense`, one unit of neighbouring pixels is contiguous, as a warpgroup needs it.
        """
        self.image, self.tile, self.groups, self.units = image, tile, groups, units
        depth, height, width = image.reaches
        self.extents = tile[0], depth.extent(tile[1]), height.extent(tile[2]), width.extent(tile[3])
        self.rows = self.extents[0] * self.extents[1] * self.extents[2]
        self.row = ceil_div(self.extents[3], width.step) * width.step
        every = groups * units

        self.vector, self.unit_lanes = 1, every
        if image.fold > 1:
            self.unit_lanes = 1
        elif image.planar:
            advance = tile[3] * width.step if tile[3] < width.positions else 0
            self.vector = gcd(image.row_vector, _MAX_VECTOR, advance)
            self.unit_lanes = every if every == 3 and self.vector > 2 else gcd(every, self.vector)
        # ldmatrix reads one unit of eight neighbouring pixels: the same bank must not come twice.
        pixels = self.rows * self.row
        if not dense and (every % 2 or (image.copy_bytes and every >= 8)):
            self.pixel_pitch, self.unit_pitch = every | 1, 1
            self.size = pixels * self.pixel_pitch
        else:
            shift = 8 // every if not image.planar and every in (2, 4) else 1
            self.pixel_pitch, self.unit_pitch = 1, pixels + (shift - pixels) % 8
            self.size = every * self.unit_pitch

        vectors = ceil_div(width.origin % self.vector + self.extents[3], self.vector)
        self.tasks = self.rows * vectors * (groups if image.fold > 1 else every)
        self.loads = image.channels * image.fold if image.fold > 1 else image.per_unit
        """Instructions that read device memory, for one task."""
        self.held = self.batches = self.registers = 0
        if image.copy_bytes:
            self.tasks, self.loads = self.tasks * UNIT_BYTES // image.copy_bytes, 1
        else:
            each = self.loads * ceil_div(self.vector * image.view.item_bytes, 4)
            rounds = ceil_div(self.tasks, threads)
            self.batches = ceil_div(rounds, max(1, registers // each))
            self.held = ceil_div(rounds, self.batches)
            self.registers = self.held * each

    def place(self, d: int, h: int, w: int, unit: int) -> int:
        """Where a unit lies from the start of a window."""
        step = self.image.reaches[2].step
        dealt = w % step * (self.row // step) + w // step
        pixel = (d * self.extents[2] + h) * self.row + dealt
        return pixel * self.pixel_pitch + unit * self.unit_pitch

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
            *(image.copy_bytes, self.vector, self.unit_lanes, max(self.held, 1)),
        )

    @property
    def conflicts(self) -> float:
        """The mean passes of an ldmatrix: eight pixels that span two rows may meet in a bank."""
        width = self.tile[3]
        if width % 8 == 0 or (self.row * self.image.reaches[1].step - width) % 8 == 0:
            return 1.0
        return 1 + min(1.0, (8 - gcd(width, 8)) / width)

    @property
    def sector_bytes(self) -> float:
        """What it draws from L2."""
        image, (samples, depth, height, width) = self.image, self.extents
        _, _, full_depth, full_height, full_width = image.view.shape
        rows = samples * min(depth, full_depth) * min(height, full_height)
        reach = min(width * image.reaches[2].skip + image.fold - 1, full_width)
        channels = self.groups * min(self.units * image.per_unit, image.channels)
        item = image.view.item_bytes
        if image.planar:
            if reach == full_width:
                return rows * channels * (reach * item + _SECTOR_BYTES / 2 / height)
            return rows * channels * in_sectors(reach * item, image.reaches[2].origin * item)
        if channels == image.view.shape[1]:
            return rows * in_sectors(reach * channels * item // _unread(image), 0)
        pixels = rows * (reach if image.fold > 1 else min(width, full_width))
        if self.units < image.units:
            return pixels * self.groups * in_sectors(channels // self.groups * item, 0)
        return pixels * in_sectors(channels * item, image.view.shape[1] * item)

    @property
    def pipe_cycles(self) -> float:
        """Of the pipe that L1 and shared memory share."""
        image = self.image
        if image.copy_bytes:
            return self.tasks / 4
        apart = image.view.strides[4] * image.reaches[2].skip * image.view.item_bytes
        if image.planar:
            lines = max(1.5 * self.unit_lanes, 32 / max(self.extents[3], 8), apart / 4)
        else:
            lines = 1 + min(apart if image.fold > 1 else UNIT_BYTES, 128) / 4
        stores = self.rows * self.row * self.groups * self.units / 8
        return self.tasks / 32 * self.loads * lines + stores

    @property
    def instructions(self) -> float:
        each = 32 if self.image.copy_bytes else 45 + self.loads * (2.5 + self.vector)
        return self.tasks / 32 * each


def best_tiles(image: Image, capacity: int, multiple: int = 1) -> list[Tile]:
    """Tiles for warps that take `capacity` positions, least waste first."""
    units = min(image.units, 4)

    def waste(tile: Tile) -> float:
        patch = Patch(image, tile, 1, units, 256, 48)
        rows = capacity if multiple == 1 else prod(tile) + capacity / 8
        products = rows * units * image.taps * patch.conflicts / 6
        moves = patch.sector_bytes / 24 + patch.instructions / 8
        return prod(image.tile_counts(tile)) * (products + moves + rows * units / 2)

    filling = [tile for tile in set(tiles_of(image, capacity, multiple))]
    largest = max(map(prod, filling), default=0)
    return sorted(sorted(tile for tile in filling if 2 * prod(tile) > largest), key=waste)


def in_sectors(run_bytes: int, pitch_bytes: int) -> float:
    """The mean bytes moved for a run whose start is a multiple of both sizes' common divisor."""
    return run_bytes + _SECTOR_BYTES - gcd(run_bytes, pitch_bytes, _SECTOR_BYTES)


def _unread(image: Image) -> int:
    return image.reaches[2].skip if image.fold == 1 else 1
