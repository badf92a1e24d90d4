"""bfloat16 for algorithms that do not take it."""

from collections.abc import Iterator

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import Partnered
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.steps.copy import copy
from convkernels.steps.finish import finish, place_for_sums
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Variant


class ThroughFloat32(Partnered):
    name = "through_float32"
    summary = "Widens bfloat16 tensors, convolves in float32, and rounds once at the end."
    dtypes = ("bfloat16",)

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        yield Offer(Variant.of(self.name), promising=False)

    def inner_form(self, form: Form, variant: Variant) -> Form:
        """TF32 holds every bfloat16 exactly, so permitting it loses nothing."""
        return form.linear().but(dtype="float32", result_dtype="float32", compute="tf32")

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        wide = self.inner_form(form, variant)
        wide_views: Views = {form.result: place_for_sums(program, form, views, "float32")}
        for role in form.factors:
            wide_views[role] = program.scratch_like(wide.views()[role])
            copy(program, views[role], wide_views[role])
        inner(wide, wide_views)
        finish(program, form, wide_views[form.result], views)
        bias_gradient(program, form, views)
