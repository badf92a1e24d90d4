"""The filter gradient: how filter.cu is laid out for a layer."""

from dataclasses import dataclass
from math import gcd, prod
from pathlib import Path
from typing import TYPE_CHECKING

from convkernels.algorithms.implicit_gemm.cost import Demand, Work
from convkernels.algorithms.implicit_gemm.crew import Crew, movers_of, sum_registers
from convkernels.algorithms.implicit_gemm.geometry import UNIT_BYTES
from convkernels.algorithms.implicit_gemm.layer import Knobs, knob
from convkernels.algorithms.implicit_gemm.patch import patch_of
from convkernels.errors import Unavailable
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.copy import copy
from convkernels.steps.division import ceil_div
from convkernels.steps.move import Bound
from convkernels.steps.sums import bias_gradient
from convkernels.view import View

if TYPE_CHECKING:
    from convkernels.algorithms.implicit_gemm.filter_family import FilterLayer

_FRAGMENT_UNITS, _SWIZZLE_UNITS = 32, 64
# The most column tiles of one instruction of a warpgroup.
_WIDEST = 16
# Of walkers.cu: a thread's loads, and a block's threads.
_IN_FLIGHT, _MAX_THREADS = 9, 256


@dataclass(frozen=True)
class FilterKnobs(Knobs):
    teams: int = knob(1, 16)
    """Sets of warps that share out a tile's pixels."""
    octets: int = knob(1, 32)
    """A block's channels of x in each group, in eights."""
    rows: int = knob(1, 8)
    """A warp's (tap, x channel) pairs, in sixteens."""
    blocks: int = knob(0, 8)
    """At most so many for each SM: each writes partial sums. With 0 the pixels are not split."""

    @property
    def team(self) -> int:
        """Its warps."""
        return self.groups * self.warp_rows * self.warp_columns


