"""A convolution as one batched matrix product: y [pixels, K] = windows [pixels, R] @ w' [R, K].

R runs over a window's channels and taps in the filter's own order. A tensor whose strides make it
such a matrix is used where it lies, and any other goes through a temporary.
"""

from collections.abc import Callable
from contextlib import suppress
from math import prod

from convkernels.algorithms.products.windows import (
    by_group,
    fold,
    folds_by_copy,
    overlaps,
    unfolded,
)
from convkernels.errors import Unavailable
from convkernels.form import AXIS_ORDER, Form, Views
from convkernels.program import Program
from convkernels.steps.copy import copy
from convkernels.steps.finish import accumulator, finish, place_for_sums, sum_dtype
from convkernels.steps.matmul import is_matrix, matmul, takes_bias, transposed
from convkernels.steps.move import Bound
from convkernels.steps.sums import bias_gradient, sum_partials
from convkernels.variant import Attribute
from convkernels.view import ALIGNMENT, View
from convkernels.vocabulary import ITEM_BYTES, Dtype


def multiply(
    program: Program,
    form: Form,
    views: Views,
    *,
    pack: bool = False,
    split: int = 1,
    kernel: int = 0,
) -> None:
    """Write the form's outputs.

    `pack` moves channels last and all samples into one matrix, where each sample would otherwise
    be a matrix of its own. `split` is the most pieces that a filter gradient's sum is cut into.
    """
    product = _Product(program, form, views, pack, kernel)
    if form.result == "y":
        product.forward()
    elif form.result == "x":
        product.backward_data()
    else:
        product.backward_filter(split)
        bias_gradient(program, form, views)


