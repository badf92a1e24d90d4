"""The unrolled steps of products.cuh: which units each sums, and the loop around them."""

from itertools import accumulate, product

from convkernels.algorithms.implicit_gemm.geometry import Image
from convkernels.algorithms.implicit_gemm.patch import Patch
from convkernels.errors import Unavailable
from convkernels.program import Constant

# About so many unrolled instructions compile in half a second.
_UNROLLED = 600


class Steps:
    def __init__(self, image: Image, units: int, slide: int, instructions: int) -> None:
        """Each step takes `slide` taps down the window, and so many `instructions`."""
        self.image, self.units, self.slide = image, units, slide
        for repeats in self._periods():
            taps = [count // slide // repeats for count in image.phase_taps]
            unrolled = sum([(count * units + 1) // 2 for count in taps])
            if unrolled * instructions <= _UNROLLED or unrolled * slide <= 9:
                break
        if unrolled * instructions > 3 * _UNROLLED:
            raise Unavailable("would take too long to compile")
        self.repeats, self.count = repeats, repeats * unrolled

    def _periods(self) -> list[int]:
        """The numbers of equal runs, a fixed distance apart, into which the taps can be cut."""
        depth, height, width = self.image.reaches
        if depth.phases * height.phases * width.phases > 1:
            return [1]
        # Along the width, a run must keep each tap's place among the dealt-out columns.
        axes = (len(depth.offsets), 1), (len(height.offsets) // self.slide, 1)
        window, grain = next(
            (axis for axis in axes if axis[0] > 1), (len(width.offsets), width.step)
        )
        return [1, *(n for n in range(2, window + 1) if window % (n * grain) == 0)]

    def constants(self, patch: Patch, weight_pitch: int) -> dict[str, Constant]:
        reaches, units = self.image.reaches, self.units
        phases: dict[tuple[int, ...], list[tuple[int, int]]] = {
            phase: [] for phase in product(*(range(reach.phases) for reach in reaches))
        }
        taps = product(*(zip(reach.offsets, reach.lands, strict=True) for reach in reaches))
        for tap, ((d, phase_d), (h, phase_h), (w, phase_w)) in enumerate(taps):
            if self.slide == 1 or h == 0:
                phases[phase_d, phase_h, phase_w] += (
                    (patch.place(d, h, w, unit), (tap * units + unit) * weight_pitch)
                    for unit in range(units)
                )
        first, *_ = phases.values()
        period = 0, 0
        if self.repeats > 1:
            length = len(first) // self.repeats
            period = first[length][0] - first[0][0], first[length][1] - first[0][1]
            del first[length:]
        paired = [places + [(-1, -1)] * (len(places) % 2) for places in phases.values()]
        in_patch, in_weights = zip(*(place for places in paired for place in places), strict=True)
        down = len(reaches[2].offsets) * units * weight_pitch
        return {
            "PATCH_PLACES": in_patch,
            "WEIGHT_PLACES": in_weights,
            "PHASE_STARTS": tuple(accumulate((len(places) // 2 for places in paired), initial=0)),
            "REPEATS": self.repeats,
            "PATCH_PERIOD": period[0],
            "WEIGHT_PERIOD": period[1],
            "SLIDE": self.slide,
            # A data gradient's taps run up the patch.
            "SLIDE_PITCH": -down if reaches[1].offsets[0] else down,
        }
