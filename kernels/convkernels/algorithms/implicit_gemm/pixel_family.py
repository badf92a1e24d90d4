"""The `implicit_gemm` family: the layers that pixels.cu takes, and the tilings worth trying."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from math import prod
from typing import ClassVar

from convkernels.algorithms.implicit_gemm.geometry import (
    Image,
    ceil_div,
    column_splits,
    evenly,
    flatten,
    has_warpgroups,
    merged_groups,
    widest,
)
from convkernels.algorithms.implicit_gemm.outlet import Result
from convkernels.algorithms.implicit_gemm.patch import best_tiles
from convkernels.algorithms.implicit_gemm.pixels import PixelKnobs, PixelTiling, stacks
from convkernels.algorithms.implicit_gemm.search import TILE_PARAMETERS, TiledAlgorithm, folds
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.target import Target
from convkernels.vocabulary import FLOATS

_MAX_PHASES = 32


class PixelLayer:
    def __init__(self, form: Form, views: Views, target: Target) -> None:
        self.form, self.views, self.target = form, views, target
        backward = form.result == "x"
        axes, x, y = flatten(form, views["x"], views["y"])
        source, result = (y, x) if backward else (x, y)
        self.merge = merged_groups(form)
        groups = form.groups // self.merge
        self.image = cache(lambda fold: Image.of(source, axes, groups, fold, backward))

        weights = views["w"].flip(2, 3, 4) if form.flip else views["w"]
        weights = weights.merge(2, 4).split(0, form.groups, form.y_per_group)
        self.filter = weights.permute(0, 2, 1, 3) if backward else weights
        """By group, result channel, summed channel and tap."""
        image = self.image(0)
        addends = [views["residual"]] if form.residual else []
        addends += [views["bias"]] if form.bias == "full" else []
        self.result = Result(result, addends, image, target)
        self.weights_fit = widest(self.filter, 2) == image.per_unit

        self.nbytes = result.nbytes + weights.nbytes + image.read_bytes
        self._tiles = cache(
            lambda fold, capacity: best_tiles(self.image(fold), capacity, result.shape[1] // groups)
        )
        self._columns = column_splits(self.result.channels)

    def tiling(self, knobs: PixelKnobs) -> PixelTiling:
        if knobs.fold and self.merge > 1:
            raise Unavailable("merged groups are not folded")
        return PixelTiling(self, knobs)

    def kind(self, knobs: PixelKnobs) -> object:
        return knobs.warpgroups, knobs.slide

    def seeds(self) -> Iterator[PixelKnobs]:
        for knobs in self._plain_seeds():
            yield knobs
            row_tiles = ceil_div(prod(knobs.tile), 16 * knobs.warp_rows)
            if row_tiles > 1 and knobs.columns <= 8:
                yield from self._resized(knobs._replace(slide=1), knobs.warp_rows, row_tiles)

    def _plain_seeds(self) -> Iterator[PixelKnobs]:
        for fold in folds(self.form):
            image = self.image(fold)
            groups = 1 if image.planar else min(image.groups, ceil_div(6, image.units), 4)
            chunked = {image.units} if fold else {image.units, min(image.units, 4), 1}
            narrow = [split for split in self._columns if split[1] <= 8]
            relaid = 1 if fold or self.merge > 1 else 3
            for (across, columns), units in product((*narrow[:2], narrow[-1]), chunked):
                rows = max(1, 8 // (groups * across))
                for row_tiles, weights in product(
                    (1, 2, 4, 7) if image.slides else (1, 2, 4), (0, relaid)
                ):
                    tile = self._tiles(fold, 16 * rows * row_tiles)[0]
                    yield PixelKnobs(
                        *tile, rows, across, columns, groups, units, 2, weights, fold, 0, 0
                    )
            yield PixelKnobs(*self._tiles(fold, 16)[0], 1, 1, 1, 1, min(chunked), 1, 1, fold, 0, 0)
            if not has_warpgroups(self.form, self.target) or self.result.channels < 24:
                continue
            columns = evenly(ceil_div(self.result.channels, 8), 16)
            chunked = {image.units} if fold else {min(image.units, most) for most in (2, 4, 8)}
            for row_tiles, units, weights in product((1, 2, 4), chunked, (0, relaid)):
                tile = self._tiles(fold, 128 * row_tiles)[0]
                yield PixelKnobs(*tile, 8, 1, columns, 1, units, 2, weights, fold, 4, 1)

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
        tiles = self._tiles(knobs.fold, capacity)
        if knobs.slide:
            tiles = [tile for tile in tiles if prod(tile) == capacity and stacks(tile, rows)]
        return [PixelKnobs(*tile, rows, *knobs[5:]) for tile in tiles[:count]]

    def neighbours(self, knobs: PixelKnobs) -> Iterator[PixelKnobs]:
        image, rows = self.image(knobs.fold), knobs.warp_rows
        row_tiles = ceil_div(prod(knobs.tile), 16 * rows)
        yield from self._resized(knobs, rows, row_tiles, 3)
        yield from self._resized(knobs._replace(slide=1 - knobs.slide), rows, row_tiles)
        for other in {row_tiles // 2, row_tiles * 2, row_tiles - 1, row_tiles + 1, 7}:
            yield from self._resized(knobs, rows, other)
        for other in (rows // 2, rows * 2):
            yield from self._resized(knobs, other, row_tiles)
            yield from self._resized(knobs, other, row_tiles * rows // max(other, 1))
        for across, columns in self._columns:
            yield (changed := knobs._replace(warp_columns=across, columns=columns))
            yield from self._resized(
                changed, max(1, rows * knobs.warp_columns // across), row_tiles
            )
        for groups in (g for g in (1, 2, 3, 4, 5, 7, 8) if g <= image.groups > 1):
            yield (changed := knobs._replace(groups=groups))
            yield from self._resized(changed, max(1, rows * knobs.groups // groups), row_tiles)
        for chunks in {ceil_div(image.units, most) for most in (2, 4, 8, 16, 32, 64)}:
            yield knobs._replace(units=ceil_div(image.units, chunks))
        yield from (knobs._replace(depth=d) for d in range(1, 5 if image.copies else 3))
        yield from (knobs._replace(weights=w) for w in range(4))
        yield from (knobs._replace(loaders=loaders) for loaders in (0, 4, 8))
        yield knobs._replace(warpgroups=1 - knobs.warpgroups)


class ImplicitGemm(TiledAlgorithm):
    name = "implicit_gemm"
    summary = "Tensor-core forward and data gradient from a tile with its halo in shared memory."
    dtypes = (*FLOATS, "int8")
    knobs = PixelKnobs
    parameters: ClassVar[Mapping[str, range]] = {
        **TILE_PARAMETERS,
        "units": range(1, 257),
        "weights": range(4),
        "slide": range(2),
    }

    def check(self, form: Form, target: Target) -> None:
        if form.result == "w":
            raise Unavailable("does not compute the filter gradient")
        if form.result == "x" and prod(form.along("stride")) > _MAX_PHASES:
            raise Unavailable(f"takes strides with at most {_MAX_PHASES} phases")
        super().check(form, target)

    def layer(self, form: Form, views: Views, target: Target) -> PixelLayer:
        return PixelLayer(form, views, target)
