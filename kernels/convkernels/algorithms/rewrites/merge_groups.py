"""Narrow groups as fewer, wider ones, whose filters are block-diagonal."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import Partnered
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.steps.copy import copy
from convkernels.steps.move import Bound
from convkernels.steps.staging import without_bias_gradient
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.vocabulary import FLOATS

# The widths of cuDNN's grouped tensor-core tiles, and the most that a dense layer's zeros can pay.
_GOOD_WIDTHS, _WIDEST_DENSE = (32, 64, 128), 1024
_MOST_TERMS = 2**14


class MergeGroups(Partnered):
    name = "merge_groups"
    summary = "Joins narrow groups into wider ones with a block-diagonal filter."
    dtypes = (*FLOATS, "int8")
    parameters: ClassVar = {"by": range(2, _WIDEST_DENSE + 1)}

    def check(self, form: Form, target: Target) -> None:
        if form.groups == 1 or form.x_per_group == 1:
            raise Unavailable("needs groups of two or more input channels")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        """Not promising: implicit_gemm is several times faster on narrow groups."""
        width = max(form.x_per_group, form.y_per_group)
        # On a long window, cuDNN can take seconds over a wide dense layer.
        widest = min(_WIDEST_DENSE, _MOST_TERMS // form.taps)
        for by in range(2, min(form.groups, widest // width) + 1):
            if form.groups % by == 0 and (by == form.groups or by * width in _GOOD_WIDTHS):
                yield Offer(Variant.of(self.name, by=by), promising=False)

    def inner_form(self, form: Form, variant: Variant) -> Form:
        by = variant["by"]
        if form.groups % by:
            raise Unavailable(f"{by} does not divide {form.groups} groups")
        widths = {"x_per_group": form.x_per_group * by, "y_per_group": form.y_per_group * by}
        return without_bias_gradient(form).but(groups=form.groups // by, **widths)

    def attributes(self, form: Form, variant: Variant, inner: set[Attribute]) -> set[Attribute]:
        """The filter gradient's blocks off the diagonal are dropped, with whatever they hold."""
        return (
            inner if form.result == "w" or form.dtype == "int8" else inner | {"spreads_nonfinite"}
        )

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        merged, by = self.inner_form(form, variant), variant["by"]
        wide = program.scratch_like(merged.views()["w"])
        # [merged group, row of blocks, K, column of blocks, C, *window]
        blocks = wide.split(1, by, form.x_per_group).split(0, merged.groups, by, form.y_per_group)
        own = views["w"].split(0, merged.groups, by, form.y_per_group)
        if form.result != "w":
            on_diagonal = Bound.on(8, {1: 1, 3: -1}, 0, 1)
            copy(program, own.broadcast(3, by), blocks, zero=[on_diagonal])
        inner(merged, {role: views[role] for role in merged.views()} | {"w": wide})
        if form.result == "w":
            strides = list(blocks.strides)
            strides[1] += strides.pop(3)
            copy(program, replace(blocks, shape=own.shape, strides=tuple(strides)), own)
            bias_gradient(program, form, views)
