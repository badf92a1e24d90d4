"""Steps that visit each element once: copies, gathers and scatters."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from convkernels.arrays import Array, rounded
from convkernels.program import Kernel, Program
from convkernels.steps.move import THREADS, Bound, route
from convkernels.view import View


def copy(
    program: Program,
    source: View,
    target: View,
    *,
    zero: Sequence[Bound] = (),
    skip: Sequence[Bound] = (),
) -> None:
    """Round each element to the target's dtype. The views have one shape and do not overlap.

    Outside a bound the source is not read, so its view may reach past its buffer there. Outside
    one of `zero` the target becomes 0, and outside one of `skip` it is not touched either.
    """
    assert source.shape == target.shape
    zero, skip = ([b for b in some if not b.always_holds(target.shape)] for some in (zero, skip))
    if program.target.kind == "cuda":
        constants, grid, argument = route(source, target, skip, zero)
        kernel = Kernel(Path(__file__).with_name("copy.cu"), "copy", constants)
        program.launch(kernel, grid, [THREADS], source, target, argument)
        return

    def run(values: Array, into: Array) -> None:
        if zero:
            into[_inside(skip, target.shape)] = 0
        chosen = _inside([*zero, *skip], target.shape)
        into[chosen] = rounded(values[chosen], target.dtype)

    program.numpy(run, source, target)


def clear(program: Program, target: View) -> None:
    """Fill a view with zeros."""
    still = (0,) * len(target.shape)
    copy(program, replace(target, strides=still), target, zero=[Bound(still, 0, 0)])


def _inside(bounds: Sequence[Bound], shape: tuple[int, ...]) -> Array | tuple[()]:
    """A subscript for the elements within every bound."""
    if not bounds:
        return ()
    indices, mask = np.indices(shape, sparse=True), np.array(True)
    for steps, start, limit in bounds:
        position = start + sum(step * i for step, i in zip(steps, indices, strict=True) if step)
        mask = mask & (position >= 0) & (position < limit)
    return np.broadcast_to(mask, shape)
