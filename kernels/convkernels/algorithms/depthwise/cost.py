"""How long a schedule takes, roughly: enough to rank thousands and leave a few to be timed.

Five things bound a kernel: the issue of instructions, shared memory, L2, device memory, and the
latency of a block that has too few others beside it. The estimate is a soft maximum of the five.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from convkernels.algorithms.depthwise.sweep import ceil_div
from convkernels.algorithms.depthwise.tiles import Pair, Tile, Work
from convkernels.algorithms.depthwise.schedule import WARP, Schedule
from convkernels.target import Target

_SECTOR_BYTES = 32
_MEMORY_LATENCY_CYCLES = 1400
_L2_BYTES_A_CYCLE = 24
_SECOND_LAUNCH_US = 2.5
_SOFTNESS = 3


@lru_cache(maxsize=64)
def _work(tile: Tile, grains: Pair) -> Work:
    return tile.work(grains)


class Block(NamedTuple):
    """What one block costs its SM, in cycles: once, and for each box."""

    resident: int
    issue: tuple[float, float]
    shared: tuple[float, float]
    l2: tuple[float, float]
    latency: tuple[float, float]


def block_cost(schedule: Schedule, target: Target, exact: bool) -> Block | None:
    """None if it does not fit. Unless `exact`, bank conflicts are guessed, which is much quicker."""
    tile, p = schedule.tile, schedule.parameters
    lead, source, tiled = arrangement = schedule.arranged if exact else schedule.plain
    resident = schedule.resident_blocks(schedule.shared_bytes(arrangement), target.shared_bytes)
    if not resident:
        return None
    work, gradient = _work(tile, schedule.grains), tile.form.result == "w"
    warps, spots = schedule.threads // WARP, prod(schedule.spots)
    turns = ceil_div(spots, p.slots * tile.seat_tiles) / (tile.chunks if gradient else 1)
    widths = [
        grain * tile.vector * box.view.item_bytes
        for grain, box in zip(schedule.grains, (source, tiled), strict=True)
    ]
    read_cycles, tile_cycles = (max(1.0, min(16, width) / 4) for width in widths)
    if exact or not p.stages:
        read_cycles = schedule.cycles(0, source, lead) if p.stages else 2 * read_cycles
    if exact or not schedule.tiled_staged:
        tile_cycles = schedule.cycles(1, tiled, lead) if exact else tile_cycles

    staged = [box for box, used in ((source, p.stages), (tiled, schedule.tiled_staged)) if used]
    pieces = sum(box.pieces for box in staged)
    walks = tile.form.layout == "channels_last" and source.run > 2 and source.aligned
    copying = pieces / WARP * (2 + 20 / source.extent[3] if walks else 12 if source.aligned else 22)
    if p.buffered and not tiled.aligned:
        copying += min(2 * tiled.runs, tiled.pieces / WARP) * 30
    per_warp = turns * work.instructions + 70 + copying / warps
    shared = (
        work.source_reads * read_cycles
        + work.tile_accesses * tile_cycles
        + work.other_shared_cycles
    )
    shared = warps * turns * shared + pieces / 4

    moved = 0.0
    for box in (source, tiled):
        whole = box.aligned and box.run_bytes % _SECTOR_BYTES == 0
        sectors = box.run_bytes / _SECTOR_BYTES + (0 if whole else 0.75)
        moved += box.runs * (sectors + 0.5) * _SECTOR_BYTES
    if not schedule.tiled_staged and not gradient and tile.seat_threads == WARP:
        piece = widths[1] if tile.vector > 1 else 4 * widths[1]
        moved += (max(1, _SECTOR_BYTES / piece) - 1) * tiled.runs * tiled.run_bytes
    elif not schedule.tiled_staged and not gradient and tile.form.layout == "channels_first":
        scatter = (
            _SECTOR_BYTES / widths[1]
            if widths[1] < tile.size / p.tile_h * tiled.view.item_bytes or lead != 4
            else 1
        )
        moved += (scatter - 1) * tiled.runs * tiled.run_bytes

    busy = 1.5 * per_warp + 150
    wait = _MEMORY_LATENCY_CYCLES + moved / (2 * _L2_BYTES_A_CYCLE)
    if p.stages == 0:
        latency = busy + turns * _MEMORY_LATENCY_CYCLES * ceil_div(int(work.source_reads), 24)
    else:
        latency = busy + wait if p.stages == 1 else max(busy, wait / (p.stages - 1))
    taps = p.channels * tile.form.taps * tile.fans[0]
    once = 60 + (
        tile.taps * 6 + 16 * taps / schedule.threads
        if gradient
        else (3 + 30 / (p.unroll_w * p.vector)) * taps / schedule.threads
    )
    return Block(
        resident,
        (warps * once / 4, warps * per_warp / 4),
        (warps * once / 8, shared),
        (taps * (8 if gradient else 2) / _L2_BYTES_A_CYCLE, moved / _L2_BYTES_A_CYCLE),
        (3 * once + (wait if p.stages != 1 else 0) + 600, latency),
    )


def time_us(schedule: Schedule, block: Block, run: int, target: Target) -> float:
    form = schedule.form
    splits = ceil_div(schedule.box_count, run)
    blocks = splits * schedule.channel_blocks * schedule.chunk_blocks
    each = ceil_div(blocks, target.sm_count)
    waves = ceil_div(each, block.resident)
    cycles_a_us = target.fma_tflops * 1e6 / (256 * target.sm_count)
    warps = min(each, block.resident) * schedule.threads // WARP
    uneven = 4 * ceil_div(warps, 4) / warps
    issue, shared, l2 = (
        each * (once + per_box * schedule.box_count / splits)
        for once, per_box in (block.issue, block.shared, block.l2)
    )
    latency = waves * (block.latency[0] + run * block.latency[1])
    bounds = [cycles / cycles_a_us for cycles in (issue * uneven, shared, l2, latency)]
    bounds.append(form.nbytes / target.bandwidth_gbps / 1e3)
    total: float = sum(bound**_SOFTNESS for bound in bounds) ** (1 / _SOFTNESS)
    if form.result == "w" and splits > 1:
        partial_bytes = 4 * splits * schedule.tile.channels * form.taps
        total += _SECOND_LAUNCH_US + partial_bytes / target.bandwidth_gbps / 1e3
    return total
