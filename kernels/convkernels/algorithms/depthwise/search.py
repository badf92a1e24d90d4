"""The schedules worth timing for a form: tiles first, then boxes of them, ranked by cost.py."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from math import gcd, log2, prod
from typing import NamedTuple

from convkernels.algorithms.depthwise import boxes
from convkernels.algorithms.depthwise.cost import Block, block_cost, time_us
from convkernels.algorithms.depthwise.sweep import ceil_div
from convkernels.algorithms.depthwise.tiles import Tile
from convkernels.algorithms.depthwise.schedule import Parameters, Schedule
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.target import Target
from convkernels.view import View
from convkernels.vocabulary import ITEM_BYTES

_TILES, _FINALISTS = 12, 48


class Ranked(NamedTuple):
    time_us: float
    parameters: Parameters


def ranked(kind: type[Tile], form: Form, target: Target) -> list[Ranked]:
    """Best first."""
    views = form.views()
    rough = []
    for tile in _tiles(kind, form):
        source, tiled = (boxes.regular(views[role], form.layout) for role in tile.roles)
        for schedule in _schedules(tile, source, tiled):
            if schedule.fits and (block := block_cost(schedule, target, exact=False)):
                rough.append((_best_run(schedule, block, target), schedule))
    rough.sort(key=lambda pair: pair[0])
    finalists = []
    # The model errs most between kinds of schedule, so no kind may crowd out the others.
    kinds: Counter[object] = Counter()
    for _, schedule in rough:
        p = schedule.parameters
        sort = schedule.tile, p.stages, p.buffered
        kinds[sort] += 1
        if kinds[sort] <= 2 and (block := block_cost(schedule, target, exact=True)):
            finalists.append(_best_run(schedule, block, target))
        if len(finalists) == _FINALISTS:
            break
    return sorted(finalists)


def _best_run(schedule: Schedule, block: Block, target: Target) -> Ranked:
    """The runs that matter are those that just fill the GPU once or a few times over."""
    count, columns = schedule.box_count, schedule.channel_blocks * schedule.chunk_blocks
    room = block.resident * target.sm_count
    runs = {ceil_div(count, max(1, waves * room // columns)) for waves in (1, 2, 4)}
    runs |= {count} if schedule.form.result == "w" else {1}
    time, run = min((time_us(schedule, block, run, target), run) for run in runs)
    return Ranked(time, schedule.parameters._replace(run=run))


def _tiles(kind: type[Tile], form: Form) -> list[Tile]:
    """The cheapest tiles in instructions, from each class of register use and vector width."""
    found: list[Tile] = []
    for shapes in kind.shapes(form):
        for shape in shapes:
            with suppress(Unavailable):
                found.append(kind.of(form, shape))
        if found:
            break
    views = form.views()
    classes: dict[object, list[tuple[float, Tile]]] = {}
    for tile in found:
        grains = tile.grains(*(views[role] for role in tile.roles))
        work = tile.work(grains)
        count = prod(sweep.periods * sweep.interleaved for sweep in tile.sweeps) / tile.vector
        cost = count * (work.instructions + 2 * (work.source_reads + work.tile_accesses))
        sort = tile.vector, min(3, max(0, (tile.registers - 57) // 36)), grains[0] > 1
        classes.setdefault(sort, []).append((cost, tile))
    best = [
        (cost * (1 + 0.15 * rank) * (1 + tile.registers / 500), tile)
        for members in classes.values()
        for rank, (cost, tile) in enumerate(sorted(members, key=lambda pair: pair[0])[:4])
    ]
    return [tile for _, tile in sorted(best, key=lambda pair: pair[0])[:_TILES]]


def _shares(total: int, most: int) -> list[int]:
    """Sizes of the parts into which `total` splits about evenly."""
    sizes = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
    return sorted({ceil_div(total, ceil_div(total, size)) for size in sizes if size <= most})


def _box_shapes(tile: Tile, most_spots: int) -> Iterable[tuple[int, ...]]:
    """For each size, within a factor of the root of two, the shape that reads the least."""
    form, best = tile.form, {}
    sides = [
        [
            (
                n,
                n * s.interleaved,
                ceil_div(s.periods, n) * (s.source_extent(n) + extra),
                ceil_div(s.periods, n) * n,
            )
            for n in _shares(s.periods, most_spots)
        ]
        # A run costs about a sector besides its own elements.
        for s, extra in zip(
            tile.sweeps, (0, 0, 16 * (form.layout == "channels_first")), strict=True
        )
    ]
    for depth, height, width in product(*sides):
        spots = depth[1] * height[1] * width[1]
        shape = depth[0], height[0], width[0]
        whole = all(n == sweep.periods for n, sweep in zip(shape, tile.sweeps, strict=True))
        cost = depth[2] * height[2] * width[2] * (depth[3] * height[3] * width[3]) ** 2
        for samples in _shares(form.batch, most_spots // spots) if whole else [1]:
            if samples * spots <= most_spots or shape == (1, 1, 1):
                size = round(2 * log2(samples * spots))
                entry = cost * ceil_div(form.batch, samples) * samples, (samples, *shape)
                best[size] = min(best.get(size, entry), entry)
    return [shape for _, shape in best.values()] or [(1, 1, 1, 1)]


def _channel_counts(tile: Tile) -> list[int]:
    total, item_bytes = tile.channels, ITEM_BYTES[tile.form.dtype]
    if tile.form.layout == "channels_first":
        return [count for count in (1, 2, 4, 8, 16, 32, 64, 128) if count <= total]
    # Whole sectors where they divide the channels, and few idle lanes.
    step = max(tile.vector, (32 if total * item_bytes % 32 == 0 else 16) // item_bytes)
    counts = {step * n for n in (1, 2, 3, 4, 6, 8, 16)} | {total}
    counts = {count for count in counts if count <= min(total, 128 * tile.vector)}
    tight = sorted(count for count in counts if -total % count <= 0.15 * total)
    return tight or sorted(counts)[:1]


def _schedules(tile: Tile, source: View, tiled: View) -> Iterator[Schedule]:
    gradient, channels_last = tile.form.result == "w", tile.form.layout == "channels_last"
    interleaved = prod(sweep.interleaved for sweep in tile.sweeps)
    groups = min(tile.chunks, 32) if gradient else 1
    buffering = [0] if gradient or (channels_last and tile.seat_threads == 1) else [0, 1]
    shapes = _box_shapes(tile, 1024)
    all_spots = tile.form.batch * prod(s.periods for s in tile.sweeps) * interleaved
    for channels, shape in product(_channel_counts(tile), shapes):
        spots = ceil_div(prod(shape) * interleaved, tile.seat_tiles)
        lanes = channels // tile.vector * groups * tile.seat_threads
        if (
            not channels_last
            and channels > 1
            and shape[1:] != tuple(s.periods for s in tile.sweeps)
        ):
            continue
        small = min(96, all_spots * tile.channels // tile.vector // 256)
        if spots * lanes < small or (spots * lanes > 2048 * groups and prod(shape) > 1):
            continue
        turns = {
            ceil_div(spots, max(1, threads // lanes))
            for threads in (128, 256, 384)[: 2 + (groups > 1)]
        }
        for slots, stages, buffered in product(
            {ceil_div(spots, n) for n in turns}, (1, 2, 0), buffering
        ):
            if (
                stages
                or (slots == spots and not buffered and tile.seat_threads == 1)
                or prod(shape) == 1
            ):
                p = Parameters(*tile.shape, channels, *shape, slots, stages, buffered, 1)  # type: ignore[call-arg]
                yield Schedule(tile, p, source, tiled)
