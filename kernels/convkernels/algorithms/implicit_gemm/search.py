"""What both kernels' families share: which layers they take, and the search for tilings."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import Any

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.implicit_gemm.cost import estimate_us, rival_us
from convkernels.algorithms.implicit_gemm.geometry import has_warpgroups, merged_groups
from convkernels.algorithms.implicit_gemm.layer import Knobs, Layer
from convkernels.errors import Unavailable
from convkernels.floor import floor_us
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.target import Target
from convkernels.variant import Attribute, Variant

_MAX_TAPS = 512
_OFFERS, _REFINEMENTS = 12, 8
# A walk that starts so many times slower than the best seed, or than other families, is left out.
_LONG_SHOT, _LONGER_SHOT = 1.25, 1.5
# How long a layer must take for a first, second and third offer to be promising.
_WORTH_US = (0, 10, 60)
# A wide layer is a library's: its tiles fit, and it has little to gain from a halo.
_WIDE_CHANNELS = 128


class TiledAlgorithm(Algorithm):
    devices = ("cuda",)
    knobs: type[Knobs]

    @abstractmethod
    def layer(self, form: Form, views: Views, target: Target) -> Layer[Any]: ...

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
        unpadded = form.result == "y" and all(a.pad <= 0 and a.pad_after <= 0 for a in form.axes)
        if (form.pointwise or unpadded) and merged_groups(form) == 1:
            return {"reproducible"}
        return {"reproducible", "spreads_nonfinite"}

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        if _is_wide(form, target):
            raise Unavailable("leaves wide dense layers to the libraries")
        others_us = rival_us(form, target)
        # Where others are at the floor already, a quick look for tilings will do.
        hopeful = others_us > 1.15 * floor_us(form, target)
        ranked = _ranked(self, form, target.model_dump_json(), others_us if hopeful else 0)
        for rank, (time_us, knobs) in enumerate(ranked):
            # Each one tried costs a compilation, which a short layer repays less.
            worth = time_us >= _WORTH_US[rank] if rank < len(_WORTH_US) else False
            close = time_us < min(1.25 * ranked[0][0], others_us * (0.95 if rank else 1.08))
            yield Offer(Variant.of(self.name, **vars(knobs)), hopeful and worth and close)

    def refine(self, form: Form, target: Target, leader: Variant) -> list[Variant]:
        layer = self.layer(form, form.views(), target)
        around = dict.fromkeys(layer.neighbours(self.knobs(**leader.parameters)))
        timed = sorted(((_estimate_us(layer, knobs), knobs) for knobs in around), key=itemgetter(0))
        return [
            Variant.of(self.name, **vars(knobs))
            for time_us, knobs in timed[:_REFINEMENTS]
            if time_us < float("inf") and self.takes(vars(knobs))
        ]

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        layer = self.layer(form, views, program.target)
        layer.tiling(self.knobs(**variant.parameters)).launch(program)


def _is_wide(form: Form, target: Target) -> bool:
    narrowest = min(form.x_per_group, form.y_per_group)
    if form.layout == "channels_first":
        return narrowest > 8 * _WIDE_CHANNELS
    slides = form.axes[1].stride == 1 < form.axes[1].window
    if form.result == "w" and slides and has_warpgroups(form, target):
        return narrowest > 4 * _WIDE_CHANNELS  # Sliding, ours keeps up with the libraries.
    grain = 64 if form.taps > 1 else 8
    odd = form.x_per_group % grain or form.y_per_group % grain
    return narrowest > _WIDE_CHANNELS * (2 if odd else 1)


def _estimate_us(layer: Layer[Any], knobs: Knobs) -> float:
    try:
        return estimate_us(layer.tiling(knobs).demand(), layer.target)
    except Unavailable:
        return float("inf")


@lru_cache(maxsize=1024)
def _ranked(
    family: TiledAlgorithm, form: Form, target_json: str, others_us: float
) -> list[tuple[float, Knobs]]:
    """Walk downhill from the best seeds, then pick tilings that are both fast and unlike."""
    layer = family.layer(form, form.views(), Target.model_validate_json(target_json))
    times = {knobs: _estimate_us(layer, knobs) for knobs in dict.fromkeys(layer.seeds())}
    visited = set()
    # These kinds are too far apart for a walk from one to reach another.
    leaders = {(k.warpgroups, k.slide): k for k in sorted(times, key=lambda k: -times[k])}
    runners_up = sorted(times, key=times.__getitem__)[1:2] if len(leaders) == 1 else []
    limit_us = min(_LONG_SHOT * min(times.values(), default=0), _LONGER_SHOT * others_us)
    for knobs in (k for k in (*leaders.values(), *runners_up) if times[k] <= limit_us):
        while knobs not in visited and times[knobs] < float("inf"):
            visited.add(knobs)
            around = [knobs, *layer.neighbours(knobs)]
            times |= {other: _estimate_us(layer, other) for other in around if other not in times}
            knobs = min(around, key=times.__getitem__)

    # Equal times come from knobs that make no difference.
    distinct = {times[knobs]: knobs for knobs in sorted(times, key=Knobs.numbers, reverse=True)}
    feasible = sorted(time for time in distinct if time < float("inf"))
    scores = {distinct[time]: time for time in feasible[: 5 * _OFFERS]}
    scores = {knobs: time for knobs, time in scores.items() if family.takes(vars(knobs))}
    chosen: list[tuple[float, Knobs]] = []
    while scores and len(chosen) < _OFFERS:
        best = min(scores, key=scores.__getitem__)
        chosen.append((times[best], best))
        del scores[best]
        for knobs in scores:
            differences = len(vars(knobs).items() - vars(best).items())
            scores[knobs] = max(scores[knobs], times[knobs] * (1 + 0.2 / differences**1.5))
    return chosen