class FilterTiling:
    def __init__(self, layer: "FilterLayer", knobs: FilterKnobs) -> None:
        layer.check(knobs)
        self.layer, self.knobs = layer, knobs
        image, features = layer.images(knobs.fold, knobs.slide)
        if knobs.warpgroups and layer.form.dtype == "float32":
            features = layer.lined(features)
        self.image, self.warps, self.stack = image, knobs.teams * knobs.team, features.taps
        pixels, warpgroups = prod(knobs.tile), bool(knobs.warpgroups)
        if pixels % (16 * knobs.teams if warpgroups else 16) or pixels < 16 * knobs.teams:
            raise Unavailable("sums pixels sixteen at a time")
        if not layer.takes_tile(knobs, knobs.tile):
            raise Unavailable("the tile's rows do not start where a warpgroup can read")
        block_octets = 2 * knobs.warp_rows * knobs.rows
        self.blocks = (
            ceil_div(image.taps * knobs.octets, block_octets),
            ceil_div(image.channels * image.fold, 8 * knobs.octets),
            ceil_div(layer.channels, knobs.block_columns),
            ceil_div(layer.groups, knobs.groups),
        )
        """How many share out the taps, x's channels, y's channels and the groups."""
        if image.fold > 1 and self.blocks[1] > 1:
            raise Unavailable("a folded window is taken at once")
        each, panel = 8 // image.per_unit, gcd(knobs.columns, 8) if warpgroups else 0
        gathered = not any(i.copy_bytes or i.line_vector > 1 for i in (image, features))
        movers = movers_of(self.warps, knobs, 2 / 3 if gathered else 1)
        self.x = patch_of(image, knobs.tile, knobs.groups, knobs.octets * each, movers)
        units = knobs.block_columns // 8 * each
        self.y = patch_of(features, knobs.tile, knobs.groups, units, movers, panel)
        copies = bool(self.x.copy_bytes or self.y.copy_bytes)
        self.crew = crew = Crew(layer.target, self.warps, knobs, copies)
        spare = image.taps * knobs.octets % block_octets
        self.bias_place = self._covering_place() if layer.fused_bias and spare else -1
        self.spanned = self.stack if warpgroups and self._stack_is_even() else 1

        self.fragments = knobs.rows * self.stack * knobs.columns
        self.steps = ceil_div(pixels, 2 * image.per_unit * knobs.teams)
        self.batch, self.unrolled = 1, min(self.steps, each * (4 if self.fragments <= 16 else 2))
        if warpgroups:
            self.unrolled = max(n for n in range(1, 9) if self.steps % n == 0)
            most = max(1, min(4 // knobs.rows, 48 // self.fragments + (self.stack == 1) * 3))
            most = 1 if self.warps > 12 else most
            self.batch = max(n for n in range(1, most + 1) if self.unrolled % n == 0)
        self._allot_shared_memory()

        sums = knobs.rows * self.stack // self.spanned
        sums *= sum_registers(knobs.columns * self.spanned, warpgroups)
        operands = knobs.rows * (4 + each if knobs.slide else each) + 4 * knobs.columns + 8
        if warpgroups:
            operands = (8 * self.batch + each) * knobs.rows
        held = self.x.registers + self.y.registers
        resident = crew.most_resident(sums + operands, held, True, self.shared_units)
        tiles = prod(image.tile_counts(knobs.tile))
        fill = min(knobs.blocks, resident)
        self.schedule = crew.schedule(prod(self.blocks), tiles, resident, fill)

    def _covering_place(self) -> int:
        """A place in the stack that sees each of y's rows as the tiles walk over x's, or -1."""
        reach, rows = self.y.image.reaches[1], self.layer.axes[1].y
        firsts = [reach.origin + offset for offset in sorted(reach.offsets)]
        return next((i for i, n in enumerate(firsts) if rows - reach.positions <= n <= 0), -1)

    def _stack_is_even(self) -> bool:
        """Whether all of a stack's columns lie evenly apart, so that one descriptor spans them."""
        y, columns = self.y, self.knobs.columns
        if self.stack * columns > _WIDEST:
            return False
        if y.line_pitch:
            alone = y.groups * y.units == columns
            return alone and self.layer.axes[1].dilation * y.row == y.image.per_unit * y.panel
        return y.panel == columns

    def _allot_shared_memory(self) -> None:
        """The stages, whose place the teams' sums take in the end. All in units."""
        grain = _SWIZZLE_UNITS if self.y.panel > 1 else 8
        self.features_at = ceil_div(self.x.size, grain) * grain
        self.stage_units = self.features_at + ceil_div(self.y.size, grain) * grain
        exchanged = self.warps * _FRAGMENT_UNITS if self.knobs.teams > 1 else 1
        least = exchanged * min(self.fragments, 8)
        self.shared_units = max(self.crew.stages * self.stage_units, least)
        self.round = min(self.fragments, self.shared_units // exchanged)
        self.shared_units += _SWIZZLE_UNITS * (self.y.panel > 1)

    def demand(self) -> Demand:
        knobs, plan = self.knobs, self.schedule
        steps = self.steps * self.warps
        tiles = steps * self.fragments
        rows = steps * 4 * knobs.rows * self.x.conflicts
        if knobs.warpgroups:
            sums = Work(
                group_mmas=tiles * max(1, 5 / knobs.columns / self.spanned),
                batches=self.steps / self.batch + self.steps / self.unrolled,
                pipe=rows + tiles / 2,
                instructions=rows * (3 if self.y.image.lined else 1)
                + (8 + 2 * self.stack / self.spanned) * steps,
            )
        else:
            pipe = rows + steps * 2 * self.stack * knobs.columns * self.y.conflicts
            issued = tiles + 10 * steps + pipe * (3 if self.image.per_unit == 4 else 0.5)
            sums = Work(mmas=tiles, pipe=pipe, instructions=issued)
        tile = sums.plus(self.crew.work(), self.x.work, self.y.work)

        written, split = knobs.team * self.fragments, plan.walkers > 1
        exchanged = 8 * self.warps * self.fragments * (knobs.teams > 1)
        stores = written * (4 if split else 16)
        once = Work(
            pipe=exchanged + stores,
            instructions=exchanged + stores,
            writes=stores * (1 if split or self.layer.filter.strides[1] == 1 else 4),
            written_bytes=512 * written,
            trips=knobs.depth > 1,
            barriers=2 * ceil_div(self.fragments, self.round),
        )
        partial_bytes = 512 * written * plan.teams * plan.walkers * split
        if self.layer.form.bias and self.bias_place < 0:
            partial_bytes += self.layer.views[self.layer.form.bias_operand].nbytes + 2**24
        copied = 2 * self.y.image.view.nbytes * self.y.image.lined
        return Demand(plan, tile, once, self.layer.nbytes, partial_bytes, copied)

    def _features(self, program: Program) -> View:
        """What the kernel reads y from."""
        given, image = self.layer.other, self.y.image
        if not image.lined:
            return given
        lines, inside = program.scratch_like(image.view), Bound.on(5, {4: 1}, 0, given.shape[4])
        copy(program, given.narrow(4, 0, lines.shape[4]), lines, zero=[inside], for_tf32=True)
        return lines

    def launch(self, program: Program) -> None:
        layer, knobs, plan, reaches = self.layer, self.knobs, self.schedule, self.image.reaches
        quads = plan.teams * knobs.team * self.fragments * 32
        if max(plan.tiles, quads, layer.filter.span) >= 2**30:
            raise Unavailable("has too many tiles or weights")
        bias = layer.views["grad_bias"] if self.bias_place >= 0 else None
        partials = places = None
        if plan.walkers > 1:
            partials = program.scratch("float32", [plan.walkers, quads, 4])
            places = program.scratch("int32", [quads, 4])
        tensors = self.image.view, self._features(program)
        dtypes: dict[str, Constant] = {
            "Result": layer.filter.dtype,
            "Bias": (bias or layer.filter).dtype,
        }
        constants: dict[str, Constant] = {
            **dtypes,
            **layer.constants(knobs, self.image),
            **self.crew.constants(plan),
            "WIDE": max(view.span for view in tensors) >= 2**30,
            "IMAGE": self.x.numbers(),
            "FEATURES": self.y.numbers(),
            "BLOCKS": self.blocks,
            "MERGE": layer.merge,
            "GRADIENT_STRIDE": layer.filter.strides,
            "BIAS_PLACE": self.bias_place,
            "WINDOW": tuple(len(reach.offsets) for reach in reaches),
            "GAPS": tuple(reach.offsets[:2][-1] for reach in reaches),
            "STACK": self.stack,
            "STACK_GAP": layer.axes[1].dilation * knobs.slide,
            "SPANNED": self.spanned,
            "ROW_TILES": knobs.rows,
            "BATCH": self.batch,
            "UNROLL": self.unrolled,
            "ROUND": self.round,
            "SPLIT": plan.walkers > 1,
            "STAGE_UNITS": self.stage_units,
            "FEATURES_AT": self.features_at,
        }
        program.launch(
            Kernel(Path(__file__).with_name("filter.cu"), "implicit_gemm_filter", constants),
            [plan.teams * plan.walkers],
            [self.crew.threads],
            *(*tensors, partials, places, layer.filter, bias, plan.tiles, plan.walkers),
            shared_bytes=self.shared_units * UNIT_BYTES,
        )
        if partials:
            # Eight neighbours read a whole cache line.
            down = min(ceil_div(plan.walkers, _IN_FLIGHT), _MAX_THREADS // 8)
            across = gcd(quads, _MAX_THREADS >> (down - 1).bit_length())
            constants = {**dtypes, "IN_FLIGHT": _IN_FLIGHT, "MAX_THREADS": _MAX_THREADS}
            program.launch(
                Kernel(Path(__file__).with_name("walkers.cu"), "sum_walkers", constants),
                [quads // across],
                [across, down],
                *(partials, places, layer.filter, bias, plan.walkers),
            )
        if not bias:
            bias_gradient(program, layer.form, layer.views)
