"""View: a strided window on a buffer whose address is known only when a plan runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Self

from convkernels.errors import Unavailable
from convkernels.vocabulary import ITEM_BYTES, Dtype

ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class View:
    buffer: str
    dtype: Dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. Zero broadcasts, negative walks backwards."""
    offset_bytes: int = 0
    buffer_alignment: int = ALIGNMENT

    @classmethod
    def packed(
        cls, buffer: str, dtype: Dtype, shape: Sequence[int], order: Sequence[int] | None = None
    ) -> Self:
        """A view without gaps. `order` lists the axes from slowest to fastest."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis] = step
            step *= shape[axis]
        return cls(buffer, dtype, tuple(shape), tuple(strides))

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.item_bytes

    @property
    def span(self) -> int:
        """Elements from the lowest address to the highest: what decides 32- or 64-bit indexing."""
        return 1 + sum((n - 1) * abs(s) for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def alignment(self) -> int:
        """Bytes to which the first element's address is aligned."""
        return gcd(self.buffer_alignment, self.offset_bytes)

    def same_strides(self, other: "View") -> bool:
        """The stride of an axis of size 1 means nothing, so it is not compared."""
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or ours == theirs for size, ours, theirs in axes)

    def permute(self, *order: int) -> Self:
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in order),
            strides=tuple(self.strides[axis] for axis in order),
        )

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> Self:
        """`count` positions from `start` on. Bounds are the caller's business."""
        moved = self.offset_bytes + start * self.strides[axis] * self.item_bytes
        return replace(
            self._with_axes(axis, [count], [self.strides[axis] * step]), offset_bytes=moved
        )

    def select(self, axis: int, index: int) -> Self:
        """One position of an axis, with the axis removed."""
        return self.narrow(axis, index, 1)._with_axes(axis, [], [])

    def flip(self, *axes: int) -> Self:
        view = self
        for axis in axes:
            view = view.narrow(axis, view.shape[axis] - 1, view.shape[axis], -1)
        return view

    def split(self, axis: int, *sizes: int) -> Self:
        """One axis as several, slowest first."""
        assert prod(sizes) == self.shape[axis]
        strides = [self.strides[axis] * prod(sizes[i + 1 :]) for i in range(len(sizes))]
        return self._with_axes(axis, sizes, strides)

    def merge(self, first: int, last: int) -> Self:
        """Axes `first` to `last` as one. Raises Unavailable where the strides do not allow it."""
        size, stride = 1, 1
        for axis in range(last, first - 1, -1):
            if size == 1:
                stride = self.strides[axis]
            elif self.shape[axis] > 1 and self.strides[axis] != size * stride:
                raise Unavailable("a tensor's strides do not let its axes merge")
            size *= self.shape[axis]
        return replace(
            self,
            shape=(*self.shape[:first], size, *self.shape[last + 1 :]),
            strides=(*self.strides[:first], stride, *self.strides[last + 1 :]),
        )

    def broadcast(self, axis: int, size: int = 1) -> Self:
        """A new axis at `axis` along which the view repeats."""
        return replace(
            self,
            shape=(*self.shape[:axis], size, *self.shape[axis:]),
            strides=(*self.strides[:axis], 0, *self.strides[axis:]),
        )

    def _with_axes(self, axis: int, sizes: Sequence[int], strides: Sequence[int]) -> Self:
        return replace(
            self,
            shape=(*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], *strides, *self.strides[axis + 1 :]),
        )
