"""The order of tiles and the padding of boxes that keep a warp's accesses in different banks."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import batched, product
from operator import mul
from typing import NamedTuple

from convkernels.algorithms.depthwise.boxes import CHANNEL, DEPTH, HEIGHT, WIDTH, Box, Padding
from convkernels.algorithms.depthwise.schedule import SPOT_AXES, WARP, Schedule, Side
from convkernels.steps.division import ceil_div

SECTOR_BYTES = 32
_BANKS, _BANK_BYTES = 32, 4
_MOST_GROWTH = 1.3


class Placement(NamedTuple):
    box: Box
    cycles: int
    """That one warp's access takes."""
    sectors: int = 0
    """That it touches, if it goes to global memory."""


class Arrangement(NamedTuple):
    lead: int
    """The axis along which tiles are counted first."""
    source: Placement
    tiled: Placement


def plain(schedule: Schedule) -> Arrangement:
    """Without padding, and with the hope that it needs none. Far quicker than `arrange`."""
    placements = [
        Placement(schedule.box(side), _least_cycles(side), _likely_sectors(schedule, side))
        for side in schedule.sides
    ]
    return Arrangement(WIDTH, *placements)


def arrange(schedule: Schedule) -> Arrangement:
    # A strided data gradient's planes take different taps, and so should not share a warp.
    uneven = DEPTH if schedule.tile.sweeps[0].down > 1 else None
    leads = [
        axis for axis, n in zip(SPOT_AXES, schedule.spots, strict=True) if n > 1 and axis != uneven
    ]
    options = [
        Arrangement(lead, *(_place(schedule, side, lead) for side in schedule.sides))
        for lead in (leads[::-1] if schedule.parameters.stages and leads else [WIDTH])
    ]
    return min(options, key=lambda option: 3 * option.source.cycles + option.tiled.cycles)


def _least_cycles(side: Side) -> int:
    return ceil_div(side.access_bytes, _BANK_BYTES)


def _likely_sectors(schedule: Schedule, side: Side) -> int:
    tile, width = schedule.tile, schedule.tile.sweeps[2]
    channels_last = tile.form.layout == "channels_last"
    if tile.seat_threads == WARP:
        # Channels-first, two tiles side by side share a sector if each is one octet wide.
        return WARP if channels_last else 4 if width.tile == 8 else 8
    if channels_last or width.spacing > 1:
        return side.access_bytes
    columns = width.tile * width.up // width.down if side.is_source else width.tile
    return min(WARP, columns * side.view.item_bytes)


def _place(schedule: Schedule, side: Side, lead: int) -> Placement:
    origins, unpadded = _origins(schedule, side, lead), schedule.box(side)

    def addresses(steps: tuple[int, ...]) -> list[int]:
        return [side.view.item_bytes * sum(map(mul, origin, steps)) for origin in origins]

    if not side.staged:
        sectors = len({address // SECTOR_BYTES for address in addresses(side.view.strides)})
        return Placement(unpadded, ceil_div(sectors, 4), sectors)
    best = Placement(unpadded, wavefronts(addresses(unpadded.pitch), side.access_bytes))
    # Only a warp that reads the same channels of several columns needs its columns apart.
    across = schedule.tile.seat_threads == WARP and schedule.form.layout == "channels_last"
    columns = (0, 1) if across else (0,)
    for column, pieces in product(columns, (0, 1, 2, 4, 3, 5, 6, 7)):
        if best.cycles <= _least_cycles(side):
            break
        box = schedule.box(side, Padding(HEIGHT if lead == WIDTH else lead, pieces, column))
        if (column or pieces) and box.shared_bytes <= _MOST_GROWTH * unpadded.shared_bytes:
            cycles = wavefronts(addresses(box.pitch), side.access_bytes)
            best = min(best, Placement(box, cycles), key=lambda placement: placement.cycles)
    return best


def _origins(schedule: Schedule, side: Side, lead: int) -> list[list[int]]:
    """Where the first warp's threads start in a box, as `Seat` and `find_tile` place them."""
    tile, slots, lanes = schedule.tile, schedule.parameters.slots, schedule.lanes
    threads = range(WARP)
    if tile.seat_threads == WARP:
        seats = [(0, t // 4, t % 4 * (2 if tile.vector == 1 else 1)) for t in threads]
    elif tile.form.layout == "channels_last":
        seats = [(t % lanes, t // lanes % slots, 0) for t in threads]
    else:
        seats = [(t // slots % lanes, t % slots, 0) for t in threads]
    steps = tuple(
        (sweep.spacing, sweep.period, *((sweep.up, sweep.down) if side.is_source else (1, 1)))
        for sweep in tile.sweeps
    )
    starts = _tile_starts(schedule.spots, steps, lead)
    origins = []
    for lane, index, column in seats:
        origin = list(starts[index])
        origin[CHANNEL] = lane * tile.vector // side.sharing
        origin[WIDTH] += column
        origins.append(origin)
    return origins


@lru_cache(maxsize=1024)
def _tile_starts(
    spots: tuple[int, ...], steps: tuple[tuple[int, ...], ...], lead: int
) -> list[list[int]]:
    counts, starts = dict(zip(SPOT_AXES, spots, strict=True)), []
    for index in range(WARP):
        start, rest = [0] * 5, index
        for axis in (lead, *(axis for axis in reversed(SPOT_AXES) if axis != lead)):
            rest, start[axis] = divmod(rest, counts[axis])
        for axis, (spacing, period, up, down) in zip(SPOT_AXES[1:], steps, strict=True):
            start[axis] = (start[axis] // spacing * period + start[axis] % spacing) * up // down
        starts.append(start)
    return starts


def wavefronts(addresses: Iterable[int], access_bytes: int) -> int:
    """The cycles that shared memory takes over a warp's access, from its lanes' byte addresses."""
    unit = max(access_bytes, _BANK_BYTES)
    together = _BANKS * _BANK_BYTES // unit
    units = [address // unit for address in addresses]
    return sum(
        max(Counter(value % together for value in set(phase)).values())
        for phase in batched(units, together)
    )
