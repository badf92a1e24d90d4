"""A strided layer as one with stride 1, whose channels are the positions within a step.

With tap = coarse * stride + phase, x[o * stride + tap - pad] is x'[phase, o + coarse]. The window
is padded with zero taps to a multiple of the stride.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, prod

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import (
    LIBRARY,
    OUR_TENSOR_KERNELS,
    Partnered,
)
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Views
from convkernels.program import Program
from convkernels.steps.move import Bound
from convkernels.steps.staging import Pairing, staged, without_bias_gradient
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.view import View

_MOST_PHASES, _FEW_CHANNELS = 64, 8


class SpaceToDepth(Partnered):
    name = "space_to_depth"
    summary = "Folds a stride into the channels, so that a stem's few channels fill a tile."
    partners = (*LIBRARY, *OUR_TENSOR_KERNELS)

    def check(self, form: Form, target: Target) -> None:
        if not 1 < prod(form.along("stride")) <= _MOST_PHASES or form.groups > 1:
            raise Unavailable(f"needs one group, and strides whose product is 2 to {_MOST_PHASES}")
        if any(axis.dilation > 1 or axis.window < axis.stride for axis in form.axes):
            raise Unavailable("needs dense windows that are at least as long as the stride")
        if form.result == "x" and (form.has_epilogue or not all(map(_covers, form.axes))):
            raise Unavailable("needs a data gradient with no epilogue and no cropping")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        """Not promising: implicit_gemm takes a stem as it is, and saves the copy."""
        if form.x_per_group < _FEW_CHANNELS and any(a.window > a.stride for a in form.axes):
            yield Offer(Variant.of(self.name), promising=False)

    def inner_form(self, form: Form, variant: Variant) -> Form:
        phases, channels = prod(form.along("stride")), form.x_per_group
        # Channels are padded until a position is a whole number of vectors.
        channels += -channels % (8 // gcd(8, phases))
        axes = tuple(map(_coarse, form.axes))
        inner = without_bias_gradient(form)
        return inner.but(x_per_group=phases * channels, axes=axes, flip=False)

    def attributes(self, form: Form, variant: Variant, inner: set[Attribute]) -> set[Attribute]:
        return inner | {"spreads_nonfinite"}

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        def pair_x(x: View, deep: View) -> Pairing:
            return _pair(form, x, deep, form.along("pad"))

        def pair_w(w: View, deep: View) -> Pairing:
            return _pair(form, w.flip(2, 3, 4) if form.flip else w, deep, (0, 0, 0))

        staged(program, self.inner_form(form, variant), views, inner, {"x": pair_x, "w": pair_w})
        bias_gradient(program, form, views)


def _coarse(axis: Axis) -> Axis:
    window = -(-axis.window // axis.stride)
    return Axis(axis.y + window - 1, axis.y, window)


def _covers(axis: Axis) -> bool:
    """Whether every position of x has a place in the deep tensor."""
    return axis.pad >= 0 and _coarse(axis).x * axis.stride >= axis.x + axis.pad


def _pair(form: Form, given: View, deep: View, pads: tuple[int, ...]) -> Pairing:
    """Both as [outer, *phase, channel, *coarse position]."""
    steps = form.along("stride")
    deep = deep.split(1, *steps, deep.shape[1] // prod(steps))
    bounds = [Bound.on(8, {4: 1}, 0, given.shape[1])]
    fine = given
    for i, (step, pad) in enumerate(zip(steps, pads, strict=True)):
        bounds.append(Bound.on(8, {1 + i: 1, 5 + i: step}, -pad, given.shape[2 + i]))
        fine = fine.narrow(2 + i, -pad, deep.shape[5 + i], step)
    strides = (given.strides[0], *given.strides[2:], *fine.strides[1:])
    return Pairing(replace(fine, shape=deep.shape, strides=strides), deep, bounds)
