"""One matrix product for each tap, on the tensors where they lie. It never touches padding."""

from collections.abc import Iterator

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.products.product import attributes_of_product, multiply
from convkernels.algorithms.products.windows import Landing, by_group, landings
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Views
from convkernels.program import Program
from convkernels.steps.copy import clear
from convkernels.steps.finish import accumulator, finish, place_for_sums
from convkernels.steps.matmul import matmul, transposed
from convkernels.steps.sums import bias_gradient
from convkernels.target import DeviceKind, Target
from convkernels.variant import Attribute, Variant
from convkernels.view import View
from convkernels.vocabulary import FLOATS

_MOST_TAPS: dict[DeviceKind, int] = {"cpu": 1024, "cuda": 32}


class TapGemm(Algorithm):
    name = "tap_gemm"
    summary = "Adds up one matrix product for each tap of the filter, without copying windows."
    dtypes = (*FLOATS, "int8")

    def check(self, form: Form, target: Target) -> None:
        if form.taps > _MOST_TAPS[target.kind]:
            raise Unavailable(f"takes at most {_MOST_TAPS[target.kind]} taps")
        if target.kind == "cuda":
            if form.layout != "channels_last" or form.taps == 1 or form.x_per_group < 8:
                raise Unavailable("needs several taps, and 8 or more channels stored last")
            if form.rank > 1 and form.result != "w":
                raise Unavailable("would need a cuBLAS call for each sample and tap")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        """On a GPU, rereading and rewriting the sums for each tap costs more than cuDNN takes."""
        yield Offer(Variant.of(self.name), target.kind == "cpu")

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        return attributes_of_product(form)

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        if form.result == "w":
            _backward_filter(program, form, views)
            return
        sums = place_for_sums(program, form, views, accumulator(form.dtype))
        clear(program, sums)
        for landing in landings(form):
            x, w, y = _joined(form, {**views, form.result: sums}, landing)
            x, y = by_group(form, x), by_group(form, y)
            w = w.merge(1, 4).split(0, form.groups, form.y_per_group)
            for size in x.shape[3:0:-1]:
                w = w.broadcast(1, size)
            a, b, c = (x, transposed(w), y) if form.result == "y" else (y, w, x)
            matmul(program, a, b, c, form.compute, add=True)
        finish(program, form, sums, views)


def _backward_filter(program: Program, form: Form, views: Views) -> None:
    reached = list(landings(form))
    if len(reached) < form.taps:
        clear(program, views["w"])
    for landing in reached:
        x, w, y = _joined(form, views, landing)
        axes = tuple(Axis(at.positions, at.positions) for at in landing)
        with program.scope():
            multiply(program, form.linear().but(axes=axes), {"x": x, "w": w, "y": y}, pack=True)
    bias_gradient(program, form, views)


def _joined(form: Form, views: Views, landing: tuple[Landing, ...]) -> tuple[View, View, View]:
    """The parts of x, w and y that one tap joins."""
    x, w, y = views["x"], views["w"].flip(2, 3, 4) if form.flip else views["w"], views["y"]
    for i, (at, axis) in enumerate(zip(landing, form.axes, strict=True), start=2):
        x = x.narrow(i, at.x_start, at.positions, axis.stride)
        w, y = w.narrow(i, at.tap, 1), y.narrow(i, at.y_start, at.positions)
    return x, w, y
