"""A launch of planar.cu: its operands, its tilings, and what each tiling is likely to cost."""

from math import gcd
from pathlib import Path
from typing import NamedTuple

from convkernels.errors import Unavailable
from convkernels.form import Form, Views
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.epilogue import epilogue_arguments, epilogue_constants
from convkernels.target import Target
from convkernels.view import View

_LINE, _LINE_BYTES, _GATES_BYTES = 64, 128, 128
_FEWEST_STEPS_A_PIECE = 4
# Fitted on an H200: what one SM takes to copy a line, to do a step's products for one element of a
# tile, and to store that element; and how long a copy is under way.
_LINE_US, _PRODUCT_US, _STORE_US, _LATENCY_US = 1.6e-3, 2.05e-5, 5.5e-5, 0.85


class Lines(NamedTuple):
    """An operand."""

    view: View
    """[sample, line, position]."""
    length: int
    """The positions that a sample takes up. Only a result may have more than its view."""

    @property
    def width(self) -> int:
        """The elements in one access."""
        view = self.view
        steps = (view.strides[axis] for axis in (0, 1) if view.shape[axis] > 1)
        return gcd(view.alignment // view.item_bytes, self.length, view.shape[2], *steps)

    @property
    def run(self) -> int:
        return self.view.shape[0] * self.length

    @property
    def fields(self) -> tuple[int, ...]:
        (samples, lines, stored), (sample_stride, pitch, _) = self.view.shape, self.view.strides
        return lines, self.length, stored, samples, self.width, pitch, sample_stride


class Tiling(NamedTuple):
    rows: int
    columns: int
    teams: int
    stages: int

    @property
    def warpgroups(self) -> int:
        return 3 if self.rows == 192 else 2

    def can_join(self, pieces: int) -> bool:
        """Whether a cluster can add up the pieces. Clusters of four do not all fit at once."""
        shares_bytes = 4 * self.rows * (self.columns + 8)
        stages_bytes = self.stages * (self.rows + self.columns) * _LINE_BYTES
        return pieces == 1 or (pieces == 2 and self.teams == 1 and shares_bytes <= stages_bytes)

    def tiles(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)

    def pieces(self, rows: int, columns: int, terms: int, sm_count: int) -> int:
        """Into how many a sum is cut, so that each SM has about one tile."""
        most = terms // (_FEWEST_STEPS_A_PIECE * _LINE)
        pieces = max(1, min(sm_count // self.tiles(rows, columns), most))
        return -(-terms // (_LINE * steps_for(terms, pieces)))


TILINGS = {
    (tiling.rows, tiling.columns): tiling
    for tiling in (
        Tiling(256, 128, teams=1, stages=4),
        Tiling(128, 256, teams=1, stages=3),
        Tiling(192, 192, teams=1, stages=3),
        Tiling(128, 192, teams=1, stages=3),
        Tiling(128, 128, teams=2, stages=4),
        Tiling(64, 128, teams=2, stages=4),
    )
}
"""Copies of under 16 bytes wait in L1, which is what the stages leave of an SM's memory. So only
the first tiling, whose rows are best filled with aligned weights, takes all the stages that fit."""


def estimate_us(form: Form, target: Target, tiling: Tiling, length: int) -> float:
    """For ranking tilings. `length` is that of a sample's pixels."""
    pixels, terms, channels = form.batch * length, form.x_per_group * form.taps, form.y_per_group
    rows, columns, depth, a_length = {
        "y": (channels, pixels, terms, terms),
        "x": (terms, pixels, channels, terms),
        "w": (channels, terms, pixels, length),
    }[form.result]
    pieces = tiling.pieces(rows, columns, depth, target.sm_count) if form.result == "w" else 1
    area, starved = tiling.rows * tiling.columns, tiling.rows == 256 and a_length % 8 > 0
    copies_us = (tiling.rows + tiling.columns) * _LINE_US * (2 if starved or length % 4 else 1)
    step_us = max(area * _PRODUCT_US, copies_us, _LATENCY_US / (tiling.stages - 1))
    store_us = area * _STORE_US * (2 if form.result == "w" else 1)
    rounds = -(-tiling.tiles(rows, columns) * pieces // target.sm_count)
    return rounds * (steps_for(depth, pieces) * step_us + store_us)


def steps_for(terms: int, pieces: int) -> int:
    return -(-terms // (_LINE * pieces))


def launch(
    program: Program,
    form: Form,
    views: Views,
    tiling: Tiling,
    operands: tuple[Lines, Lines, Lines],
    pieces: int = 1,
    row_sums: View | None = None,
) -> None:
    """c = a @ b, with the form's epilogue. The form's op says how the factors' lines run.

    In a filter gradient, c has a sample for each piece, or a single one if they are to be joined.
    """
    a, b, c = operands
    joined = c.view.shape[0] < pieces
    if form.result == "w":
        c = c._replace(view=c.view.narrow(0, 0, 1))
    tiles = tiling.tiles(c.view.shape[1], c.run) * pieces
    if tiles >= 2**30:
        raise Unavailable("has too many tiles")
    # Beside the next tile's sums, registers have room only for 16-bit results and simple stores.
    room = (tiling.teams, tiling.warpgroups, c.view.item_bytes) == (1, 2, 2) and c.width > 1
    constants: dict[str, Constant] = {
        **epilogue_constants(form.but(result_dtype=c.view.dtype)),
        **{name.upper(): value for name, value in tiling._asdict().items()},
        "Element": form.dtype,
        "A_FIELDS": a.fields,
        "B_FIELDS": b.fields,
        "C_FIELDS": c.fields,
        "A_ALONG_SUM": form.result != "x",
        "B_ALONG_SUM": form.result == "w",
        "ROW_SUMS": row_sums is not None,
        "WARPGROUPS": tiling.warpgroups,
        "TILES_DOWN": -(-c.view.shape[1] // tiling.rows),
        "TILES_ACROSS": -(-c.run // tiling.columns),
        "CLUSTER": pieces if joined else 1,
        "DEFERS": room and form.result != "w" and tiles > program.target.sm_count,
        "PIECES": pieces,
        "STEPS": steps_for(b.run if form.result == "w" else b.view.shape[1], pieces),
    }
    lines = tiling.stages * (tiling.rows + tiling.columns) + 64 * tiling.warpgroups
    program.launch(
        Kernel(Path(__file__).with_name("planar.cu"), "planar", constants),
        [min(tiles, program.target.sm_count)],
        [128 * (tiling.warpgroups + 1)],
        *(operand.view for operand in operands),
        row_sums,
        *epilogue_arguments(form, views),
        shared_bytes=_LINE_BYTES * lines + _GATES_BYTES,
    )
