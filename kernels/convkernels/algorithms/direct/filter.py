"""The launch of filter.cu, which computes w."""

from pathlib import Path

from convkernels.algorithms.direct.geometry import (
    axis_fields,
    counter,
    needs_64_bits,
    runs_along_channels,
    stride_fields,
)
from convkernels.form import Form, Views
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.walk import packed, turns, walk_fields

_THREADS = 512
_GROUP, _Y_CHANNEL, _X_CHANNEL = 3, 4, 5
# With fewer terms, a lane takes longer to find its place than to sum.
_TERMS_A_LANE = 64


def launch_filter(program: Program, form: Form, views: Views) -> None:
    x, y, w = views["x"], views["y"], views["w"]
    sm_count = program.target.sm_count
    # No sum spans blocks, so a small filter fills the GPU only with small tiles.
    tiled = w.size >= 16 * sm_count
    x_tile, y_tile = (4 if tiled and n > 1 else 1 for n in (form.x_per_group, form.y_per_group))
    taps = [counter(form.axes[track].window, track) for track in (2, 1, 0)]
    channels = [
        counter(-(-form.x_per_group // x_tile), _X_CHANNEL, x_tile),
        counter(-(-form.y_per_group // y_tile), _Y_CHANNEL, y_tile),
        counter(form.groups, _GROUP),
    ]
    along_channels = runs_along_channels(x) or runs_along_channels(y)
    nest = channels + taps if along_channels else taps + channels
    tiles = turns(nest)
    lanes = _lanes(form.terms, tiles, along_channels, sm_count)
    across = _THREADS // lanes

    wide = needs_64_bits(form, views, [tiles, form.terms])
    fields = [
        *walk_fields(nest, wide),
        *axis_fields(form),
        *(field for view in (x, y, w) for field in stride_fields(view)),
        *(axis.stride * step for axis, step in zip(form.axes, x.strides[2:], strict=True)),
        *(form.batch, form.x_per_group, form.y_per_group),
    ]
    constants: dict[str, Constant] = {
        "Element": form.dtype,
        "Result": form.result_dtype,
        "WIDE": wide,
        "THREADS": _THREADS,
        "X_TILE": x_tile,
        "Y_TILE": y_tile,
        "ALONG_CHANNELS": along_channels,
    }
    program.launch(
        Kernel(Path(__file__).with_suffix(".cu"), "direct_filter", constants),
        [-(-tiles // across)],
        [across, lanes] if along_channels else [lanes, across],
        *(x, y, w, packed(fields, wide)),
    )


def _lanes(terms: int, tiles: int, along_channels: bool, sm_count: int) -> int:
    """How many threads share a tile's terms: a power of two."""
    to_fill_gpu = sm_count * 2 * _THREADS // tiles
    # Along channels a block takes neighbouring tiles, to use the rest of the lines that it loads.
    most = max(to_fill_gpu, _THREADS // 32) if along_channels else _THREADS
    wanted = max(terms // _TERMS_A_LANE, min(terms, to_fill_gpu))
    within_grid = 2**30 * _THREADS // tiles
    return 1 << max(0, min(wanted, most, within_grid, _THREADS).bit_length() - 1)
