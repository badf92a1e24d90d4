"""One cuBLASLt product, called with an explicit stream and workspace so that it can be captured."""

import weakref
import zlib
from contextlib import ExitStack
from ctypes import addressof, c_float, c_int32
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from convkernels.arrays import Array
from convkernels.errors import Unavailable
from convkernels.program import Frame, Runner
from convkernels.view import View
from convkernels.vocabulary import Dtype

DATA_TYPES: dict[Dtype, int] = {"float32": 0, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}
"""The values of cudaDataType_t."""

_WORKSPACE_ALIGNMENT = 256
_SUGGESTIONS = 8
_CONFIGURATION = (
    "ID", "TILE_ID", "STAGES_ID", "SPLITK_NUM", "CTA_SWIZZLING", "CUSTOM_OPTION", "CLUSTER_SHAPE_ID"
)  # fmt: skip


class Matrix(NamedTuple):
    view: View
    """As it is stored: a column is contiguous."""
    transposed: bool
    pitch: int
    batch_step: int
    alignment: int


@dataclass(frozen=True)
class Gemm:
    """Calling it, on the device, gives the runner."""

    operands: tuple[Matrix, Matrix, Matrix]
    batch: int
    shifts: tuple[tuple[int, ...], ...]
    """For each call, how many elements into its view each operand starts."""
    tf32: bool
    bias: View | None
    add: bool
    workspace: View
    kernel: int

    def kernels(self) -> list[int]:
        """What cuBLAS suggests, best first. Each is named by a checksum of its configuration."""
        with ExitStack() as cleanup:
            return list(self._suggestions(*self._describe(cleanup)))

    def __call__(self) -> Runner:
        from nvmath.bindings import cublasLt as lt

        with ExitStack() as cleanup:
            operation, layouts = self._describe(cleanup)
            suggested = self._suggestions(operation, layouts)
            algorithm = suggested.get(self.kernel or next(iter(suggested), 0))
            if algorithm is None:
                raise Unavailable("cuBLAS has no such kernel for this product")
            run = self._runner(lt, operation, layouts, algorithm)
            weakref.finalize(run, cleanup.pop_all().close)
        return run

    @property
    def _workspace_bytes(self) -> int:
        return self.workspace.nbytes - _WORKSPACE_ALIGNMENT

    def _runner(self, lt: Any, operation: int, layouts: list[int], algorithm: Array) -> Runner:
        views = [matrix.view for matrix in self.operands]
        calls = [
            [v.offset_bytes + shift * v.item_bytes for v, shift in zip(views, shifts, strict=True)]
            for shifts in self.shifts
        ]
        scalars = ((c_int32 if views[0].dtype == "int8" else c_float) * 2)(1, int(self.add))
        bias_pointer = np.zeros(1, np.int64)
        bias_field = (int(lt.MatmulDescAttribute.BIAS_POINTER), bias_pointer.ctypes.data, 8)
        handle, nbytes, (a_layout, b_layout, c_layout) = _handle(), self._workspace_bytes, layouts
        buffers = [view.buffer for view in views]

        def run(frame: Frame) -> None:
            if self.bias:
                bias_pointer[0] = frame.address(self.bias)
                lt.matmul_desc_set_attribute(operation, *bias_field)
            (a_start, b_start, c_start), alpha = map(frame.start_of, buffers), addressof(scalars)
            workspace = frame.address(self.workspace)
            workspace += -workspace % _WORKSPACE_ALIGNMENT
            for a, b, c in calls:
                factors = a_start + a, a_layout, b_start + b, b_layout
                result = c_start + c, c_layout
                how = algorithm.ctypes.data, workspace, nbytes, frame.stream
                lt.matmul(handle, operation, alpha, *factors, alpha + 4, *result, *result, *how)

        return run

    def _describe(self, cleanup: ExitStack) -> tuple[int, list[int]]:
        from nvmath.bindings import cublas
        from nvmath.bindings import cublasLt as lt

        first, second, _ = self.operands
        types = cublas.ComputeType
        compute, scale = types.COMPUTE_32F, DATA_TYPES["float32"]
        if first.view.dtype == "int8":
            compute, scale = types.COMPUTE_32I, DATA_TYPES["int32"]
        elif self.tf32:
            compute = types.COMPUTE_32F_FAST_TF32
        operation = lt.matmul_desc_create(compute, scale)
        cleanup.callback(lt.matmul_desc_destroy, operation)
        _set("matmul_desc", operation, TRANSA=first.transposed, TRANSB=second.transposed)
        if self.bias:
            # The heuristic reads only the pointer's alignment. Each run sets the real one.
            pointer = self.bias.alignment
            _set("matmul_desc", operation, EPILOGUE=lt.Epilogue.BIAS, BIAS_POINTER=pointer)
        layouts = []
        for view, _, pitch, step, _ in self.operands:
            layouts.append(lt.matrix_layout_create(DATA_TYPES[view.dtype], *view.shape, pitch))
            cleanup.callback(lt.matrix_layout_destroy, layouts[-1])
            _set("matrix_layout", layouts[-1], BATCH_COUNT=self.batch, STRIDED_BATCH_OFFSET=step)
        return operation, layouts

    def _suggestions(self, operation: int, layouts: list[int]) -> dict[int, Array]:
        from nvmath.bindings import cublasLt as lt

        a, b, c = (matrix.alignment for matrix in self.operands)
        found = np.zeros(_SUGGESTIONS, lt.matmul_heuristic_result_dtype)
        count = np.zeros(1, np.int32)
        preference = lt.matmul_preference_create()
        try:
            _set(
                "matmul_preference",
                preference,
                MAX_WORKSPACE_BYTES=self._workspace_bytes,
                # The other schemes add a split sum up in the result's precision.
                REDUCTION_SCHEME_MASK=lt.ReductionScheme.COMPUTE_TYPE,
                MIN_ALIGNMENT_A_BYTES=a,
                MIN_ALIGNMENT_B_BYTES=b,
                MIN_ALIGNMENT_C_BYTES=c,
                MIN_ALIGNMENT_D_BYTES=c,
            )
            question = _handle(), operation, *layouts, layouts[2], preference
            lt.matmul_algo_get_heuristic(
                *question, len(found), found.ctypes.data, count.ctypes.data
            )
        except lt.cuBLASLtError as error:
            raise Unavailable(f"cuBLAS declines the product: {error}") from None
        finally:
            lt.matmul_preference_destroy(preference)
        # A result begins with its cublasLtMatmulAlgo_t.
        algorithms = [found[i : i + 1] for i in range(count[0])]
        return {_checksum(algorithm): algorithm for algorithm in algorithms}


