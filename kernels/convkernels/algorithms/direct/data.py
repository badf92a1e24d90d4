"""The launch of data.cu, which computes y or x."""

from math import gcd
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
from convkernels.form import Axis, Form, Views
from convkernels.program import Kernel, Program
from convkernels.steps.epilogue import epilogue_arguments, epilogue_constants
from convkernels.steps.walk import Loop, packed, turns, walk_fields
from convkernels.view import View

_THREADS, _ROWS = 128, 4
_SAMPLE, _GROUP, _CHANNEL = 3, 4, 5
_LONG_SUM_TERMS = 8192


class _Rows(NamedTuple):
    """How a thread's rows are spaced."""

    track: int
    result_step: int
    result_end: int
    source_step: int
    source_end: int


def launch_data(program: Program, form: Form, views: Views) -> None:
    backward = form.result == "x"
    source, weights, result = views[form.factors[0]], views["w"], views[form.result]
    per_group = form.x_per_group, form.y_per_group
    summed, kept = per_group[::-1] if backward else per_group
    columns, pack = 1 if kept == 1 else 4 if kept <= 4 else 8, 1 if summed % 4 else 4
    rows = _rows(form)
    nest = _threads(form, source, rows, counter(-(-kept // columns), _CHANNEL, columns))
    wide = needs_64_bits(form, views, [turns(nest)])

    y_step, *x_steps = stride_fields(weights)[:3]
    y_steps = [4 * y_step, y_step]
    row_axis = 0 if rows.track == _SAMPLE else 2 + rows.track
    fields = [
        *walk_fields(nest),
        *axis_fields(form),
        *(field for axis in form.axes for field in _phase(axis)),
        *(field for view in (source, weights, result) for field in stride_fields(view)),
        *(y_steps + x_steps if backward else x_steps + y_steps),
        *(form.y_per_group * y_step, summed, kept, *rows),
        rows.result_step * result.strides[row_axis],
        rows.source_step * source.strides[row_axis],
    ]
    constants = epilogue_constants(form) | {
        "Element": form.dtype,
        "WIDE": wide,
        "BACKWARD": backward,
        "THREADS": _THREADS,
        "ROWS": _ROWS,
        "COLUMNS": columns,
        "PACK": pack,
        "SOURCE_PACKED": has_packs(source, summed, 4),
        "FILTER_PACKED": not backward and has_packs(weights, summed, 4),
        "LONG_SUM": form.dtype != "int8" and form.terms > _LONG_SUM_TERMS,
    }
    program.launch(
        Kernel(Path(__file__).with_suffix(".cu"), "direct_data", constants),
        [-(-turns(nest) // _THREADS)],
        [_THREADS],
        *(source, weights, result, packed(fields, wide)),
        *epilogue_arguments(form, views),
    )


def _rows(form: Form) -> _Rows:
    """The slowest axis that fills a tile, or else the batch.

    The choice moves the points at which a long sum restarts, so the batch's size has no say in it.
    """
    for track, axis in enumerate(form.axes):
        if form.result == "y":
            rows = _Rows(track, 1, axis.y, axis.stride, axis.x)
        else:
            rows = _Rows(track, axis.stride, axis.x, 1, axis.y)
        if rows.result_end >= _ROWS * rows.result_step:
            return rows
    return _Rows(_SAMPLE, 1, form.batch, 1, form.batch)


def _threads(form: Form, source: View, rows: _Rows, tiles: Loop) -> list[Loop]:
    """Eight loops that deal tiles to threads, so that a warp's loads touch few cache lines."""
    sizes = (*form.along(form.result), form.batch)
    positions = []
    for track in (2, 1, 0, _SAMPLE):
        if track == rows.track:
            span = _ROWS * rows.result_step
            positions.append(counter(rows.result_step, track))
            positions.append(counter(-(-sizes[track] // span), track, span))
        else:
            positions.append(counter(sizes[track], track))
    # Channel tiles come before distant positions, so that they find the source still in cache.
    near = next((n for n in range(1, 5) if turns(positions[:n]) >= 256), 5)
    groups, along_channels = counter(form.groups, _GROUP), runs_along_channels(source)
    inner, outer = tiles.split(min(4, tiles.size) if along_channels else 1)
    rest = [*positions[:near], outer, *positions[near:]]
    narrow_groups = along_channels and source.shape[1] // form.groups * source.item_bytes <= 32
    return [inner, groups, *rest] if narrow_groups else [inner, *rest, groups]


def _phase(axis: Axis) -> tuple[int, int, int, int]:
    """The fields of a Phase."""
    divisor = gcd(axis.stride, axis.dilation)
    period, back = axis.stride // divisor, axis.dilation // divisor
    return divisor, period, back, pow(back, -1, period)
