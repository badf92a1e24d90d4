"""What the two kinds of tile have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import ClassVar, NamedTuple, Self

from convkernels.algorithms.depthwise.sweep import Sweep
from convkernels.errors import Unavailable
from convkernels.form import Form, Operand
from convkernels.steps.division import ceil_div
from convkernels.view import View

# Beyond these a kernel takes too long to compile, or cannot keep its tile in registers.
_MAX_PRODUCTS, _MAX_SPAN, _MAX_REGISTERS = 6400, 160, 255
MOST_FILTER_BYTES = 96 * 1024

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
    dense_rows: ClassVar[bool]
    """Whether a tile's columns are neighbours even under a dilated window."""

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
            Sweep.of(width, result, shape.tile_w, shape.unroll_w, self.dense_rows),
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
    def nbytes(self) -> int:
        """Of all the form's tensors."""
        return self.form.nbytes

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
        applies = self.form.result != "w"
        # The tiles of a seat share their steps, and in a filter gradient each chunk has its seats.
        own_steps = applies and self.seat_tiles == 1
        chunks = prod(sweep.visits for sweep in self.sweeps) if own_steps else self.chunks
        landing = chunks / prod(sweep.down for sweep in self.sweeps if sweep.rolled)
        return landing * (self.fans[0] if applies else 1)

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
        """The words of shared memory that a lane's filters take; 0 if they are read in place."""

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
