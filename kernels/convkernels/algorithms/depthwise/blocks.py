"""The search for a good block of threads and box of tiles, for one shape of tile."""

from functools import lru_cache
from itertools import product
from math import inf, log2, prod
from typing import NamedTuple

from convkernels.algorithms.depthwise import boxes, cost
from convkernels.algorithms.depthwise.banks import SECTOR_BYTES
from convkernels.algorithms.depthwise.schedule import Parameters, Schedule, most_threads
from convkernels.algorithms.depthwise.tile import MOST_FILTER_BYTES, Tile
from convkernels.steps.division import ceil_div
from convkernels.vocabulary import ITEM_BYTES

_MOST_SPOTS, _MOST_LANES = 1024, 384


class Estimate(NamedTuple):
    time_us: float
    schedule: Schedule
    run: int
    exact: bool

    @property
    def parameters(self) -> Parameters:
        return self.schedule.parameters._replace(run=self.run)


class Choice(NamedTuple):
    """A block, in terms that keep their meaning when one of the others changes."""

    channels: int
    threads: int
    turns: int
    """The tiles of a box for each seat."""
    stages: int
    buffered: int


def estimate(
    schedule: Schedule, gpu: cost.Gpu, run: int = 0, exact: bool = False
) -> Estimate | None:
    """With the best run, unless one is given. None if the schedule does not fit."""
    load = cost.load(schedule, gpu, exact) if schedule.fits else None
    if not load:
        return None
    time_us, run = min(
        (cost.time_us(load, n, gpu), n) for n in ([run] if run else useful_runs(load, gpu))
    )
    return Estimate(time_us, schedule, run, exact)


