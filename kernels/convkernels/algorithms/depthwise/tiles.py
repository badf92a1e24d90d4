"""The two kinds of tile: in one thread's registers, or on a warp's tensor cores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd, prod
from typing import ClassVar, NamedTuple, Self

from convkernels.algorithms.depthwise import boxes
from convkernels.algorithms.depthwise.sweep import Sweep, ceil_div
from convkernels.errors import Unavailable
from convkernels.form import Form, Operand
from convkernels.view import View
from convkernels.vocabulary import ITEM_BYTES

# Beyond these a kernel takes too long to compile, or cannot keep its tile in registers.
_MAX_PRODUCTS, _MAX_SPAN, _MAX_REGISTERS = 6400, 160, 255

Pair = tuple[int, int]


class Shape(NamedTuple):
    vector: int
    tile_h: int
    tile_w: int
    unroll_h: int
    unroll_w: int


class Work(NamedTuple):
    """What one thread does for one tile, over all the chunks of the window."""

    instructions: float
    source_reads: float
    tile_accesses: float
    other_shared_cycles: float
    code: float
    """The instructions that it takes up, as against those that it executes."""
    padded_share: float = 0
    """Of the terms, those whose source row lies in the padding."""
    products: float = 0
    """On the tensor cores, as are the transposes. Neither is among `instructions`."""
    transposes: float = 0


@dataclass(frozen=True)
class Tile(ABC):
    """A patch of one plane of the tiled tensor, and the chunk of the window that is unrolled."""

    kernels: ClassVar[str]
    """How the names of its .cu files start."""
    seat_threads: ClassVar[int]
    seat_tiles: ClassVar[int]
    """The tiles that a seat works on at once."""

    form: Form
    shape: Shape

    @classmethod
    def of(cls, form: Form, shape: Shape) -> Self:
        """Raises Unavailable."""
        tile = cls(form, shape)
        _, height, width = tile.sweeps
        tile.check()
        if not (height.keeps_phase and width.keeps_phase):
            raise Unavailable("needs a tile that is a multiple of the stride")
        if height.window % height.unroll and form.result != "w":
            raise Unavailable("needs the window's height in equal chunks")
        too_wide = max(height.span, width.span) > _MAX_SPAN
        if too_wide or tile.products > _MAX_PRODUCTS or tile.registers > _MAX_REGISTERS:
            raise Unavailable("has too large a tile for this window")
        return tile

    @cached_property
    def sweeps(self) -> tuple[Sweep, Sweep, Sweep]:
        (depth, height, width), result, shape = self.form.axes, self.form.result, self.shape
        return (
            Sweep.of(depth, result),
            Sweep.of(height, result, shape.tile_h, shape.unroll_h),
            Sweep.of(width, result, shape.tile_w, shape.unroll_w),
        )

    @property
    def vector(self) -> int:
        return self.shape.vector

    @property
    def roles(self) -> tuple[Operand, Operand]:
        """The source and the tiled tensor."""
        return ("y", "x") if self.form.result == "x" else ("x", "y")

    @cached_property
    def fans(self) -> Pair:
        """The channels in a group of the source and of the tiled tensor."""
        fans = self.form.x_per_group, self.form.y_per_group
        return fans[::-1] if self.form.result == "x" else fans

    @cached_property
    def channels(self) -> int:
        """What lanes count: the result's channels, or for a filter the pairs of channels."""
        return self.form.groups * (prod(self.fans) if self.form.result == "w" else self.fans[1])

    @cached_property
    def chunks(self) -> int:
        return prod(sweep.chunks for sweep in self.sweeps)

    @cached_property
    def size(self) -> int:
        return self.vector * prod(sweep.tile for sweep in self.sweeps)

    @cached_property
    def taps(self) -> int:
        """In one chunk, of all its channels."""
        return self.vector * prod(sweep.unroll for sweep in self.sweeps)

    @cached_property
    def steps(self) -> float:
        """The chunks that land on a tile, of all its source channels."""
        landing = self.chunks / prod(sweep.down for sweep in self.sweeps if sweep.rolled)
        return landing * (1 if self.form.result == "w" else self.fans[0])

    @cached_property
    def registers(self) -> int:
        """An estimate: the sums, the rows of the other factor in use, a source row, addresses."""
        height = self.sweeps[1]
        tile_row, tap_row, rest = self.row_registers()
        if self.form.result == "w":
            rows = min(height.tile, ceil_div(height.unroll, height.up))
            return height.unroll * tap_row + rows * tile_row + rest
        return height.tile * tile_row + min(height.unroll, height.tile * height.up) * tap_row + rest

    @classmethod
    @abstractmethod
    def shapes(cls, form: Form) -> Iterator[list[Shape]]:
        """Shapes to consider. A later list is for when no shape of an earlier one is valid."""

    def check(self) -> None:
        """Raise Unavailable for what this kind of tile cannot do."""
        form = self.form
        plain = form.layout == "channels_last" and form.x_per_group == form.y_per_group
        if self.vector > 1 and (not plain or form.groups % self.vector):
            raise Unavailable(f"cannot take {self.vector} channels at a time")

    @property
    @abstractmethod
    def products(self) -> int:
        """The multiplying instructions that are unrolled."""

    @property
    @abstractmethod
    def filter_pitch(self) -> int:
        """The words of shared memory that a lane's filters take."""

    @abstractmethod
    def handing_in_bytes(self, threads: int) -> int:
        """The shared memory that adding up a filter gradient needs."""

    @abstractmethod
    def row_registers(self) -> tuple[int, int, int]:
        """For a row of the tile, for a row of taps, and for all else."""

    @abstractmethod
    def grains(self, source: View, tiled: View) -> Pair:
        """The columns in one access to the source, and to the tiled tensor."""

    @abstractmethod
    def work(self, grains: Pair) -> Work: ...


