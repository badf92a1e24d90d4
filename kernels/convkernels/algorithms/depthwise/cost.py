"""How long a schedule takes, roughly: enough to rank hundreds and leave a few to be timed.

Four things bound a kernel: the SM (its issue of instructions and its shared memory), L2, device
memory, and the latency of a block that has too few others beside it. The estimate is a soft
maximum of them. What a schedule does is counted; what each thing costs is in `Prices`.
"""

from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple, Self

from convkernels.algorithms.depthwise import banks
from convkernels.algorithms.depthwise.boxes import CHANNEL, HEIGHT, PIECE_BYTES, WIDTH, Box
from convkernels.algorithms.depthwise.schedule import WARP, Schedule
from convkernels.algorithms.depthwise.tile import Pair, Tile, Work
from convkernels.steps.division import ceil_div
from convkernels.target import Target

_LINE_BYTES = 128
_FLOPS_A_CYCLE = 256
_CACHED_INSTRUCTIONS = 2000


class Prices(NamedTuple):
    """Fitted to cold timings on an H100: cycles, or factors on what was counted."""

    softness: float = 3.45
    launch: float = 6260
    second_launch: float = 5410
    partial_byte: float = 0.869
    cold_instruction: float = 0.904
    uncached_code: float = 0.226
    uncached_code_alone: float = 0.0317
    few_warps: float = 0.159
    few_band_warps: float = 0.0811
    uneven_warps: float = 0.867
    issue: float = 1.04
    skipped_rows: float = 0.583
    box: float = 2.48
    copy: float = 2.19
    product: float = 5.23
    transpose: float = 0.856
    shared: float = 0.771
    direct_read: float = 1.32
    setup: float = 0.664
    band_setup: float = 7.19
    adding_up: float = 2.42
    fill: float = 0.424
    drain: float = 0.035
    unpipelined: float = 0.171
    read_byte: float = 0.971
    written_byte: float = 0.914
    refetched_byte: float = 1.64
    short_runs: float = 5.66
    imbalance: float = 0.0423
    long_life: float = 0.00752
    sector: float = 0.0558
    line: float = 2.37
    scattered_sector: float = 4.58
    partial_sector: float = 0.952
    memory_latency: float = 1580
    direct_latency: float = 27.3
    direct_wait: float = 152
    dependent_shared: float = 0.802
    dependent_issue: float = 1.08


PRICES = Prices()


class Gpu(NamedTuple):
    """What the model takes from a target."""

    sm_count: int
    shared_bytes: int
    l2_bytes: int
    cycles_a_us: float
    bytes_a_cycle: float

    @classmethod
    def of(cls, target: Target) -> Self:
        cycles_a_us = target.fma_tflops * 1e6 / (_FLOPS_A_CYCLE * target.sm_count)
        bytes_a_cycle = target.bandwidth_gbps * 1e3 / cycles_a_us
        return cls(
            target.sm_count, target.shared_bytes, target.l2_bytes, cycles_a_us, bytes_a_cycle
        )


class Load(NamedTuple):
    """What a block does for one box."""

    schedule: Schedule
    work: Work
    resident: int
    turns: float
    """The times that each warp does `work`."""
    shared_cycles: float
    direct_cycles: float
    copy_instructions: float
    staged_bytes: int
    sectors: float
    lines: float
    scattered_sectors: float
    partial_sectors: float
    run_bytes: int


