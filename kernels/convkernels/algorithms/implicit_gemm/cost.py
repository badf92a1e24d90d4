"""A model of how long a tiling takes. It only ranks what the tuner goes on to measure."""

from typing import NamedTuple

from convkernels.algorithms.implicit_gemm.geometry import ceil_div
from convkernels.floor import LAUNCH_US
from convkernels.target import Target

_CYCLES_PER_US = 1700


class Work(NamedTuple):
    """What one block does for one tile."""

    tensor_cycles: float = 0
    pipe_cycles: float = 0
    """Of the pipe that L1 and shared memory share."""
    instructions: float = 0
    """Those of the workers, by the warp."""
    load_instructions: float = 0
    l2_bytes: float = 0
    waits: float = 0
    """Round trips to device memory that nothing in the loading threads hides."""
    barriers: float = 0

    def plus(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class Schedule(NamedTuple):
    teams: int
    """Blocks that share a walk over the tiles, each with its own channels."""
    tiles: int
    walkers: int
    resident: int
    """Blocks on an SM at once."""
    workers: int
    loaders: int


def tensor_cycles(tiles: float, columns: int, warpgroups: bool) -> float:
    """For so many tiles of 16 by 8, each warp taking `columns` of them side by side."""
    return tiles * (max(1.05, 5 / columns) if warpgroups else 1.65)


def waits(depth: int, batches: int) -> float:
    return max(batches, 1) - 1 + (1, 0.35, 0.15, 0.1)[depth - 1]


def estimate_us(target: Target, plan: Schedule, tile: Work, once: Work, nbytes: float) -> float:
    """`once` is what a block does besides its tiles; `nbytes` cross the memory bus."""
    rounds = ceil_div(plan.tiles, plan.walkers)
    waves = ceil_div(plan.teams * plan.walkers, target.sm_count * plan.resident)
    cycles = waves * (rounds * _cycles(plan, tile) + _cycles(plan, once))
    memory_us = nbytes / target.bandwidth_gbps / 1e3
    return LAUNCH_US + _longest(cycles / _CYCLES_PER_US, memory_us)


def _cycles(plan: Schedule, work: Work) -> float:
    """Until each of an SM's blocks has done the work once."""
    issue = (work.instructions + work.load_instructions) / 3.2
    busy = _longest(work.tensor_cycles, work.pipe_cycles, issue, work.l2_bytes / 30)
    # A warp on its own issues once in a few cycles, and an SM's quarters each have their own.
    tensor = work.tensor_cycles * 4 * ceil_div(plan.workers, 4) / plan.workers
    working = _longest(tensor, work.instructions * max(4 / plan.workers, 0.3))
    loading = work.load_instructions * max(4 / (plan.loaders or plan.workers), 0.3)
    loading += 1100 * work.waits
    alone = _longest(working, loading) if plan.loaders else working + loading
    return _longest(plan.resident * busy, alone + 80 * work.barriers)


def _longest(*times: float) -> float:
    """A maximum that still counts the others a little, since nothing overlaps perfectly."""
    return float(sum(time**4 for time in times) ** 0.25)
