"""Batched matrix products on strided views: NumPy on the CPU, cuBLASLt on a GPU."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from math import gcd

import numpy as np

from convkernels.arrays import Array, rounded
from convkernels.errors import Unavailable
from convkernels.program import Program
from convkernels.steps.cublas import Gemm, Matrix
from convkernels.steps.walk import Loop, loops, turns
from convkernels.view import View
from convkernels.vocabulary import Compute

# cuBLAS strides over one batch axis; the others cost a call each.
_MAX_CALLS = 256
_MAX_BATCH = 2**16 - 1
_MAX_WORKSPACE_BYTES, _BASE_WORKSPACE_BYTES = 2**25, 2**16


def matmul(
    program: Program,
    a: View,
    b: View,
    c: View,
    compute: Compute,
    *,
    bias: View | None = None,
    add: bool = False,
    kernel: int = 0,
) -> None:
    """c [..., M, N] = a [..., M, K] @ b [..., K, N], plus a bias [N], plus c itself if `add`.

    Sums are float32 or int32 throughout, and reproducible. `kernel` is one of `Gemm.kernels()`,
    or 0 for cuBLAS's first choice. On a GPU each view must be `is_matrix`.
    """
    if program.target.kind == "cpu":
        program.numpy(_multiply(c, add), a, b, c, bias)
        return
    nest = loops(c.shape[:-2], a.strides[:-2], b.strides[:-2], c.strides[:-2], by=2)
    a, b, c = (replace(v, shape=v.shape[-2:], strides=v.strides[-2:]) for v in (a, b, c))
    if bias is None and not _has_rows(c):
        a, b, c = transposed(b), transposed(a), transposed(c)
        nest = [Loop(size, (in_b, in_a, in_c)) for size, (in_a, in_b, in_c) in nest]
    for loop in list(nest):
        # Matrices that lie one below the other and share their right factor are one matrix.
        rows = c.shape[0]
        if loop.steps == (rows * a.strides[0], 0, rows * c.strides[0]):
            a, c = (replace(v, shape=(rows * loop.size, v.shape[1])) for v in (a, c))
            nest.remove(loop)
    *outer, batch = sorted(nest) or [Loop(1, (0, 0, 0))]
    if turns(outer) > _MAX_CALLS or batch.size > _MAX_BATCH or max(*a.shape, *b.shape) >= 2**31:
        raise Unavailable("needs more or larger matrices than cuBLAS takes")
    # cuBLAS is column-major, so it is given the transpose: c' = b' a'.
    first, second, result = (
        _column_major(transposed(view), track, batch, outer)
        for view, track in ((b, 1), (a, 0), (c, 2))
    )
    if result.transposed or (a.dtype == "int8" and not _suits_int8(first, second, result)):
        raise Unavailable("cuBLAS does not take these strides")
    shifts = tuple(
        tuple(sum(i * loop.steps[t] for i, loop in zip(at, outer, strict=True)) for t in (1, 0, 2))
        for at in product(*(range(loop.size) for loop in outer))
    )
    # Room for the float32 partial sums of a reduction that cuBLAS splits.
    partial_bytes = 4 * c.size * batch.size * (a.shape[1] // 256)
    with program.scope():
        nbytes = _BASE_WORKSPACE_BYTES + min(partial_bytes, _MAX_WORKSPACE_BYTES)
        workspace = program.scratch("int8", [nbytes])
        operands = first, second, result
        gemm = Gemm(operands, batch.size, shifts, compute == "tf32", bias, add, workspace, kernel)
        program.call("cublas", gemm)


def transposed(view: View) -> View:
    last = len(view.shape) - 1
    return view.permute(*range(last - 1), last, last - 1)


def is_matrix(view: View) -> bool:
    """Whether the last two axes are contiguous rows or columns that do not overlap."""
    forwards = all(
        n == 1 or stride >= 0 for n, stride in zip(view.shape, view.strides, strict=True)
    )
    return forwards and (_has_rows(view) or _has_rows(transposed(view)))


def takes_bias(c: View, bias: View) -> bool:
    """Whether `matmul` can add this bias on every device."""
    # For a vector, cuBLAS rounds the product before it adds the bias.
    floats = bias.dtype == c.dtype and (c.dtype == "float32" or min(c.shape[-2:]) > 1)
    return floats and _has_rows(c) and bias.shape == c.shape[-1:] and bias.strides == (1,)


def _has_rows(view: View) -> bool:
    (rows, columns), (pitch, step) = view.shape[-2:], view.strides[-2:]
    return (columns == 1 or step == 1) and (rows == 1 or columns <= pitch < 2**31)


def _column_major(view: View, track: int, batch: Loop, outer: list[Loop]) -> Matrix:
    if not is_matrix(view) or batch.steps[track] < 0:
        raise Unavailable("cuBLAS does not take these strides")
    # Where both readings fit, int8 needs the first factor transposed and nothing else.
    flipped = _has_rows(view) if track == 1 else not _has_rows(transposed(view))
    stored = view if not flipped else transposed(view)
    rows, columns = stored.shape
    pitch = stored.strides[1] if columns > 1 else rows
    steps = [pitch, *(loop.steps[track] for loop in (batch, *outer))]
    alignment = gcd(view.alignment, *(step * view.item_bytes for step in steps))
    return Matrix(stored, flipped, pitch, batch.steps[track], alignment)


def _suits_int8(first: Matrix, second: Matrix, result: Matrix) -> bool:
    """cuBLAS's integer kernels read both factors along the sum, four elements at a time."""
    in_fours = all(m.alignment >= 4 and m.view.shape[0] % 4 == 0 for m in (first, second, result))
    return first.transposed and not second.transposed and in_fours


def _multiply(c: View, add: bool) -> Callable[[Array, Array, Array, Array | None], None]:
    def run(left: Array, right: Array, into: Array, bias: Array | None) -> None:
        # float64 holds every sum of int8 products exactly, and BLAS has no integer routines.
        working = np.float64 if c.dtype == "int32" else np.float32
        with np.errstate(all="ignore"):
            sums = _widened(left, working) @ _widened(right, working)
            if bias is not None:
                sums = sums + bias.astype(working)
            into[...] = rounded(sums + into if add else sums, c.dtype)

    return run


def _widened(array: Array, dtype: type) -> Array:
    """Converted without writing out the axes along which it repeats."""
    once = tuple(slice(None) if stride else slice(1) for stride in array.strides[:-2])
    return array[once].astype(dtype, copy=False)
