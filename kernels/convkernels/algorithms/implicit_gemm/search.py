"""What both kernels' families share: which layers they take, and the search for tilings."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Protocol

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.implicit_gemm.cost import Demand, estimate_us, rival_us
from convkernels.algorithms.implicit_gemm.geometry import MAX_FOLDED, ceil_div, merged_groups
from convkernels.errors import Unavailable
from convkernels.floor import floor_us
from convkernels.form import Axis, Form, Views
from convkernels.program import Program
from convkernels.target import Target
from convkernels.variant import Attribute, Variant

_MAX_TAPS = 512
_OFFERS, _REFINEMENTS = 12, 8
# How long a layer must take for a first, second and third offer to be promising.
_WORTH_US = (0, 10, 60)
# A wide layer is a library's: its tiles fit, and Hopper's own instructions are half as fast again.
_WIDE_CHANNELS = 128

TILE_PARAMETERS = {
    **dict.fromkeys(("tile_n", "tile_d", "tile_h", "tile_w"), range(1, 2049)),
    **dict.fromkeys(("warp_rows", "warp_columns", "groups"), range(1, 17)),
    "depth": range(1, 5),
    "columns": range(1, 17),
    "fold": range(2),
    "loaders": range(0, 9, 4),
    "warpgroups": range(2),
}

Knobs = Any
"""A family's NamedTuple of parameters."""


class Tiling(Protocol):
    """One set of knobs, worked out for a layer."""

    def demand(self) -> Demand: ...

    def launch(self, program: Program) -> None: ...


class Layer(Protocol):
    """A form on given views, as one of the kernels sees it."""

    target: Target

    def tiling(self, knobs: Knobs) -> Tiling:
        """Raises Unavailable."""

    def kind(self, knobs: Knobs) -> object:
        """Tilings of different kinds are too far apart for a walk from one to reach the other."""

    def seeds(self) -> Iterable[Knobs]: ...

    def neighbours(self, knobs: Knobs) -> Iterable[Knobs]: ...


class TiledAlgorithm(Algorithm):
    devices = ("cuda",)
    knobs: Any

    @abstractmethod
    def layer(self, form: Form, views: Views, target: Target) -> Layer: ...

    def check(self, form: Form, target: Target) -> None:
        if target.architecture < 80:
            raise Unavailable("needs compute capability 8.0")
        if form.dtype == "float32" and form.compute != "tf32":
            raise Unavailable("takes float32 only where compute permits tf32")
        if form.groups > 1 and form.x_per_group == form.y_per_group == 1:
            raise Unavailable("a depthwise layer has no channels to sum over")
        if form.taps > _MAX_TAPS:
            raise Unavailable(f"takes at most {_MAX_TAPS} taps")
        if any(axis.span + axis.stride + abs(axis.pad) > 2**16 for axis in form.axes):
            raise Unavailable("takes windows, strides and padding of under 2^16 pixels")

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        # Padding is multiplied as zeros, and so is the rest of a filter gradient's last tile.
        pointwise = all(axis == Axis(axis.x, axis.x) for axis in form.axes)
        unpadded = form.result == "y" and all(a.pad <= 0 and a.pad_after <= 0 for a in form.axes)
        if (pointwise or unpadded) and merged_groups(form) == 1:
            return {"reproducible"}
        return {"reproducible", "spreads_nonfinite"}

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        if _is_wide(form):
            raise Unavailable("leaves wide dense layers to the libraries")
        others_us = rival_us(form, target)
        # Where others are at the floor already, a quick look for tilings will do.
        hopeful = others_us > 1.15 * floor_us(form, target)
        ranked = _ranked(self, form, target.model_dump_json(), hopeful)
        for rank, (time_us, knobs) in enumerate(ranked):
            # Each one tried costs a compilation, which a short layer repays less.
            worth = time_us >= _WORTH_US[rank] if rank < len(_WORTH_US) else False
            close = time_us < min(1.25 * ranked[0][0], others_us * (0.95 if rank else 1.05))
            yield Offer(Variant.of(self.name, **knobs._asdict()), hopeful and worth and close)

    def refine(self, form: Form, target: Target, leader: Variant) -> list[Variant]:
        layer = self.layer(form, form.views(), target)
        around = set(layer.neighbours(self.knobs(**leader.parameters)))
        timed = sorted((_estimate_us(layer, knobs), knobs) for knobs in around)
        return [
            Variant.of(self.name, **knobs._asdict())
            for time_us, knobs in timed[:_REFINEMENTS]
            if time_us < float("inf") and self.takes(knobs._asdict())
        ]

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        layer = self.layer(form, views, program.target)
        layer.tiling(self.knobs(**variant.parameters)).launch(program)


def folds(form: Form) -> list[int]:
    """Whether to try folding a window's row into the channels: where that saves a third."""
    channels, width = form.y_per_group if form.result == "x" else form.x_per_group, form.axes[2]
    folded = channels * width.window
    saves = 3 * ceil_div(folded, 8) <= 2 * width.window * ceil_div(channels, 8)
    phased = form.result == "x" and width.stride > 1
    return [1, 0] if saves and folded <= MAX_FOLDED and not phased else [0]


def _is_wide(form: Form) -> bool:
    narrowest = min(form.x_per_group, form.y_per_group)
    if form.layout == "channels_first":
        return narrowest > 8 * _WIDE_CHANNELS
    odd = form.x_per_group % 8 or form.y_per_group % 8
    return narrowest > _WIDE_CHANNELS * (2 if odd else 1)


def _estimate_us(layer: Layer, knobs: Knobs) -> float:
    try:
        return estimate_us(layer.tiling(knobs).demand(), layer.target)
    except Unavailable:
        return float("inf")


@lru_cache(maxsize=1024)
def _ranked(
    family: TiledAlgorithm, form: Form, target_json: str, thorough: bool
) -> list[tuple[float, Knobs]]:
    """Walk downhill from the best seeds, then pick tilings that are both fast and unlike."""
    layer = family.layer(form, form.views(), Target.model_validate_json(target_json))
    times = {knobs: _estimate_us(layer, knobs) for knobs in layer.seeds()}
    visited = set()
    leaders = {layer.kind(knobs): knobs for knobs in sorted(times, key=lambda k: -times[k])}
    runners_up = sorted(times, key=times.__getitem__)[1:2] if len(leaders) == 1 else []
    for knobs in (*leaders.values(), *runners_up):
        while thorough and knobs not in visited and times[knobs] < float("inf"):
            visited.add(knobs)
            around = [knobs, *layer.neighbours(knobs)]
            times |= {other: _estimate_us(layer, other) for other in around if other not in times}
            knobs = min(around, key=times.__getitem__)

    # Equal times come from knobs that make no difference.
    distinct = {times[knobs]: knobs for knobs in sorted(times, reverse=True)}
    feasible = sorted(time for time in distinct if time < float("inf"))
    scores = {distinct[time]: time for time in feasible[: 5 * _OFFERS]}
    scores = {knobs: time for knobs, time in scores.items() if family.takes(knobs._asdict())}
    chosen: list[tuple[float, Knobs]] = []
    while scores and len(chosen) < _OFFERS:
        best = min(scores, key=scores.__getitem__)
        chosen.append((times[best], best))
        del scores[best]
        for knobs in scores:
            differences = sum(ours != theirs for ours, theirs in zip(knobs, best, strict=True))
            scores[knobs] = max(scores[knobs], times[knobs] * (1 + 0.2 / differences**1.5))
    return chosen