def load(schedule: Schedule, gpu: Gpu, exact: bool) -> Load | None:
    """None if it does not fit. Unless `exact`, bank conflicts are left out, which is quicker."""
    tile, p = schedule.tile, schedule.parameters
    gradient, warps = tile.form.result == "w", schedule.threads // WARP
    _, *placements = banks.arrange(schedule) if exact else banks.plain(schedule)
    source, tiled = (placement.box for placement in placements)
    resident = schedule.resident_blocks(schedule.shared_bytes(source, tiled), gpu.shared_bytes)
    if not resident:
        return None
    work = _work(tile, (schedule.sides[0].grain, schedule.sides[1].grain))
    spots = prod(schedule.spots)
    turns = ceil_div(spots, p.slots * tile.seat_tiles) / (tile.chunks if gradient else 1)
    turns *= _divergence(schedule)

    shared, direct, pieces = work.other_shared_cycles, 0.0, 0
    copying = sectors = lines = scattered = 0.0
    uses = zip(schedule.sides, placements, (work.source_reads, work.tile_accesses), strict=True)
    for side, (box, cycles, touched), accesses in uses:
        written = not side.is_source and not gradient
        if side.staged:
            shared += accesses * cycles
            pieces += box.pieces
            copying += _copy_instructions(box, written)
            # The ends of a run that is not aligned leave an element at a time.
            scattered = 2.0 * box.runs * (written and not box.aligned)
        else:
            direct += accesses * max(
                1, touched / (4 if written else _sectors_a_cycle(schedule, box))
            )
            scattered = written * warps * turns * accesses * max(0, touched - side.access_bytes)
        ragged = not box.aligned or box.run_bytes % banks.SECTOR_BYTES > 0
        sectors += box.runs * (box.run_bytes / banks.SECTOR_BYTES + 0.75 * ragged)
        lines += box.runs * (box.run_bytes / _LINE_BYTES + 0.75)
    staged_bytes = sum(box.runs * box.run_bytes for box in (source, tiled)[: 1 + gradient])
    shared, direct = warps * turns * shared + pieces / 4, warps * turns * direct
    partial = 0 if gradient else _partial_sectors(schedule, tiled)
    counts = copying, staged_bytes, sectors, lines, scattered, partial, source.run_bytes
    return Load(schedule, work, resident, turns, shared, direct, *counts)


@lru_cache(maxsize=64)
def _work(tile: Tile, grains: Pair) -> Work:
    return tile.work(grains)


