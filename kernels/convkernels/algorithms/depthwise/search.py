"""The schedules worth timing for a form: tiles first, then a descent through blocks of each."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import log2, prod
from typing import NamedTuple

from convkernels.algorithms.depthwise import boxes, cost
from convkernels.algorithms.depthwise.schedule import Parameters, Schedule
from convkernels.algorithms.depthwise.sweep import ceil_div
from convkernels.algorithms.depthwise.tile import Tile
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.vocabulary import ITEM_BYTES

_TILES, _DESCENTS = 20, 8
_MOST_SPOTS = 1024
_NEIGHBOUR_MARGIN, _NO_WORKSPACE_MARGIN = 1.15, 25
# The model errs most between kinds of schedule, so each trait that is already on the list costs.
_REPEAT_PENALTY = 0.015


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
    turns: float
    """The tiles of a box for each seat."""
    stages: int
    buffered: int


@lru_cache(maxsize=64)
def shortlist(kind: type[Tile], form: Form, gpu: cost.Gpu, count: int) -> list[Estimate]:
    """Likeliest winner first."""
    spaces = [_Space(tile, gpu) for tile in _tiles(kind, form)]
    spaces.sort(key=_Space.start)
    for space in spaces[:_DESCENTS]:
        space.descend()
    pool = [estimate for space in spaces for estimate in space.estimates.values() if estimate]
    found = _varied(pool, gpu, count)
    if form.result == "w" and found and all(e.run < e.schedule.box_count for e in found):
        # One that needs no workspace, if there are channels enough to keep a fair part of the GPU busy.
        widest = sorted(pool, key=lambda e: (-e.schedule.channel_blocks, e.time_us))[:24]
        whole = filter(None, [_estimate(e.schedule, gpu, e.schedule.box_count) for e in widest])
        bearable = [e for e in whole if e.time_us < _NO_WORKSPACE_MARGIN * found[0].time_us]
        found += _varied(bearable, gpu, 1, whole=True)
    return found


def neighbours(schedule: Schedule, gpu: cost.Gpu) -> list[Parameters]:
    """Other runs, which need no compiling, and a stage more or less, unless clearly slower."""
    p, load = schedule.parameters, cost.load(schedule, gpu, exact=True)
    if not load:
        return []
    found = [
        Estimate(cost.time_us(load, run, gpu), schedule, run, True)
        for run in _runs(load, gpu, (1, 2, 3, 6))
    ]
    for stages in {max(1, p.stages - 1), min(4, p.stages + 1)} - {p.stages}:
        other = replace(schedule, parameters=p._replace(stages=stages))
        found += filter(None, [_estimate(other, gpu, exact=True)])
    limit_us = _NEIGHBOUR_MARGIN * cost.time_us(load, p.run, gpu)
    return [e.parameters for e in found if e.time_us <= limit_us and e.parameters != p]


def _estimate(
    schedule: Schedule, gpu: cost.Gpu, run: int = 0, exact: bool = False
) -> Estimate | None:
    """With the best run, unless one is given. None if the schedule does not fit."""
    load = cost.load(schedule, gpu, exact) if schedule.fits else None
    if not load:
        return None
    time_us, run = min(
        (cost.time_us(load, n, gpu), n) for n in ([run] if run else _runs(load, gpu))
    )
    return Estimate(time_us, schedule, run, exact)


def _runs(load: cost.Load, gpu: cost.Gpu, waves: tuple[int, ...] = (1, 3)) -> set[int]:
    """The runs that matter are those that just fill the GPU once or a few times over."""
    schedule = load.schedule
    count, columns = schedule.box_count, schedule.channel_blocks * schedule.chunk_blocks
    room = load.resident * gpu.sm_count
    runs = {ceil_div(count, max(1, n * room // columns)) for n in waves}
    return runs | {count if schedule.form.result == "w" else 1}


def _varied(pool: list[Estimate], gpu: cost.Gpu, count: int, whole: bool = False) -> list[Estimate]:
    """The best estimates, made exact on the way, with some variety among them."""

    def traits(estimate: Estimate) -> set[object]:
        p, size = estimate.schedule.parameters, prod(estimate.schedule.box_size)
        tile = {p.shape, (p.tile_h, p.tile_w, "tile"), (p.vector, "vector")}
        return {
            *tile,
            (p.stages, p.buffered),
            (p.channels, "channels"),
            round(log2(size * p.channels)),
        }

    waiting = [
        (estimate, traits(estimate))
        for estimate in sorted(pool, key=lambda e: e.time_us)[: 16 * count]
    ]
    repeats = [0] * len(waiting)
    found: list[Estimate] = []
    while waiting and len(found) < count:
        scores = [
            e.time_us * (1 + _REPEAT_PENALTY * n)
            for (e, _), n in zip(waiting, repeats, strict=True)
        ]
        best = scores.index(min(scores))
        (estimate, its), repeated = waiting.pop(best), repeats.pop(best)
        if estimate.exact:
            found.append(estimate)
            repeats = [n + len(its & other) for (_, other), n in zip(waiting, repeats, strict=True)]
        elif exact := _estimate(estimate.schedule, gpu, estimate.run * whole, exact=True):
            waiting.append((exact, its))
            repeats.append(repeated)
    return found


def _tiles(kind: type[Tile], form: Form) -> list[Tile]:
    """The cheapest tiles in instructions, from each class of size and vector width."""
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
        each = work.instructions + 3 * work.products + 2 * (work.source_reads + work.tile_accesses)
        sort = tile.vector, round(log2(work.code)), tile.registers > 128, grains[0] > 1
        classes.setdefault(sort, []).append(
            (count * each * (1 + tile.registers / 600 + work.code / 15000), tile)
        )
    best = [
        (price * (1 + 0.2 * rank), tile)
        for members in classes.values()
        for rank, (price, tile) in enumerate(sorted(members, key=lambda pair: pair[0])[:4])
    ]
    return [tile for _, tile in sorted(best, key=lambda pair: pair[0])[:_TILES]]


class _Space:
    """The blocks that can be made of one tile, and what is known of them so far."""

    def __init__(self, tile: Tile, gpu: cost.Gpu) -> None:
        self.tile, self.gpu, form = tile, gpu, tile.form
        self.views = [boxes.regular(form.views()[role], form.layout) for role in tile.roles]
        self.estimates: dict[Parameters, Estimate | None] = {}
        gradient, self.channels_last = form.result == "w", form.layout == "channels_last"
        self.groups = min(tile.chunks, 32 // tile.seat_threads or 8) if gradient else 1
        self.shapes = _box_shapes(tile)
        buffers = not gradient and (not self.channels_last or tile.seat_threads > 1)
        self.options: dict[str, list[float]] = {
            "channels": [*_channel_counts(tile)],
            "turns": [1, 2, 4],
            "threads": [64, 128, 192, 256, 384],
            "buffered": [0, 1] if buffers else [0],
        }
        lanes = 16 if self.channels_last else 1
        if not self.channels_last:
            lanes = max(
                1,
                128
                // (tile.seat_threads * self.groups * ceil_div(max(self.shapes), tile.seat_tiles)),
            )
            lanes = max(lanes, 8 * (form.views()["x"].strides[1] < 256))
        channels = min(
            _channel_counts(tile), key=lambda n: abs(log2(n / (lanes * min(2, tile.vector))))
        )
        self.choice = Choice(channels, 128 if self.groups == 1 else 256, 1, 2, int(buffers))

    def start(self) -> float:
        lean = self.choice._replace(stages=1, buffered=0)
        self.choice = min(self.choice, lean, key=self._time_us)
        if self._time_us(self.choice) == float("inf"):
            self.choice = lean._replace(
                stages=0, threads=64, channels=int(self.options["channels"][0])
            )
        return self._time_us(self.choice)

    def descend(self) -> None:
        """Blocks that stage their boxes and blocks that do not want different sizes."""
        for stages, passes in (([1, 2, 3], 2), ([0], 1)):
            choice = self.choice._replace(stages=min(max(stages), max(1, self.choice.stages)))
            for field, values in [*(self.options | {"stages": stages}).items()] * passes:
                others = [choice._replace(**{field: value}) for value in values]  # type: ignore[arg-type]
                choice = min(choice, *others, key=self._time_us)

    def _time_us(self, choice: Choice) -> float:
        tile = self.tile
        across = choice.channels // tile.vector * self.groups * tile.seat_threads
        seats = max(1, choice.threads // across)
        wanted = seats * choice.turns * tile.seat_tiles
        spots = min(self.shapes, key=lambda n: wanted / n if n <= wanted else 1.3 * n / wanted)
        rounds = ceil_div(spots, tile.seat_tiles)
        slots = ceil_div(rounds, max(1, round(rounds / seats)))
        p = Parameters(
            *tile.shape,
            choice.channels,
            *self.shapes[spots],
            slots,
            choice.stages,
            choice.buffered,
            1,
        )  # type: ignore[call-arg]
        if p not in self.estimates:
            self.estimates[p] = _estimate(Schedule(tile, p, *self.views), self.gpu)
        estimate = self.estimates[p]
        return estimate.time_us if estimate else float("inf")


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
    if tile.form.layout == "channels_first":
        return [count for count in (1, 2, 4, 8, 16, 32, 64, 128) if count <= total]
    # Whole sectors where they divide the channels, and few idle lanes.
    step = max(tile.vector, (32 if total * item_bytes % 32 == 0 else 16) // item_bytes)
    counts = {step * n for n in (1, 2, 3, 4, 6, 8, 16)} | {total}
    counts = {count for count in counts if count <= min(total, 128 * tile.vector)}
    tight = sorted(count for count in counts if -total % count <= 0.15 * total)
    return tight or sorted(counts)[:1]
