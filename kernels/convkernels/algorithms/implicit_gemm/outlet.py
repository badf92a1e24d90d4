"""A tile of results on its way out, as outlet.cuh lays it out in shared memory."""

from math import gcd, prod

from convkernels.algorithms.implicit_gemm.cost import Runs, Work
from convkernels.algorithms.implicit_gemm.geometry import UNIT_BYTES, Image, Tile, is_planar, widest
from convkernels.program import Constant
from convkernels.steps.division import ceil_div
from convkernels.target import Target
from convkernels.view import View


class Result:
    """The tensor that a layer writes."""

    def __init__(self, view: View, addends: list[View], image: Image, target: Target) -> None:
        """`addends` are the tensors of its shape that the epilogue reads."""
        self.view, self.wrapped = view, image.wrapped
        self.channels = view.shape[1] // image.groups
        self.planar = is_planar(view)
        self.phases = tuple(reach.phases for reach in image.reaches)
        self.addends = len(addends)
        self.staged_bytes = 4 if addends else view.item_bytes
        self.matrices = target.architecture >= 90 and self.staged_bytes == 2
        self.vector = widest(view, 4) if self.planar else widest(view, 1, self.channels)
        for addend in addends:
            if addend.alignment < UNIT_BYTES:
                self.vector = gcd(self.vector, addend.alignment // addend.item_bytes)


class Outlet:
    def __init__(
        self, result: Result, tile: Tile, groups: int, columns: int, threads: int, overhang: int
    ) -> None:
        self.result, self.tile, self.groups, self.columns = result, tile, groups, columns
        self.threads, phases = threads, prod(result.phases)
        self.width = tile[3] * result.phases[2]
        self.vector = gcd(result.vector, self.width if result.planar else columns)
        # stmatrix moves sixteen pixels, and in a plane each eight of them must be neighbours.
        regular = phases == 1 or prod(tile) % 16 == 0
        if result.planar and phases > 1:
            regular &= self.width == tile[3] and tile[3] % 8 == 0
        self.matrices = result.matrices and regular
        self.pixels = ceil_div(prod(tile) + overhang, 16) * 16 * phases

        # Sums are staged eight pixels by four pairs of channels at a time. An odd pitch, in units
        # of what that covers of a line, spreads them over all banks.
        lines, length = self.pixels, groups * columns
        if result.planar:
            lines, length = length, lines
        grain = max(UNIT_BYTES // result.staged_bytes, 1 if result.planar else 8, self.vector)
        self.pitch = (ceil_div(length, grain) | 1) * grain
        self.size = lines * self.pitch * result.staged_bytes // UNIT_BYTES

        # A thread stores many planes or rows at one place, if that leaves no thread idle.
        columns = min(columns, result.channels)
        length = columns if result.planar else tile[2] * result.phases[1]
        vectors = prod(tile) * phases * groups * columns // self.vector
        runs = [run for run in (8, 7, 6, 5, 4, 3, 2, 1) if length % run == 0]
        if result.addends and not result.planar:
            runs = [run for run in runs if run <= 4]
        self.run = min(runs, key=lambda run: ceil_div(vectors // run, threads) * (8 + run))
        words = ceil_div(self.vector * result.staged_bytes, 4)
        self.registers = max(4, self.run) * words * (1 + result.addends) // 2
        """That storing takes, beyond a thread's spare ones."""

    def constants(self) -> dict[str, Constant]:
        result = self.result
        return {
            "PHASES": result.phases,
            "PLANAR_RESULT": result.planar,
            "RESULT_CHANNELS": result.channels,
            "RESULT_SIZE": result.view.shape[2:],
            "RESULT_STRIDE": result.view.strides,
            "RESULT_VECTOR": self.vector,
            "STAGED_PITCH": self.pitch,
            "STORES_MATRICES": self.matrices,
            "DRAIN_RUN": self.run,
        }

    def work(self, relief: bool) -> Work:
        result, runs = self.result, self._runs()
        nbytes = runs.number * runs.length
        stores = nbytes / result.view.item_bytes / self.vector / 32
        fragments = self.pixels / 16 * self.groups * self.columns / 8
        staging = 0.5 if self.matrices else 2 + 2 * result.planar
        draining = stores * (3 + 30 / self.run + 6 * self.vector * result.addends)
        return Work(
            pipe=fragments * max(2, staging) + max(2 * stores, nbytes / 64),
            instructions=fragments * (3 + 1.5 * staging) + draining * (not relief),
            staged=fragments * (0.5 + staging),
            gathers=draining * relief,
            writes=max(runs.lines, stores),
            written_bytes=nbytes * (not relief),
            relieved_bytes=nbytes * relief,
            ragged=runs.ragged,
            trips=stores * 32 / self.threads / max(4, self.run) if result.addends else 0,
            barriers=1 if relief else 2,
        )

    def _runs(self) -> Runs:
        result, (_, all_channels, _, _, full_width) = self.result, self.result.view.shape
        item, channels = result.view.item_bytes, min(self.columns, result.channels) * self.groups
        height, width = self.tile[2] * result.phases[1], min(self.width, full_width)
        rows: float = self.tile[0] * self.tile[1] * result.phases[0] * height
        if result.wrapped:
            rows *= self.width / width
        if result.planar and width == full_width:
            return Runs(
                rows * channels / height, height * width * item, result.view.strides[1] * item
            )
        if result.planar:
            return Runs(rows * channels, width * item, full_width * item)
        if channels == all_channels:
            return Runs(rows, width * channels * item, all_channels * item)
        return Runs(rows * width, channels * item, all_channels * item)
