"""The forward and data-gradient contractions: how pixels.cu is laid out for a layer."""

from itertools import accumulate, product
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from convkernels.algorithms.implicit_gemm.cost import Demand, Work
from convkernels.algorithms.implicit_gemm.crew import Crew, has_warpgroups
from convkernels.algorithms.implicit_gemm.geometry import UNIT_BYTES, Tile, ceil_div
from convkernels.algorithms.implicit_gemm.outlet import Outlet
from convkernels.algorithms.implicit_gemm.patch import Patch
from convkernels.algorithms.implicit_gemm.weights import GATHER_REGISTERS, Share, Weights
from convkernels.errors import Unavailable
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.epilogue import epilogue_arguments, epilogue_constants

if TYPE_CHECKING:
    from convkernels.algorithms.implicit_gemm.pixel_family import PixelLayer

# About so many unrolled instructions compile in half a second.
_UNROLLED = 600


class PixelKnobs(NamedTuple):
    tile_n: int
    tile_d: int
    tile_h: int
    tile_w: int
    warp_rows: int
    """Warps that share out a tile's pixels."""
    warp_columns: int
    """Warps that share out a group's result channels."""
    columns: int
    """A warp's result channels, in eights."""
    groups: int
    """A block's groups, each with warps of its own."""
    units: int
    """Of each group's summed channels, at a time."""
    depth: int
    """How many tiles or chunks are in flight or in use."""
    weights: int
    """Bit 0: they travel with each chunk. Bit 1: a first kernel lays them out for the blocks."""
    fold: int
    loaders: int
    """Further warps that only load."""
    warpgroups: int

    @property
    def tile(self) -> Tile:
        return self.tile_n, self.tile_d, self.tile_h, self.tile_w


