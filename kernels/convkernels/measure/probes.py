"""What verification does to tensors where they lie, and how the CPU does it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple
from zlib import crc32

import numpy as np

from convkernels.arrays import Array, array_at, rounded
from convkernels.form import Form, Role
from convkernels.measure.reference import logical, reference
from convkernels.view import View
from convkernels.vocabulary import Dtype

MAX_EXAMPLES = 64


class Span(NamedTuple):
    """A packed tensor, seen as a flat array."""

    address: int
    dtype: Dtype
    size: int


class Pattern(NamedTuple):
    amplitude: float
    density: float | None = None
    """The share of elements that are +-amplitude, the rest being 0. None: uniform within it."""


class Tolerance(NamedTuple):
    relative: float = 0.0
    absolute: float = 0.0


class Mismatches(NamedTuple):
    total: int
    first: int
    last: int
    examples: Array
    """Up to MAX_EXAMPLES of the indices."""


class Probes(ABC):
    @abstractmethod
    def fill(self, span: Span, pattern: Pattern, seed: int) -> None: ...

    @abstractmethod
    def scatter(self, span: Span, indices: Array, value: float) -> None: ...

    @abstractmethod
    def gather(self, span: Span, indices: Array) -> Array:
        """The elements as float64."""

    @abstractmethod
    def copy(self, span: Span, address: int) -> None: ...

    @abstractmethod
    def checksum(self, address: int, nbytes: int) -> int:
        """`address` is aligned to 16 bytes."""

    @abstractmethod
    def mismatches(self, span: Span, other: int | None, tolerance: Tolerance) -> Mismatches:
        """The elements that are not finite, or too far from those of the tensor at `other`."""

    @abstractmethod
    def sums(self, form: Form, pointers: Mapping[str, int], role: Role, places: Array) -> Array:
        """An output before its epilogue, in float64, at rows of logical coordinates."""


class NumpyProbes(Probes):
    def fill(self, span: Span, pattern: Pattern, seed: int) -> None:
        values = np.random.default_rng(seed).random(span.size, np.float32) * 2 - 1
        if pattern.density is not None:
            values = np.sign(values) * (np.abs(values) <= pattern.density)
        _array(span)[:] = rounded(values * np.float32(pattern.amplitude), span.dtype)

    def scatter(self, span: Span, indices: Array, value: float) -> None:
        _array(span)[indices] = value

    def gather(self, span: Span, indices: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return _array(span)[indices].astype(np.float64)

    def copy(self, span: Span, address: int) -> None:
        _array(span._replace(address=address))[:] = _array(span)

    def checksum(self, address: int, nbytes: int) -> int:
        return crc32(_array(Span(address, "int8", nbytes)).data)

    def mismatches(self, span: Span, other: int | None, tolerance: Tolerance) -> Mismatches:
        with np.errstate(invalid="ignore"):
            ours = _array(span).astype(np.float64)
            fine = np.isfinite(ours)
            if other is not None:
                theirs = _array(span._replace(address=other)).astype(np.float64)
                fine &= np.isclose(ours, theirs, *tolerance)
        found = np.flatnonzero(~fine)
        first, last = (int(found[0]), int(found[-1])) if found.size else (0, 0)
        return Mismatches(found.size, first, last, found[:MAX_EXAMPLES])

    def sums(self, form: Form, pointers: Mapping[str, int], role: Role, places: Array) -> Array:
        views = form.views()
        factors: dict[Role, Array] = {
            name: logical(form, name, _array(Span(pointers[name], form.dtype, views[name].size)))
            for name in form.factors
        }
        whole = reference(form if form.result == "w" else form.linear(), factors)[role]
        sums: Array = whole[tuple(places.T)]
        return sums


def _array(span: Span) -> Array:
    return array_at(span.address, View.packed("", span.dtype, [span.size]))
