"""The forward and data-gradient contractions: how pixels.cu is laid out for a layer."""

from itertools import accumulate, product
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from convkernels.algorithms.implicit_gemm import cost
from convkernels.algorithms.implicit_gemm.crew import Crew, has_warpgroups
from convkernels.algorithms.implicit_gemm.geometry import UNIT_BYTES, Tile, ceil_div, widest
from convkernels.algorithms.implicit_gemm.patch import Patch, in_sectors
from convkernels.errors import Unavailable
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.copy import copy
from convkernels.steps.epilogue import epilogue_arguments, epilogue_constants
from convkernels.steps.move import Bound
from convkernels.view import View

if TYPE_CHECKING:
    from convkernels.algorithms.implicit_gemm.pixel_family import PixelLayer

# About so many unrolled instructions compile in half a second.
_UNROLLED = 600
_GATHER_REGISTERS = 54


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
    """Bit 0: they travel with each chunk. Bit 1: a first kernel makes them fit for cp.async."""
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
        self.warps = knobs.warp_rows * knobs.warp_columns * knobs.groups
        self.pixels = prod(knobs.tile)
        self.row_tiles = ceil_div(self.pixels, 16 * knobs.warp_rows)
        self.columns = 8 * knobs.warp_columns * knobs.columns
        self.chunks = ceil_div(image.units, knobs.units)
        self.stream, self.relay = bool(knobs.weights & 1), bool(knobs.weights & 2)
        self.relay &= not layer.weights_fit
        self.repeats, self.steps = self._roll(layer.phase_taps[image.fold])
        if knobs.groups > image.groups or knobs.units > image.units:
            raise Unavailable("the block is larger than the layer")
        if knobs.warpgroups and (
            knobs.warp_rows % 4 or not has_warpgroups(layer.form, layer.target)
        ):
            raise Unavailable("needs Hopper, 16-bit floats and whole warpgroups")
        if image.fold > 1 and (self.chunks > 1 or self.relay):
            raise Unavailable("a folded window is summed at once")
        if self.relay and layer.merge > 1:
            raise Unavailable("merged groups keep their layout")
        self.copies_weights = self.relay or (layer.weights_fit and image.fold == 1)
        copies, warpgroups = image.copy_bytes > 0, bool(knobs.warpgroups)
        self.crew = crew = Crew(
            layer.target, self.warps, knobs.loaders, knobs.depth, copies, warpgroups
        )
        self.patch = Patch(
            image, knobs.tile, knobs.groups, knobs.units, crew.movers, crew.in_flight
        )
        self._allot_shared_memory()

        sums = 4 * self.row_tiles * knobs.columns
        if self.chunks > 1 or self.staged_at < 0:
            sums *= layer.live_phases
        operands = 10 * self.row_tiles if warpgroups else 2 * (self.row_tiles + knobs.columns) + 12
        held = self.patch.registers
        if not self.copies_weights:
            held += _GATHER_REGISTERS * self.stream
            operands = max(operands, _GATHER_REGISTERS - sums)
        at_once = knobs.depth > 1 or self.chunks > 1
        resident = crew.most_resident(sums + operands, held, at_once, self.shared_units)
        teams = ceil_div(image.groups, knobs.groups) * ceil_div(layer.channels, self.columns)
        self.schedule = crew.schedule(
            teams, prod(image.tile_counts(knobs.tile)), resident, resident
        )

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
        layer, knobs = self.layer, self.knobs
        columns, summed = knobs.groups * self.columns, self.image.taps * knobs.units
        if knobs.warpgroups:
            pitch = columns + (knobs.warpgroups == 1)
            self.column_pitch, self.weight_pitch, self.weight_units = 1, pitch, summed * pitch
        else:
            self.column_pitch, self.weight_pitch = summed | 1, 1
            self.weight_units = columns * self.column_pitch
        self.weight_units = ceil_div(self.weight_units, 8) * 8
        # Fragments are staged eight pixels by four pairs of channels at a time. An odd pitch, in
        # units of what that covers of a row, spreads them over all banks.
        lines, length = self.pixels * layer.phases, knobs.groups * self.columns
        if layer.planar:
            lines, length = length, lines
        grain = UNIT_BYTES // layer.staged_bytes
        grain = grain if layer.planar else max(grain, 8)
        self.staged_pitch = (ceil_div(length, grain) | 1) * grain
        staged = lines * self.staged_pitch * layer.staged_bytes // UNIT_BYTES

        patch = ceil_div(self.patch.size, 8) * 8
        stage = patch + self.stream * self.weight_units
        in_place = self.crew.stages * max(stage, staged) < self.crew.stages * stage + staged
        in_place &= layer.live_phases == 1 or self.chunks > 1
        self.stage_units = ceil_div(max(stage, staged * in_place), 8) * 8
        end = self.crew.stages * self.stage_units
        self.weights_at = patch if self.stream else end
        end += 0 if self.stream else self.chunks * self.weight_units
        self.staged_at = -1 if in_place else end
        self.shared_units = end + (0 if in_place else staged)

    @property
    def result_vector(self) -> int:
        layer, knobs = self.layer, self.knobs
        if layer.planar:
            return widest(layer.result, 4, knobs.tile_w * self.image.reaches[2].phases)
        return widest(layer.result, 1, layer.channels, self.columns)

    def estimate_us(self) -> float:
        layer = self.layer
        relay_us = 3 + layer.filter.nbytes / 5e5 if self.relay else 0
        return relay_us + cost.estimate_us(layer.target, self.schedule, *self.work(), layer.nbytes)

    def work(self) -> tuple[cost.Work, cost.Work]:
        layer, knobs, patch, chunks = self.layer, self.knobs, self.patch, self.chunks
        steps = self.steps * chunks * self.warps
        mmas = steps * self.row_tiles * knobs.columns
        pixels = steps * 4 * self.row_tiles * patch.conflicts
        columns = mmas / 2 if knobs.warpgroups else steps * 2 * knobs.columns
        issued = (
            steps * (6 + 2 * self.row_tiles) if knobs.warpgroups else mmas + (pixels + columns) / 3
        )
        issued += 2 * (pixels + columns) if layer.form.dtype == "float32" else 0

        item, channels = layer.result.item_bytes, knobs.groups * min(self.columns, layer.channels)
        results = self.pixels * layer.phases * channels
        fragments = self.row_tiles * knobs.columns * layer.phases * self.warps
        stores = results / self.result_vector / 32
        run = channels * item
        if layer.planar:
            run = knobs.tile_w * self.image.reaches[2].phases * item
            run *= knobs.tile_h if knobs.tile_w >= self.image.grid[3] else 1
        elif channels == layer.result.shape[1]:
            run *= knobs.tile_w
        pitch = layer.result.strides[3 if layer.planar else 4] * item
        written = results * item * in_sectors(run, pitch) / run

        units = self.weight_units * chunks
        weights = cost.Work(0, units / 4, 0, 0.7 * units, units * UNIT_BYTES)
        if not self.copies_weights:
            threads = self.crew.movers if self.stream else self.crew.workers
            trips = chunks * ceil_div(self.weight_units, 6 * threads)
            weights = cost.Work(0, 1.2 * units, 0, 2.5 * units, units * UNIT_BYTES, trips)
        staging = fragments * (2 + 2 * layer.planar) + stores * max(
            2, self.result_vector * item / 2
        )
        tile = cost.Work(
            cost.tensor_cycles(mmas, knobs.columns, bool(knobs.warpgroups)),
            pixels + columns + chunks * patch.pipe_cycles + staging,
            issued + 30 * chunks * self.warps + fragments * (5 + 4 * layer.planar) + 36 * stores,
            chunks * patch.instructions,
            chunks * patch.sector_bytes + 1.3 * written,
            chunks * cost.waits(self.crew.depth, patch.batches),
            chunks * (1 + (self.crew.stages == 1)) + 2,
        )
        start = cost.Work(waits=knobs.depth > 1)
        return (tile.plus(weights), start) if self.stream else (tile, start.plus(weights))

    def launch(self, program: Program) -> None:
        layer, knobs, plan = self.layer, self.knobs, self.schedule
        if plan.tiles * self.chunks >= 2**30:
            raise Unavailable("has too many tiles")
        weights = self._relaid(program) if self.relay else layer.filter
        wide = max(view.span for view in (self.image.view, layer.result, weights)) >= 2**30
        constants: dict[str, Constant] = {
            "Element": layer.form.dtype,
            "WIDE": wide,
            **self.crew.constants(plan),
            "SOURCE": self.patch.numbers(),
            "TILES": self.image.tile_counts(knobs.tile)[1:],
            "WARP_ROWS": knobs.warp_rows,
            "WARP_COLUMNS": knobs.warp_columns,
            "ROW_TILES": self.row_tiles,
            "COLUMN_TILES": knobs.columns,
            "CHUNKS": self.chunks,
            "STAGE_UNITS": self.stage_units,
            "PHASES": tuple(reach.phases for reach in self.image.reaches),
            "PLANAR_RESULT": layer.planar,
            "RESULT_CHANNELS": layer.channels,
            "RESULT_SIZE": layer.result.shape[2:],
            "RESULT_STRIDE": layer.result.strides,
            "RESULT_VECTOR": self.result_vector,
            "STAGED_AT": self.staged_at,
            "STAGED_PITCH": self.staged_pitch,
            **self._weight_constants(weights),
            **self._steps(),
            **epilogue_constants(layer.form),
        }
        program.launch(
            Kernel(Path(__file__).with_name("pixels.cu"), "implicit_gemm", constants),
            [plan.teams * plan.walkers],
            [self.crew.threads],
            *(self.image.view, weights, layer.result, plan.tiles, plan.walkers),
            *epilogue_arguments(layer.form, layer.views),
            shared_bytes=self.shared_units * UNIT_BYTES,
        )

    def _relaid(self, program: Program) -> View:
        """A copy of the filter whose summed channels are contiguous, and fill whole units."""
        source, length = self.layer.filter, self.image.units * self.image.per_unit
        padded = source.narrow(2, 0, length)
        target = program.scratch(source.dtype, padded.shape, (0, 1, 3, 2))
        copy(program, padded, target, zero=[Bound.on(4, {2: 1}, 0, source.shape[2])])
        return target

    def _weight_constants(self, weights: View) -> dict[str, Constant]:
        image, (group, kept, summed, tap) = self.image, weights.strides
        counts = self.columns, image.taps, self.knobs.units
        apart = kept, abs(tap) * image.fold, summed * image.per_unit
        order = sorted(range(3), key=apart.__getitem__)
        return {
            "TAPS": image.taps,
            "MERGE": self.layer.merge,
            "STREAM": self.stream,
            "COPY_WEIGHTS": self.copies_weights,
            "WEIGHTS_AT": self.weights_at,
            "WEIGHT_UNITS": self.weight_units,
            "COLUMN_PITCH": self.column_pitch,
            "WEIGHT_PITCH": self.weight_pitch,
            "WEIGHT_ORDER": tuple(
                prod(counts[j] for j in order[: order.index(i)]) for i in range(3)
            ),
            "WEIGHT_GROUP_STRIDE": group,
            "WEIGHT_KEPT_STRIDE": kept,
            "WEIGHT_SUMMED_STRIDE": summed,
            "WEIGHT_TAP_STRIDE": tap,
        }

    def _steps(self) -> dict[str, Constant]:
        """For each phase, the units to sum: where they lie in the patch and among the weights."""
        reaches, units = self.image.reaches, self.knobs.units
        phases: dict[tuple[int, ...], list[tuple[int, int]]] = {
            phase: [] for phase in product(*(range(reach.phases) for reach in reaches))
        }
        taps = product(*(zip(reach.offsets, reach.lands, strict=True) for reach in reaches))
        for tap, ((d, phase_d), (h, phase_h), (w, phase_w)) in enumerate(taps):
            places = (
                (self.patch.place(d, h, w, unit), (tap * units + unit) * self.weight_pitch)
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
