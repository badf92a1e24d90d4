"""The launch of filter.cu, which computes w."""

from pathlib import Path
from typing import NamedTuple

from convkernels.algorithms.direct.geometry import (
    axis_fields,
    counter,
    has_packs,
    needs_64_bits,
    runs_along_channels,
    stride_fields,
)
from convkernels.form import Form, Views
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.walk import Loop, packed, turns, walk_fields

_THREADS = 512
_GROUP, _Y_CHANNEL, _X_CHANNEL = 3, 4, 5
# With fewer terms, a lane takes longer to find its place than to sum.
_TERMS_A_LANE = 64
# An H100 SM's cycles for one term of a square of weights, by its side.
_CYCLES = {64: 65, 32: 20, 16: 7.6, 8: 4, 4: 1.7, 1: 0.4}
_LEAST_STAGED = 8
_STAGE_BYTES = 4 * (2 * _THREADS + 16) * 16


class _Tiling(NamedTuple):
    x_tile: int
    y_tile: int
    nest: list[Loop]
    """Nine loops that deal tiles to a block's threads, and then to blocks."""
    lanes: int


def launch_filter(program: Program, form: Form, views: Views) -> None:
    x, y, w = views["x"], views["y"], views["w"]
    along_channels = runs_along_channels(x) or runs_along_channels(y)
    sm_count = program.target.sm_count
    side = _side(form, sm_count)
    staged = side >= _LEAST_STAGED
    tiling = _squares(form, side) if staged else _loose_tiles(form, side, along_channels, sm_count)
    tiles, across = turns(tiling.nest), _THREADS // tiling.lanes
    in_eights = has_packs(x, form.x_per_group, 8) and has_packs(y, form.y_per_group, 8)

    wide = needs_64_bits(form, views, [tiles, form.terms])
    fields = [
        *walk_fields(tiling.nest),
        *axis_fields(form),
        *(field for view in (x, y, w) for field in stride_fields(view)),
        *(axis.stride * step for axis, step in zip(form.axes, x.strides[2:], strict=True)),
        *(form.batch, form.x_per_group, form.y_per_group, side),
    ]
    constants: dict[str, Constant] = {
        "Element": form.dtype,
        "Result": form.result_dtype,
        "WIDE": wide,
        "THREADS": _THREADS,
        "X_TILE": tiling.x_tile,
        "Y_TILE": tiling.y_tile,
        "ALONG_CHANNELS": along_channels,
        "STAGED": staged,
        "WIDTH": 8 if staged and in_eights else 1,
    }
    program.launch(
        Kernel(Path(__file__).with_suffix(".cu"), "direct_filter", constants),
        [-(-tiles // across)],
        [across, tiling.lanes] if staged or along_channels else [tiling.lanes, across],
        *(x, y, w, packed(fields, wide)),
        shared_bytes=_STAGE_BYTES if staged else 4 * tiling.x_tile * tiling.y_tile * _THREADS,
    )


def _side(form: Form, sm_count: int) -> int:
    """No sum spans blocks, so a small filter fills the GPU only with small squares."""

    def cycles(side: int) -> float:
        squares = -(-form.x_per_group // side) * -(-form.y_per_group // side)
        waves = -(-squares * form.groups * form.taps // sm_count)
        idle_terms = 16 * _THREADS // side if side >= _LEAST_STAGED else 0
        return waves * (form.terms + idle_terms) * _CYCLES[side]

    return min(_CYCLES, key=cycles)


def _squares(form: Form, side: int) -> _Tiling:
    """Shared memory serves four threads at once if they stand two by two."""
    square = [
        counter(2, _X_CHANNEL, 4),
        counter(side // 4, _Y_CHANNEL, 4),
        counter(side // 8, _X_CHANNEL, 8),
    ]
    nest = [*square, *_taps(form), *_channels(form, side, side)]
    return _Tiling(4, 4, nest, _THREADS // turns(square))


def _loose_tiles(form: Form, side: int, along_channels: bool, sm_count: int) -> _Tiling:
    x_tile, y_tile = (side if n > 1 else 1 for n in (form.x_per_group, form.y_per_group))
    taps, channels = _taps(form), _channels(form, x_tile, y_tile)
    nest = (channels + taps if along_channels else taps + channels) + 3 * [counter(1, _GROUP)]
    return _Tiling(x_tile, y_tile, nest, _lanes(form.terms, turns(nest), along_channels, sm_count))


def _taps(form: Form) -> list[Loop]:
    return [counter(form.axes[track].window, track) for track in (2, 1, 0)]


def _channels(form: Form, x_step: int, y_step: int) -> list[Loop]:
    return [
        counter(-(-form.x_per_group // x_step), _X_CHANNEL, x_step),
        counter(-(-form.y_per_group // y_step), _Y_CHANNEL, y_step),
        counter(form.groups, _GROUP),
    ]


def _lanes(terms: int, tiles: int, along_channels: bool, sm_count: int) -> int:
    """How many threads share a tile's terms: a power of two."""
    to_fill_gpu = sm_count * 2 * _THREADS // tiles
    # Along channels a block takes neighbouring tiles, to use the rest of the lines that it loads.
    most = max(to_fill_gpu, _THREADS // 32) if along_channels else _THREADS
    wanted = max(terms // _TERMS_A_LANE, min(terms, to_fill_gpu))
    within_grid = 2**30 * _THREADS // tiles
    return 1 << max(0, min(wanted, most, within_grid, _THREADS).bit_length() - 1)
