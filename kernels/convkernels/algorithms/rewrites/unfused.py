"""The epilogue, or the bias gradient, as a pass of its own."""

from collections.abc import Iterator

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import Partnered
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.steps.finish import finish, place_for_sums, sum_dtype
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Variant


class Unfused(Partnered):
    name = "unfused"
    summary = "Runs the bare convolution, then the epilogue or the bias gradient in a second pass."

    def check(self, form: Form, target: Target) -> None:
        if form == form.linear():
            raise Unavailable("has no epilogue or bias gradient to separate")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        yield Offer(Variant.of(self.name), target.kind == "cuda")

    def inner_form(self, form: Form, variant: Variant) -> Form:
        return form.linear().but(result_dtype=sum_dtype(form))

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        sums = place_for_sums(program, form, views, sum_dtype(form))
        factors: Views = {role: views[role] for role in form.factors}
        inner(self.inner_form(form, variant), {**factors, form.result: sums})
        finish(program, form, sums, views)
        bias_gradient(program, form, views)
