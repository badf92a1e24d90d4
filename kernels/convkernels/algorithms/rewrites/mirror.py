"""At stride 1, x and y can change places, with the filter reversed and its channels exchanged.

Algorithms that take windows of x then take them of y, which may have far fewer channels.
"""

from collections.abc import Iterator

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import Partnered, on_tensor_cores
from convkernels.errors import Unavailable
from convkernels.form import Form, Role, Views
from convkernels.program import Program
from convkernels.steps.staging import Pairing, staged
from convkernels.target import Target
from convkernels.variant import Variant
from convkernels.view import View

_EXCHANGED: dict[Role, Role] = {"x": "y", "y": "x"}
_NARROWING = 4


class Mirror(Partnered):
    name = "mirror"
    summary = "Exchanges input and output of a stride-1 layer, to take windows of the narrower."
    partners = ("im2col",)

    def check(self, form: Form, target: Target) -> None:
        if max(form.along("stride")) > 1 or form.taps == 1:
            raise Unavailable("needs stride 1 and several taps")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        if form.x_per_group >= _NARROWING * form.y_per_group:
            pays = on_tensor_cores(form, target) and form.y_per_group >= 128
            yield Offer(Variant.of(self.name), pays)

    def inner_form(self, form: Form, variant: Variant) -> Form:
        return form.but(
            result=_EXCHANGED.get(form.result, "w"),
            bias_operand=_EXCHANGED[form.bias_operand],
            x_per_group=form.y_per_group,
            y_per_group=form.x_per_group,
            axes=tuple(a._replace(x=a.y, y=a.x, pad=a.span - 1 - a.pad) for a in form.axes),
            flip=False,
        )

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        def pair(w: View, mirrored: View) -> Pairing:
            w = (w if form.flip else w.flip(2, 3, 4)).split(0, form.groups, form.y_per_group)
            mirrored = mirrored.split(0, form.groups, form.x_per_group)
            return Pairing(w.permute(0, 2, 1, 3, 4, 5), mirrored)

        exchanged = {_EXCHANGED.get(role, role): view for role, view in views.items()}
        staged(program, self.inner_form(form, variant), exchanged, inner, {"w": pair})
