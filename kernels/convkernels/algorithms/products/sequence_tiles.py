"""How sequence_gemm cuts a 1D layer into tiles and steps, and what that is likely to cost."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import gcd

from convkernels.errors import Unavailable
from convkernels.form import Axis, Form
from convkernels.program import Constant
from convkernels.target import Target

ROWS, CHUNK, PIXELS_A_STEP = 128, 8, 64
_MOST_SUMS, _MOST_FRAGMENTS, _MOST_SLICES, _MOST_STAGES = 256, 8, 32, 8
_GATES_BYTES = 16 * (_MOST_STAGES + 1)
_FEWEST_STEPS_A_PIECE = 4
# What one SM takes for a column of a slice, to pick a fragment, and to copy a byte; how long a copy
# is under way; and what a column costs at the end of a tile, and a byte of partial sums.
_COLUMN_US, _FRAGMENT_US, _BYTE_US, _LATENCY_US = 6.5e-4, 0.05, 1.5e-5, 1.0
_FINISH_US, _PARTIAL_BYTE_US = 2e-3, 5e-7


@dataclass(frozen=True)
class Tiles(ABC):
    form: Form
    target: Target
    columns: int
    group: int
    """The taps that share one copy of a line."""

    def __post_init__(self) -> None:
        if self.axis.window % self.group:
            raise Unavailable("needs groups of taps that divide the window")
        if self.phases * self.columns > _MOST_SUMS:
            raise Unavailable("has too many sums for the registers")
        if self.fragments > _MOST_FRAGMENTS or len(self.slices) > _MOST_SLICES:
            raise Unavailable("has too many taps in a group")
        if self.stages < 2:
            raise Unavailable("has no room for two stages in shared memory")
        if self.count >= 2**30:
            raise Unavailable("has too many tiles")

    @property
    def axis(self) -> Axis:
        return self.form.axes[2]

    @property
    def channels(self) -> int:
        """Those that the columns run over."""
        return self.form.x_per_group if self.form.result == "x" else self.form.y_per_group

    @property
    def across(self) -> int:
        return -(-self.channels // self.columns)

    @property
    def phases(self) -> int:
        return self.axis.stride if self.form.result == "x" else 1

    @property
    def stride(self) -> int:
        """From one pixel to the next, in the lines that are read."""
        return self.axis.stride // self.phases

    @property
    def fragments(self) -> int:
        return 1 + max(fragment for fragment, _ in self.slices)

    @property
    def chunks(self) -> int:
        """Those that cover a stretch wherever it starts."""
        return -(-(self.stretch + CHUNK - 1) // CHUNK)

    @property
    def stage_bytes(self) -> int:
        return 2 * (len(self.slices) * 16 * self.columns + self.lines * self.line_pitch)

    @property
    def stages(self) -> int:
        room = self.target.shared_bytes - self.outlet_bytes - _GATES_BYTES
        return min(_MOST_STAGES, room // self.stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.outlet_bytes + _GATES_BYTES

    @property
    def step_us(self) -> float:
        products_us = len(self.slices) * self.columns * _COLUMN_US
        picks_us = self.fragments * _FRAGMENT_US * max(1, self.stride / 2)
        waits_us = _LATENCY_US / (self.stages - 1.5)
        busy_us = max(products_us, self.stage_bytes * _BYTE_US, waits_us, picks_us)
        return busy_us + picks_us / 4

    def constants(self) -> dict[str, Constant]:
        """Those of sequence.cuh, but for the strides."""
        fragment_of_slice, phase_of_slice = zip(*self.slices, strict=True)
        return {
            "Element": self.form.dtype,
            "COLUMNS": self.columns,
            "PHASES": self.phases,
            "STRIDE": self.stride,
            "STAGES": self.stages,
            "LINES": self.lines,
            "CHUNKS": self.chunks,
            "LINE_PITCH": self.line_pitch,
            "FRAGMENTS": self.fragments,
            "FRAGMENT_OF_SLICE": fragment_of_slice,
            "PHASE_OF_SLICE": phase_of_slice,
            "RESULT_CHANNELS": self.channels,
            "TILES_ACROSS": self.across,
            "TILES_DOWN": self.down,
            "TILES": self.count,
        }

    @property
    @abstractmethod
    def slices(self) -> list[tuple[int, int]]:
        """For each product of 16 terms in a step, its fragment and the phase that it adds to."""

    @property
    @abstractmethod
    def lines(self) -> int: ...

    @property
    @abstractmethod
    def stretch(self) -> int:
        """The elements of a line that a step reaches over."""

    @property
    @abstractmethod
    def line_pitch(self) -> int:
        """In shared memory: the lines that a warp reads together start in different banks."""

    @property
    @abstractmethod
    def outlet_bytes(self) -> int: ...

    @property
    @abstractmethod
    def down(self) -> int: ...

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    @abstractmethod
    def estimate_us(self) -> float:
        """For ranking."""


class PixelTiles(Tiles):
    """For sequence_pixels.cu."""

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
    def down(self) -> int:
        return -(-getattr(self.axis, self.form.result) // (ROWS * self.phases))

    @property
    def count(self) -> int:
        return self.form.batch * self.down * self.across

    @property
    def estimate_us(self) -> float:
        steps = self.padded_channels // self.lines * self.axis.window // self.group
        tile_us = steps * self.step_us + self.phases * self.columns * _FINISH_US
        return -(-self.count // self.target.sm_count) * tile_us

    def constants(self) -> dict[str, Constant]:
        start, reads = self.positions[0], [self.landing(t)[0] for t in (0, self.axis.window - 1)]
        return {
            **super().constants(),
            "START": start,
            "OFFSETS": tuple(position - start for position in self.positions),
            "PADDED": min(reads) < 0,
            "TAP_GROUPS": self.axis.window // self.group,
            "GROUP_STEP": self.landing(self.group)[0] - reads[0],
            "CHANNEL_STEPS": self.padded_channels // self.lines,
        }


class FilterTiles(Tiles):
    """For sequence_filter.cu."""

    @property
    def slices(self) -> list[tuple[int, int]]:
        return [(fragment, 0) for fragment in range(PIXELS_A_STEP // 16)]

    @property
    def lines(self) -> int:
        return -(-(ROWS + self.group - gcd(ROWS, self.group)) // self.group)

    @property
    def stretch(self) -> int:
        return (PIXELS_A_STEP - 1) * self.stride + (self.group - 1) * self.axis.dilation + 1

    @property
    def line_pitch(self) -> int:
        return CHUNK * (self.chunks + (3 - self.chunks) % (8 if self.group > 2 else 2))

    @property
    def outlet_bytes(self) -> int:
        return 0

    @property
    def down(self) -> int:
        return -(-self.form.x_per_group * self.axis.window // ROWS)

    @property
    def steps_a_sample(self) -> int:
        return -(-self.axis.y // PIXELS_A_STEP)

    @property
    def steps(self) -> int:
        return self.form.batch * self.steps_a_sample

    @cached_property
    def pieces(self) -> int:
        """Into how many the sum is cut, to fill one or two rounds of tiles."""
        tiles, most = self.down * self.across, self.steps // _FEWEST_STEPS_A_PIECE
        filling = (rounds * self.target.sm_count // tiles for rounds in range(3))
        return min((max(1, min(most, pieces)) for pieces in filling), key=self._estimate_us)

    @property
    def count(self) -> int:
        return self.down * self.across * self.pieces

    @property
    def estimate_us(self) -> float:
        return self._estimate_us(self.pieces)

    def _estimate_us(self, pieces: int) -> float:
        tiles = self.down * self.across * pieces
        partials_us = 4 * ROWS * self.columns * tiles * _PARTIAL_BYTE_US * (1 + (pieces > 1))
        rounds = -(-tiles // self.target.sm_count)
        return rounds * -(-self.steps // pieces) * self.step_us + partials_us

    def constants(self) -> dict[str, Constant]:
        return {
            **super().constants(),
            "TAPS": self.axis.window,
            "GROUP": self.group,
            "DILATION": self.axis.dilation,
            "PAD": self.axis.pad,
            "FEATURE_LENGTH": self.axis.y,
            "STEPS_A_SAMPLE": self.steps_a_sample,
            "STEPS": self.steps,
            "PIECES": self.pieces,
        }
