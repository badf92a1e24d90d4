"""Channel counts rounded up to whole 16-byte vectors, which the tensor-core kernels need."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import LIBRARY, Partnered, on_tensor_cores
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Program
from convkernels.steps.move import Bound
from convkernels.steps.staging import (
    Pairing,
    Pairings,
    has_channel_bias,
    shaped_like,
    staged,
    without_bias_gradient,
)
from convkernels.steps.sums import bias_gradient
from convkernels.target import Target
from convkernels.variant import Variant
from convkernels.view import ALIGNMENT, View
from convkernels.vocabulary import FLOATS, ITEM_BYTES

# Below this, the extra launches cost more than slow kernels do.
_FEWEST_FLOPS = 2**28


class PadChannels(Partnered):
    """Zeros meet only zeros, or go into channels that are dropped, so no Inf spreads."""

    name = "pad_channels"
    summary = "Pads each group's channels with zeros to a multiple of 16 bytes, stored last."
    dtypes = (*FLOATS, "int8")
    partners = ("gemm", *LIBRARY)

    def check(self, form: Form, target: Target) -> None:
        if form.groups > 1 and form.x_per_group == 1:
            raise Unavailable("does not take depthwise layers")
        if all(_padded(form, n) == n for n in (form.x_per_group, form.y_per_group)):
            raise Unavailable("has nothing to pad")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        pays = form.flops >= _FEWEST_FLOPS or form.dtype == "int8"
        yield Offer(Variant.of(self.name), pays and on_tensor_cores(form, target))

    def inner_form(self, form: Form, variant: Variant) -> Form:
        return without_bias_gradient(form).but(
            x_per_group=_padded(form, form.x_per_group),
            y_per_group=_padded(form, form.y_per_group),
            layout="channels_last",
        )

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        padded = self.inner_form(form, variant)
        pairings: Pairings = {"w": partial(_pair, form.groups, 0)}
        for operand in ("x", "y"):
            grows = padded.shape(operand) != form.shape(operand)
            if grows or form.layout != padded.layout:
                pairings |= dict.fromkeys(
                    shaped_like(form, operand), partial(_pair, form.groups, 1)
                )
            if grows and has_channel_bias(form, operand):
                pairings["bias"] = partial(_pair, form.groups, 0)
        staged(program, padded, views, inner, pairings)
        bias_gradient(program, form, views)


def _padded(form: Form, channels: int) -> int:
    return channels + -channels % (ALIGNMENT // ITEM_BYTES[form.dtype])


def _pair(groups: int, axis: int, given: View, padded: View) -> Pairing:
    """`axis` is the one that the groups share out."""
    given, padded = (v.split(axis, groups, v.shape[axis] // groups) for v in (given, padded))
    rank = len(given.shape)
    bounds = [Bound.on(rank, {i: 1}, 0, size) for i, size in enumerate(given.shape)]
    return Pairing(replace(given, shape=padded.shape), padded, bounds)
