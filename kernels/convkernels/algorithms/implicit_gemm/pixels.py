"""The forward and data-gradient contractions: how pixels.cu is laid out for a layer."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from convkernels.algorithms.implicit_gemm.cost import Demand, Work
from convkernels.algorithms.implicit_gemm.crew import Crew, movers_of, sum_registers
from convkernels.algorithms.implicit_gemm.geometry import UNIT_BYTES, Tile
from convkernels.algorithms.implicit_gemm.layer import Knobs, knob
from convkernels.algorithms.implicit_gemm.outlet import Outlet
from convkernels.algorithms.implicit_gemm.patch import patch_of
from convkernels.algorithms.implicit_gemm.steps import Steps
from convkernels.algorithms.implicit_gemm.weights import GATHER_REGISTERS, Share, Weights
from convkernels.errors import Unavailable
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.division import ceil_div
from convkernels.steps.epilogue import epilogue_arguments, epilogue_constants

if TYPE_CHECKING:
    from convkernels.algorithms.implicit_gemm.pixel_family import PixelLayer


@dataclass(frozen=True)
class PixelKnobs(Knobs):
    units: int = knob(1, 256)
    """Of each group's summed channels, at a time."""
    weights: int = knob(0, 3)
    """Bit 0: they travel with each chunk. Bit 1: a first kernel lays them out for the blocks."""
    relief: int = knob(0, 1)
    """Whether the loaders store a tile's results, while the workers go on to the next."""


def stacks(tile: Tile, warps: int) -> bool:
    """Whether a tile cuts into strips, eight pixels wide and as high as a warp has row tiles."""
    return tile[3] % 8 == 0 and tile[2] % ceil_div(prod(tile), 16 * warps) == 0


