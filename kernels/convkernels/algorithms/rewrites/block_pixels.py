"""Neighbouring pixels of a channels-last row as the channels of one wider pixel. Nothing is copied
but the filter, which becomes block-Toeplitz: the layer gains zeros and loses its narrow sides."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import ClassVar

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import LIBRARY, Partnered, on_tensor_cores
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Views
from convkernels.program import Program, require_packed
from convkernels.steps.copy import copy
from convkernels.steps.move import Bound
from convkernels.steps.staging import has_channel_bias, without_bias_gradient
from convkernels.steps.sums import bias_gradient, sum_partials
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.view import View

_BLOCKS = (2, 4, 8, 16)
_FEWEST_BYTES = 2**22


class BlockPixels(Partnered):
    name = "block_pixels"
    summary = (
        "Treats neighbouring pixels as one with more channels, for narrow channels-last layers."
    )
    layouts = ("channels_last",)
    parameters: ClassVar = {"by": _BLOCKS}
    partners = ("gemm", *LIBRARY)

    def check(self, form: Form, target: Target) -> None:
        if form.groups > 1 or form.axes[2].dilation > 1:
            raise Unavailable("needs one group, and no dilation along the width")
        if min(form.x_per_group, form.y_per_group) > 32:
            raise Unavailable("needs at most 32 channels on one side")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        """The smallest block that aligns both sides. It pays where that is all it takes."""
        aligned = form.x_per_group % 8 == form.y_per_group % 8 == 0
        for by in _BLOCKS:
            variant = Variant.of(self.name, by=by)
            with suppress(Unavailable):
                wide = self.inner_form(form, variant)
                if wide.x_per_group % 8 == wide.y_per_group % 8 == 0:
                    large = on_tensor_cores(form, target) and form.nbytes >= _FEWEST_BYTES
                    yield Offer(variant, large and form.taps == 1 and not aligned)
                    return

    def inner_form(self, form: Form, variant: Variant) -> Form:
        by, width = variant["by"], form.axes[2]
        block, axes = by * width.stride, form.axes[:2]
        if form.pointwise:
            # A pointwise layer's rows run on into each other.
            pixels = prod(form.along("x"))
            axes, width = (Axis(), Axis()), Axis(pixels, pixels)
        if width.y % by or width.x % block:
            raise Unavailable(f"needs rows that divide into blocks of {by} outputs")
        before = -(-width.pad // block)
        last = ((by - 1) * width.stride + width.window - 1 - width.pad) // block
        coarse = Axis(width.x // block, width.y // by, before + last + 1, 1, 1, before)
        inner = without_bias_gradient(form).but(
            x_per_group=block * form.x_per_group,
            y_per_group=by * form.y_per_group,
            axes=(*axes, coarse),
            flip=False,
        )
        return inner.but(result_dtype="float32") if form.result == "w" else inner

    def attributes(self, form: Form, variant: Variant, inner: set[Attribute]) -> set[Attribute]:
        return inner if form.result == "w" else inner | {"spreads_nonfinite"}

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        require_packed(form, views)
        wide, by, width = self.inner_form(form, variant), variant["by"], form.axes[2]
        wide_views: Views = {
            role: replace(views[role], shape=packed.shape, strides=packed.strides)
            for role, packed in wide.views().items()
        }
        wide_views["w"] = program.scratch_like(wide.views()["w"])
        if has_channel_bias(form, form.result):
            bias, wide_views["bias"] = views["bias"], program.scratch_like(wide.views()["bias"])
            repeats = wide_views["bias"].size // bias.size
            copy(
                program, bias.broadcast(0, repeats), wide_views["bias"].split(0, repeats, bias.size)
            )
        # Both as [output in the block, K, C, depth, height, pixel in the wide window].
        rows = _rows(wide_views["w"], by, form.x_per_group)
        w = (views["w"].flip(2, 3, 4) if form.flip else views["w"]).broadcast(0, by)
        lead = wide.axes[2].pad * by * width.stride - width.pad
        if form.result == "w":
            inner(wide, wide_views)
            band = _sheared(rows.narrow(5, lead, width.window), width.stride)
            sum_partials(program, band, w.select(0, 0))
            bias_gradient(program, form, views)
            return
        in_band = Bound.on(6, {0: -width.stride, 5: 1}, -lead, width.window)
        copy(
            program,
            _sheared(w.narrow(5, -lead, rows.shape[5]), -width.stride),
            rows,
            zero=[in_band],
        )
        inner(wide, wide_views)


def _rows(wide: View, by: int, channels: int) -> View:
    blocks = wide.split(1, wide.shape[1] // channels, channels).split(0, by, wide.shape[0] // by)
    return blocks.permute(0, 1, 3, 4, 5, 6, 2).merge(5, 6)


def _sheared(view: View, step: int) -> View:
    """Each position on the first axis starts `step` further along the last."""
    return replace(view, strides=(view.strides[0] + step * view.strides[-1], *view.strides[1:]))
