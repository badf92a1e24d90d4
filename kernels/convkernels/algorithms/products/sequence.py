"""The `sequence_gemm` family: dense channels-first 1D layers, with windows read where they lie."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from math import gcd, prod
from pathlib import Path
from typing import ClassVar

from convkernels.algorithms.contract import Algorithm, Offer
from convkernels.algorithms.products.sequence_filter import PIXELS_A_STEP, FilterTiles
from convkernels.algorithms.products.sequence_pixels import PixelTiles
from convkernels.algorithms.products.sequence_tiles import CHUNK, Tiles
from convkernels.algorithms.products.windows import reads_padding
from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Argument, Constant, Kernel, Program
from convkernels.steps.copy import copy
from convkernels.steps.epilogue import epilogue_arguments, epilogue_constants
from convkernels.steps.move import Bound
from convkernels.steps.sums import bias_gradient, sum_partials
from convkernels.target import Target
from convkernels.variant import Attribute, Variant
from convkernels.view import View

_COLUMNS, _GROUPS = (16, 32, 48, 64, 80, 96, 128, 192, 256), range(1, 33)
_OFFERED = 4
_FEWEST_CHANNELS, _FEWEST_PIXELS, _LONGEST_STRIDE = 32, 96, 8


class SequenceGemm(Algorithm):
    name = "sequence_gemm"
    summary = "Our Hopper matrix product on the windows of a channels-first 1D layer, in place."
    devices = ("cuda",)
    dtypes = ("float16", "bfloat16")
    layouts = ("channels_first",)
    parameters: ClassVar = {"columns": _COLUMNS, "taps": _GROUPS}

    def check(self, form: Form, target: Target) -> None:
        if target.architecture != 90:
            raise Unavailable("needs compute capability 9.0")
        if form.groups > 1 or form.rank > 1:
            raise Unavailable("needs one group and one spatial axis")
        wide_result = form.result_dtype != form.dtype
        if form.result != "w" and (wide_result or form.residual or form.bias == "full"):
            raise Unavailable("takes no float32 result, residual or full bias")
        axis = form.axes[2]
        reach = axis.x + axis.y * axis.stride + axis.span + abs(axis.pad)
        terms = max(form.x_per_group, form.y_per_group) * axis.window
        if max(reach, terms, form.batch * axis.y) >= 2**30:
            raise Unavailable("takes under 2^30 positions, and as many terms a pixel")

    def offers(self, form: Form, target: Target) -> Iterator[Offer]:
        fitting = []
        groups = [group for group in _GROUPS if form.taps % group == 0]
        for columns, group in product(_COLUMNS, groups):
            with suppress(Unavailable):
                fitting.append(_tiles(form, target, columns, group))
        fitting.sort(key=lambda tiles: tiles.estimate_us)
        pays = _pays(form)
        for rank, tiles in enumerate(fitting[: _OFFERED if pays else 1]):
            variant = Variant.of(self.name, columns=tiles.columns, taps=tiles.group)
            yield Offer(variant, pays and rank == 0)

    def attributes(self, form: Form, variant: Variant) -> set[Attribute]:
        axis = form.axes[2]
        # In a data gradient, zeros stand in for the windows before the first and after the last.
        beyond_y = max(axis.span - axis.pad, axis.span - axis.pad_after) > axis.stride
        spreads = beyond_y if form.result == "x" else reads_padding(form)
        return {"reproducible", "spreads_nonfinite"} if spreads else {"reproducible"}

    def lower(self, program: Program, form: Form, views: Views, variant: Variant) -> None:
        tiles = _tiles(form, program.target, variant["columns"], variant["taps"])
        w = (views["w"].flip(4) if form.flip else views["w"]).merge(2, 4)
        if isinstance(tiles, PixelTiles):
            _towards_pixels(program, tiles, views, w)
        else:
            _backward_filter(program, tiles, views, w)


def _tiles(form: Form, target: Target, columns: int, group: int) -> PixelTiles | FilterTiles:
    return (FilterTiles if form.result == "w" else PixelTiles)(form, target, columns, group)


def _pays(form: Form) -> bool:
    """Short lines leave tiles empty, and planar_gemm is faster where it reads x as it lies."""
    axis = form.axes[2]
    plain = form.pointwise and axis.x % 2 == 0
    wide = min(form.x_per_group, form.y_per_group) >= _FEWEST_CHANNELS
    return wide and not plain and axis.y >= _FEWEST_PIXELS and axis.stride <= _LONGEST_STRIDE


def _towards_pixels(program: Program, tiles: PixelTiles, views: Views, w: View) -> None:
    form = tiles.form
    source, result = views["x" if form.result == "y" else "y"], views[form.result]
    # A block of 16 channels is half of 32, in the order that `Tile::stretch` gives them.
    weights = _laid_out(
        program,
        w if form.result == "y" else w.permute(1, 0, 2),
        [
            (tiles.across, tiles.columns),
            (tiles.padded_channels // 32, 4, 2, 2, 2),
            (form.taps // tiles.group, tiles.group),
        ],
        order=(0, 7, 2, 4, 8, 5, 1, 3, 6),
    )
    constants = {**_source_constants(source), **_line_constants(result, "RESULT_")}
    arguments = source, weights, result, *epilogue_arguments(form, views)
    _launch(program, tiles, "sequence_pixels", 512, constants | epilogue_constants(form), arguments)


def _backward_filter(program: Program, tiles: FilterTiles, views: Views, w: View) -> None:
    form = tiles.form
    chunks = tiles.steps_a_sample * PIXELS_A_STEP // CHUNK
    features = _laid_out(
        program,
        views["y"].merge(2, 4),
        [(form.batch,), (tiles.across, tiles.columns), (chunks, CHUNK)],
        order=(1, 0, 3, 2, 4),
    )
    direct = tiles.pieces == 1 and w.same_strides(form.views()["w"].merge(2, 4))
    sums = w if direct else program.scratch("float32", [tiles.pieces, *w.shape])
    constants = {**_source_constants(views["x"]), "Result": sums.dtype}
    _launch(program, tiles, "sequence_filter", 384, constants, (views["x"], features, sums))
    if not direct:
        sum_partials(program, sums, w)
    bias_gradient(program, form, views)


def _laid_out(
    program: Program, tensor: View, splits: list[tuple[int, ...]], order: tuple[int, ...]
) -> View:
    """A copy with each axis padded with zeros and split, and those parts stored in `order`."""
    shape = [size for sizes in splits for size in sizes]
    zero, first = [], 0
    for sizes in splits:
        steps = {first + i: prod(sizes[i + 1 :]) for i in range(len(sizes))}
        zero.append(Bound.on(len(shape), steps, 0, tensor.shape[first]))
        tensor = tensor.narrow(first, 0, prod(sizes)).split(first, *sizes)
        first += len(sizes)
    stored = program.scratch(tensor.dtype, shape, order)
    copy(program, tensor, stored, zero=zero)
    return stored


def _source_constants(tensor: View) -> dict[str, Constant]:
    steps = zip(tensor.shape, tensor.strides, strict=True)
    span = 1 + sum((size - 1) * max(0, stride) for size, stride in steps)
    ragged = gcd(tensor.buffer_alignment, tensor.offset_bytes + 2 * span) < 2 * CHUNK
    return {**_line_constants(tensor), "SPAN": span, "RAGGED": ragged}


def _line_constants(tensor: View, prefix: str = "") -> dict[str, Constant]:
    (_, channels, _, _, length), strides = tensor.shape, tensor.strides
    if length > 1 and strides[4] != 1:
        raise Unavailable("needs each channel contiguous")
    fields = {
        "CHANNELS": channels,
        "LENGTH": length,
        "SAMPLE_STRIDE": strides[0],
        "PITCH": strides[1],
    }
    return {prefix + name: value for name, value in fields.items()}


def _launch(
    program: Program,
    tiles: Tiles,
    name: str,
    threads: int,
    constants: dict[str, Constant],
    arguments: tuple[Argument, ...],
) -> None:
    kernel = Kernel(Path(__file__).with_name(f"{name}.cu"), name, tiles.constants() | constants)
    grid = [min(tiles.count, program.target.sm_count // tiles.cluster * tiles.cluster)]
    program.launch(kernel, grid, [threads], *arguments, shared_bytes=tiles.shared_bytes)
