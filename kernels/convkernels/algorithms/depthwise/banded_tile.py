"""Tiles on a warp's tensor cores: the shapes that they can have, and what they cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from convkernels.algorithms.depthwise import boxes
from convkernels.algorithms.depthwise.sweep import Sweep
from convkernels.algorithms.depthwise.tile import Pair, Shape, Tile, Work
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.steps.division import ceil_div
from convkernels.view import View

# Beyond this stride or dilation along a row, a band is nearly all zeros.
_SPARSEST = 4


@dataclass(frozen=True)
class BandedTile(Tile):
    """See banded_tile.cuh."""

    kernels = "banded"
    seat_threads, seat_tiles = 32, 16
    dense_rows = True

    @classmethod
    def shapes(cls, form: Form) -> Iterator[list[Shape]]:
        if form.layout == "channels_last":
            yield [shape for vector in (8, 4, 2) for shape in cls._shapes(form, vector)]
        yield list(cls._shapes(form, 1))

    @staticmethod
    def _shapes(form: Form, vector: int) -> Iterator[Shape]:
        height, width = (Sweep.of(axis, form.result) for axis in form.axes[1:])
        octet = 4 if vector > 1 else 8
        parts = (1, 2, 3, 4, 6, 8) if height.window > (6 if vector > 1 else 9) else (1,)
        widest = min(width.size + octet - 1, octet * (7 if form.rank == 1 else 4))
        whole = width.window * width.dilation <= 11 * octet
        columns = width.window if whole else 7 * octet // width.dilation // 2 * 2
        for unroll_h in {ceil_div(height.window, count) for count in parts}:
            for tile_h in height.sides(unroll_h, 16):
                for tile_w in range(octet, widest + 1, octet):
                    yield Shape(vector, tile_h, tile_w, unroll_h, columns)

    def check(self) -> None:
        super().check()
        width = self.sweeps[2]
        if any(sweep.down > 1 for sweep in self.sweeps):
            raise Unavailable("takes no stride in a data gradient")
        if max(width.up, width.dilation) > _SPARSEST:
            raise Unavailable(f"takes a stride or dilation of at most {_SPARSEST} along a row")
        if width.tile % self._octet or (width.chunks > 1 and width.unroll % 2):
            raise Unavailable("needs tiles in whole octets, and chunks in pairs of columns")

    @property
    def _octet(self) -> int:
        """Its columns."""
        return 4 if self.vector > 1 else 8

    @property
    def _words(self) -> int:
        return ceil_div(self.vector, 2)

    @property
    def _odd_start(self) -> int:
        return self.sweeps[2].offset % 2 if self.form.layout == "channels_first" else 0

    @cached_property
    def _strips(self) -> int:
        width = self.sweeps[2]
        band = (self._octet - 1) * width.up + (width.unroll - 1) * width.dilation + 1
        return ceil_div(self._odd_start + band, 2 * self._octet)

    @property
    def products(self) -> int:
        _, height, width = self.sweeps
        # With the reads and moves around it, each costs the compiler as much as eight FMAs.
        return (
            8 * height.tile * height.unroll * width.tile // self._octet * self._strips * self._words
        )

    @property
    def filter_pitch(self) -> int:
        row = (2 * self._strips + self.sweeps[2].up) * self._octet * self._words
        return self.fans[0] * self.chunks * self.sweeps[1].unroll * row

    def handing_in_bytes(self, threads: int) -> int:
        warps, patch = threads // self.seat_threads, self._words * 8 * (16 * self._strips + 4)
        return 4 * ((self.taps + self.vector) * (warps + 1) + warps * patch)

    def row_registers(self) -> tuple[int, int, int]:
        octets = self.sweeps[2].tile // self._octet * self._words
        strips = self._strips * self._words
        rest = 2 * (octets * self.sweeps[2].up + 2 * strips) + 56
        if self.form.result == "w":
            return 2 * octets, 4 * strips, rest
        # Around a loop over chunks, the compiler also holds addresses for a wide tile's results.
        addresses = octets if self.chunks > 1 and self.vector == 1 and octets > 1 else 0
        return 4 * octets + addresses, 2 * strips, rest

    def grains(self, source: View, tiled: View) -> Pair:
        width = self.sweeps[2]
        if self.form.layout == "channels_last":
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
        # An octet that is on the right of one strip and on the left of another is copied.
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