class _Product:
    """Tensors are [group, sample, *position, ...], and matrices [group, sample or 1, ..., ...]."""

    def __init__(self, program: Program, form: Form, views: Views, pack: bool, kernel: int) -> None:
        self.program, self.form, self.views = program, form, views
        self.pack, self.kernel = pack, kernel
        self.order = (0, 1, 2, 3, 4, *(4 + axis for axis in AXIS_ORDER[form.layout][1:]))
        tensors = by_group(form, views["y"]), self._windows(views["x"])[0]
        self.apart = not pack and any(_matrix(t, True) and not _matrix(t, False) for t in tensors)
        """Whether each sample is a matrix of its own."""
        self.samples = form.batch if self.apart else 1

    def forward(self) -> None:
        form = self.form
        windows, weights = self._gathered_windows(), transposed(self._gathered_filter())
        if not self._in_place(windows, weights, lambda y: self._matrix(by_group(form, y))):
            sums = self._channels_last(self.views["y"], sum_dtype(form))
            self._matmul(windows, weights, self._features(sums))
            finish(self.program, form, sums, self.views)

    def backward_data(self) -> None:
        form = self.form
        features, weights = self._gathered_features(), self._gathered_filter()
        windows, bounds = self._windows(self.views["x"])
        tiles = not bounds and not overlaps(form) and windows.size == self.views["x"].size
        if tiles and self._in_place(features, weights, lambda x: self._matrix(self._windows(x)[0])):
            return
        dtype = sum_dtype(form) if folds_by_copy(form) else accumulator(form.dtype)
        matrix, columns = self._temporary_windows(windows.shape, dtype)
        self._matmul(features, weights, matrix)
        fold(self.program, form, columns.permute(*map(self.order.index, range(9))), self.views)

    def backward_filter(self, split: int) -> None:
        features, windows = self._gathered_features(), self._gathered_windows()
        result, pixels = self._filter(), windows.shape[2]
        # Pieces of a matrix whose pixels are contiguous have to stay aligned.
        grain = 1 if features.strides[2] > 1 and windows.strides[2] > 1 else 8
        fitting = (n for n in range(split // self.samples, 1, -1) if pixels % (n * grain) == 0)
        pieces = next(fitting, 1)
        direct = _merged(result, 2, 5)
        if pieces * self.samples == 1 and direct and is_matrix(direct):
            self._matmul(transposed(features), windows, direct.broadcast(1))
            return
        partials = self.program.scratch("float32", [self.samples, pieces, *result.shape])
        features, windows = (m.split(2, pieces, pixels // pieces) for m in (features, windows))
        self._matmul(transposed(features), windows, partials.merge(4, 7).permute(2, 0, 1, 3, 4))
        sum_partials(self.program, partials, result)

    def _in_place(self, a: View, b: View, as_matrix: Callable[[View], View | None]) -> bool:
        """Multiply into the result, or into its like in a wider dtype, if that is a matrix."""
        program, form, views = self.program, self.form, self.views
        direct, bias = as_matrix(views[form.result]), views.get("bias")
        if not direct:
            return False
        only_bias = form.dtype != "int8" and not form.residual and form.activation == "identity"
        if bias and only_bias and takes_bias(direct, bias):
            self._matmul(a, b, direct, bias)
            return True
        sums = place_for_sums(program, form, views, sum_dtype(form))
        if matrix := as_matrix(sums):
            self._matmul(a, b, matrix)
            finish(program, form, sums, views)
        return bool(matrix)

    def _matmul(self, a: View, b: View, c: View, bias: View | None = None) -> None:
        matmul(self.program, a, b, c, self.form.compute, bias=bias, kernel=self.kernel)

    def _matrix(self, tensor: View) -> View | None:
        view = _matrix(tensor, self.apart)
        return None if view and self.pack and view.shape[3] > 1 and view.strides[3] != 1 else view

    def _windows(self, x: View) -> tuple[View, list[Bound]]:
        view, bounds = unfolded(self.form, x)
        reordered = [b._replace(steps=tuple(b.steps[axis] for axis in self.order)) for b in bounds]
        return view.permute(*self.order), reordered

    def _gathered_windows(self) -> View:
        windows, bounds = self._windows(self.views["x"])
        if not bounds and (direct := self._matrix(windows)):
            return direct
        matrix, gathered = self._temporary_windows(windows.shape, windows.dtype)
        copy(self.program, windows, gathered, zero=bounds)
        return matrix

    def _temporary_windows(self, shape: tuple[int, ...], dtype: Dtype) -> tuple[View, View]:
        """As a matrix and as a tensor, contiguous along what x has the longer runs of."""
        form, width = self.form, self.form.axes[2]
        pixels, terms = prod(shape[1:5]) // self.samples, prod(shape[5:])
        if self.pack or form.layout == "channels_last" or width.stride >= 8 or width.y == 1:
            matrix = self._aligned(dtype, form.groups, self.samples, pixels, terms)
        else:
            matrix = transposed(self._aligned(dtype, form.groups, self.samples, terms, pixels))
        rows = matrix if self.apart else matrix.select(1, 0)
        tensor = rows.split(len(rows.shape) - 1, *shape[5:])
        return matrix, tensor.split(1 + self.apart, *shape[1 + self.apart : 5])

    def _features(self, y: View) -> View:
        matrix = self._matrix(by_group(self.form, y))
        assert matrix
        return matrix

    def _gathered_features(self) -> View:
        y = self.views["y"]
        if not self._matrix(by_group(self.form, y)):
            y = self._channels_last(y, y.dtype)
            copy(self.program, self.views["y"], y)
        return self._features(y)

    def _channels_last(self, y: View, dtype: Dtype) -> View:
        stored = self._aligned(dtype, y.shape[0], *y.shape[2:], y.shape[1])
        return stored.permute(0, 4, 1, 2, 3)

    def _filter(self) -> View:
        """[group, K, and R's four axes]."""
        w = self.views["w"].flip(2, 3, 4) if self.form.flip else self.views["w"]
        return w.permute(*AXIS_ORDER[self.form.layout]).split(
            0, self.form.groups, self.form.y_per_group
        )

    def _gathered_filter(self) -> View:
        form, weights = self.form, self._filter()
        matrix = _merged(weights, 2, 5)
        # cuBLAS's integer kernels need the summed axis contiguous.
        along_k = form.dtype == "int8" and form.result == "x"
        # Beside a gather of x, aligning the filter's rows for the fastest kernels costs nothing.
        misaligned = form.taps > 1 and form.x_per_group * form.taps * weights.item_bytes % ALIGNMENT
        if not matrix or not is_matrix(matrix) or along_k or misaligned:
            sizes = form.y_per_group, prod(weights.shape[2:])
            matrix = self._aligned(form.dtype, form.groups, *(sizes[::-1] if along_k else sizes))
            matrix = transposed(matrix) if along_k else matrix
            copy(self.program, weights, matrix.split(2, *weights.shape[2:]))
        return matrix.broadcast(1, self.samples)

    def _aligned(self, dtype: Dtype, *shape: int) -> View:
        """A temporary whose rows each start on a 16-byte boundary."""
        pitch = shape[-1] + -shape[-1] % (ALIGNMENT // ITEM_BYTES[dtype])
        return self.program.scratch(dtype, [*shape[:-1], pitch]).narrow(
            len(shape) - 1, 0, shape[-1]
        )


def _matrix(tensor: View, apart: bool) -> View | None:
    view = _merged(tensor, 5, len(tensor.shape) - 1)
    view = view and (_merged(view, 2, 4) if apart else _merged(view.broadcast(1), 2, 5))
    return view if view and is_matrix(view) else None


def _merged(view: View, first: int, last: int) -> View | None:
    with suppress(Unavailable):
        return view.merge(first, last)
    return None


def attributes_of_product(form: Form) -> set[Attribute]:
    """BLAS libraries choose their kernel, and so the order of a sum, by the size of the matrix."""
    return (
        {"reproducible"} if form.dtype == "int8" else {"reproducible", "accuracy_depend_on_batch"}
    )
