"""Which families a rewrite is raced with. Any other can still be named as its inner variant."""

from collections.abc import Collection
from typing import ClassVar

from convkernels.algorithms.contract import Family, Rewrite
from convkernels.form import Form
from convkernels.target import Target

LIBRARY = ("cudnn", "tap_gemm")
"""Only promising offers are wrapped, so this means cuDNN on a GPU and tap_gemm on the CPU."""
OUR_TENSOR_KERNELS = ("implicit_gemm", "implicit_gemm_filter")


class Partnered(Rewrite):
    partners: ClassVar[Collection[str]] = LIBRARY

    def wraps(self, form: Form, family: Family) -> bool:
        return family.name in self.partners


def on_tensor_cores(form: Form, target: Target) -> bool:
    """Where arithmetic is cheap enough that multiplying some zeros can pay."""
    return target.kind == "cuda" and (form.dtype, form.compute) != ("float32", "float32")
