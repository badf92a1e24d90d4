"""Steps that visit each element once: copies, gathers and scatters."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convkernels.arrays import Array, rounded
from convkernels.program import Kernel, Program
from convkernels.steps.move import THREADS, Bound, constants_of, route
from convkernels.view import View


class Copy(NamedTuple):
    """The arguments of `copy`."""

    source: View
    target: View
    zero: Sequence[Bound] = ()
    skip: Sequence[Bound] = ()

    def simplified(self) -> "Copy":
        shape = self.target.shape
        assert self.source.shape == shape
        zero, skip = (
            tuple(b for b in some if not b.always_holds(shape)) for some in (self.zero, self.skip)
        )
        return self._replace(zero=zero, skip=skip)

    def run(self, values: Array, into: Array) -> None:
        if self.zero:
            into[_inside(self.skip, self.target.shape)] = 0
        chosen = _inside([*self.zero, *self.skip], self.target.shape)
        into[chosen] = rounded(values[chosen], self.target.dtype)


def copy(
    program: Program,
    source: View,
    target: View,
    *,
    zero: Sequence[Bound] = (),
    skip: Sequence[Bound] = (),
    for_tf32: bool = False,
) -> None:
    """Round each element to the target's dtype. The views have one shape and do not overlap.

    Outside a bound the source is not read, so its view may reach past its buffer there. Outside
    one of `zero` the target becomes 0, and outside one of `skip` it is not touched either.
    `for_tf32` has a GPU prepare float32 values for tensor cores that read them from memory.
    """
    copy_all(program, [Copy(source, target, zero, skip)], for_tf32)


def copy_all(program: Program, copies: Sequence[Copy], for_tf32: bool = False) -> None:
    """Copies of which none touches another's target. A GPU takes them two to a launch."""
    copies = [each.simplified() for each in copies]
    if program.target.kind != "cuda":
        for each in copies:
            program.numpy(each.run, each.source, each.target)
        return
    waiting = [(each, route(each.source, each.target, each.skip, each.zero)) for each in copies]
    while waiting:
        together = [waiting.pop()]
        if waiting and waiting[-1][1].can_join(together[0][1]):
            together.insert(0, waiting.pop())
        (first, first_route), (last, last_route) = together[0], together[-1]
        routes = [way for _, way in together]
        constants = {**constants_of(*routes), "FOR_TF32": for_tf32}
        program.launch(
            Kernel(Path(__file__).with_name("copy.cu"), "copy", constants),
            [sum(way.blocks for way in routes)],
            [THREADS],
            *(first.source, first.target, first_route.argument),
            *(last.source, last.target, last_route.argument, first_route.blocks),
        )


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
