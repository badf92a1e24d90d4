"""The schedules worth timing for a form: tiles first, then a descent through blocks of each."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from math import log2, prod

from convkernels.algorithms.depthwise import blocks, cost
from convkernels.algorithms.depthwise.blocks import Estimate
from convkernels.algorithms.depthwise.schedule import Parameters, Schedule
from convkernels.algorithms.depthwise.tile import Tile
from convkernels.errors import Unavailable
from convkernels.form import Form

_TILES, _DESCENTS = 20, 8
_NEIGHBOUR_MARGIN, _NO_WORKSPACE_MARGIN = 1.15, 25
# The model errs most between kinds of schedule, so each trait that is already on the list costs.
_REPEAT_PENALTY = 0.015


@lru_cache(maxsize=64)
def shortlist(kind: type[Tile], form: Form, gpu: cost.Gpu, count: int) -> list[Estimate]:
    """Likeliest winner first."""
    spaces = [blocks.Blocks(tile, gpu) for tile in _tiles(kind, form)]
    spaces.sort(key=lambda space: space.first_us)
    for space in spaces[:_DESCENTS]:
        space.descend()
    pool = [estimate for space in spaces for estimate in space.estimates.values() if estimate]
    found = _varied(pool, gpu, count)
    if form.result == "w" and found and all(e.run < e.schedule.box_count for e in found):
        # One without workspace, if there are channels enough to keep a fair part of the GPU busy.
        widest = sorted(pool, key=lambda e: (-e.schedule.channel_blocks, e.time_us))[:24]
        whole = filter(
            None, [blocks.estimate(e.schedule, gpu, e.schedule.box_count) for e in widest]
        )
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
        for run in blocks.useful_runs(load, gpu, (1, 2, 3, 6))
    ]
    for stages in {max(1, p.stages - 1), min(4, p.stages + 1)} - {p.stages}:
        other = replace(schedule, parameters=p._replace(stages=stages))
        found += filter(None, [blocks.estimate(other, gpu, exact=True)])
    limit_us = _NEIGHBOUR_MARGIN * cost.time_us(load, p.run, gpu)
    return [e.parameters for e in found if e.time_us <= limit_us and e.parameters != p]


def _traits(estimate: Estimate) -> set[object]:
    p = estimate.schedule.parameters
    size = round(log2(prod(estimate.schedule.box_size) * p.channels))
    tile = {p.shape, ("tile", p.tile_h, p.tile_w), ("vector", p.vector)}
    return {*tile, ("staging", p.stages, p.buffered), ("channels", p.channels), ("size", size)}


def _varied(pool: list[Estimate], gpu: cost.Gpu, count: int, whole: bool = False) -> list[Estimate]:
    """The best estimates, made exact on the way, with some variety among them."""
    waiting = [(e, _traits(e)) for e in sorted(pool, key=lambda e: e.time_us)[: 16 * count]]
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
        elif exact := blocks.estimate(estimate.schedule, gpu, estimate.run * whole, exact=True):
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
