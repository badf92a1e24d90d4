"""Running an inner form on temporaries, for rewrites that rearrange some of a form's tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convkernels.form import Form, Role, Views
from convkernels.program import Program
from convkernels.steps.copy import Copy, copy_all
from convkernels.steps.move import Bound
from convkernels.view import View


class Pairing(NamedTuple):
    """The caller's tensor and the temporary, as views of one shape."""

    outer: View
    inner: View
    in_outer: Sequence[Bound] = ()
    """Where the caller's tensor exists. Elsewhere the temporary is padding."""


Pairings = dict[Role, Callable[[View, View], Pairing]]


def staged(
    program: Program,
    inner_form: Form,
    views: Views,
    inner: Callable[[Form, Views], None],
    pairings: Pairings,
) -> None:
    """Copy the paired inputs into temporaries, run the inner form, and copy paired outputs back.

    A pairing is made from the caller's view and the temporary's. Other roles pass through.
    """
    inner_views: Views = {}
    pairs: dict[Role, Pairing] = {}
    for role, packed in inner_form.views().items():
        inner_views[role] = program.scratch_like(packed) if role in pairings else views[role]
        if role in pairings:
            pairs[role] = pairings[role](views[role], inner_views[role])
    inputs = [pair for role, pair in pairs.items() if role in inner_form.inputs]
    outputs = [pair for role, pair in pairs.items() if role in inner_form.outputs]
    copy_all(program, [Copy(pair.outer, pair.inner, zero=pair.in_outer) for pair in inputs])
    inner(inner_form, inner_views)
    copy_all(program, [Copy(pair.inner, pair.outer, skip=pair.in_outer) for pair in outputs])


def without_bias_gradient(form: Form) -> Form:
    """For rewrites that leave it to `sums.bias_gradient`, since cuDNN has none."""
    return form.linear() if form.result == "w" else form


def shaped_like(form: Form, operand: Role) -> list[Role]:
    """An operand, and if it is x or y as the result, the addends that have its shape."""
    added = operand == form.result != "w"
    addends: dict[Role, bool] = {"bias": form.bias == "full", "residual": form.residual}
    return [operand, *(role for role, there in addends.items() if added and there)]


def has_channel_bias(form: Form, operand: Role) -> bool:
    return operand == form.result != "w" and form.bias == "channel"
