"""The `implicit_gemm_filter` family: the layers that filter.cu takes, and the tilings to try."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from math import prod

from convkernels.algorithms.implicit_gemm.filter import FilterKnobs, FilterTiling
from convkernels.algorithms.implicit_gemm.geometry import Image, Tile
from convkernels.algorithms.implicit_gemm.layer import Layer
from convkernels.algorithms.implicit_gemm.search import TiledAlgorithm
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form, Views
from convkernels.steps.division import ceil_div, evenly
from convkernels.target import Target
from convkernels.view import View

_CAPACITIES = (16, 32, 64, 128, 256, 512, 1024)
_MAX_STACK = 7


class FilterLayer(Layer[FilterKnobs]):
    tile_multiple = 16

    def __init__(self, form: Form, views: Views, target: Target) -> None:
        super().__init__(form, views, target)
        self.slides = self.axes[1].stride == 1 < self.axes[1].window <= _MAX_STACK
        self.images, self.lined = cache(self._images), cache(self._lined)
        self.row_splits = cache(self._row_splits)
        self.fused_bias = (form.bias, form.bias_operand) == ("channel", "y")
        self.fused_bias = self.fused_bias and views["grad_bias"].strides == (1,)

    def _images(self, fold: int, slide: int) -> tuple[Image, Image]:
        """x and y. With `slide` the tiles walk over x's rows, and the window moves y."""
        depth, height, width = self.axes
        plain = tuple(Axis(axis.y, axis.y) for axis in self.axes)
        if not slide:
            wraps = self.image(0).wrapped
            return self.image(fold), Image.of(self.other, plain, self.groups, 0, wraps=wraps)
        if not self.slides:
            raise Unavailable("the taps down the window cannot share their pixels")
        rows = depth, Axis(height.x, height.x), width
        return (
            Image.of(self.windowed, rows, self.groups, fold, wraps=False),
            Image.of(self.other, (plain[0], height, plain[2]), self.groups, 0, backward=True),
        )

    def _lined(self, features: Image) -> Image:
        """A channels-first copy, whose rows are filled up to whole units."""
        if features.wrapped:
            raise Unavailable("warpgroups take a pointwise filter gradient only in 16 bits")
        *outer, width = features.view.shape
        view = View.packed("y", "float32", [*outer, width + -width % 4])
        return replace(features, view=view, lined=True)

    def tiling(self, knobs: FilterKnobs) -> FilterTiling:
        return FilterTiling(self, knobs)

    def seeds(self) -> Iterator[FilterKnobs]:
        narrow = [split for split in self.column_splits if split[1] <= 8]
        for fold, slide in product(self.folds(), range(1 + self.slides)):
            plain = FilterKnobs(depth=2, blocks=2, fold=fold, slide=slide)
            splits = self.row_splits(fold, slide, 0)
            for (octets, down, rows), (across, columns) in product(
                (*splits[:3], splits[-1]), {*narrow[:2], narrow[-1]}
            ):
                team = down * across
                groups = 1 if self.image(fold).planar else min(self.groups, max(1, 4 // team))
                knobs = plain.but(octets=octets, warp_rows=down, rows=rows, groups=groups)
                knobs = knobs.but(warp_columns=across, columns=columns)
                knobs = knobs.but(teams=max(1, 8 // (team * groups)))
                least = (16, 64) if (octets, down, rows) == splits[-1] else (64,)
                for capacity in (*least, 256 if knobs.teams < 4 else 512):
                    yield from self._resized(knobs, capacity)
            stack = self.axes[1].window if slide else 1
            if not self.has_warpgroups or self.channels * stack < 24:
                continue
            eights = ceil_div(self.channels, 8)
            widths = {evenly(eights, most // stack) for most in (8 if stack == 1 else 28, 16)}
            for (octets, down, rows), columns in product(self.row_splits(fold, slide, 1), widths):
                knobs = plain.but(octets=octets, warp_rows=down, rows=rows, teams=max(1, 8 // down))
                knobs = knobs.but(columns=columns, blocks=1, loaders=4, warpgroups=1)
                for capacity in (64, 256):
                    yield from self._resized(knobs, capacity)

    def _resized(self, knobs: FilterKnobs, capacity: int, count: int = 1) -> list[FilterKnobs]:
        def fits(tile: Tile) -> bool:
            return self.takes_tile(knobs, tile) and (
                not knobs.warpgroups or prod(tile) % (16 * knobs.teams) == 0
            )

        tiles = [tile for tile in self.tiles(knobs.fold, capacity) if fits(tile)][:count]
        return [knobs.tiled(tile).but(teams=min(knobs.teams, prod(tile) // 16)) for tile in tiles]

    def takes_tile(self, knobs: FilterKnobs, tile: Tile) -> bool:
        """A warpgroup's descriptor can move y only by whole lines of its swizzle."""
        if not knobs.warpgroups:
            return True
        if not knobs.slide:
            return self.form.dtype != "float32" or tile[3] % 4 == 0
        grain = 16 if self.images(knobs.fold, 1)[1].line_vector > 1 else 8
        return tile[3] % grain == 0 and tile[2] * tile[3] % 16 == 0

    def neighbours(self, knobs: FilterKnobs) -> Iterator[FilterKnobs]:
        def with_as_many_warps(**changes: int) -> FilterKnobs:
            other = knobs.but(**changes)
            most = min(max(knobs.teams * knobs.team, 4) // other.team, prod(knobs.tile) // 16)
            return other.but(teams=max(1, most))

        yield from super().neighbours(knobs)
        own = next(capacity for capacity in (*_CAPACITIES, 2**40) if capacity >= prod(knobs.tile))
        for capacity in {own // 2, own, own * 2}.intersection(_CAPACITIES):
            yield from self._resized(knobs, capacity, 3 if capacity == own else 2)
        for octets, warp_rows, rows in self.row_splits(knobs.fold, knobs.slide, knobs.warpgroups):
            yield with_as_many_warps(octets=octets, warp_rows=warp_rows, rows=rows)
        for warp_columns, columns in self.column_splits:
            yield with_as_many_warps(warp_columns=warp_columns, columns=columns)
        yield from (with_as_many_warps(groups=groups) for groups in self.group_counts)
        yield from (
            knobs.but(teams=teams) for teams in (1, 2, 3, 4, 7, 8, 16) if teams * knobs.team <= 20
        )
        yield from (knobs.but(blocks=blocks) for blocks in (0, 1, 2, 4))

    def _row_splits(self, fold: int, slide: int, warpgroups: int) -> list[tuple[int, int, int]]:
        """Octets of a block, warps down it and rows of a warp, largest first."""
        image, _ = self.images(fold, slide)
        total = ceil_div(image.channels * image.fold, 8)
        limits = (64,) if fold else (32, 16, 8, 5, 4, 2, 1)
        sizes = dict.fromkeys(evenly(total, most) for most in limits)
        sizes = {size: None for size in sizes if size * image.taps <= 128} or {min(sizes): None}
        splits, together = [], 4 if warpgroups else 1
        shapes = [(12, most) for most in (7, 4, 2)]
        if warpgroups:
            shapes = [*((12, most) for most in (7, 5, 4, 3, 2, 1)), (20, 1)]
        for octets, (warps, most), ones in product(sizes, shapes, range(1 + self.fused_bias)):
            tiles = ceil_div(image.taps * octets + ones, 2 * together)
            tiles = evenly(tiles, warps // together * most)
            splits.append((octets, together * ceil_div(tiles, most), evenly(tiles, most)))
        return list(dict.fromkeys(splits))


class ImplicitGemmFilter(TiledAlgorithm):
    name = "implicit_gemm_filter"
    summary = "Tensor-core filter gradient from tiles in shared memory, summed in a fixed order."
    knobs = FilterKnobs
    parameters = FilterKnobs.values()

    def check(self, form: Form, target: Target) -> None:
        if form.result != "w":
            raise Unavailable("computes only the filter gradient")
        super().check(form, target)

    def layer(self, form: Form, views: Views, target: Target) -> FilterLayer:
        return FilterLayer(form, views, target)
