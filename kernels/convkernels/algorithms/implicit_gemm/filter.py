"""The filter gradient: how filter.cu is laid out for a layer."""

from math import gcd, prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from convkernels.algorithms.implicit_gemm.cost import Demand, Work
from convkernels.algorithms.implicit_gemm.crew import Crew, sum_registers
from convkernels.algorithms.implicit_gemm.geometry import UNIT_BYTES, Tile, ceil_div, has_warpgroups
from convkernels.algorithms.implicit_gemm.patch import Patch
from convkernels.errors import Unavailable
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.sums import bias_gradient, sum_partials
from convkernels.view import View

if TYPE_CHECKING:
    from convkernels.algorithms.implicit_gemm.filter_family import FilterLayer

_FRAGMENT_UNITS, _SWIZZLE_UNITS = 32, 64


class FilterKnobs(NamedTuple):
    tile_n: int
    tile_d: int
    tile_h: int
    tile_w: int
    teams: int
    """Sets of warps that share out a tile's pixels."""
    octets: int
    """A block's channels of x in each group, in eights."""
    warp_rows: int
    rows: int
    """A warp's (tap, x channel) pairs, in sixteens."""
    warp_columns: int
    columns: int
    """A warp's channels of y, in eights."""
    groups: int
    depth: int
    """How many tiles are in flight or in use."""
    blocks: int
    """At most so many for each SM: each writes partial sums. With 0 the pixels are not split."""
    fold: int
    loaders: int
    """Further warps that only load."""
    warpgroups: int

    @property
    def tile(self) -> Tile:
        return self.tile_n, self.tile_d, self.tile_h, self.tile_w


