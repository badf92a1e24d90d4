"""The two depthwise families, which differ in their kind of tile."""

from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.depthwise import search
from convkernels.algorithms.depthwise.banded_tile import BandedTile
from convkernels.algorithms.depthwise.blocks import Estimate
from convkernels.algorithms.depthwise.cost import Gpu
from convkernels.algorithms.depthwise.launch import Launcher
from convkernels.algorithms.depthwise.register_tile import RegisterTile
from convkernels.algorithms.depthwise.schedule import MAX_THREADS, Parameters, Schedule
from convkernels.algorithms.depthwise.tile import Shape, Tile
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.target import Target
from convkernels.variant import Attribute, Variant

# With one group and more channels than this, a matrix product is the better tool.
_MOST_UNGROUPED_CHANNELS = 8
_PROMISING, _PROMISING_MARGIN = 3, 1.15


class Depthwise(Algorithm):
    name = "depthwise"
    summary = "Depthwise layers as register tiles, fed from boxes staged in shared memory."
    devices = ("cuda",)
    parameters: ClassVar[Mapping[str, Collection[int]]] = {
        "vector": (1, 2, 4, 8),
        **dict.fromkeys(("tile_h", "tile_w", "unroll_h", "unroll_w"), range(1, 129)),
        **dict.fromkeys(("box_n", "box_d", "box_h", "box_w", "channels"), range(1, 1025)),
        "slots": range(1, MAX_THREADS + 1),
        "stages": range(5),
        "buffered": (0, 1),
        "run": range(1, 2**30),
    }
    tile: ClassVar[type[Tile]] = RegisterTile
    offered: ClassVar[int] = 12

    def check(self, form: Form, target: Target) -> None:
        fans = form.x_per_group, form.y_per_group
        if min(fans) > 1 or (form.groups == 1 and max(fans) > _MOST_UNGROUPED_CHANNELS):
            raise Unavailable("takes only depthwise layers")
        if target.architecture < 80:
            raise Unavailable("needs the asynchronous copies of sm_80")

    def offers(self, form: Form, target: Target) -> Iterable[Offer]:
        """Where the other family is clearly faster, fewer of this one's are worth a try."""
        found = self._shortlist(form, target)
        # Callers who exclude `spreads_nonfinite` need a register tile whatever it costs.
        if found and self.tile is RegisterTile:
            yield Offer(self._variant(found[0].parameters))
        rivals = [family()._shortlist(form, target)[:1] for family in (Depthwise, DepthwiseBanded)]
        best_us = min((e.time_us for rival in rivals for e in rival), default=0)
        for rank, estimate in enumerate(found):
            promising = rank < _PROMISING and estimate.time_us < _PROMISING_MARGIN * best_us
            if rank or self.tile is not RegisterTile:
                yield Offer(self._variant(estimate.parameters), promising)

    def refine(self, form: Form, target: Target, leader: Variant) -> Iterable[Variant]:
        schedule = Schedule.of(self.tile, form, form.views(), Parameters(**leader.parameters))
        return map(self._variant, search.neighbours(schedule, Gpu.of(target)))

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        if form.result != "w":
            return {"reproducible"}
        # Where a tile overhangs y, or the window x, the other tensor is multiplied by zeros.
        p = Parameters(**variant.parameters)
        sweeps = self.tile(form, p.shape).sweeps
        overhangs = any(sweep.size % sweep.period for sweep in sweeps)
        padded = any(max(axis.pad, axis.pad_after) > 0 for axis in form.axes[1:])
        return {"reproducible", "spreads_nonfinite"} if overhangs or padded else {"reproducible"}

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        schedule = Schedule.of(self.tile, form, views, Parameters(**variant.parameters))
        launcher = Launcher(program, schedule)
        (launcher.filter_gradient if form.result == "w" else launcher.apply_filter)(views)

    def _shortlist(self, form: Form, target: Target) -> list[Estimate]:
        try:
            self.check(form, target)
        except Unavailable:
            return []
        return search.shortlist(self.tile, form.linear(), Gpu.of(target), self.offered)

    def _variant(self, parameters: Parameters) -> Variant:
        return Variant.of(self.name, **parameters._asdict())


class DepthwiseBanded(Depthwise):
    name = "depthwise_banded"
    summary = "Depthwise layers with large windows on the tensor cores, as banded matrices."
    dtypes = ("float16", "bfloat16")
    tile = BandedTile
    offered = 10

    def check(self, form: Form, target: Target) -> None:
        super().check(form, target)
        if form.dtype not in self.dtypes:
            raise Unavailable(f"does not take {form.dtype}")
        width = form.axes[-1]
        # A stride spreads the band, the more so over the short octets of channels-last.
        least = 3 * width.stride if form.layout == "channels_last" else 2 * width.stride + 1
        if width.window < least or form.taps < 12:
            raise Unavailable("gains nothing on so small a window")
        BandedTile(form, Shape(vector=1, tile_h=1, tile_w=8, unroll_h=1, unroll_w=8)).check()

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        return {"reproducible", "spreads_nonfinite"}
