"""One spatial axis of a depthwise form, cut into tiles. sweep.cuh explains the terms."""

from typing import NamedTuple, Self

from convkernels.form import Axis, Operand
from convkernels.steps.division import ceil_div


class Sweep(NamedTuple):
    """One spatial axis, as `Sweep` in sweep.cuh sees it."""

    source: int
    size: int
    """Of the tiled tensor."""
    window: int
    up: int
    down: int
    dilation: int
    offset: int
    tile: int = 1
    unroll: int = 1
    dense: bool = False
    """Whether a tile's positions must be neighbours."""

    @classmethod
    def of(
        cls, axis: Axis, result: Operand, tile: int = 1, unroll: int = 1, dense: bool = False
    ) -> Self:
        x, y, window, stride, dilation, pad = axis
        tiling = tile, min(unroll, window), dense
        if result == "x":
            return cls(y, x, window, 1, stride, dilation, pad - axis.span + 1, *tiling)
        return cls(x, y, window, stride, 1, dilation, -pad, *tiling)

    @property
    def rolled(self) -> bool:
        return self.tile == self.unroll == 1

    @property
    def spacing(self) -> int:
        reuses = self.up == self.down == 1 and self.unroll > 1
        return self.dilation if reuses and not self.dense else 1

    @property
    def chunks(self) -> int:
        return ceil_div(self.window, self.unroll)

    @property
    def period(self) -> int:
        """The positions that a set of interleaved tiles covers. Boxes are multiples of it."""
        return self.tile * self.spacing

    @property
    def periods(self) -> int:
        return ceil_div(self.size, self.period)

    @property
    def interleaved(self) -> int:
        return min(self.spacing, self.size)

    @property
    def last_origin(self) -> int:
        start = (self.periods - 1) * self.period
        return min(start + self.spacing, self.size) - 1

    @property
    def reach(self) -> int:
        return (self.tile - 1) * self.spacing * self.up + (self.unroll - 1) * self.dilation

    @property
    def span(self) -> int:
        phase = 0 if self.rolled else self.offset % self.down
        return (self.reach + phase) // self.down // self.spacing + 1

    @property
    def visits(self) -> int:
        """The most chunks that can meet the source on one tile."""
        fine = (self.source - 1) * self.down + self.reach
        return min(self.chunks, fine // (self.unroll * self.dilation) + 1)

    @property
    def keeps_phase(self) -> bool:
        """Whether every tile and chunk has the same taps land, or the kernel checks."""
        tiles = self.periods == 1 or self.tile % self.down == 0
        chunks = self.chunks == 1 or self.unroll * self.dilation % self.down == 0
        return self.rolled or (tiles and chunks)

    def source_extent(self, periods: int) -> int:
        """The source positions under a box."""
        size = periods * self.period
        steady = size % self.down == 0 or size >= self.size
        fine = (size - 1) * self.up + (self.chunks * self.unroll - 1) * self.dilation
        phase = self.offset % self.down if steady else self.down - 1
        return min(self.source, (fine + phase) // self.down + 1)

    @property
    def padded_share(self) -> float:
        """Roughly, the share of all terms whose source position is out of range."""
        before = max(0, -self.offset) / self.dilation
        return min(0.5, before * (before + 1) * self.dilation / (self.size * self.up * self.window))

    def sides(self, unroll: int, most: int) -> list[int]:
        """The lengths of a tile's side that leave little of the last tile empty."""
        size = ceil_div(self.size, self._replace(unroll=unroll).spacing)
        sides = list(range(1, min(most + 1, size + self.down)))
        sides = [
            n
            for n in sides
            if n < 9 or n % 2 == 0 or ceil_div(size, ceil_div(size, n)) == n > size / 5
        ]
        return [side for side in sides if side <= 2 * self.down or -size % side <= 0.15 * size]

    def terms(self) -> list[int]:
        """For each term of a tile and chunk that the compiler keeps, its source position."""
        if self.rolled:
            return [0]
        least = self.offset // self.down
        reach = self.last_origin * self.up + (self.chunks - 1) * self.unroll * self.dilation
        greatest, phase = (reach + self.offset) // self.down, self.offset % self.down
        step = self.spacing * self.up
        fine = [
            position * step + tap * self.dilation + phase
            for position in range(self.tile)
            for tap in range(self.unroll)
        ]
        landed = [value // self.down for value in fine if value % self.down == 0]
        return [shift for shift in landed if -greatest <= shift < self.source - least]