class PixelTiling:
    def __init__(self, layer: "PixelLayer", knobs: PixelKnobs) -> None:
        self.layer, self.knobs = layer, knobs
        self.image = image = layer.image(knobs.fold)
        warpgroups, columns = bool(knobs.warpgroups), 8 * knobs.warp_columns * knobs.columns
        if knobs.groups > image.groups or knobs.units > image.units:
            raise Unavailable("the block is larger than the layer")
        if warpgroups and (knobs.warp_rows % 4 or not has_warpgroups(layer.form, layer.target)):
            raise Unavailable("needs Hopper, 16-bit floats and whole warpgroups")
        if image.fold > 1 and knobs.units < image.units:
            raise Unavailable("a folded window is summed at once")
        self.warps = knobs.warp_rows * knobs.warp_columns * knobs.groups
        self.row_tiles = ceil_div(prod(knobs.tile), 16 * knobs.warp_rows)
        self.batch = max(1, 4 // self.row_tiles) if warpgroups else 1
        self.repeats, self.steps = self._roll(layer.phase_taps[image.fold])
        self.patch = Patch(image, knobs.tile, knobs.groups, knobs.units)
        copies = self.patch.copy_bytes > 0
        self.crew = crew = Crew(
            layer.target, self.warps, knobs.loaders, knobs.depth, copies, warpgroups
        )
        self.patch.hold(crew.movers, crew.in_flight)
        share = Share(knobs.groups, columns, knobs.units)
        self.weights = Weights(
            layer.filter, image, share, knobs.weights, warpgroups, layer.weights_fit
        )
        self.outlet = Outlet(layer.result, knobs.tile, knobs.groups, columns, crew.workers)
        self._allot_shared_memory()

        chunked, held = self.weights.chunks > 1, self.patch.registers
        sums = 4 * self.row_tiles * knobs.columns
        sums *= layer.live_phases if chunked or self.staged_at < 0 else 1
        operands = 8 * self.row_tiles * self.batch if warpgroups else 2 * knobs.columns + 12
        working = sums + operands + 2 * self.row_tiles
        if not self.weights.copied:
            held += GATHER_REGISTERS * self.weights.stream
            working = max(working, GATHER_REGISTERS)
        resident = crew.most_resident(working, held, knobs.depth > 1 or chunked, self.shared_units)
        teams = ceil_div(image.groups, knobs.groups) * ceil_div(layer.result.channels, columns)
        tiles = prod(image.tile_counts(knobs.tile))
        self.schedule = crew.schedule(teams, tiles, resident, resident)

    def _roll(self, phase_taps: list[int]) -> tuple[int, int]:
        """How often a loop repeats the unrolled steps, and how many steps that makes in all."""
        knobs = self.knobs
        each = (self.row_tiles + 1) * (6 if knobs.warpgroups else knobs.columns + 1)
        for repeats in self.image.periods:
            steps = sum([(taps // repeats * knobs.units + 1) // 2 for taps in phase_taps])
            if steps * each <= _UNROLLED or steps <= 9:
                break
        if steps * each > 4 * _UNROLLED:
            raise Unavailable("would take too long to compile")
        return repeats, repeats * steps

    def _allot_shared_memory(self) -> None:
        """Stages first, then weights that stay, then the tile of results. All in units."""
        stages, weights, staged = self.crew.stages, self.weights, self.outlet.size
        patch = ceil_div(self.patch.size, 8) * 8
        stage = patch + weights.stream * weights.size
        in_place = stages * max(stage, staged) < stages * stage + staged
        in_place &= self.layer.live_phases == 1 or weights.chunks > 1
        self.stage_units = ceil_div(max(stage, staged * in_place), 8) * 8
        end = stages * self.stage_units
        self.weights_at = patch if weights.stream else end
        end += 0 if weights.stream else weights.chunks * weights.size
        self.staged_at = -1 if in_place else end
        self.shared_units = end + (0 if in_place else staged)
        # compute-sanitizer takes the half-empty last step of a warpgroup to be a whole one.
        self.shared_units += 8 * self.knobs.columns * self.knobs.warpgroups

    def demand(self) -> Demand:
        knobs, weights, crew = self.knobs, self.weights, self.crew
        steps = self.steps * self.warps
        tiles = steps * self.row_tiles * knobs.columns
        pixels = steps * 4 * self.row_tiles * self.patch.conflicts
        if knobs.warpgroups:
            sums = Work(
                group_mmas=tiles * max(1, 5 / knobs.columns),
                batches=self.steps / self.batch + self.repeats * self.layer.live_phases,
                pipe=pixels + tiles / 2,
                instructions=steps * (4 + 2 * self.row_tiles),
            )
        else:
            pipe = pixels + steps * 2 * knobs.columns
            issued = tiles + pipe * (2.3 if self.image.per_unit == 4 else 0.3)
            sums = Work(mmas=tiles, pipe=pipe, instructions=issued)
        item = Work(instructions=30 * self.warps, items=1, barriers=1 + (crew.stages == 1))
        tile = (
            sums.plus(item).plus(self.patch.work()).times(weights.chunks).plus(self.outlet.work())
        )
        once = Work(trips=knobs.depth > 1)
        if weights.stream:
            tile = tile.plus(weights.work(crew.movers))
        else:
            once = once.plus(weights.work(crew.workers))
        return Demand(
            self.schedule, tile, once, self.layer.nbytes, 4 * weights.relaid * weights.view.nbytes
        )

    def launch(self, program: Program) -> None:
        layer, knobs, plan = self.layer, self.knobs, self.schedule
        if plan.tiles * self.weights.chunks >= 2**30:
            raise Unavailable("has too many tiles")
        tensors = self.image.view, self.weights.source(program), layer.result.view
        constants: dict[str, Constant] = {
            "Element": layer.form.dtype,
            "WIDE": max(view.span for view in (*tensors, layer.filter)) >= 2**30,
            "SOURCE": self.patch.numbers(),
            "TILES": self.image.tile_counts(knobs.tile)[1:],
            "WARP_ROWS": knobs.warp_rows,
            "WARP_COLUMNS": knobs.warp_columns,
            "ROW_TILES": self.row_tiles,
            "COLUMN_TILES": knobs.columns,
            "BATCH": self.batch,
            "STAGE_UNITS": self.stage_units,
            "WEIGHTS_AT": self.weights_at,
            "STAGED_AT": self.staged_at,
            **self.crew.constants(plan),
            **self.weights.constants(),
            **self.outlet.constants(),
            **self._steps(),
            **epilogue_constants(layer.form),
        }
        program.launch(
            Kernel(Path(__file__).with_name("pixels.cu"), "implicit_gemm", constants),
            [plan.teams * plan.walkers],
            [self.crew.threads],
            *(*tensors, plan.tiles, plan.walkers),
            *epilogue_arguments(layer.form, layer.views),
            shared_bytes=self.shared_units * UNIT_BYTES,
        )

    def _steps(self) -> dict[str, Constant]:
        """For each phase, the units to sum: where they lie in the patch and among the weights."""
        reaches, units = self.image.reaches, self.knobs.units
        phases: dict[tuple[int, ...], list[tuple[int, int]]] = {
            phase: [] for phase in product(*(range(reach.phases) for reach in reaches))
        }
        taps = product(*(zip(reach.offsets, reach.lands, strict=True) for reach in reaches))
        for tap, ((d, phase_d), (h, phase_h), (w, phase_w)) in enumerate(taps):
            places = (
                (self.patch.place(d, h, w, unit), (tap * units + unit) * self.weights.pitch)
                for unit in range(units)
            )
            phases[phase_d, phase_h, phase_w] += places
        first, *_ = phases.values()
        period = 0, 0
        if self.repeats > 1:
            length = len(first) // self.repeats
            period = first[length][0] - first[0][0], first[length][1] - first[0][1]
            del first[length:]
        paired = [places + [(-1, -1)] * (len(places) % 2) for places in phases.values()]
        patch, weights = zip(*(place for places in paired for place in places), strict=True)
        return {
            "PATCH_PLACES": patch,
            "WEIGHT_PLACES": weights,
            "PHASE_STARTS": tuple(accumulate((len(places) // 2 for places in paired), initial=0)),
            "REPEATS": self.repeats,
            "PATCH_PERIOD": period[0],
            "WEIGHT_PERIOD": period[1],
        }
