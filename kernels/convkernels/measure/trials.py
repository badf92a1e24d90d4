"""The inputs that variants are tried on, and how close each output has to come."""

from dataclasses import dataclass
from math import log2, prod, sqrt

import numpy as np

from convkernels.arrays import Array
from convkernels.form import Form, Role
from convkernels.measure.places import grid, logical_shape
from convkernels.measure.probes import Pattern, Tolerance
from convkernels.program import Scales
from convkernels.vocabulary import Dtype

ROUNDOFF: dict[Dtype, float] = {
    "float32": 2**-24,
    "float16": 2**-11,
    "bfloat16": 2**-8,
    "int8": 0.0,
    "int32": 0.0,
}
# float32 transforms (FFT, Winograd) and library activations stay below this; TF32 is 20 times it.
_FLOAT32_SLACK = 2**-14
_NONZERO_TERMS = 128
_UNIFORM = sqrt(3)  # The amplitude of a uniform variable with variance 1.
_INT8_OUTPUT_SCALE: dict[Dtype, float] = {"int8": 1 / 24, "int32": 1 / 4096, "float32": 1 / 3}


@dataclass(frozen=True)
class Trial:
    name: str
    patterns: dict[Role, Pattern]
    scales: Scales
    tolerances: dict[Role, Tolerance]
    forced: tuple[Role, Array] | None = None
    """Places of one input that hold its amplitude whatever the pattern drew."""


def random_trial(form: Form) -> Trial:
    """Dense noise, scaled so that sums have variance 1 and activations do not saturate."""
    integer, views = form.dtype == "int8", form.views()
    amplitude = 128 if integer else _UNIFORM / form.terms**0.25
    patterns = {role: Pattern(amplitude if role in form.factors else 1) for role in form.inputs}
    scales = Scales(residual=0.75)
    if integer:
        product = (_UNIFORM / amplitude) ** 2 / sqrt(form.terms)
        scales = Scales(product, 0.75, _INT8_OUTPUT_SCALE[form.result_dtype])
        if form.residual and form.result_dtype != "float32":
            patterns["residual"], scales = Pattern(128), scales._replace(residual=0.75 / 128)
    tolerances: dict[Role, Tolerance] = {
        form.result: _noise_tolerance(form, form.result_dtype, form.terms, 1 / scales.output)
    }
    if "grad_bias" in views:
        terms = views[form.bias_operand].size // views["grad_bias"].size
        rms = amplitude / _UNIFORM * sqrt(terms)
        tolerances["grad_bias"] = _noise_tolerance(form, form.bias_dtype, terms, rms)
    return Trial("random inputs", patterns, scales, tolerances)


def _noise_tolerance(form: Form, dtype: Dtype, terms: int, rms: float) -> Tolerance:
    share = _FLOAT32_SLACK + 6 * ROUNDOFF[dtype]
    if form.dtype == "int8":
        return _tolerance(dtype, share * rms)
    summing = 4 * ROUNDOFF["float32"] * sqrt(terms)
    if (form.dtype, form.compute) != ("float32", "float32"):
        summing += terms * 2**-28  # Tensor cores truncate their sums, so this error adds up.
    if form.compute == "float16":
        summing += 4 * ROUNDOFF["float16"] * sqrt(terms)
    share += min(summing, 0.1) + (2**-7 if form.compute == "tf32" else 0)
    return _tolerance(dtype, share * rms)


def exact_trial(form: Form) -> Trial:
    """Few enough terms, all of one size, that every dtype holds the sums and a lost one shows.

    The second factor is sparse but for its corners. In exact float32 the first factor has a low
    bit set that TF32 drops.
    """
    dense, sparse = form.factors
    integer, exact = form.dtype == "int8", (form.dtype, form.compute) == ("float32", "float32")
    term = 2.0 ** -int(log2(min(form.terms, _NONZERO_TERMS)) / 2)
    patterns = {role: Pattern(1, 1) for role in form.inputs}
    patterns[dense] = Pattern(1 + 2**-12 if exact else 1, 1)
    patterns[sparse] = Pattern(1 if integer else term, min(1, _NONZERO_TERMS / form.terms))
    scales = Scales(term, 2, term) if integer else Scales(residual=2)
    share = 2**-9 if exact or integer else 1 / 4 if form.activation == "identity" else 1 / 32
    tolerances: dict[Role, Tolerance] = {
        form.result: _tolerance(form.result_dtype, share * term / scales.output)
    }
    if "grad_bias" in form.outputs:
        # A sum of the dense factor is long, and exact only up to float32's rounding.
        long_sum = form.batch * prod(form.along("x")) if form.bias_operand == dense else 0
        tolerances["grad_bias"] = _tolerance(form.bias_dtype, term / 4 + long_sum * 2**-22)
    return Trial("exact inputs", patterns, scales, tolerances, (sparse, _corners(form, sparse)))


def _corners(form: Form, role: Role) -> Array:
    """The ends of each axis that is summed over, for the first and last 64 of the other."""
    kept = 0 if form.result == "y" else 1
    reaches = [
        np.arange(min(size, 64 if axis == kept else 1))
        for axis, size in enumerate(logical_shape(form, role))
    ]
    shape = logical_shape(form, role)
    return grid([[*ends, *(size - 1 - ends)] for ends, size in zip(reaches, shape, strict=True)])


def _tolerance(dtype: Dtype, absolute: float) -> Tolerance:
    return Tolerance(2 * ROUNDOFF[dtype], absolute + (0.0 if ROUNDOFF[dtype] else 0.5))
