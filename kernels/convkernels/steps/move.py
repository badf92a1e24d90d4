"""How move.cuh gets from one strided array to another: the vectors, the tiles and the launch."""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from convkernels.program import Constant
from convkernels.steps.realign import STAGE_BYTES, realignment
from convkernels.steps.walk import Loop, loops, needs_wide_index, packed, turns, walk_fields
from convkernels.view import View
from convkernels.vocabulary import Dtype

THREADS = 256
_SOURCE, _TARGET, _CHANNEL, _BOUND = range(4)
_VECTOR_BYTES, _BLOCK_BITS = 16, 6
# What a warp writes, and a tile reads, in one contiguous piece when it transposes.
_WRITE_RUN_BYTES, _READ_RUN_BYTES = 64, 512
_BYTES_IN_FLIGHT = 32


class Bound(NamedTuple):
    """Holds for the elements whose `start + steps . index` is in `range(limit)`."""

    steps: tuple[int, ...]
    start: int
    limit: int

    @classmethod
    def on(cls, rank: int, steps: dict[int, int], start: int, limit: int) -> "Bound":
        """From the steps of the axes that matter."""
        return cls(tuple(steps.get(axis, 0) for axis in range(rank)), start, limit)

    def always_holds(self, shape: Sequence[int]) -> bool:
        moves = [(size - 1) * step for size, step in zip(shape, self.steps, strict=True)]
        lowest = self.start + sum(move for move in moves if move < 0)
        return lowest >= 0 and lowest + sum(map(abs, moves)) < self.limit


class Route(NamedTuple):
    """The fields from `rank` on become move.cuh's constants."""

    dtypes: tuple[Dtype, Dtype]
    wide: bool
    blocks: int
    fields: Sequence[int]
    rank: int
    load_width: int
    realigned: bool = False
    store_width: int = 1
    elements: int = 1
    repeats: int = 1
    bounds: int = 0
    skip_bounds: int = 0
    bit_weights: Sequence[int] = ()

    @property
    def argument(self) -> bytes:
        return packed(self.fields, self.wide)

    def can_join(self, other: "Route") -> bool:
        """Whether one launch can take both."""
        return (self.dtypes, self.wide) == (other.dtypes, other.wide)


def constants_of(*routes: Route) -> dict[str, Constant]:
    weights = ([*route.bit_weights, *[0] * _BLOCK_BITS][:_BLOCK_BITS] for route in routes)
    return {
        "Source": routes[0].dtypes[_SOURCE],
        "Result": routes[0].dtypes[_TARGET],
        "WIDE": routes[0].wide,
        "THREADS": THREADS,
        "STAGE_BYTES": STAGE_BYTES,
        "RANKS": tuple(route.rank for route in routes),
        "LOAD_WIDTHS": tuple(route.load_width for route in routes),
        "REALIGNED": tuple(route.realigned for route in routes),
        "STORE_WIDTHS": tuple(route.store_width for route in routes),
        "ELEMENTS": tuple(route.elements for route in routes),
        "REPEATS": tuple(route.repeats for route in routes),
        "BOUNDS": tuple(route.bounds for route in routes),
        "SKIP_BOUNDS": tuple(route.skip_bounds for route in routes),
        "BIT_WEIGHTS": tuple(weight for some in weights for weight in some),
    }


@lru_cache(maxsize=256)
def route(
    source: View,
    target: View,
    skip: tuple[Bound, ...] = (),
    zero: tuple[Bound, ...] = (),
    channel_steps: tuple[int, ...] | None = None,
) -> Route:
    """Cached, since a rewrite makes the same copies around each inner variant."""
    planner = _Planner(source, target, skip, zero, channel_steps or (0,) * len(target.shape))
    if not (skip or zero) and (tiles := realignment(source, target, planner.nest)):
        return Route((source.dtype, target.dtype), *tiles, realigned=True)
    planner.choose_vectors()
    planner.tile()
    return planner.route()


