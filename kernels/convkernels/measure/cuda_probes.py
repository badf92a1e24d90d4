"""Verification's probes on a GPU, so that no tensor has to cross the bus."""

import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from convkernels.arrays import Array
from convkernels.devices.base import Buffer, Device
from convkernels.form import Axis, Form, Role
from convkernels.measure.places import steps_to_sum
from convkernels.measure.probes import MAX_EXAMPLES, Mismatches, Pattern, Probes, Span, Tolerance
from convkernels.program import Argument, Frame, Kernel, Launch
from convkernels.view import View
from convkernels.vocabulary import Dtype

_SOURCE = Path(__file__).with_name("probes.cu")
_THREADS, _BLOCKS = 256, 2048


class CudaProbes(Probes):
    def __init__(self, device: Device) -> None:
        self._device = device

    def fill(self, span: Span, pattern: Pattern, seed: int) -> None:
        reals = _reals(pattern.amplitude, -1 if pattern.density is None else pattern.density)
        self._launch("fill", span.dtype, _grid(span.size), span.address, span.size, reals, seed)

    def scatter(self, span: Span, indices: Array, value: float) -> None:
        listed, size = self._upload(indices), len(indices)
        arguments = span.address, listed.address, size, _reals(value)
        self._launch("scatter", span.dtype, _grid(size), *arguments)

    def gather(self, span: Span, indices: Array) -> Array:
        listed, size = self._upload(indices), len(indices)
        arguments = span.address, listed.address, size
        return self._ask(np.zeros(size), "gather", span.dtype, _grid(size), *arguments)

    def copy(self, span: Span, address: int) -> None:
        self._launch("copy", span.dtype, _grid(span.size), span.address, span.size, address)

    def checksum(self, address: int, nbytes: int) -> int:
        total = np.zeros(1, np.uint64)
        return int(self._ask(total, "checksum", "float32", _grid(nbytes // 16), address, nbytes)[0])

    def mismatches(self, span: Span, other: int | None, tolerance: Tolerance) -> Mismatches:
        arguments = span.address, other, span.size, _reals(*tolerance), MAX_EXAMPLES
        found = np.zeros(4 + MAX_EXAMPLES, np.int64)
        self._ask(found, "mismatches", span.dtype, _grid(span.size), *arguments)
        total, first, last, examples = map(int, found[:4])
        return Mismatches(total, ~first if total else 0, last, found[4 : 4 + examples])

    def sums(self, form: Form, pointers: Mapping[str, int], role: Role, places: Array) -> Array:
        views = form.views()
        factors = {name: pointers[name] for name in form.factors}
        if role == "grad_bias":  # The filter gradient of a one-tap depthwise layer on ones.
            operand = form.bias_operand
            factors, views["y"] = {"y": pointers[operand]}, views[operand]
            axes = tuple(Axis(size, size) for size in form.along(operand))
            form = form.but(x_per_group=1, y_per_group=1, axes=axes)
            places = np.pad(places, ((0, 0), (0, 4)))
        terms = steps_to_sum(form)
        geometry = ["xwy".index(form.result), form.flip, terms, form.x_per_group, form.y_per_group]
        geometry += [value for axis in form.axes for value in axis]
        geometry += [*_strides(views["x"]), *_strides(views["w"]), *_strides(views["y"])]
        parts = max(1, min(terms // (8 * _THREADS), 2 * _BLOCKS // len(places)))
        listed = self._upload(places)
        arguments = (
            *(factors.get(name) for name in ("x", "w", "y")),
            np.array(geometry, np.int64).tobytes(),
            listed.address,
        )
        grid = len(places), parts
        sums: Array = self._ask(np.zeros(grid), "sums", form.dtype, grid, *arguments).sum(axis=1)
        return sums

    def _upload(self, integers: Array) -> Buffer:
        buffer = self._device.allocate(8 * integers.size)
        self._device.write(buffer.address, np.ascontiguousarray(integers, np.int64))
        return buffer

    def _ask(
        self, answer: Array, name: str, dtype: Dtype, grid: tuple[int, ...], *arguments: Argument
    ) -> Array:
        """Launch a kernel whose last argument is zeroed memory, and read that into `answer`."""
        out = self._device.allocate(answer.nbytes)
        self._device.set_bytes(out.address, 0, answer.nbytes)
        self._launch(name, dtype, grid, *arguments, out.address)
        self._device.read(out.address, answer)
        return answer

    def _launch(self, name: str, dtype: Dtype, grid: tuple[int, ...], *arguments: Argument) -> None:
        launch = Launch(Kernel(_SOURCE, name, {"T": dtype}), grid, (_THREADS,), arguments)
        self._device.bind(launch, Frame())()


def _grid(size: int) -> tuple[int]:
    return (min(size // _THREADS + 1, _BLOCKS),)


def _reals(first: float, second: float = 0.0) -> bytes:
    return struct.pack("dd", first, second)


def _strides(view: View) -> tuple[int, ...]:
    return (*view.strides[:5], 4 if len(view.shape) == 6 else 1)