@dataclass(frozen=True)
class RegisterTile(Tile):
    """See register_tile.cuh."""

    kernels = "register"
    seat_threads = seat_tiles = 1

    @classmethod
    def shapes(cls, form: Form) -> Iterator[list[Shape]]:
        height, width = (Sweep.of(axis, form.result) for axis in form.axes[1:])
        widest = 16 // ITEM_BYTES[form.dtype] if form.layout == "channels_last" else 1
        columns = width.window if width.window <= 33 else 16 * width.down // gcd(16, width.down)
        rows = [height.window] if height.window * columns <= 125 else []
        rows += [1] if height.window * columns > 64 else []
        # Sparse windows that are too wide for any tile are still served, a tap at a time.
        for unrolls in ([(n, columns) for n in rows], [(1, columns)], [(1, 1)]):
            yield [
                Shape(vector, tile_h, tile_w, unroll_h, unroll_w)
                for vector, (unroll_h, unroll_w) in product((1, 2, 4, 8), unrolls)
                if vector <= widest
                for tile_h in (height.sides(unroll_h, 8) if unroll_h == height.window else [1])
                for tile_w in width.sides(unroll_w, 16 if form.rank > 1 else 32)
            ]

    @property
    def products(self) -> int:
        return self.size * self.taps // self.vector

    @property
    def _filter_reads(self) -> int:
        """The 16-byte pieces of a chunk."""
        _, height, width = self.sweeps
        return height.unroll * ceil_div(width.unroll * self.vector, 4)

    @property
    def filter_pitch(self) -> int:
        # An odd number of pieces keeps neighbouring lanes in different banks.
        return 4 * (self.fans[0] * self.chunks * self._filter_reads | 1)

    def handing_in_bytes(self, threads: int) -> int:
        return 4 * (threads + 1) * min(self.taps + self.vector, 16)

    def row_registers(self) -> tuple[int, int, int]:
        width, vector = self.sweeps[2], self.vector
        return width.tile * vector, width.unroll * vector, width.span * vector + 36

    def grains(self, source: View, tiled: View) -> Pair:
        width = self.sweeps[2]
        if self.form.layout == "channels_last" or width.spacing > 1:
            return 1, 1
        tiles = width.tile * width.up // width.down if width.periods > 1 else 0
        chunks = width.unroll * width.dilation // width.down if width.chunks > 1 else 0
        moves = (1,) if width.rolled and width.down > 1 else (width.source, tiles, chunks)
        return boxes.widest_access(source, *moves), boxes.widest_access(
            tiled, width.size, width.tile
        )

    def work(self, grains: Pair) -> Work:
        _, height, width = self.sweeps
        rows, columns = height.terms(), width.terms()
        row_count, column_count = len(set(rows)), len(set(columns))
        reads = row_count * ceil_div(column_count + grains[0] - 1, grains[0])
        reads *= ceil_div(self.vector * ITEM_BYTES[self.form.dtype], 16)
        widening = self.vector * (self.form.dtype != "float32")
        halo = width.span - width.tile * width.up // width.down if width.periods > 1 else 0
        chunk = len(rows) * len(columns) * self.vector + reads + 24.0
        chunk += row_count * (column_count * widening + min(column_count, halo) / grains[0] + 3)
        positions, steps = self.size / self.vector, self.steps
        accesses = positions / grains[1]
        padded = height.padded_share if height.periods > 1 else 0
        if self.form.result == "w":
            chunk += accesses + positions * widening + 24
            return Work(steps * chunk, steps * reads, steps * accesses, 0, chunk, padded)
        chunk, ending = chunk + self._filter_reads, 40 + 2 * accesses + self.size
        filters = 2 * steps * self._filter_reads
        return Work(
            steps * chunk + ending, steps * reads, accesses, filters, chunk + ending, padded
        )


