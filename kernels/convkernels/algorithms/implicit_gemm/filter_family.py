"""The `implicit_gemm_filter` family: the layers that filter.cu takes, and the tilings to try."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from math import prod
from typing import ClassVar

from convkernels.algorithms.implicit_gemm.filter import FilterKnobs, FilterTiling
from convkernels.algorithms.implicit_gemm.geometry import (
    Image,
    ceil_div,
    column_splits,
    evenly,
    flatten,
    has_warpgroups,
    merged_groups,
)
from convkernels.algorithms.implicit_gemm.patch import best_tiles
from convkernels.algorithms.implicit_gemm.search import TILE_PARAMETERS, TiledAlgorithm, folds
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Views
from convkernels.target import Target

_CAPACITIES = (16, 32, 64, 128, 256, 512, 1024)


class FilterLayer:
    def __init__(self, form: Form, views: Views, target: Target) -> None:
        self.form, self.views, self.target = form, views, target
        axes, x, y = flatten(form, views["x"], views["y"])
        self.merge = merged_groups(form)
        groups = form.groups // self.merge
        self.image = cache(lambda fold: Image.of(x, axes, groups, fold))
        self.features = Image.of(
            y, tuple(Axis(axis.y, axis.y) for axis in axes), groups, 0, wraps=self.image(0).wrapped
        )
        self.filter = (views["w"].flip(2, 3, 4) if form.flip else views["w"]).merge(2, 4)
        self.fused_bias = (form.bias, form.bias_operand) == ("channel", "y")
        self.fused_bias = self.fused_bias and views["grad_bias"].strides == (1,)
        self.nbytes = self.image(0).read_bytes + y.nbytes + self.filter.nbytes
        self._tiles = cache(
            lambda fold, capacity: best_tiles(self.image(fold), capacity, y.shape[1] // groups, 16)
        )
        self._columns = column_splits(self.features.channels)

    def tiling(self, knobs: FilterKnobs) -> FilterTiling:
        if knobs.fold and self.merge > 1:
            raise Unavailable("merged groups are not folded")
        return FilterTiling(self, knobs)

    def kind(self, knobs: FilterKnobs) -> object:
        return knobs.warpgroups

    def seeds(self) -> Iterator[FilterKnobs]:
        for fold in folds(self.form):
            image = self.image(fold)
            rows, columns = (
                self._row_splits(fold, 0),
                [split for split in self._columns if split[1] <= 8],
            )
            for row, column in product((*rows[:3], rows[-1]), {*columns[:2], columns[-1]}):
                team = row[1] * column[0]
                groups = 1 if image.planar else min(image.groups, max(1, 4 // team))
                for capacity in (16, 64, 256):
                    for tile in self._tiles(fold, capacity)[:1]:
                        teams = max(1, min(8 // (team * groups), prod(tile) // 16))
                        yield FilterKnobs(*tile, teams, *row, *column, groups, 2, 2, fold, 0, 0)
            if not has_warpgroups(self.form, self.target) or self.features.channels < 24:
                continue
            eights = evenly(ceil_div(self.features.channels, 8), 16)
            for row, capacity in product(self._row_splits(fold, 1), (64, 256)):
                for tile in self._tiles(fold, capacity)[:1]:
                    teams = max(1, 8 // row[1])
                    yield FilterKnobs(*tile, teams, *row, 1, eights, 1, 2, 1, fold, 4, 1)

    def neighbours(self, knobs: FilterKnobs) -> Iterator[FilterKnobs]:
        warps = knobs.teams * knobs.groups * knobs.warp_rows * knobs.warp_columns

        def with_as_many_warps(**changes: int) -> FilterKnobs:
            other = knobs._replace(**changes)
            team = other.groups * other.warp_rows * other.warp_columns
            return other._replace(teams=max(1, min(max(warps, 4) // team, prod(knobs.tile) // 16)))

        own = next(capacity for capacity in (*_CAPACITIES, 2**40) if capacity >= prod(knobs.tile))
        for capacity in {own // 2, own, own * 2}.intersection(_CAPACITIES):
            for tile in self._tiles(knobs.fold, capacity)[: 3 if capacity == own else 1]:
                yield FilterKnobs(*tile, min(knobs.teams, prod(tile) // 16), *knobs[5:])
        for octets, warp_rows, rows in self._row_splits(knobs.fold, knobs.warpgroups):
            yield with_as_many_warps(octets=octets, warp_rows=warp_rows, rows=rows)
        for warp_columns, columns in self._columns:
            yield with_as_many_warps(warp_columns=warp_columns, columns=columns)
        for groups in (g for g in (1, 2, 3, 4, 5, 7, 8) if g <= self.features.groups > 1):
            yield with_as_many_warps(groups=groups)
        yield from (knobs._replace(teams=teams) for teams in (1, 2, 4, 7, 8, 16))
        copies = self.image(knobs.fold).copies or self.features.copies
        yield from (knobs._replace(depth=depth) for depth in range(1, 5 if copies else 3))
        yield from (knobs._replace(loaders=loaders) for loaders in (0, 4, 8))
        yield knobs._replace(warpgroups=1 - knobs.warpgroups)
        yield from (knobs._replace(blocks=blocks) for blocks in (0, 1, 2, 3, 4))

    def _row_splits(self, fold: int, warpgroups: int) -> list[tuple[int, int, int]]:
        """Octets of a block, warps down it and rows of a warp, largest first."""
        image = self.image(fold)
        total = ceil_div(image.channels * image.fold, 8)
        limits = (64,) if fold else (32, 16, 8, 4, 2, 1)
        sizes = dict.fromkeys(evenly(total, most) for most in limits)
        sizes = {size: None for size in sizes if size * image.taps <= 128} or {min(sizes): None}
        splits, together = [], 4 if warpgroups else 1
        for octets, most in product(sizes, (7, 5, 4, 3, 2, 1) if warpgroups else (7, 4, 2)):
            tiles = evenly(ceil_div(image.taps * octets, 2 * together), 12 // together * most)
            splits.append((octets, together * ceil_div(tiles, most), evenly(tiles, most)))
        return list(dict.fromkeys(splits))


class ImplicitGemmFilter(TiledAlgorithm):
    name = "implicit_gemm_filter"
    summary = "Tensor-core filter gradient from tiles in shared memory, summed in a fixed order."
    knobs = FilterKnobs
    parameters: ClassVar[Mapping[str, range]] = {
        **TILE_PARAMETERS,
        "teams": range(1, 17),
        "octets": range(1, 33),
        "rows": range(1, 9),
        "blocks": range(9),
    }

    def check(self, form: Form, target: Target) -> None:
        if form.result != "w":
            raise Unavailable("computes only the filter gradient")
        super().check(form, target)

    def layer(self, form: Form, views: Views, target: Target) -> FilterLayer:
        return FilterLayer(form, views, target)