class FilterTiling:
    def __init__(self, layer: "FilterLayer", knobs: FilterKnobs) -> None:
        self.layer, self.knobs = layer, knobs
        self.image = image = layer.image(knobs.fold)
        self.warps = knobs.teams * knobs.groups * knobs.warp_rows * knobs.warp_columns
        self.pixels = prod(knobs.tile)
        self.columns = 8 * knobs.warp_columns * knobs.columns
        chunks = ceil_div(image.channels * image.fold, 8 * knobs.octets)
        if knobs.groups > image.groups:
            raise Unavailable("the block is larger than the layer")
        if knobs.warpgroups and (
            knobs.warp_rows % 4 or not has_warpgroups(layer.form, layer.target)
        ):
            raise Unavailable("needs Hopper, 16-bit floats and whole warpgroups")
        if (
            self.pixels % (16 * knobs.teams if knobs.warpgroups else 16)
            or self.pixels < 16 * knobs.teams
        ):
            raise Unavailable("sums pixels sixteen at a time")
        if image.fold > 1 and chunks > 1:
            raise Unavailable("a folded window is taken at once")
        warpgroups, each = bool(knobs.warpgroups), 8 // image.per_unit
        panel = gcd(knobs.columns, 8) if warpgroups else 0
        self.x = Patch(image, knobs.tile, knobs.groups, knobs.octets * each)
        self.y = Patch(layer.features, knobs.tile, knobs.groups, self.columns // 8 * each, panel)
        copies = bool(self.x.copy_bytes or self.y.copy_bytes)
        self.crew = crew = Crew(
            layer.target, self.warps, knobs.loaders, knobs.depth, copies, warpgroups
        )
        self.fused_bias = layer.fused_bias and not warpgroups
        for patch in (self.x, self.y):
            patch.hold(crew.movers, crew.in_flight if copies else crew.in_flight * 2 // 3)
        grain = _SWIZZLE_UNITS if self.y.panel > 1 else 8
        self.features_at = ceil_div(self.x.size, grain) * grain
        self.stage_units = self.features_at + ceil_div(self.y.size, grain) * grain
        self.steps = ceil_div(self.pixels, 16 * knobs.teams)
        self.batch, self.unrolled = 1, min(self.steps, 4 if knobs.rows * knobs.columns <= 16 else 2)
        if warpgroups:
            self.unrolled = max(n for n in range(1, 9) if self.steps % n == 0)
            self.batch = max(
                n
                for n in (1, 2, 3, 4)
                if self.unrolled % n == 0 and (n == 1 or n * knobs.rows <= 4)
            )
        row_units = self.warps * knobs.columns * _FRAGMENT_UNITS if knobs.teams > 1 else 1
        self.shared_units = max(self.crew.stages * self.stage_units, row_units)
        self.round = min(knobs.rows + 1, self.shared_units // row_units)
        self.shared_units += _SWIZZLE_UNITS * (self.y.panel > 1)

        sums = (knobs.rows + self.fused_bias) * sum_registers(knobs.columns, warpgroups)
        operands = (
            (8 * self.batch + 1) * knobs.rows
            if warpgroups
            else knobs.rows * each + 4 * knobs.columns + 8
        )
        held = self.x.registers + self.y.registers
        resident = crew.most_resident(sums + operands, held, True, self.shared_units)
        teams = ceil_div(image.taps * knobs.octets, 2 * knobs.warp_rows * knobs.rows) * chunks
        teams *= ceil_div(layer.features.channels, self.columns)
        teams *= ceil_div(image.groups, knobs.groups)
        tiles = prod(image.tile_counts(knobs.tile))
        self.schedule = crew.schedule(teams, tiles, resident, min(knobs.blocks, resident))

    def demand(self) -> Demand:
        knobs, walkers = self.knobs, self.schedule.walkers
        steps = self.steps * self.warps * 8 / self.image.per_unit
        tiles = steps * knobs.rows * knobs.columns
        rows = steps * 4 * knobs.rows * self.x.conflicts
        if knobs.warpgroups:
            sums = Work(
                group_mmas=tiles * max(1, 5 / knobs.columns),
                batches=self.steps / self.batch + self.steps / self.unrolled,
                pipe=rows + tiles / 2,
                instructions=rows + 10 * steps,
            )
        else:
            pipe = rows + steps * 2 * knobs.columns
            issued = tiles + 10 * steps + pipe * (3 if self.image.per_unit == 4 else 0.5)
            sums = Work(mmas=tiles, pipe=pipe, instructions=issued)
        item = Work(instructions=30 * self.warps, items=1, barriers=1 + (self.crew.stages == 1))
        tile = sums.plus(item).plus(self.x.work()).plus(self.y.work())

        fragments = self.warps * knobs.rows * knobs.columns
        written, exchanged = fragments / knobs.teams, 8 * fragments * (knobs.teams > 1)
        once = Work(
            pipe=exchanged + 16 * written,
            instructions=exchanged + 16 * written,
            writes=written * (16 if walkers > 1 or self.layer.filter.strides[1] == 1 else 64),
            written_bytes=512 * written,
            trips=knobs.depth > 1,
            barriers=2,
        )
        partial_bytes = 4 * walkers * self.layer.filter.size * (walkers > 1)
        if self.layer.form.bias and not self.fused_bias:
            partial_bytes += self.layer.views[self.layer.form.bias_operand].nbytes
        return Demand(self.schedule, tile, once, self.layer.nbytes, partial_bytes)

    def launch(self, program: Program) -> None:
        layer, walkers = self.layer, self.schedule.walkers
        if self.schedule.tiles >= 2**30:
            raise Unavailable("has too many tiles")
        gradient, bias = layer.filter, layer.views["grad_bias"] if self.fused_bias else None
        if walkers == 1:
            self._launch(program, gradient, bias, 0)
        else:
            # Each walker's row holds its sums, channels last, and then those of the bias.
            outputs, inputs, taps = gradient.shape
            length = ceil_div(gradient.size + outputs * self.fused_bias, 8) * 8
            rows = program.scratch("float32", [walkers, length])
            partials = rows.narrow(1, 0, gradient.size).split(1, outputs, taps, inputs)
            partials, biases = partials.permute(0, 1, 3, 2), rows.narrow(1, gradient.size, outputs)
            self._launch(program, partials.select(0, 0), bias and biases, length)
            sum_partials(program, partials, gradient)
            if bias:
                sum_partials(program, biases, bias)
        if not bias:
            bias_gradient(program, layer.form, layer.views)

    def _launch(self, program: Program, sums: View, biases: View | None, apart: int) -> None:
        layer, knobs, plan, reaches = self.layer, self.knobs, self.schedule, self.image.reaches
        views = self.image.view, layer.features.view, sums
        constants: dict[str, Constant] = {
            "Element": layer.form.dtype,
            "Partial": sums.dtype,
            "BiasPartial": biases.dtype if biases else "float32",
            "WIDE": max(view.span for view in views) >= 2**30,
            **self.crew.constants(plan),
            "IMAGE": self.x.numbers(),
            "FEATURES": self.y.numbers(),
            "TILES": self.image.tile_counts(knobs.tile)[1:],
            "WINDOW": tuple(len(reach.offsets) for reach in reaches),
            "GAPS": tuple(reach.offsets[:2][-1] for reach in reaches),
            "MERGE": layer.merge,
            "WARP_ROWS": knobs.warp_rows,
            "WARP_COLUMNS": knobs.warp_columns,
            "ROW_TILES": knobs.rows,
            "COLUMN_TILES": knobs.columns,
            "BIAS_ROW": int(biases is not None),
            "BATCH": self.batch,
            "UNROLL": self.unrolled,
            "ROUND": self.round,
            "STAGE_UNITS": self.stage_units,
            "FEATURES_AT": self.features_at,
            "PARTIAL_STRIDE": sums.strides,
        }
        program.launch(
            Kernel(Path(__file__).with_name("filter.cu"), "implicit_gemm_filter", constants),
            [plan.teams * plan.walkers],
            [self.crew.threads],
            *(*views, biases, plan.tiles, plan.walkers, apart),
            shared_bytes=self.shared_units * UNIT_BYTES,
        )
