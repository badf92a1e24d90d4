"""One dense convolution for each group, on views."""

from collections.abc import Iterator

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import Partnered
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.steps.staging import without_bias_gradient
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Variant
from convkernels.vocabulary import FLOATS

_MOST_GROUPS = 32


class GroupLoop(Partnered):
    name = "group_loop"
    summary = "Runs each group as a dense convolution, on views of the tensors without copies."
    dtypes = (*FLOATS, "int8")

    def check(self, form: Form, target: Target) -> None:
        if not 2 <= form.groups <= _MOST_GROUPS:
            raise Unavailable(f"takes 2 to {_MOST_GROUPS} groups")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        yield Offer(Variant.of(self.name), promising=False)

    def inner_form(self, form: Form, variant: Variant) -> Form:
        return without_bias_gradient(form).but(groups=1)

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        dense = self.inner_form(form, variant)
        for group in range(form.groups):
            parts: Views = {}
            for role, packed in dense.views().items():
                axis = 0 if role == "w" or len(packed.shape) == 1 else 1
                parts[role] = views[role].narrow(
                    axis, group * packed.shape[axis], packed.shape[axis]
                )
            inner(dense, parts)
        bias_gradient(program, form, views)
