"""The tiles and steps of sequence_pixels.cu."""

from functools import cached_property

from convkernels.algorithms.products.sequence_tiles import CHUNK, ROWS, Tiles
from convkernels.errors import Unavailable
from convkernels.program import Constant


class PixelTiles(Tiles):
    def __post_init__(self) -> None:
        if self.group < self.axis.window and self.group * self.axis.dilation % self.phases:
            raise Unavailable("needs groups of taps that add to the same phases")
        super().__post_init__()

    def landing(self, tap: int) -> tuple[int, int]:
        """Where a tap reads for pixel 0, and the phase that it adds to."""
        position = tap * self.axis.dilation - self.axis.pad
        if self.form.result == "y":
            return position, 0
        return -(position // self.phases), position % self.phases

    @cached_property
    def positions(self) -> list[int]:
        """Those that the first group reads."""
        return sorted({self.landing(tap)[0] for tap in range(self.group)})

    @property
    def summed_channels(self) -> int:
        return self.form.y_per_group if self.form.result == "x" else self.form.x_per_group

    @cached_property
    def blocks(self) -> int:
        """Of 16 channels, in a step."""
        most = min(
            4 // len(self.positions),
            1024 // (self.group * self.columns),
            1024 // self.stretch,
            2 * -(-self.summed_channels // 32),
        )
        return next((blocks for blocks in (4, 2) if blocks <= most), 1)

    @property
    def padded_channels(self) -> int:
        return self.summed_channels + -self.summed_channels % max(32, self.lines)

    @cached_property
    def slices(self) -> list[tuple[int, int]]:
        return [
            (block * len(self.positions) + self.positions.index(position), phase)
            for block in range(self.blocks)
            for position, phase in map(self.landing, range(self.group))
        ]

    @property
    def lines(self) -> int:
        return 16 * self.blocks

    @property
    def stretch(self) -> int:
        return (ROWS - 1) * self.stride + self.positions[-1] - self.positions[0] + 1

    @property
    def line_pitch(self) -> int:
        return CHUNK * (self.chunks + (2 - self.chunks) % 4)

    @property
    def outlet_bytes(self) -> int:
        return 2 * ROWS * self.phases * self.columns

    @property
    def pixels(self) -> int:
        return self.axis.y if self.form.result == "y" else -(-self.axis.x // self.phases)

    @property
    def down(self) -> int:
        return -(-self.pixels // ROWS)

    @property
    def count(self) -> int:
        return self.form.batch * self.down * self.across

    @property
    def estimate_us(self) -> float:
        steps = self.padded_channels // self.lines * self.axis.window // self.group
        tile_us = self.tile_us(steps)
        return -(-self.count // self.target.sm_count) * tile_us

    def constants(self) -> dict[str, Constant]:
        start, reads = self.positions[0], [self.landing(t)[0] for t in (0, self.axis.window - 1)]
        source = self.axis.x if self.form.result == "y" else self.axis.y
        reach = (self.pixels - 1) * self.stride + max(reads)
        return {
            **super().constants(),
            "START": start,
            "OFFSETS": tuple(position - start for position in self.positions),
            "STRETCH": self.stretch,
            "PADDED": min(reads) < 0 or reach >= source,
            "TAP_GROUPS": self.axis.window // self.group,
            "GROUP_STEP": self.landing(self.group)[0] - reads[0],
            "CHANNEL_STEPS": self.padded_channels // self.lines,
        }
