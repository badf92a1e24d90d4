"""When a copy goes through realign.cuh, and in which tiles."""

from collections.abc import Sequence
from typing import NamedTuple

from convkernels.steps.division import evenly
from convkernels.steps.walk import Loop, needs_wide_index, turns, vector_width, walk_fields
from convkernels.view import ALIGNMENT, View

STAGE_BYTES = 20 * 1024
_SOURCE, _TARGET = 0, 1
_SECTOR_BYTES = 32
# What a warp reads of each position. More would put its rows' slots into the same banks.
_READ_RUN_BYTES = 64
# Below any of these, a transposition in registers is faster: it starts sooner, takes fewer
# instructions for each load, and leaves no threads idle.
_FEWEST_BYTES, _NARROWEST_LOAD_BYTES, _FEWEST_IN_MATRIX, _SHORTEST_LONE_ROW = 2**21, 4, 2048, 64


class Realignment(NamedTuple):
    wide: bool
    blocks: int
    fields: list[int]
    rank: int
    load_width: int


class _Tile(NamedTuple):
    rows: int
    run: int
    pitch: int
    """From row to row in shared memory."""
    halo: int
    """0 if the rows are whole, and stored as one."""


def realignment(source: View, target: View, nest: Sequence[Loop]) -> Realignment | None:
    """None unless the copy is a transposition that gains by it.

    The loops start with the target's shortest step. Their tracks are source, target and channel.
    """
    along, *others = nest
    across = next((loop for loop in others if loop.steps[_SOURCE] == 1), None)
    if not across or along.steps[_TARGET] != 1 or target.nbytes < _FEWEST_BYTES:
        return None
    others.remove(across)
    width = vector_width(source, across, [along, *others])
    tile = _tile(source, target, along, across)
    if not tile or width * source.item_bytes < _NARROWEST_LOAD_BYTES:
        return None

    rows, run, pitch, halo = tile
    sector, vector = _SECTOR_BYTES // target.item_bytes, ALIGNMENT // target.item_bytes
    joined, stored = (1, run) if halo else (rows, rows * run + sector - 1)
    # The further tracks are position, row and slot.
    by_position, by_row = (*along.steps, 1, 0, 1), (*across.steps, 0, 1, pitch)
    in_read_run = min(rows, _READ_RUN_BYTES // source.item_bytes) // width
    near, far = Loop(rows, by_row).split(width)[1].split(in_read_run)
    tiles = [
        Loop(across.size, by_row).split(rows)[1],
        Loop(along.size + max(0, halo - 1), by_position).split(run)[1],
        *(Loop(size, (*steps, 0, 0, 0)) for size, steps in others),
    ]
    loads = [near, Loop(halo + run, by_position), far]
    stores = [Loop(-(-stored // vector), (0, 0, 0, vector, 0, 0)), Loop(rows // joined, by_row)]
    elements = [Loop(pitch, by_position), Loop(rows, by_row)]
    fields = [field for walk in (tiles, loads, stores, elements) for field in walk_fields(walk)]
    fields += [*(-halo * step for step in by_position), along.size, across.size, joined, halo]
    wide = needs_wide_index([*tiles, *loads, Loop(width, by_row)])
    return Realignment(wide, turns(tiles), fields, len(tiles), width)


def _tile(source: View, target: View, along: Loop, across: Loop) -> _Tile | None:
    length, row_step = along.size, across.steps[_TARGET]
    sector, vector = _SECTOR_BYTES // target.item_bytes, ALIGNMENT // target.item_bytes
    room = STAGE_BYTES // source.item_bytes - vector
    rows = min(across.size, _READ_RUN_BYTES // source.item_bytes)
    if length * across.size < _FEWEST_IN_MATRIX:
        return None
    if row_step == length and rows * length <= room:
        all_fit = across.size * length <= room
        rows = across.size if all_fit else evenly(across.size, room // length, rows)
        return _Tile(rows, length, length, 0) if length % vector else None
    if row_step % sector == 0 or length < _SHORTEST_LONE_ROW:
        return None
    run = evenly(length + sector - 1, room // rows - sector - vector, sector)
    return _Tile(rows, run, sector + run + row_step % vector, sector)
