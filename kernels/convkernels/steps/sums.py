"""Reproducible sums: of a split reduction's partial results, and of the bias gradient."""

from pathlib import Path

import numpy as np

from convkernels.arrays import Array, rounded
from convkernels.form import Form, Views
from convkernels.program import Constant, Kernel, Program
from convkernels.steps.copy import copy
from convkernels.steps.walk import (
    loops,
    needs_wide_index,
    packed,
    turns,
    vector_width,
    walk_fields,
)
from convkernels.view import View

_THREADS, _MAX_THREADS = 256, 1024
# A lane is worth adding while each has this many loads left to do.
_LOADS_A_LANE = 4
# From here on, a sum with few results is worth a second launch to fill the GPU.
_TWO_PASS_BYTES = 2**20


def sum_partials(program: Program, partials: View, result: View) -> None:
    """Sum over the axes by which `partials` is longer in front, and round once. No workspace."""
    leading = len(partials.shape) - len(result.shape)
    assert partials.shape[leading:] == result.shape
    if program.target.kind == "cuda":
        _launch(program, partials, result.broadcast(0))
        return

    def run(values: Array, into: Array) -> None:
        with np.errstate(all="ignore"):
            total = values.sum(axis=tuple(range(leading)), dtype=np.float64)
        into[...] = rounded(total, result.dtype)

    program.numpy(run, partials, result)


def bias_gradient(program: Program, form: Form, views: Views, *, workspace: bool = True) -> None:
    """Write `grad_bias`, if the form has one. Without workspace, few channels leave SMs idle."""
    if "grad_bias" not in form.outputs:
        return
    operand, result = views[form.bias_operand], views["grad_bias"]
    if form.bias == "full":
        copy(program, operand, result)
        return
    terms = operand.permute(0, 2, 3, 4, 1)
    shares = 1
    if workspace and program.target.kind == "cuda" and operand.nbytes >= _TWO_PASS_BYTES:
        columns = result.size if terms.strides[-1] != 1 else -(-result.nbytes // 512)
        blocks = min(8 * program.target.sm_count, operand.nbytes // 2**14)
        shares = max(1, blocks // columns)
    with program.scope():
        if shares > 1:
            partials = program.scratch("float32", [shares, result.size])
            _launch(program, terms, partials)
            terms = partials
        sum_partials(program, terms, result)


def _launch(program: Program, source: View, target: View) -> None:
    """The target's first axis holds the shares into which the terms are dealt."""
    shares, leading = target.shape[0], len(source.shape) - len(target.shape) + 1
    kept = loops(target.shape[1:], source.strides[leading:], target.strides[1:])
    summed = loops(source.shape[:leading], source.strides[:leading], (0,) * leading)
    along_kept = turns(summed) == 1 or 0 < abs(kept[0].steps[0]) < abs(summed[0].steps[0])
    fast, slow = (kept, summed) if along_kept else (summed, kept)
    element_step, width = kept[0].steps[1], vector_width(source, fast[0], [*fast[1:], *slow])
    fast[0] = fast[0].split(width)[1]
    across, lanes = _block(turns(kept), turns(summed), shares, along_kept, program.target.sm_count)
    wide = needs_wide_index(kept, summed)
    constants: dict[str, Constant] = {
        "Source": source.dtype,
        "Result": target.dtype,
        "WIDE": wide,
        "MAX_THREADS": _MAX_THREADS,
        "ALONG_KEPT": along_kept,
        "WIDTH": width,
        "KEPT_RANK": len(kept),
        "SUMMED_RANK": len(summed),
    }
    fields = [*walk_fields(kept), *walk_fields(summed), element_step, target.strides[0]]
    program.launch(
        Kernel(Path(__file__).with_name("sums.cu"), "sums", constants),
        [-(-turns(kept) // across), shares],
        [across, lanes] if along_kept else [lanes, across],
        source,
        target,
        packed(fields, wide),
    )


def _block(kept: int, terms: int, shares: int, along_kept: bool, sm_count: int) -> tuple[int, int]:
    """How many sums a block takes, and how many lanes each has: a power of two."""
    useful = _power_of_two(terms // (shares * _LOADS_A_LANE))
    wanted = _power_of_two(sm_count * 2048 // (kept * shares))
    if not along_kept:
        lanes = min(useful, max(wanted, 32), _MAX_THREADS)
        return min(kept, max(1, _THREADS // lanes)), lanes
    # Eight neighbours read a whole cache line. Shares exist to fill the GPU with wider rows.
    least = min(kept, 32 if shares > 1 else 8)
    lanes = min(useful, wanted, _power_of_two(_MAX_THREADS // least))
    across = min(kept, max(least, _THREADS // lanes))
    return -(-kept // -(-kept // across)), lanes


def _power_of_two(limit: int) -> int:
    return 1 << max(0, limit.bit_length() - 1)
