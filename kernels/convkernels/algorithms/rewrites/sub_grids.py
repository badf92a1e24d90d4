"""A dilated layer as a dense one on each interleaved sub-grid, with the sub-grids as samples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import LIBRARY, Partnered
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Views
from convkernels.program import Program
from convkernels.steps.move import Bound
from convkernels.steps.staging import Pairing, Pairings, shaped_like, staged, without_bias_gradient
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.view import View

_MOST_GROWTH = 2


class SubGrids(Partnered):
    name = "sub_grids"
    summary = "Deals a dilated layer's positions into sub-grids, on which its filter is dense."
    partners = (*LIBRARY, "depthwise")

    def check(self, form: Form, target: Target) -> None:
        if max(form.along("dilation")) == 1 or any(a.stride > 1 < a.dilation for a in form.axes):
            raise Unavailable("needs dilation, on axes with stride 1")
        dense = self.inner_form(form, Variant.of(self.name))
        if dense.nbytes > _MOST_GROWTH * form.nbytes:
            raise Unavailable("would pad the tensors to more than twice their size")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        """Not promising: where cuDNN is slow on a wide dilation, `mirror` gains more."""
        yield Offer(Variant.of(self.name), promising=False)

    def inner_form(self, form: Form, variant: Variant) -> Form:
        batch = form.batch * prod(form.along("dilation"))
        inner = without_bias_gradient(form)
        return inner.but(batch=batch, axes=tuple(map(_dense, form.axes)))

    def attributes(self, form: Form, variant: Variant, inner: set[Attribute]) -> set[Attribute]:
        return inner | {"spreads_nonfinite"}

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        leads = [axis.pad % axis.dilation for axis in form.axes]
        pairings: Pairings = {
            **dict.fromkeys(shaped_like(form, "x"), partial(_pair, form, leads)),
            **dict.fromkeys(shaped_like(form, "y"), partial(_pair, form, [0, 0, 0])),
        }
        staged(program, self.inner_form(form, variant), views, inner, pairings)
        bias_gradient(program, form, views)


def _dense(axis: Axis) -> Axis:
    """Whole steps of padding stay padding. The rest become zeros in front of x."""
    pad, lead = divmod(axis.pad, axis.dilation)
    x, y = (-(-size // axis.dilation) for size in (axis.x + lead, axis.y))
    return Axis(x, y, axis.window, axis.stride, 1, pad)


def _pair(form: Form, leads: list[int], given: View, dealt: View) -> Pairing:
    """Both as [sample, *sub-grid, channel, *position in it]."""
    steps = form.along("dilation")
    dealt, spread, bounds = dealt.split(0, form.batch, *steps), given, []
    for i, (step, lead) in enumerate(zip(steps, leads, strict=True)):
        bounds.append(Bound.on(8, {1 + i: 1, 5 + i: step}, -lead, given.shape[2 + i]))
        spread = spread.narrow(2 + i, -lead, dealt.shape[5 + i], step)
    strides = (given.strides[0], *given.strides[2:], *spread.strides[1:])
    return Pairing(replace(spread, shape=dealt.shape, strides=strides), dealt, bounds)
