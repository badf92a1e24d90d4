"""The `implicit_gemm` family: the layers that pixels.cu takes, and the tilings worth trying."""

from collections.abc import Iterator
from itertools import product
from math import prod

from convkernels.algorithms.implicit_gemm.layer import Layer
from convkernels.algorithms.implicit_gemm.outlet import Result
from convkernels.algorithms.implicit_gemm.pixels import PixelKnobs, PixelTiling, stacks
from convkernels.algorithms.implicit_gemm.search import TiledAlgorithm
from convkernels.algorithms.implicit_gemm.weights import Filter
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.steps.division import ceil_div, evenly
from convkernels.target import Target
from convkernels.vocabulary import FLOATS

_MAX_PHASES = 32


class PixelLayer(Layer[PixelKnobs]):
    def __init__(self, form: Form, views: Views, target: Target) -> None:
        super().__init__(form, views, target)
        weights = self.filter.split(0, form.groups, form.y_per_group)
        self.weights = Filter(weights.permute(0, 2, 1, 3) if form.result == "x" else weights)
        addends = [views["residual"]] if form.residual else []
        addends += [views["bias"]] if form.bias == "full" else []
        self.result = Result(self.other, addends, self.image(0), target)

    def tiling(self, knobs: PixelKnobs) -> PixelTiling:
        return PixelTiling(self, knobs)

    def seeds(self) -> Iterator[PixelKnobs]:
        for fold in self.folds():
            for knobs, row_tiles in self._crews(fold):
                yield from self._resized(knobs, knobs.warp_rows, row_tiles)
                if row_tiles > 1 and knobs.columns <= 8:
                    yield from self._resized(knobs.but(slide=1), knobs.warp_rows, row_tiles)

    def _crews(self, fold: int) -> Iterator[tuple[PixelKnobs, int]]:
        """Knobs that still lack a tile, and row tiles for each warp."""
        image, plain = self.image(fold), PixelKnobs(depth=2, fold=fold)
        groups = 1 if image.planar else min(image.groups, ceil_div(6, image.units), 4)
        chunked = {image.units} if fold else {image.units, min(image.units, 4), 1}
        narrow = [split for split in self.column_splits if split[1] <= 8]
        modes = 0, (1 if fold or self.merge > 1 else 3)
        for (across, columns), units, weights in product((*narrow[:2], narrow[-1]), chunked, modes):
            knobs = plain.but(warp_columns=across, columns=columns, groups=groups, units=units)
            knobs = knobs.but(warp_rows=max(1, 8 // (groups * across)), weights=weights)
            yield from product([knobs], (1, 2, 4, 7) if image.slides else (1, 2, 4))
        yield plain.but(units=min(chunked), depth=1, weights=1), 1
        if self.has_warpgroups and self.channels >= 24:
            # A long window's weights leave room for fewer columns, and so do many phases' sums.
            most = max(4, min(16, 256 // image.taps, 32 // len(image.phase_taps)))
            columns = evenly(ceil_div(self.channels, 8), most)
            wide = plain.but(warp_rows=8, columns=columns, loaders=4, warpgroups=1)
            load = image.taps * prod(reach.step for reach in image.reaches)
            sizes = (1, 2) if load > 40 else (2, 4, 8)
            chunked = {image.units} if fold else {min(image.units, size) for size in sizes}
            for units, weights in product(chunked, (2, 3) if image.per_unit == 4 else modes):
                yield from product([wide.but(units=units, weights=weights)], (1, 2, 4))

    def _resized(
        self, knobs: PixelKnobs, rows: int, row_tiles: int, count: int = 1
    ) -> list[PixelKnobs]:
        """With so many warps down the tile, and row tiles for each."""
        if (
            not (0 < rows <= 16 and 0 < row_tiles <= 8)
            or knobs.slide > self.image(knobs.fold).slides
        ):
            return []
        capacity = 16 * rows * row_tiles
        tiles = self.tiles(knobs.fold, capacity)
        if knobs.slide:
            tiles = [
                tile for tile in tiles if stacks(tile, rows) and prod(tile) > capacity - 16 * rows
            ]
        return [knobs.tiled(tile).but(warp_rows=rows) for tile in tiles[:count]]

    def neighbours(self, knobs: PixelKnobs) -> Iterator[PixelKnobs]:
        yield from super().neighbours(knobs)
        image, rows = self.image(knobs.fold), knobs.warp_rows
        row_tiles = ceil_div(prod(knobs.tile), 16 * rows)
        yield from self._resized(knobs, rows, row_tiles, 3)
        yield from self._resized(knobs.but(slide=1 - knobs.slide), rows, row_tiles)
        for other in {row_tiles // 2, row_tiles * 2, row_tiles - 1, row_tiles + 1, 7}:
            yield from self._resized(knobs, rows, other)
        for other in (rows // 2, rows * 2):
            yield from self._resized(knobs, other, row_tiles)
            yield from self._resized(knobs, other, row_tiles * rows // max(other, 1))
        for across, columns in self.column_splits:
            yield (changed := knobs.but(warp_columns=across, columns=columns))
            yield from self._resized(
                changed, max(1, rows * knobs.warp_columns // across), row_tiles
            )
        for groups in self.group_counts:
            yield (changed := knobs.but(groups=groups))
            yield from self._resized(changed, max(1, rows * knobs.groups // groups), row_tiles)
        for chunks in {ceil_div(image.units, most) for most in (2, 4, 8, 16, 32, 64)}:
            yield knobs.but(units=ceil_div(image.units, chunks))
        yield from (knobs.but(weights=weights) for weights in range(4))
        yield knobs.but(relief=1 - knobs.relief, loaders=knobs.loaders or 4)


class ImplicitGemm(TiledAlgorithm):
    name = "implicit_gemm"
    summary = "Tensor-core forward and data gradient from a tile with its halo in shared memory."
    dtypes = (*FLOATS, "int8")
    knobs = PixelKnobs
    parameters = PixelKnobs.values()

    def check(self, form: Form, target: Target) -> None:
        if form.result == "w":
            raise Unavailable("does not compute the filter gradient")
        if form.result == "x" and prod(form.along("stride")) > _MAX_PHASES:
            raise Unavailable(f"takes strides with at most {_MAX_PHASES} phases")
        super().check(form, target)

    def layer(self, form: Form, views: Views, target: Target) -> PixelLayer:
        return PixelLayer(form, views, target)
