"""What the two kernels have in common: a layer as they see it, and the knobs of a tiling."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Protocol, Self

from convkernels.algorithms.implicit_gemm.cost import Demand
from convkernels.algorithms.implicit_gemm.geometry import (
    MAX_FOLDED,
    Image,
    Tile,
    column_splits,
    flatten,
    has_warpgroups,
    merged_groups,
)
from convkernels.algorithms.implicit_gemm.patch import best_tiles
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Constant, Program
from convkernels.steps.division import ceil_div
from convkernels.target import Target


def knob(least: int, most: int, step: int = 1) -> Any:
    return field(default=least, metadata={"values": range(least, most + 1, step)})


@dataclass(frozen=True)
class Knobs:
    tile_n: int = knob(1, 2048)
    tile_d: int = knob(1, 2048)
    tile_h: int = knob(1, 2048)
    tile_w: int = knob(1, 2048)
    warp_rows: int = knob(1, 20)
    warp_columns: int = knob(1, 16)
    """Warps that share out the rows and the columns of a block's product."""
    columns: int = knob(1, 16)
    """A warp's channels, in eights."""
    groups: int = knob(1, 16)
    """A block's groups, each with warps of its own."""
    depth: int = knob(1, 4)
    """How many tiles or chunks are in flight or in use."""
    fold: int = knob(0, 1)
    loaders: int = knob(0, 8, 4)
    """Further warps that do not multiply."""
    warpgroups: int = knob(0, 1)
    slide: int = knob(0, 1)
    """Whether the taps down the window share the pixels that they read."""

    @classmethod
    def values(cls) -> dict[str, range]:
        return {each.name: each.metadata["values"] for each in fields(cls)}

    @property
    def tile(self) -> Tile:
        return self.tile_n, self.tile_d, self.tile_h, self.tile_w

    @property
    def block_columns(self) -> int:
        return 8 * self.warp_columns * self.columns

    def numbers(self) -> tuple[int, ...]:
        return tuple(vars(self).values())

    def but(self, **changes: int) -> Self:
        # A search makes thousands, and dataclasses.replace would set each field in turn.
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def tiled(self, tile: Tile) -> Self:
        return self.but(tile_n=tile[0], tile_d=tile[1], tile_h=tile[2], tile_w=tile[3])


class Tiling(Protocol):
    """One set of knobs, worked out for a layer."""

    def demand(self) -> Demand: ...

    def launch(self, program: Program) -> None: ...


class Layer[K: Knobs](ABC):
    """A form on given views. One tensor is read through windows; the other gives the columns."""

    tile_multiple = 1

    def __init__(self, form: Form, views: Views, target: Target) -> None:
        self.form, self.views, self.target = form, views, target
        backward = form.result == "x"
        self.axes, x, y = flatten(form, views["x"], views["y"])
        self.windowed, self.other = (y, x) if backward else (x, y)
        self.filter = (views["w"].flip(2, 3, 4) if form.flip else views["w"]).merge(2, 4)
        self.merge = merged_groups(form)
        self.groups = form.groups // self.merge
        self.channels = self.other.shape[1] // self.groups
        self.image = cache(
            lambda fold: Image.of(self.windowed, self.axes, self.groups, fold, backward)
        )
        self.tiles = cache(
            lambda fold, capacity: best_tiles(
                self.image(fold), capacity, self.channels, self.tile_multiple
            )
        )
        self.column_splits = column_splits(self.channels)
        self.group_counts = [n for n in (1, 2, 3, 4, 5, 7, 8) if n <= self.groups > 1]
        self.has_warpgroups = has_warpgroups(form, target)
        self.nbytes = self.image(0).read_bytes + self.other.nbytes + self.filter.nbytes

    @abstractmethod
    def tiling(self, knobs: K) -> Tiling:
        """Raises Unavailable."""

    @abstractmethod
    def seeds(self) -> Iterable[K]: ...

    def neighbours(self, knobs: K) -> Iterator[K]:
        yield from (knobs.but(depth=d) for d in (knobs.depth - 1, knobs.depth + 1) if 0 < d < 5)
        yield from (knobs.but(loaders=loaders) for loaders in (0, 4, 8))
        yield knobs.but(warpgroups=1 - knobs.warpgroups)

    def folds(self) -> list[int]:
        """Whether to try folding a window's row into the channels: where that saves a third."""
        channels, width = self.image(0).channels, self.axes[2]
        folded = channels * width.window
        saves = 3 * ceil_div(folded, 8) <= 2 * width.window * ceil_div(channels, 8)
        phased = self.form.result == "x" and width.stride > 1
        return [1, 0] if saves and folded <= MAX_FOLDED and not phased and self.merge == 1 else [0]

    def check(self, knobs: K) -> None:
        if knobs.fold and self.merge > 1:
            raise Unavailable("merged groups are not folded")
        if knobs.groups > self.groups:
            raise Unavailable("the block is larger than the layer")
        if knobs.warpgroups and (knobs.warp_rows % 4 or not self.has_warpgroups):
            raise Unavailable("needs Hopper, floats and whole warpgroups")

    def constants(self, knobs: K, image: Image) -> dict[str, Constant]:
        return {
            "Element": self.form.dtype,
            "TILES": image.tile_counts(knobs.tile)[1:],
            "WARP_ROWS": knobs.warp_rows,
            "WARP_COLUMNS": knobs.warp_columns,
            "COLUMN_TILES": knobs.columns,
        }
