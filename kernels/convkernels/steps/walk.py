"""Loop nests over strided arrays, simplified and packed for walk.cuh."""

import struct
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple, Self

from convkernels.view import ALIGNMENT, View

# Leaves room for the threads that run past the end.
NARROW_LIMIT = 2**31 - 2**24


class Loop(NamedTuple):
    """One axis, and how far a step along it moves on each track: a tensor's offset, say."""

    size: int
    steps: tuple[int, ...]

    def split(self, inner: int) -> tuple[Self, Self]:
        """The inner loop and the outer one, whose last turn may reach past the end."""
        outer_steps = tuple(step * inner for step in self.steps)
        return type(self)(inner, self.steps), type(self)(-(-self.size // inner), outer_steps)


def loops(shape: Sequence[int], *tracks: Sequence[int], by: int = 0) -> list[Loop]:
    """The fewest loops that visit the same places, from the shortest step on track `by` up."""
    axes = [Loop(size, tuple(steps)) for size, *steps in zip(shape, *tracks, strict=True)]
    nest: list[Loop] = []
    for axis in sorted((a for a in axes if a.size > 1), key=lambda a: abs(a.steps[by])):
        if nest and axis.steps == tuple(step * nest[-1].size for step in nest[-1].steps):
            nest[-1] = Loop(nest[-1].size * axis.size, nest[-1].steps)
        else:
            nest.append(axis)
    return nest or [Loop(1, (0,) * len(tracks))]


def turns(nest: Iterable[Loop]) -> int:
    return prod(loop.size for loop in nest)


def reach(nest: Iterable[Loop], track: int) -> int:
    return sum((loop.size - 1) * abs(loop.steps[track]) for loop in nest)


def vector_width(source: View, along: Loop, others: Sequence[Loop]) -> int:
    """How many turns of a loop one load can take. The source is the first track."""
    width = min(ALIGNMENT, source.alignment) // source.item_bytes if along.steps[0] == 1 else 1
    while along.size % width or any(loop.steps[0] % width for loop in others):
        width //= 2
    return width


def needs_wide_index(*nests: Sequence[Loop], beyond: int = 0) -> bool:
    """Whether 32 bits are too few."""
    every = [loop for nest in nests for loop in nest]
    tracks = range(min(len(loop.steps) for loop in every))
    most = max(*map(turns, nests), *(reach(every, track) for track in tracks))
    return most + beyond >= NARROW_LIMIT


def walk_fields(nest: Sequence[Loop]) -> list[int]:
    """The fields of a Walk. A multiplication and a shift divide exactly below 2^31."""
    fields, long = [turns(nest)], turns(nest) >= NARROW_LIMIT
    for size, steps in nest:
        shift = 31 + (size - 1).bit_length()
        fields += [size, 0 if long else -(-(1 << shift) // size), shift, *steps]
    return fields


def packed(fields: Sequence[int], wide: bool) -> bytes:
    """A struct whose every field is an Index."""
    code, modulus = ("Q", 2**64) if wide else ("I", 2**32)
    return struct.pack(f"{len(fields)}{code}", *(field % modulus for field in fields))