class PixelTiling:
    def __init__(self, layer: "PixelLayer", knobs: PixelKnobs) -> None:
        layer.check(knobs)
        self.layer, self.knobs = layer, knobs
        self.image = image = layer.image(knobs.fold)
        warpgroups, columns = bool(knobs.warpgroups), knobs.block_columns
        if knobs.units > image.units:
            raise Unavailable("the chunk is larger than the layer")
        if image.fold > 1 and knobs.units < image.units:
            raise Unavailable("a folded window is summed at once")
        self.warps = knobs.warp_rows * knobs.warp_columns * knobs.groups
        self.row_tiles = ceil_div(prod(knobs.tile), 16 * knobs.warp_rows)
        slide, self.fragments = 1, self.row_tiles
        if knobs.slide:
            if not (image.slides and stacks(knobs.tile, knobs.warp_rows)):
                raise Unavailable("a warp's pixels do not lie below one another")
            slide = image.reaches[1].span
            if warpgroups and knobs.units % 2 and slide * self.row_tiles >= 30:
                raise Unavailable("ptxas would start a half-empty step's products one at a time")
            self.fragments = image.reaches[1].extent(self.row_tiles)
        self.batch = max(1, 4 // (self.row_tiles * slide)) if warpgroups else 1
        each = slide * (self.row_tiles + 1) * (5 if warpgroups else knobs.columns + 1)
        self.steps = Steps(image, knobs.units, slide, each)
        self.patch = patch_of(
            image, knobs.tile, knobs.groups, knobs.units, movers_of(self.warps, knobs)
        )
        copies = self.patch.copy_bytes > 0
        self.crew = crew = Crew(layer.target, self.warps, knobs, copies, bool(knobs.relief))
        share = Share(knobs.groups, columns, knobs.units)
        self.weights = Weights(layer.weights, image, share, knobs.weights, warpgroups)
        drainers = crew.loaders if knobs.relief else crew.workers
        # The last warp's second strip may hang over the tile, and is staged all the same.
        odd = knobs.slide and prod(knobs.tile) // (8 * self.row_tiles) % 2
        overhang = odd * self.row_tiles * knobs.tile_w
        self.outlet = Outlet(layer.result, knobs.tile, knobs.groups, columns, drainers, overhang)
        self._allot_shared_memory()

        chunked, held = self.weights.chunks > 1, self.patch.registers
        sums = self.row_tiles * sum_registers(knobs.columns, warpgroups)
        sums *= len(image.phase_taps) if chunked or self.staged_at < 0 else 1
        operands = 8 * self.fragments * self.batch if warpgroups else 2 * slide * knobs.columns + 12
        if warpgroups and knobs.slide and knobs.units % 2:
            operands += 4 * self.fragments  # The half-empty last step takes a set of its own.
        working = sums + operands + (2 if knobs.slide else 2 * self.row_tiles)
        if not self.weights.copied:
            held += GATHER_REGISTERS * self.weights.stream
            working = max(working, GATHER_REGISTERS)
        held += self.outlet.registers * knobs.relief
        resident = crew.most_resident(working, held, knobs.depth > 1 or chunked, self.shared_units)
        teams = ceil_div(image.groups, knobs.groups) * ceil_div(layer.result.channels, columns)
        tiles = prod(image.tile_counts(knobs.tile))
        self.schedule = crew.schedule(teams, tiles, resident, resident)

    def _allot_shared_memory(self) -> None:
        """Stages first, then weights that stay, then the tile of results. All in units."""
        stages, weights, staged = self.crew.stages, self.weights, self.outlet.size
        patch = ceil_div(self.patch.size, 8) * 8
        stage = patch + weights.stream * weights.size
        in_place = stages * max(stage, staged) < stages * stage + staged and not self.knobs.relief
        in_place &= len(self.image.phase_taps) == 1 or weights.chunks > 1
        self.stage_units = ceil_div(max(stage, staged * in_place), 8) * 8
        end = stages * self.stage_units
        self.weights_at = patch if weights.stream else end
        end += 0 if weights.stream else weights.chunks * weights.size
        self.staged_at = -1 if in_place else end
        end += 0 if in_place else staged
        # compute-sanitizer takes the half-empty last step of a warpgroup to be a whole one.
        self.gate_at = end + 8 * self.knobs.columns * self.knobs.warpgroups
        self.shared_units = self.gate_at + 1

    def demand(self) -> Demand:
        knobs, weights, crew = self.knobs, self.weights, self.crew
        steps = self.steps.count * self.steps.slide * self.warps
        tiles = steps * self.row_tiles * knobs.columns
        pixels = self.steps.count * self.warps * 4 * self.fragments * self.patch.conflicts
        if knobs.warpgroups:
            sums = Work(
                group_mmas=tiles * max(1, 5 / knobs.columns),
                batches=self.steps.count / self.batch
                + self.steps.repeats * len(self.image.phase_taps),
                pipe=pixels + tiles / 2,
                instructions=steps * (4 + 2 * self.row_tiles) + 2 * pixels * self.weights.for_tf32,
            )
        else:
            pipe = pixels + steps * 2 * knobs.columns
            issued = tiles + pipe * (2.3 if self.image.per_unit == 4 else 0.3)
            sums = Work(mmas=tiles, pipe=pipe, instructions=issued)
        tile = sums.plus(crew.work(), self.patch.work).times(weights.chunks)
        tile = tile.plus(self.outlet.work(crew.relief))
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
            "WIDE": max(view.span for view in (*tensors, layer.filter)) >= 2**30,
            "SOURCE": self.patch.numbers(),
            "ROW_TILES": self.row_tiles,
            "BATCH": self.batch,
            "STAGE_UNITS": self.stage_units,
            "WEIGHTS_AT": self.weights_at,
            "STAGED_AT": self.staged_at,
            "GATE_AT": self.gate_at,
            **layer.constants(knobs, self.image),
            **self.crew.constants(plan),
            **self.weights.constants(),
            **self.outlet.constants(),
            **self.steps.constants(self.patch, self.weights.pitch),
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
