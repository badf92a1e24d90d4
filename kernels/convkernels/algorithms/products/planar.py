"""The `planar_gemm` family: planar.cu on a channels-first layer's tensors, or on its windows."""

from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import ClassVar

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.products.planar_launch import (
    TILINGS,
    Lines,
    Tiling,
    estimate_us,
    launch,
)
from convkernels.algorithms.products.windows import (
    fold,
    folds_by_copy,
    overlaps,
    reads_padding,
    unfolded,
)
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.steps.copy import clear, copy
from convkernels.steps.finish import finish, place_for_sums, sum_dtype
from convkernels.steps.move import Bound
from convkernels.steps.sums import bias_gradient, sum_partials
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.view import View
from convkernels.vocabulary import Dtype

_OFFERED = 4
# Under the first, implicit_gemm is as fast; over the second, so is cuBLAS after a transposition.
_FEWEST_CHANNELS, _MOST_CHANNELS_IF_ODD = 32, 256


class PlanarGemm(Algorithm):
    name = "planar_gemm"
    summary = "Our Hopper matrix product on channels-first tensors, whatever their rows' alignment."
    devices = ("cuda",)
    dtypes = ("float16", "bfloat16")
    layouts = ("channels_first",)
    parameters: ClassVar = {"rows": (64, 128, 192, 256), "columns": (128, 192, 256)}

    def check(self, form: Form, target: Target) -> None:
        if target.architecture != 90:
            raise Unavailable("needs compute capability 9.0")
        if form.groups > 1 or overlaps(form):
            raise Unavailable("needs one group, and windows that do not overlap")
        if (
            form.batch * (prod(form.along("y")) + 8) >= 2**30
            or form.x_per_group * form.taps >= 2**30
        ):
            raise Unavailable("takes under 2^30 pixels, and as many terms a pixel")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        ranked = sorted(TILINGS.values(), key=lambda t: estimate_us(form, target, t, _length(form)))
        pays = _can_beat_cublas(form)
        for rank, tiling in enumerate(ranked[: _OFFERED if pays else 1]):
            variant = Variant.of(self.name, rows=tiling.rows, columns=tiling.columns)
            yield Offer(variant, pays and rank == 0)

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        spreads = form.result != "x" and reads_padding(form)
        return {"reproducible", "spreads_nonfinite"} if spreads else {"reproducible"}

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        tiling = TILINGS.get((variant["rows"], variant["columns"]))
        if not tiling:
            raise Unavailable("has no such tile")
        planar = _Planar(program, form, views, tiling)
        if form.result == "w":
            planar.backward_filter()
        else:
            planar.towards_pixels()


def _length(form: Form) -> int:
    """If no factor is read where it lies, samples are spaced out for the widest copies."""
    pixels = prod(form.along("y"))
    in_place = (form.result != "y" or form.pointwise) and pixels % 2 == 0
    return pixels if in_place else pixels + -pixels % 8


def _can_beat_cublas(form: Form) -> bool:
    pixels, narrowest = prod(form.along("y")), min(form.x_per_group, form.y_per_group)
    if narrowest < _FEWEST_CHANNELS:
        return False
    if pixels % 8 == 0:
        # cuBLAS leaves a float32 filter gradient for each sample, and a bias to another pass.
        partial_bytes = 4 * form.batch * prod(form.shape("w")) if form.result == "w" else 0
        return form != form.linear() or 8 * partial_bytes > form.nbytes
    if pixels % 2 == 0:
        return form.pointwise
    return form.pointwise and form.result != "w" and narrowest <= _MOST_CHANNELS_IF_ODD


