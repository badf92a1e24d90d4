"""NumPy arrays over raw host memory."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from convkernels.view import View
from convkernels.vocabulary import Dtype

Array = NDArray[Any]

NUMPY_DTYPES: dict[Dtype, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "int8": np.dtype(np.int8),
    "int32": np.dtype(np.int32),
}


def array_at(address: int, view: View) -> Array:
    """The array that `view` describes, given the address of its first element."""
    strides = [stride * view.item_bytes for stride in view.strides]
    below = sum(
        (size - 1) * -stride for size, stride in zip(view.shape, strides, strict=True) if stride < 0
    )
    memory = (ctypes.c_char * (view.span * view.item_bytes)).from_address(address - below)
    return np.ndarray(view.shape, NUMPY_DTYPES[view.dtype], memoryview(memory), below, strides)


def rounded(values: Array, dtype: Dtype) -> Array:
    """To nearest, ties to even. Integers saturate and floats overflow to infinity."""
    numpy_dtype = NUMPY_DTYPES[dtype]
    if numpy_dtype.kind == "i" and values.dtype != numpy_dtype:
        limits = np.iinfo(numpy_dtype)
        values = np.clip(np.rint(values.astype(np.float64)), limits.min, limits.max)
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(numpy_dtype, copy=False)