@dataclass(frozen=True)
class BandedTile(Tile):
    """See banded_tile.cuh."""

    kernels = "banded"
    seat_threads, seat_tiles = 32, 16

    @classmethod
    def shapes(cls, form: Form) -> Iterator[list[Shape]]:
        height, width = (Sweep.of(axis, form.result) for axis in form.axes[1:])
        channels_last = form.layout == "channels_last"
        octet = 4 if channels_last else 8
        parts = (1, 2, 3, 4, 6, 8) if height.window > (6 if channels_last else 9) else (1,)
        widest = min(width.size + octet - 1, octet * (7 if form.rank == 1 else 4))
        columns = width.window if width.window <= 11 * octet else 7 * octet
        yield [
            Shape(vector, tile_h, tile_w, unroll_h, columns)
            for vector in ((8, 4, 2) if channels_last else (1,))
            for unroll_h in {ceil_div(height.window, count) for count in parts}
            for tile_h in height.sides(unroll_h, 16)
            for tile_w in range(octet, widest + 1, octet)
        ]

    def check(self) -> None:
        super().check()
        width = self.sweeps[2]
        if (width.up, width.dilation) != (1, 1) or any(sweep.down > 1 for sweep in self.sweeps):
            raise Unavailable(
                "needs a dense window, and no stride along a row or in a data gradient"
            )
        if self.form.layout == "channels_last" and self.vector == 1:
            raise Unavailable("needs channels in pairs")
        if width.tile % self._octet or (width.chunks > 1 and width.unroll % 2):
            raise Unavailable("needs tiles in whole octets, and chunks in pairs of columns")

    @property
    def _octet(self) -> int:
        """Its columns."""
        return 8 if self.vector == 1 else 4

    @property
    def _words(self) -> int:
        return ceil_div(self.vector, 2)

    @property
    def _odd_start(self) -> int:
        return self.sweeps[2].offset % 2 if self.vector == 1 else 0

    @cached_property
    def _strips(self) -> int:
        return ceil_div(self._odd_start + self._octet - 1 + self.sweeps[2].unroll, 2 * self._octet)

    @property
    def products(self) -> int:
        _, height, width = self.sweeps
        # With the reads and moves around it, each costs the compiler as much as six FMAs.
        return (
            6 * height.tile * height.unroll * width.tile // self._octet * self._strips * self._words
        )

    @property
    def filter_pitch(self) -> int:
        row = (2 * self._strips + 1) * self._octet * self._words
        return self.fans[0] * self.chunks * self.sweeps[1].unroll * row

    def handing_in_bytes(self, threads: int) -> int:
        warps, patch = threads // self.seat_threads, self._words * 8 * (16 * self._strips + 4)
        return 4 * ((self.taps + self.vector) * (warps + 1) + warps * patch)

    def row_registers(self) -> tuple[int, int, int]:
        octets, strips = (
            self.sweeps[2].tile // self._octet * self._words,
            self._strips * self._words,
        )
        rest = 2 * (octets + 2 * strips) + 56
        if self.form.result == "w":
            return 2 * octets, 4 * strips, rest
        return 4 * octets, 2 * strips, rest

    def grains(self, source: View, tiled: View) -> Pair:
        width = self.sweeps[2]
        if self.vector > 1:
            return 1, 1
        return boxes.widest_access(source, width.source, 2), boxes.widest_access(
            tiled, width.size, 2
        )

    def work(self, grains: Pair) -> Work:
        _, height, width = self.sweeps
        rows, octets, words = height.terms(), width.tile // self._octet, self._words
        read_octets = ceil_div(width.span + self._odd_start, self._octet)
        if width.periods == width.chunks == 1:
            read_octets = min(read_octets, ceil_div(width.source, self._octet) + 1)
        shares, tile_shares = 2 * len(set(rows)) * read_octets, 2 * height.tile * octets
        reads, accesses = (
            n * self._octet / 4 / grain
            for n, grain in zip((shares, tile_shares), grains, strict=True)
        )
        products, steps = len(rows) * octets * self._strips * words, self.steps
        copies = 2 * len(set(rows)) * min(read_octets, octets + 2 * self._strips - 2) * words
        chunk, ending, bands, transposes = (1.5 + words / 2) * reads + 60, 0.0, 0, 0
        if self.form.result == "w":
            transposes = (shares + tile_shares) * words
            chunk += (1 + words / 2) * accesses + copies + 60
        else:
            bands = 2 * height.unroll * self._strips
            chunk += copies * min(2, words) + bands * words
            ending = 100 + (2 + 2 * words) * accesses
        return Work(
            instructions=steps * (chunk + transposes) + ending,
            source_reads=steps * reads,
            tile_accesses=steps * accesses if transposes else accesses,
            other_shared_cycles=steps * bands * ceil_div(words, 2),
            code=chunk + transposes + products + ending,
            products=steps * products,
            transposes=steps * transposes,
        )
