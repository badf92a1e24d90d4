"""The depthwise family."""

from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.depthwise import launch
from convkernels.algorithms.depthwise.schedule import MAX_THREADS, Parameters, Schedule
from convkernels.algorithms.depthwise.search import ranked
from convkernels.algorithms.depthwise.tiles import BandedTile, RegisterTile, Tile
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.target import Target
from convkernels.variant import Attribute, Variant

_OFFERS, _PROMISING = 16, 4
# With one group and more channels than this, a matrix product is the better tool.
_MOST_UNGROUPED_CHANNELS = 8


class Depthwise(Algorithm):
    name = "depthwise"
    summary = "Depthwise layers as register tiles, fed from boxes staged in shared memory."
    devices = ("cuda",)
    tile: ClassVar[type[Tile]] = RegisterTile
    parameters: ClassVar[Mapping[str, Collection[int]]] = {
        "vector": (1, 2, 4, 8),
        **dict.fromkeys(("tile_h", "tile_w", "unroll_h", "unroll_w"), range(1, 129)),
        **dict.fromkeys(("box_n", "box_d", "box_h", "box_w"), range(1, 1025)),
        "channels": range(1, 1025),
        "slots": range(1, MAX_THREADS + 1),
        "stages": range(5),
        "buffered": (0, 1),
        "run": range(1, 2**30),
    }

    def check(self, form: Form, target: Target) -> None:
        fans = form.x_per_group, form.y_per_group
        if min(fans) > 1 or (form.groups == 1 and max(fans) > _MOST_UNGROUPED_CHANNELS):
            raise Unavailable("takes only depthwise layers")
        if target.architecture < 80:
            raise Unavailable("needs the asynchronous copies of sm_80")

    def offers(self, form: Form, target: Target) -> Iterable[Offer]:
        for rank, (_, parameters) in enumerate(ranked(self.tile, form, target)[:_OFFERS]):
            yield Offer(Variant.of(self.name, **parameters._asdict()), rank < _PROMISING)

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        return {"reproducible"}

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        schedule = Schedule.of(self.tile, form, views, Parameters(**variant.parameters))
        steps = launch.filter_gradient if form.result == "w" else launch.apply_filter
        steps(program, schedule, views)


class DepthwiseBanded(Depthwise):
    name = "depthwise_banded"
    summary = "Depthwise layers with large windows on the tensor cores, as banded matrices."
    dtypes = ("float16", "bfloat16")
    tile = BandedTile

    def check(self, form: Form, target: Target) -> None:
        super().check(form, target)
        if form.axes[-1].window < 3 or form.taps < 12:
            raise Unavailable("gains nothing on so small a window")

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        return {"reproducible", "spreads_nonfinite"}
