"""Tiles in one thread's registers: the shapes that they can have, and what they cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd

from convkernels.algorithms.depthwise import boxes
from convkernels.algorithms.depthwise.sweep import Sweep
from convkernels.algorithms.depthwise.tile import MOST_FILTER_BYTES, Pair, Shape, Tile, Work
from convkernels.form import Form
from convkernels.steps.division import ceil_div
from convkernels.view import View
from convkernels.vocabulary import ITEM_BYTES


def _effort(window: int, unroll: int) -> int:
    """The taps of all chunks, and about one more for starting each."""
    return ceil_div(window, unroll) * (unroll + 1)


@dataclass(frozen=True)
class RegisterTile(Tile):
    """See register_tile.cuh."""

    kernels = "register"
    seat_threads = seat_tiles = 1
    dense_rows = False

    @classmethod
    def shapes(cls, form: Form) -> Iterator[list[Shape]]:
        height, width = (Sweep.of(axis, form.result) for axis in form.axes[1:])
        widest = 16 // ITEM_BYTES[form.dtype] if form.layout == "channels_last" else 1
        columns = width.window if width.window <= 33 else 16 * width.down // gcd(16, width.down)
        rows = [height.window] if height.window * columns <= 125 else []
        rows += [1] if height.window * columns > 64 or 2 * height.source < height.window else []
        # Otherwise a few rows, so that a tile's rows still share what they read.
        most = 64 // columns // height.down * height.down
        if height.window * columns > 125 and most > 1:
            rows.append(min(range(most, 1, -height.down), key=lambda n: _effort(height.window, n)))
        chunks = [(n, columns) for n in rows]
        if width.window > 33 and height.window == 1:
            wider = range(columns + 8 * width.down, 41, 8 * width.down)
            chunks += [(1, n) for n in sorted(wider, key=lambda n: _effort(width.window, n))[:1]]
        longest = 32 if form.rank == 1 and width.window > 8 else 16
        # Sparse windows that are too wide for any tile are still served, a tap at a time.
        for unrolls in (chunks, [(1, columns)], [(1, 1)]):
            yield [
                Shape(vector, tile_h, tile_w, unroll_h, unroll_w)
                for vector, (unroll_h, unroll_w) in product((1, 2, 4, 8), unrolls)
                if vector <= widest
                for tile_h in (
                    height.sides(unroll_h, 8) if unroll_h > 1 or height.window == 1 else [1]
                )
                for tile_w in width.sides(unroll_w, longest)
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
        words = 4 * (self.fans[0] * self.chunks * self._filter_reads | 1)
        return words if 4 * words <= MOST_FILTER_BYTES else 0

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
        halo = max(0, width.span - width.tile * width.up // width.down) * (width.periods > 1)
        # Any column of a chunk may be the one that leaves the source.
        checked = min(column_count, halo) if width.chunks == 1 else 3 * column_count
        chunk = len(rows) * len(columns) * self.vector + reads + 24.0
        chunk += row_count * (column_count * widening + checked / grains[0] + 3)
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