def _divergence(schedule: Schedule) -> int:
    """A warp that spans planes of a strided data gradient takes the steps of each."""
    down, (_, planes, rows, columns) = schedule.tile.sweeps[0].down, schedule.spots
    lanes = schedule.lanes if schedule.form.layout == "channels_last" else 1
    alike = lanes * rows * columns * (planes // down if planes % down == 0 else 1)
    return down if alike % WARP and alike < 3 * WARP and planes > 1 else 1


def _sectors_a_cycle(schedule: Schedule, box: Box) -> float:
    """Of L1. A band reads one sector of each pixel, so with wide pixels each is a new line."""
    if schedule.tile.seat_threads == 1:
        return 4
    return max(2, min(4, 1.75 * _LINE_BYTES / (box.view.strides[WIDTH] * box.view.item_bytes)))


def _partial_sectors(schedule: Schedule, result: Box) -> float:
    """The writes of a box that fill only part of a sector, where pixels have odd sizes."""
    if schedule.form.layout != "channels_last":
        return 0
    item_bytes = result.view.item_bytes
    if schedule.parameters.buffered:
        return 0 if result.aligned else result.runs * (PIECE_BYTES / item_bytes - 1)
    pixel_bytes = result.view.strides[WIDTH] * item_bytes
    ends = 2 * (1 - gcd(pixel_bytes, banks.SECTOR_BYTES) / banks.SECTOR_BYTES)
    return ends * prod(result.extent) / result.extent[CHANNEL] * max(1, schedule.lanes / WARP)


def _copy_instructions(box: Box, stored: bool) -> float:
    rounds = box.pieces / WARP
    if box.aligned and not stored and box.run > 2 and box.pitch[WIDTH] > 1:
        return rounds * (3 + 20 / box.extent[HEIGHT])
    ends = 30 * min(2 * box.runs, rounds) if stored and not box.aligned else 0
    return rounds * (12 if box.aligned else 22) + ends


def time_us(load: Load, run: int, gpu: Gpu, prices: Prices = PRICES) -> float:
    schedule, tile = load.schedule, load.schedule.tile
    stages, gradient = schedule.parameters.stages, tile.form.result == "w"
    splits = ceil_div(schedule.box_count, run)
    columns = schedule.channel_blocks * schedule.chunk_blocks
    # Of the busiest SM.
    blocks = ceil_div(splits * columns, gpu.sm_count)
    together, boxes = min(blocks, load.resident), blocks * schedule.box_count / splits
    warps = schedule.threads // WARP

    once, per_box = _instructions(load, prices)
    issue = _slowdown(load, together, prices) * warps / 4 * (blocks * once + boxes * per_box)
    shared = load.shared_cycles + prices.transpose * warps * load.turns * load.work.transposes
    shared = boxes * (prices.shared * shared + prices.direct_read * load.direct_cycles)
    l2_a_box = prices.sector * load.sectors + prices.line * load.lines
    l2_a_box += prices.scattered_sector * load.scattered_sectors
    l2_a_box += prices.partial_sector * load.partial_sectors

    written = 0 if gradient else schedule.tiled_view.nbytes
    memory = prices.read_byte * (tile.nbytes - written) + prices.written_byte * written
    if written > gpu.l2_bytes / 2:
        # Once a result outgrows L2, writing part of a sector costs a fetch of the rest.
        refetched = load.partial_sectors * banks.SECTOR_BYTES * schedule.box_count * columns
        memory += prices.refetched_byte * refetched * (1 - gpu.l2_bytes / 2 / written)
    memory *= (blocks * run * gpu.sm_count / (schedule.box_count * columns)) ** prices.imbalance
    memory *= (1 + prices.short_runs / load.run_bytes) * (1 + prices.long_life * together / blocks)
    memory /= gpu.bytes_a_cycle

    busy, wait = prices.dependent_issue * per_box, prices.memory_latency + l2_a_box / 2
    busy += prices.dependent_shared * shared / boxes
    if stages == 0:
        step = busy + load.turns * (
            prices.direct_wait + prices.direct_latency * load.work.source_reads
        )
    else:
        step = busy + wait if stages == 1 else max(busy, wait / (stages - 1))
    life = run * step + prices.dependent_issue * once + prices.memory_latency

    # Nothing is computed until the first boxes arrive, and nothing arrives during the last.
    fill = prices.fill * together * load.staged_bytes * gpu.sm_count / gpu.bytes_a_cycle
    drain = prices.drain * together * warps * per_box / 4
    idle = fill + (prices.unpipelined * min(issue, memory) / together if stages < 2 else 0)
    bounds = issue + idle, shared + idle, boxes * l2_a_box + drain, memory + drain
    softened = sum(n**prices.softness for n in (*bounds, ceil_div(blocks, together) * life))
    cycles: float = softened ** (1 / prices.softness)
    cycles += prices.launch + prices.cold_instruction * load.work.code
    if gradient and splits > 1:
        partial_bytes = 4 * splits * tile.channels * tile.form.taps
        cycles += prices.second_launch + prices.partial_byte * partial_bytes / gpu.bytes_a_cycle
    return cycles / gpu.cycles_a_us


def _instructions(load: Load, prices: Prices) -> tuple[float, float]:
    """That a warp issues once, and for each box."""
    schedule, work = load.schedule, load.work
    form, tile, p = schedule.form, schedule.tile, schedule.parameters
    skips_rows = p.stages and form.layout == "channels_last" and schedule.lanes >= WARP
    kept = 1 - prices.skipped_rows * work.padded_share if skips_rows else 1
    per_box = load.turns * (work.instructions * kept + prices.product * work.products)
    per_box += prices.box + prices.copy * load.copy_instructions * WARP / schedule.threads
    taps = p.channels * form.taps * tile.fans[0] / schedule.threads
    if form.result == "w":
        return prices.adding_up * (60 + 6 * tile.taps + 16 * taps), per_box
    taps *= tile.filter_pitch > 0
    setup = prices.setup if tile.seat_threads == 1 else prices.band_setup
    return setup * (60 + 6 * taps), per_box


def _slowdown(load: Load, together: int, prices: Prices) -> float:
    """The cycles that a scheduler takes for each instruction."""
    warps = together * load.schedule.threads // WARP
    # Warps of one block run in step, and so share what they fetch of a long loop.
    uncached = prices.uncached_code if together > 1 else prices.uncached_code_alone
    fetching = 1 + uncached * min(1.5, max(0, load.work.code / _CACHED_INSTRUCTIONS - 1))
    few_warps = prices.few_warps if load.schedule.tile.seat_threads == 1 else prices.few_band_warps
    uneven: float = (4 * ceil_div(warps, 4) / warps) ** prices.uneven_warps
    return prices.issue * fetching * (1 + few_warps * 4 / warps) * uneven
