"""The epilogue as a pass of its own, for sums that came from something without one."""

from pathlib import Path

from convkernels.arrays import Array, rounded
from convkernels.form import Form, Views
from convkernels.program import Kernel, Program, Scales
from convkernels.steps.copy import copy
from convkernels.steps.epilogue import apply_epilogue, epilogue_arguments, epilogue_constants
from convkernels.steps.move import THREADS, constants_of, route
from convkernels.view import View
from convkernels.vocabulary import Dtype

# In a smaller sample, an addend can cancel most of every sum and leave only the first rounding.
_ROUND_TWICE_FROM = 4096


def accumulator(dtype: Dtype) -> Dtype:
    return "int32" if dtype == "int8" else "float32"


def sum_dtype(form: Form) -> Dtype:
    """The narrowest dtype that can hold the sums on their way to `finish`.

    Rounding them to a 16-bit result's dtype costs half an ulp of the sum. That is small beside
    the result unless a bias or residual cancels it, or an activation then squashes the result.
    """
    if not form.has_epilogue:
        return form.result_dtype
    sample = form.views()[form.result].size // form.batch
    squashed = form.activation in ("sigmoid", "tanh") and (form.bias or form.residual)
    if form.dtype == "int8" or squashed or sample < _ROUND_TWICE_FROM:
        return accumulator(form.dtype)
    return form.result_dtype


def place_for_sums(program: Program, form: Form, views: Views, dtype: Dtype) -> View:
    """The result itself if it has this dtype, or else a temporary in the form's layout."""
    result = views[form.result]
    if result.dtype == dtype:
        return result
    return program.scratch_like(form.but(result_dtype=dtype).views()[form.result])


def finish(program: Program, form: Form, sums: View, views: Views) -> None:
    """Write the form's result from its bare sums: the epilogue, if any, and one rounding.

    `sums` has the shape of the result's view, and any strides and dtype. It may be that very view.
    """
    result = views[form.result]
    if not form.has_epilogue:
        if sums != result:
            copy(program, sums, result)
        return
    if program.target.kind == "cuda":
        steps = (0, 4, 0, 0, 0, 1) if form.layout == "NCHW4" else (0, 1, 0, 0, 0)
        channel_steps = steps if form.bias == "channel" else None
        way = route(sums, result, channel_steps=channel_steps)
        constants = constants_of(way) | epilogue_constants(form)
        kernel = Kernel(Path(__file__).with_name("finish.cu"), "finish", constants)
        epilogue = epilogue_arguments(form, views)
        program.launch(kernel, [way.blocks], [THREADS], sums, result, way.argument, *epilogue)
        return

    def run(
        values: Array, into: Array, bias: Array | None, residual: Array | None, scales: Scales
    ) -> None:
        if bias is not None and form.bias == "channel":
            bias = bias.reshape(-1, 1, 1, 1, *into.shape[5:])
        into[...] = rounded(apply_epilogue(form, values, bias, residual, scales), result.dtype)

    program.numpy(run, sums, result, views.get("bias"), views.get("residual"), "scales")