class _Planar:
    def __init__(self, program: Program, form: Form, views: Views, tiling: Tiling) -> None:
        self.program, self.form, self.views, self.tiling = program, form, views, tiling
        self.pixels, self.terms = prod(form.along("y")), form.x_per_group * form.taps
        self.length = _length(form)
        self.w = views["w"].flip(2, 3, 4) if form.flip else views["w"]

    def towards_pixels(self) -> None:
        program, form, views = self.program, self.form, self.views
        weights = self._factor(self.w.broadcast(0), 1, self.terms + -self.terms % 2)
        source = self._windows() if form.result == "y" else self._factor(views["y"], 1, self.length)
        if form.result == "x" and not form.pointwise:
            dtype = sum_dtype(form) if folds_by_copy(form) else "float32"
            columns = self._temporary(dtype, form.batch, self.terms, self.pixels)
            operands = weights, source, Lines(columns, self.length)
            launch(program, form.linear(), views, self.tiling, operands)
            tensor = columns.split(2, *form.along("y")).split(1, *form.shape("w")[1:])
            fold(program, form, tensor.permute(0, 5, 6, 7, 1, 2, 3, 4).broadcast(0), views)
            return
        fused = not form.residual and form.bias != "full"
        sums = (
            views[form.result] if fused else place_for_sums(program, form, views, sum_dtype(form))
        )
        lines = sums.merge(2, 4)
        if self.pixels > 1 and lines.strides[2] != 1:
            raise Unavailable("needs each channel of the result contiguous")
        operands = weights, source, Lines(lines, self.length)
        launch(program, form if fused else form.linear(), views, self.tiling, operands)
        if not fused:
            finish(program, form, sums, views)

    def backward_filter(self) -> None:
        program, form, views = self.program, self.form, self.views
        features, windows = self._factor(views["y"], 1, self.length), self._windows()
        shape = form.y_per_group, self.terms
        pieces = self.tiling.pieces(*shape, features.run, program.target.sm_count)
        direct = self.tiling.can_join(pieces) and self.w == form.views()["w"]
        sums = (
            self.w.merge(1, 4).broadcast(0)
            if direct
            else self._temporary("float32", pieces, *shape)
        )
        fused = form.bias == "channel" and form.bias_operand == "y"
        row_sums = program.scratch("float32", [pieces, form.y_per_group]) if fused else None
        operands = features, windows, Lines(sums, self.terms)
        launch(program, form, views, self.tiling, operands, pieces, row_sums)
        if not direct:
            sum_partials(program, sums.split(2, *self.w.shape[1:]), self.w)
        if row_sums:
            sum_partials(program, row_sums, views["grad_bias"])
        else:
            bias_gradient(program, form, views)

    def _windows(self) -> Lines:
        if self.form.pointwise:
            return self._factor(self.views["x"], 1, self.length)
        view, bounds = unfolded(self.form, self.views["x"])
        order = (1, 5, 6, 7, 8, 2, 3, 4)
        bounds = [b._replace(steps=tuple(b.steps[axis] for axis in order)) for b in bounds]
        return self._gathered(view.permute(*order), 4, self.length, bounds)

    def _factor(self, tensor: View, line_axes: int, length: int) -> Lines:
        """[sample, *line, *position], where it lies if it can be copied four bytes at a time."""
        with suppress(Unavailable):
            lines = Lines(tensor.merge(1 + line_axes, len(tensor.shape) - 1), length)
            if lines.view.shape[2] == length and lines.view.strides[2] == 1 and lines.width > 1:
                return lines
        return self._gathered(tensor, line_axes, length, [])

    def _gathered(self, tensor: View, line_axes: int, length: int, zero: list[Bound]) -> Lines:
        """A copy, with zeros from the end of each sample's positions to `length`."""
        lines, positions = tensor.shape[1 : 1 + line_axes], tensor.shape[1 + line_axes :]
        whole = self._temporary(tensor.dtype, tensor.shape[0], prod(lines), length)
        target = whole.narrow(2, 0, prod(positions)).split(2, *positions).split(1, *lines)
        flat = [axis for axis in range(1 + line_axes, len(tensor.shape)) if tensor.shape[axis] > 1]
        if not zero and len(flat) > 1:
            with suppress(Unavailable):
                merged = tensor.merge(1 + line_axes, len(tensor.shape) - 1)
                return self._gathered(merged, line_axes, length, zero)
        if len(flat) == 1:
            # Along a single axis the zeros are part of the copy, and its stores are whole vectors.
            zero = [*zero, Bound.on(len(tensor.shape), {flat[0]: 1}, 0, prod(positions))]
            tensor, target = (view.narrow(flat[0], 0, length) for view in (tensor, target))
        elif length > prod(positions):
            clear(self.program, whole.narrow(2, prod(positions), length - prod(positions)))
        copy(self.program, tensor, target, zero=zero)
        return Lines(whole, length)

    def _temporary(self, dtype: Dtype, samples: int, lines: int, length: int) -> View:
        return self.program.scratch(dtype, [samples, lines, length + -length % 8]).narrow(
            2, 0, length
        )
