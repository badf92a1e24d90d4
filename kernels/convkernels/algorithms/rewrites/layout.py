"""Running a form in another layout."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from convkernels.algorithms.contract import Family, Inner, Offer
from convkernels.algorithms.products.windows import overlaps
from convkernels.algorithms.rewrites.partners import (
    LIBRARY,
    OUR_TENSOR_KERNELS,
    Partnered,
    on_tensor_cores,
)
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.steps.copy import Copy, copy, copy_all
from convkernels.steps.finish import finish, sum_dtype
from convkernels.steps.staging import without_bias_gradient
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Variant
from convkernels.view import View
from convkernels.vocabulary import FLOATS, Layout

# From here on, bands gain more from channels-first than two transpositions cost.
_FEWEST_BANDED_TAPS = 200


class _LayoutChange(Partnered):
    inner_layout: ClassVar[Layout]

    def inner_form(self, form: Form, variant: Variant) -> Form:
        """The copy of the result applies the epilogue for free, unless it needs wider sums."""
        at_the_end = form.dtype != "int8" and sum_dtype(form) == form.result_dtype
        inner = form.linear() if at_the_end else without_bias_gradient(form)
        return inner.but(layout=self.inner_layout)

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        bias_gradient(program, form, views)  # First, so that the copy finds its operand in L2.
        inner_form = self.inner_form(form, variant)
        inner_views, copies = inner_form.views(), []
        for role, packed in inner_views.items():
            # A pointwise filter, say, is the same in both layouts.
            given = views[role]
            fits = given.shape == packed.shape and given.same_strides(packed)
            if fits and given.alignment >= packed.alignment:
                inner_views[role] = replace(given, strides=packed.strides)
                continue
            inner_views[role] = program.scratch_like(packed)
            if role in inner_form.inputs:
                copies.append(Copy(given, _shaped_like(given, inner_views[role])))
        copy_all(program, copies)
        inner(inner_form, inner_views)
        result = views[form.result]
        sums = _shaped_like(result, inner_views[form.result])
        if (sums.buffer, sums.offset_bytes) == (result.buffer, result.offset_bytes):
            sums = result
        if not inner_form.has_epilogue:
            finish(program, form, sums, views)
        elif sums != result:
            copy(program, sums, result)


class ChannelsLast(_LayoutChange):
    name = "channels_last"
    summary = "Transposes the tensors to channels-last, which tensor cores read best, and back."
    dtypes = (*FLOATS, "int8")
    layouts = ("channels_first",)
    inner_layout = "channels_last"

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        depthwise = form.groups > 1 and form.x_per_group == 1
        # gemm does the same for windows that do not overlap, and skips what a stride leaves out.
        pays = on_tensor_cores(form, target) and not depthwise and overlaps(form)
        yield Offer(Variant.of(self.name), pays or (form.dtype, target.kind) == ("int8", "cuda"))


class ChannelsFirst(_LayoutChange):
    name = "channels_first"
    summary = "Transposes the tensors to channels-first, for float32 or large depthwise windows."
    layouts = ("channels_last",)
    inner_layout = "channels_first"

    def wraps(self, form: Form, family: Family) -> bool:
        return family.name in (LIBRARY if form.dtype == "float32" else ("depthwise_banded",))

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        """Not promising in float32, where cuDNN makes the same transpositions by itself."""
        if form.dtype == "float32" and form.taps > 1:
            yield Offer(Variant.of(self.name), promising=False)
        elif form.taps >= _FEWEST_BANDED_TAPS:
            yield Offer(Variant.of(self.name))


class FromNchw4(_LayoutChange):
    name = "from_nchw4"
    summary = "Moves NCHW4 tensors to channels-last and back, for int8 on the tensor cores."
    dtypes = ("int8",)
    layouts = ("NCHW4",)
    inner_layout = "channels_last"
    partners = ("gemm", *LIBRARY, "im2col", "pad_channels", "crop", *OUR_TENSOR_KERNELS)


def _shaped_like(given: View, plain: View) -> View:
    """A plain view with the axes of NCHW4, if the caller's has those."""
    if len(given.shape) == len(plain.shape):
        return plain
    return plain.split(1, given.shape[1], 4).permute(0, 1, 3, 4, 5, 2)
