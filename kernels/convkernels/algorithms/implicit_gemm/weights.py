"""A block's share of the filter, as weights.cuh lays it out in shared memory."""

from math import prod
from typing import NamedTuple

from convkernels.algorithms.implicit_gemm.cost import Work
from convkernels.algorithms.implicit_gemm.geometry import UNIT_BYTES, Image, widest
from convkernels.errors import Unavailable
from convkernels.program import Constant, Program
from convkernels.steps.copy import copy
from convkernels.steps.division import ceil_div
from convkernels.steps.move import Bound
from convkernels.view import View

GATHER_REGISTERS = 54


class Share(NamedTuple):
    """One chunk of a block's weights."""

    groups: int
    columns: int
    units: int


class Filter:
    def __init__(self, view: View) -> None:
        """`view` is by group, result channel, summed channel and tap."""
        self.view = view
        self.straight = widest(view, 2) * view.item_bytes == UNIT_BYTES
        self.turned = not self.straight and view.item_bytes == 2 and widest(view, 1) == 8
        """Whether cp.async can take units of summed channels, or else of result channels."""


class Weights:
    def __init__(
        self, whole: Filter, image: Image, share: Share, mode: int, warpgroups: bool
    ) -> None:
        view = whole.view
        self.view, self.image, self.share = view, image, share
        self.stream, self.relaid = bool(mode & 1), bool(mode & 2)
        self.merge = view.shape[0] // image.groups
        if self.relaid and (image.fold > 1 or self.merge > 1):
            raise Unavailable("folded or merged weights keep their layout")
        self.for_tf32 = warpgroups and view.dtype == "float32"
        if self.for_tf32 and not self.relaid:
            raise Unavailable("warpgroups take TF32 weights only from a first kernel that rounds")
        self.turned = whole.turned and image.fold == 1 and not self.relaid
        self.copied = self.relaid or self.turned or (whole.straight and image.fold == 1)
        self.chunks = ceil_div(image.units, share.units)
        columns, summed = share.groups * share.columns, image.taps * share.units
        if warpgroups:
            # The odd pitch only spares conflicts while they are written.
            self.column_pitch, self.pitch = 1, columns + (not self.relaid)
            size = summed * self.pitch
        else:
            self.column_pitch, self.pitch = summed | 1, 1
            size = columns * self.column_pitch
        self.size = ceil_div(size, 8) * 8
        """Of a chunk, in units."""

    def work(self, threads: int) -> Work:
        """Of loading every chunk."""
        units = self.size * self.chunks
        nbytes = units * UNIT_BYTES
        if self.relaid:
            return Work(pipe=units / 8, copies=units / 256, l2_bytes=nbytes, reads=units / 8)
        if self.copied:
            run = self.share.units * (self.image.taps if self.chunks == 1 else 1)
            reads = units / (min(4, self.share.columns / 8) if self.turned else min(8, run))
            return Work(pipe=units / 4, copies=units / 32, l2_bytes=nbytes, reads=2 * reads)
        batches = 1 + self.stream * (self.chunks - 1)
        trips = batches * ceil_div(units // batches, 6 * threads)
        return Work(lookups=units, gathers=2 * units, l2_bytes=nbytes, reads=units / 2, trips=trips)

    def source(self, program: Program) -> View:
        """What the kernel reads them from."""
        if not self.relaid:
            return self.view
        (groups, kept, summed, _), share, per_unit = (
            self.view.shape,
            self.share,
            self.image.per_unit,
        )
        outer = ceil_div(groups, share.groups), ceil_div(kept, share.columns), self.chunks
        source = self.view.narrow(0, 0, outer[0] * share.groups).narrow(
            1, 0, outer[1] * share.columns
        )
        source = source.narrow(2, 0, self.chunks * share.units * per_unit)
        source = source.split(2, self.chunks, share.units, per_unit)
        source = source.split(1, outer[1], share.columns).split(0, outer[0], share.groups)
        scratch = program.scratch(source.dtype, [prod(outer) * self.size * per_unit])
        chunk, column, unit = (n * per_unit for n in (self.size, self.column_pitch, self.pitch))
        strides = (
            *(outer[1] * self.chunks * chunk, share.columns * column),
            *(self.chunks * chunk, column),
            *(chunk, unit, 1, share.units * unit),
        )
        bounds = [
            Bound.on(8, {0: share.groups, 1: 1}, 0, groups),
            Bound.on(8, {2: share.columns, 3: 1}, 0, kept),
            Bound.on(8, {4: share.units * per_unit, 5: per_unit, 6: 1}, 0, summed),
        ]
        target = View(scratch.buffer, scratch.dtype, source.shape, strides, scratch.offset_bytes)
        copy(program, source, target, zero=bounds, for_tf32=self.for_tf32)
        return scratch

    def constants(self) -> dict[str, Constant]:
        image, (group, kept, summed, tap) = self.image, self.view.strides
        counts = self.share.columns, image.taps, self.share.units
        apart = kept, abs(tap) * image.fold, summed * image.per_unit
        order = sorted(range(3), key=apart.__getitem__)
        steps = (prod(counts[faster] for faster in order[: order.index(i)]) for i in range(3))
        return {
            "TAPS": image.taps,
            "CHUNKS": self.chunks,
            "MERGE": self.merge,
            "STREAM": self.stream,
            "RELAID": self.relaid,
            "TURNED": self.turned,
            "COPY_WEIGHTS": self.copied,
            "WEIGHT_UNITS": self.size,
            "COLUMN_PITCH": self.column_pitch,
            "WEIGHT_PITCH": self.pitch,
            "WEIGHT_ORDER": tuple(steps),
            "WEIGHT_GROUP_STRIDE": group,
            "WEIGHT_KEPT_STRIDE": kept,
            "WEIGHT_SUMMED_STRIDE": summed,
            "WEIGHT_TAP_STRIDE": tap,
        }