def _handle() -> int:
    from cupy.cuda import runtime

    return _handle_of(runtime.getDevice())


@cache
def _handle_of(device: int) -> int:
    from nvmath.bindings import cublasLt as lt

    return int(lt.create())


def _set(kind: str, descriptor: int, **attributes: int) -> None:
    """The bindings name the enum, the dtype getter and the setter after the kind of descriptor."""
    from nvmath.bindings import cublasLt as lt

    members = getattr(lt, f"{kind.title().replace('_', '')}Attribute")
    for name, value in attributes.items():
        field = np.array([int(value)], getattr(lt, f"get_{kind}_attribute_dtype")(members[name]))
        setter = getattr(lt, f"{kind}_set_attribute")
        setter(descriptor, members[name], field.ctypes.data, field.nbytes)


def _checksum(algorithm: Array) -> int:
    from nvmath.bindings import cublasLt as lt

    checksum, written = 0, np.zeros(1, np.uint64)
    for name in _CONFIGURATION:
        member = lt.MatmulAlgoConfigAttribute[name]
        field = np.zeros(1, lt.get_matmul_algo_config_attribute_dtype(member))
        place = field.ctypes.data, field.nbytes, written.ctypes.data
        lt.matmul_algo_config_get_attribute(algorithm.ctypes.data, member, *place)
        checksum = zlib.crc32(field.tobytes(), checksum)
    return checksum >> 2 | 1 << 30