def useful_runs(load: cost.Load, gpu: cost.Gpu, waves: tuple[int, ...] = (1, 3)) -> set[int]:
    """The runs that matter are those that just fill the GPU once or a few times over."""
    schedule = load.schedule
    count, columns = schedule.box_count, schedule.channel_blocks * schedule.chunk_blocks
    room = load.resident * gpu.sm_count
    runs = {ceil_div(count, max(1, n * room // columns)) for n in waves}
    return runs | {count if schedule.form.result == "w" else 1}


class Blocks:
    """The blocks that can be made of one tile, and the estimates of those that were looked at."""

    def __init__(self, tile: Tile, gpu: cost.Gpu) -> None:
        self.tile, self.gpu, form = tile, gpu, tile.form
        self.estimates: dict[Parameters, Estimate | None] = {}
        self._views = [boxes.regular(form.views()[role], form.layout) for role in tile.roles]
        self._shapes, self._channels = _box_shapes(tile), _channel_counts(tile)
        gradient, banded = form.result == "w", tile.seat_threads > 1
        # The chunks side by side. Channels-last warps need a block's room for their channels.
        most_groups = (1 if form.layout == "channels_last" else 6) if banded else 32
        groups = min(tile.chunks, most_groups) if gradient else 1
        self._lane_threads = groups * tile.seat_threads
        # Threads that hold channels-last tiles write whole sectors, if a pixel is made of them.
        pixel_bytes = tile.channels * ITEM_BYTES[form.result_dtype]
        scatters = banded or form.layout == "channels_first" or pixel_bytes % SECTOR_BYTES > 0
        self._buffers = scatters and not gradient
        self._start = self._first_choice()
        self.first_us = self._time_us(self._start)

    def descend(self) -> None:
        """One field at a time, for blocks that stage their boxes and then for those that don't."""
        for stages, passes in (([1, 2, 3], 2), ([0], 1)):
            choice = self._start._replace(stages=min(stages[-1], max(1, self._start.stages)))
            options = {
                "channels": self._channels,
                "turns": [1, 2, 4],
                "threads": [64, 128, 192, 256, 384],
                "buffered": [0, 1] if self._buffers else [0],
                "stages": stages,
            }
            for field, values in [*options.items()] * passes:
                others = [choice._replace(**{field: value}) for value in values]
                choice = min(choice, *others, key=self._time_us)

    def _first_choice(self) -> Choice:
        """The usual block, or else one that fits."""
        tile = self.tile
        if tile.form.layout == "channels_last":
            wanted = 16 * min(2, tile.vector)
        else:
            # Small planes come several at a time, to fill a block and to lengthen its runs.
            plane_threads = self._lane_threads * ceil_div(max(self._shapes), tile.seat_tiles)
            wanted = max(128 // plane_threads, 8 if prod(tile.form.along("x")) < 256 else 1)
        channels = min(self._channels, key=lambda count: abs(log2(count / wanted)))
        threads = 256 if self._lane_threads > tile.seat_threads else 128
        usual = Choice(channels, threads, turns=1, stages=2, buffered=int(self._buffers))
        best = min(usual, usual._replace(stages=1, buffered=0), key=self._time_us)
        return best if self._time_us(best) < inf else Choice(self._channels[0], 64, 1, 0, 0)

    def _time_us(self, choice: Choice) -> float:
        tile = self.tile
        seats = max(1, choice.threads // (choice.channels // tile.vector * self._lane_threads))
        wanted = seats * choice.turns * tile.seat_tiles
        spots = min(self._shapes, key=lambda n: wanted / n if n <= wanted else 1.3 * n / wanted)
        rounds = ceil_div(spots, tile.seat_tiles)
        slots = ceil_div(rounds, max(1, round(rounds / seats)))
        block = choice.channels, *self._shapes[spots], slots, choice.stages, choice.buffered
        p = Parameters._make([*tile.shape, *block, 1])
        if p not in self.estimates:
            self.estimates[p] = estimate(Schedule(tile, p, *self._views), self.gpu)
        found = self.estimates[p]
        return found.time_us if found else inf


@lru_cache(maxsize=256)
def _shares(total: int, most: int) -> list[int]:
    """Sizes of the parts into which `total` splits about evenly."""
    sizes = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
    return sorted({ceil_div(total, ceil_div(total, size)) for size in sizes if size <= most})


def _box_shapes(tile: Tile) -> dict[int, tuple[int, ...]]:
    """By their tiles: for each size, within a third, the shape that reads and wastes the least."""
    form, whole = tile.form, tuple(sweep.periods for sweep in tile.sweeps)
    interleaved = prod(sweep.interleaved for sweep in tile.sweeps)
    # A run costs about a sector besides its own elements.
    extras = 0, 0, 16 * (form.layout == "channels_first")
    sides = []
    for sweep, extra in zip(tile.sweeps, extras, strict=True):
        prices = {}
        for n in _shares(sweep.periods, _MOST_SPOTS):
            count = ceil_div(sweep.periods, n)
            prices[n] = count * (sweep.source_extent(n) + extra) * (count * n) ** 2
        sides.append(prices)
    best: dict[int, tuple[float, tuple[int, ...]]] = {}
    for shape in product(*sides):
        spots = prod(shape) * interleaved
        if spots > max(_MOST_SPOTS, interleaved):
            continue
        price = sides[0][shape[0]] * sides[1][shape[1]] * sides[2][shape[2]]
        for samples in _shares(form.batch, max(1, _MOST_SPOTS // spots)) if shape == whole else [1]:
            # Whole warps of tiles leave no thread idle.
            idle = 1 + -(samples * spots) % 16 / (samples * spots + 16)
            entry = price * ceil_div(form.batch, samples) * samples * idle**2, (samples, *shape)
            size = round(2.5 * log2(samples * spots))
            best[size] = min(best.get(size, entry), entry)
    return {prod(shape) * interleaved: shape for _, shape in best.values()}


def _channel_counts(tile: Tile) -> list[int]:
    total, item_bytes = tile.channels, ITEM_BYTES[tile.form.dtype]
    lanes = min(_MOST_LANES, most_threads(tile) // tile.seat_threads)
    if tile.form.result != "w" and tile.filter_pitch:
        lanes = min(lanes, MOST_FILTER_BYTES // (4 * tile.filter_pitch))
    most = min(total, max(1, lanes) * tile.vector)
    if tile.form.layout == "channels_first":
        return [count for count in (1, 2, 4, 8, 16, 32, 64, 128) if count <= most]
    # Whole sectors where they divide the channels, and few idle lanes.
    step = max(tile.vector, (32 if total * item_bytes % 32 == 0 else 16) // item_bytes)
    counts = sorted({step * n for n in (1, 2, 3, 4, 6, 8, 16)} | {total})
    if total * item_bytes % SECTOR_BYTES == 0:
        most = min(most, 128 * tile.vector)
    counts = [count for count in counts if count <= most] or [most]
    return [count for count in counts if -total % count <= 0.15 * total] or counts[:1]