class _Planner:
    """Takes factors of two off the loops. They are the bits of an index into a thread's block."""

    def __init__(
        self,
        source: View,
        target: View,
        skip: Sequence[Bound],
        zero: Sequence[Bound],
        channel_steps: Sequence[int],
    ) -> None:
        bounds = [*skip, *zero]
        tracks = [source.strides, target.strides, channel_steps, *(b.steps for b in bounds)]
        self.views = source, target
        self.nest = loops(target.shape, *tracks, by=_TARGET)
        self.ranges = [(0, 0)] * _BOUND + [(bound.start, bound.limit) for bound in bounds]
        self.skips = len(skip)
        self.bits: list[Loop] = []
        self.vectors: tuple[list[int], list[int]] = [], []
        """For the source and the target, the positions in `bits` that make up one access."""

    def choose_vectors(self) -> None:
        # Not `or`: the two sides grow in turn, so that they share the block's bits fairly.
        while self._widen(_TARGET) | self._widen(_SOURCE):
            pass

    def tile(self) -> None:
        """Put a short run of the target first, and then one of the source, if they differ."""
        nest = [loop for loop in self.nest if loop.size > 1] or self.nest[:1]
        write_run, read_run = (self._vector_bytes(side) for side in (_TARGET, _SOURCE))
        self.nest, near = nest, min(nest, key=lambda loop: abs(loop.steps[_SOURCE]) or 2**63)
        far_bytes = abs(nest[0].steps[_SOURCE]) * self.views[_SOURCE].item_bytes
        if near is nest[0] or far_bytes < _WRITE_RUN_BYTES:
            return
        # The loops that fit into one run of the target stay in front.
        first = 0
        while nest[first] is not near and nest[first].size * write_run < _WRITE_RUN_BYTES:
            write_run *= nest[first].size
            first += 1
        if nest[first] is not near:
            position = nest.index(near)
            self._cut(position, _READ_RUN_BYTES // read_run)
            self.nest.insert(first, self.nest.pop(position))
            self._cut(first + 1, -(-_WRITE_RUN_BYTES // write_run))
            self.nest.insert(first, self.nest.pop(first + 1))

    def route(self) -> Route:
        source, target = self.views
        loads, stores = (
            [*vector, *(bit for bit in range(len(self.bits)) if bit not in vector)]
            for vector in self.vectors
        )
        load_width, store_width = (2 ** len(vector) for vector in self.vectors)
        elements, blocks = 2 ** len(self.bits), turns(self.nest)
        repeats = min(8, max(1, _BYTES_IN_FLIGHT // (elements * source.item_bytes)))
        repeats = repeats if blocks >= 2**19 else 1
        starts, limits = zip(*self.ranges, strict=True)
        wide = needs_wide_index([*self.nest, *self.bits], beyond=max(map(abs, starts + limits)))
        in_loads, in_stores = self._places(loads), self._places(stores)
        fields = [*walk_fields(self.nest), *starts, *limits]
        for place in (*in_loads[::load_width], *in_stores[::store_width]):
            fields += place
        fields += [place[_CHANNEL] for place in in_stores[:store_width]]
        return Route(
            (source.dtype, target.dtype),
            wide,
            -(-blocks // (THREADS * repeats)),
            fields,
            rank=len(self.nest),
            load_width=load_width,
            store_width=store_width,
            elements=elements,
            repeats=repeats,
            bounds=len(self.ranges) - _BOUND,
            skip_bounds=self.skips,
            bit_weights=[2 ** loads.index(bit) for bit in stores],
        )

    def _vector_bytes(self, side: int) -> int:
        return self.views[side].item_bytes << len(self.vectors[side])

    def _widen(self, side: int) -> bool:
        """Double one side's accesses if that is possible."""
        vector, width = self.vectors[side], 2 ** len(self.vectors[side])
        if 2 * self._vector_bytes(side) > min(_VECTOR_BYTES, self.views[side].alignment):
            return False
        nest, bits = list(self.nest), list(self.bits)
        if not any(bit.steps[side] == width for bit in bits):
            fitting = (
                i for i, (n, steps) in enumerate(nest) if n % 2 == 0 and steps[side] == width
            )
            position = next(fitting, None)
            if position is None or len(bits) == _BLOCK_BITS:
                return False
            # Caches merge scattered loads but not scattered stores: keep a warp's stores adjacent.
            if side == _SOURCE and nest[position].steps[_TARGET] == 2 ** len(self.vectors[_TARGET]):
                return False
            bit, nest[position] = nest[position].split(2)
            bits.append(bit)
        wider = [*vector, next(i for i, bit in enumerate(bits) if bit.steps[side] == width)]
        within = [bits[i] for i in wider]
        between = [loop for loop in nest if loop.size > 1]
        between += [bit for i, bit in enumerate(bits) if i not in wider]
        if any(loop.steps[side] % (2 * width) for loop in between):
            return False
        for track in range(_BOUND, len(self.ranges) if side == _SOURCE else _BOUND + self.skips):
            # A vector lies on one side of a bound if it never straddles a multiple of the grain.
            grain = gcd(*self.ranges[track], *(loop.steps[track] for loop in between))
            moves = [bit.steps[track] for bit in within]
            if min(moves) < 0 or sum(moves) >= grain:
                return False
        self.nest, self.bits, vector[:] = nest, bits, wider
        return True

    def _cut(self, position: int, run: int) -> None:
        """Split a long loop into runs, skipping what the last overshoots."""
        size = self.nest[position].size
        if size > 2 * run:
            if size % run:

                def tracked(loop: Loop, step: int) -> Loop:
                    return Loop(loop.size, (*loop.steps[:_BOUND], step, *loop.steps[_BOUND:]))

                self.nest = [tracked(loop, int(i == position)) for i, loop in enumerate(self.nest)]
                self.bits = [tracked(bit, 0) for bit in self.bits]
                self.ranges.insert(_BOUND, (0, size))
                self.skips += 1
            self.nest[position : position + 1] = self.nest[position].split(run)

    def _places(self, order: Sequence[int]) -> list[list[int]]:
        """Where each element of a block lies on each track, with the bits in this order."""
        places = [[0] * len(self.ranges)]
        for steps in (self.bits[bit].steps for bit in order):
            places += [[a + b for a, b in zip(place, steps, strict=True)] for place in places]
        return places
