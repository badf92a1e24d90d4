"""How sequence_gemm cuts a 1D layer into tiles and steps, and what that is likely to cost."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from convkernels.errors import Unavailable
from convkernels.form import Axis, Form
from convkernels.program import Constant
from convkernels.target import Target

ROWS, CHUNK = 128, 8
_MOST_SUMS, _MOST_REGISTERS, _MOST_SLICES, _MOST_STAGES = 256, 168, 32, 8
_STAGE_ALIGNMENT, _GATES_BYTES = 128, 256
# Fitted on an H100, to within 8%. What one SM takes to multiply a column of a slice, to pick a
# fragment, to start a copy in each loading thread, for a step besides, and to finish a column.
_COLUMN_US, _FRAGMENT_US, _COPY_US, _STEP_US, _FINISH_US = 5.7e-4, 0.012, 0.048, 0.086, 5.5e-3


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
        registers = self.phases * self.columns // 2 + 8 * self.fragments
        if registers > _MOST_REGISTERS or len(self.slices) > _MOST_SLICES:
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
        used = 2 * (len(self.slices) * 16 * self.columns + self.lines * self.line_pitch)
        return used + -used % _STAGE_ALIGNMENT

    @property
    def stages(self) -> int:
        room = self.target.shared_bytes - self.outlet_bytes - _GATES_BYTES
        return min(_MOST_STAGES, room // self.stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.outlet_bytes + _GATES_BYTES

    @property
    def cluster(self) -> int:
        """Tiles with the same columns go in pairs, if there is time for that to pay."""
        filters = self.form.result == "w"
        alike = self.down * (1 if filters else self.form.batch)
        pays = filters or self.count > self.target.sm_count
        return 2 if pays and alike % 2 == 0 and self.target.sm_count > 1 else 1

    def tile_us(self, steps: int) -> float:
        products_us = len(self.slices) * self.columns * _COLUMN_US
        picks_us = self.fragments * _FRAGMENT_US * max(2, self.stride)
        copies_us = -(-self.lines // 16) * -(-(self.chunks + 7) // 8) * _COPY_US
        step_us = _STEP_US + max(products_us + picks_us, copies_us)
        # With two stages, a copy cannot start until the step before it has.
        waits = 2 if self.stages < 3 else 1
        return steps * step_us * waits + self.phases * self.columns * _FINISH_US

    def constants(self) -> dict[str, Constant]:
        """Those of sequence.cuh, but for the strides."""
        fragment_of_slice, phase_of_slice = zip(*self.slices, strict=True)
        return {
            "Element": self.form.dtype,
            "COLUMNS": self.columns,
            "CLUSTER": self.cluster,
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
