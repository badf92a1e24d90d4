"""Negative padding, for algorithms that do not take it."""

from collections.abc import Iterator

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import Partnered
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Views
from convkernels.program import Program
from convkernels.steps.copy import copy
from convkernels.steps.finish import finish, place_for_sums, sum_dtype
from convkernels.steps.move import Bound
from convkernels.steps.staging import without_bias_gradient
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Variant
from convkernels.vocabulary import FLOATS


class Crop(Partnered):
    name = "crop"
    summary = "Cuts off what negative padding excludes, and convolves the rest."
    dtypes = (*FLOATS, "int8")

    def check(self, form: Form, target: Target) -> None:
        if all(a.pad >= 0 and (a.pad_after > -a.stride or a.y == 1) for a in form.axes):
            raise Unavailable("has no negative padding to crop")
        if any(_cropped(axis).x < 1 for axis in form.axes):
            raise Unavailable("would leave nothing of the input")
        if form.dtype == "int8" and form.result == "x":
            raise Unavailable("cannot get at the bare sums of int8")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        yield Offer(Variant.of(self.name), target.kind == "cuda")

    def inner_form(self, form: Form, variant: Variant) -> Form:
        if form.result == "x":
            form = form.linear().but(result_dtype=sum_dtype(form))
        return without_bias_gradient(form).but(axes=tuple(map(_cropped, form.axes)))

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        cropped = self.inner_form(form, variant)
        part = program.scratch_like(cropped.views()["x"])
        inner_views: Views = {role: views[role] for role in cropped.views()} | {"x": part}
        starts = [max(0, -axis.pad) for axis in form.axes]
        if form.result != "x":
            x = views["x"]
            for i, start in enumerate(starts, start=2):
                x = x.narrow(i, start, part.shape[i])
            copy(program, x, part)
            inner(cropped, inner_views)
            bias_gradient(program, form, views)
            return
        inner(cropped, inner_views)
        sums, bounds = place_for_sums(program, form, views, part.dtype), []
        for i, start in enumerate(starts, start=2):
            bounds.append(Bound.on(5, {i: 1}, -start, part.shape[i]))
            part = part.narrow(i, -start, sums.shape[i])
        copy(program, part, sums, zero=bounds)
        finish(program, form, sums, views)


def _cropped(axis: Axis) -> Axis:
    return axis._replace(x=axis.x + min(axis.pad, 0) + min(axis.pad_after, 0), pad=max(axis.pad, 0))
