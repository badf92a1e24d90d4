"""The epilogue: scales, bias, residual and activation, for kernels and for NumPy."""

from collections.abc import Callable
from typing import get_args

import numpy as np

from convkernels.arrays import Array
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Argument, Constant, Scales
from convkernels.vocabulary import Activation

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "identity": lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
    "tanh": np.tanh,
    "elu": lambda v: np.where(v < 0, np.expm1(v), v),
    "h_swish": lambda v: v * np.clip((v + 3) / 6, 0, 1),
    "silu": lambda v: v / (1 + np.exp(-v)),
}


def epilogue_constants(form: Form) -> dict[str, Constant]:
    """What include/epilogue.cuh needs. For a filter gradient the epilogue does nothing."""
    bias = form.bias if form.result != "w" else None
    return {
        "Result": form.result_dtype,
        "Bias": form.bias_dtype,
        "SCALED": form.dtype == "int8",
        "CHANNEL_BIAS": bias == "channel",
        "FULL_BIAS": bias == "full",
        "RESIDUAL": form.residual,
        "ACTIVATION": get_args(Activation).index(form.activation),
    }


def epilogue_arguments(form: Form, views: Views) -> tuple[Argument, ...]:
    """The arguments for EPILOGUE_PARAMETERS."""
    bias, residual = views.get("bias"), views.get("residual")
    for view in (residual, bias if form.bias == "full" else None):
        if view and not view.same_strides(views[form.result]):
            raise Unavailable("needs the residual and a full bias strided like the result")
    return bias, residual, "scales" if form.residual or form.dtype == "int8" else bytes(24)


def apply_epilogue(
    form: Form, sums: Array, bias: Array | None, residual: Array | None, scales: Scales
) -> Array:
    """The unrounded result, in float64. `bias` must broadcast against `sums`."""
    scaled = form.dtype == "int8"
    with np.errstate(all="ignore"):
        values = sums.astype(np.float64) * (scales.product if scaled else 1.0)
        if bias is not None:
            values += bias.astype(np.float64)
        if residual is not None:
            values += scales.residual * residual.astype(np.float64)
        return _ACTIVATIONS[form.activation](values) / (scales.output if scaled else 1.0)
