"""A strided data gradient as one small forward convolution for each phase of the stride.

The positions of x that are congruent modulo the stride share one subset of the taps.
"""

from collections.abc import Iterator
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from convkernels.algorithms.contract import Inner, Offer
from convkernels.algorithms.rewrites.partners import Partnered
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Views
from convkernels.program import Program
from convkernels.steps.copy import clear, copy
from convkernels.steps.finish import finish, place_for_sums, sum_dtype
from convkernels.steps.staging import Pairing, Pairings, staged
from convkernels.target import Target
from convkernels.variant import Variant

_MOST_PHASES = 16


class Phase(NamedTuple):
    """Along one axis. `axis` runs from the original y, as its x, to this phase's positions."""

    first_position: int
    last_tap: int
    tap_step: int
    axis: Axis


class Phases(Partnered):
    name = "phases"
    summary = "Runs a strided data gradient as a forward convolution for each phase of the stride."
    layouts = ("channels_last",)

    def check(self, form: Form, target: Target) -> None:
        if form.result != "x" or prod(form.along("stride")) > _MOST_PHASES:
            raise Unavailable(f"needs a data gradient with at most {_MOST_PHASES} phases")
        if form.groups > 1 and form.x_per_group == 1:
            raise Unavailable("does not take depthwise layers")
        if not _phases(form):
            raise Unavailable("has no tap that reaches the input")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        """Not promising: cuDNN's own strided kernels do the same, without the copies."""
        if form.taps > 1 and (max(form.along("stride")) > 1 or form.has_epilogue):
            yield Offer(Variant.of(self.name), promising=False)

    def inner_form(self, form: Form, variant: Variant) -> Form:
        return max((_forward(form, phase) for phase in _phases(form)), key=lambda f: f.flops)

    def lower(
        self, program: Program, form: Form, views: Views, variant: Variant, inner: Inner
    ) -> None:
        sums, phases = place_for_sums(program, form, views, sum_dtype(form)), _phases(form)
        if len(phases) < prod(min(axis.stride, axis.x) for axis in form.axes):
            clear(program, sums)
        for phase in phases:
            forward = _forward(form, phase)
            x, w = sums, views["w"].flip(2, 3, 4) if form.flip else views["w"]
            for i, (along, stride) in enumerate(zip(phase, form.along("stride"), strict=True), 2):
                x = x.narrow(i, along.first_position, along.axis.y, stride)
                w = w.narrow(i, along.last_tap, along.axis.window, -along.tap_step)
            with program.scope():
                weights = program.scratch_like(forward.views()["w"])
                swapped = w.split(0, form.groups, form.y_per_group).permute(0, 2, 1, 3, 4, 5)
                copy(program, swapped, weights.split(0, form.groups, form.x_per_group))
                # cuDNN writes a strided result only with its slowest engine.
                pairings: Pairings = {} if x.same_strides(forward.views()["y"]) else {"y": Pairing}
                staged(program, forward, {"x": views["y"], "w": weights, "y": x}, inner, pairings)
        finish(program, form, sums, views)


def _forward(form: Form, phase: tuple[Phase, ...]) -> Form:
    return form.linear().but(
        result="y",
        result_dtype=sum_dtype(form),
        x_per_group=form.y_per_group,
        y_per_group=form.x_per_group,
        axes=tuple(along.axis for along in phase),
        flip=False,
    )


def _phases(form: Form) -> list[tuple[Phase, ...]]:
    """Those that have a tap."""
    return list(product(*map(_phases_along, form.axes)))


def _phases_along(axis: Axis) -> Iterator[Phase]:
    shared = gcd(axis.stride, axis.dilation)
    step = axis.stride // shared
    for position in range(min(axis.stride, axis.x)):
        for first in range(min(step, axis.window)):
            if (position + axis.pad - first * axis.dilation) % axis.stride == 0:
                taps = range(first, axis.window, step)
                pad = (taps[-1] * axis.dilation - position - axis.pad) // axis.stride
                count = len(range(position, axis.x, axis.stride))
                dilation = axis.dilation // shared if len(taps) > 1 else 1
                yield Phase(
                    position, taps[-1], step, Axis(axis.y, count, len(taps), 1, dilation, pad)
                )
