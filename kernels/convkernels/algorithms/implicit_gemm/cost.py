"""A model of how long a tiling takes. It only ranks what the tuner goes on to measure."""

from math import gcd, prod
from typing import NamedTuple

from convkernels.algorithms.implicit_gemm.geometry import has_warpgroups
from convkernels.floor import LAUNCH_US, floor_us
from convkernels.form import Form
from convkernels.steps.division import ceil_div
from convkernels.target import Target


class Rates(NamedTuple):
    """Cycles of one SM for each piece of Work, unless the name says otherwise.

    They are a least-squares fit to timings on an H100, and so absorb what the model leaves out.
    """

    cycles_per_us: float = 1700
    launch_us: float = 3.8
    mma: float = 1.44
    group_mma: float = 0.62
    batch: float = 130
    restart: float = 97
    """What a batch takes at least, and what a warpgroup leaves unused between two."""
    staged: float = 0.59
    pipe: float = 0.88
    lookup: float = 0.86
    narrow: float = 1.32
    instruction: float = 0.15
    copy_instructions: float = 18
    alone: float = 2.4
    """Between the instructions of one warp."""
    l2_byte: float = 0.014
    read: float = 1.98
    write: float = 3.0
    ragged: float = 1.77
    trip: float = 750
    barrier: float = 65
    drain_byte: float = 0.025
    exposed_2: float = 0.3
    exposed_3: float = 0.14
    """The share of a `trip` that each item waits, at a depth of two and at a greater one."""
    exposed_byte: float = 0.047
    """For each byte of an item, besides its `trip`."""
    end_byte: float = 0.018
    """For each byte of a block's first item and last results."""
    memory: float = 0.89
    overlap: float = 2.4
    memory_overlap: float = 2.6
    """The powers with which `_longest` joins an SM's units, and the SMs with the memory bus."""
    second_launch_us: float = 2.9
    second_byte_us: float = 2e-07


RATES = Rates()


class Work(NamedTuple):
    """What one block does for one tile. Instructions count by the warp."""

    mmas: float = 0
    group_mmas: float = 0
    """Both in tiles of 16 by 8."""
    batches: float = 0
    """That each warpgroup waits for."""
    staged: float = 0
    """Tiles of sums that go to shared memory, while the tensor cores wait."""
    pipe: float = 0
    """Accesses of 128 bytes to shared memory."""
    lookups: float = 0
    """Of cache lines in L1, which shares that pipe."""
    instructions: float = 0
    copies: float = 0
    narrow: float = 0
    """Asynchronous copies, and those among them of under 16 bytes."""
    gathers: float = 0
    """Instructions that load through registers."""
    l2_bytes: float = 0
    reads: float = 0
    writes: float = 0
    """Requests to L2."""
    written_bytes: float = 0
    relieved_bytes: float = 0
    """Written by the workers, and by the loaders."""
    ragged: float = 0
    """Sectors that are written only in part."""
    items: float = 0
    trips: float = 0
    """To device memory and back, besides one for each item."""
    barriers: float = 0

    def plus(self, *others: "Work") -> "Work":
        return Work._make(map(sum, zip(self, *others, strict=True)))

    def times(self, count: float) -> "Work":
        return self if count == 1 else Work._make([count * amount for amount in self])


class Runs(NamedTuple):
    """Contiguous pieces of a tensor. They start at sums of their length and the pitch, in bytes."""

    number: float
    length: int
    pitch: int

    @property
    def sectors(self) -> float:
        """The bytes of the sectors that they touch."""
        return 32 * self._touched(32)

    @property
    def lines(self) -> float:
        return self._touched(128)

    @property
    def ragged(self) -> float:
        return 2 * self.number * (1 - gcd(self.length, self.pitch, 32) / 32)

    def _touched(self, size: int) -> float:
        return self.number * (self.length + size - gcd(self.length, self.pitch, size)) / size


class Schedule(NamedTuple):
    teams: int
    """Blocks that share a walk over the tiles, each with its own channels."""
    tiles: int
    walkers: int
    resident: int
    """Blocks on an SM at once."""
    workers: int
    loaders: int
    depth: int


class Demand(NamedTuple):
    schedule: Schedule
    tile: Work
    once: Work
    """What a block does besides its tiles."""
    nbytes: float
    """That cross the memory bus."""
    second_bytes: float
    """That a second kernel reads, if there is one."""
    copied_bytes: float = 0
    """That a copy reads and writes beforehand, if there is one."""


def estimate_us(demand: Demand, target: Target, rates: Rates = RATES) -> float:
    plan = demand.schedule
    rounds = ceil_div(plan.tiles, plan.walkers)
    waves = ceil_div(plan.teams * plan.walkers, target.sm_count * plan.resident)
    tiles_us = waves * rounds * _cycles(plan, demand.tile, rates) / rates.cycles_per_us
    once_us = waves * _cycles(plan, demand.once, rates) / rates.cycles_per_us
    memory_us = rates.memory * demand.nbytes / target.bandwidth_gbps / 1e3
    second_us = rates.second_launch_us + demand.second_bytes * rates.second_byte_us
    # Nothing hides the first item's way in, or the last one's way out.
    ends = demand.tile.l2_bytes / max(1, demand.tile.items) * (plan.depth > 1)
    ends += demand.tile.relieved_bytes
    once_us += ends * plan.resident * rates.end_byte / rates.cycles_per_us
    main_us = once_us + _longest(rates.memory_overlap, tiles_us, memory_us)
    if demand.copied_bytes:
        main_us += rates.second_launch_us + demand.copied_bytes / target.bandwidth_gbps / 1e3
    return rates.launch_us + main_us + (second_us if demand.second_bytes else 0)


def rival_us(form: Form, target: Target) -> float:
    """A hopeful guess at the best that the other families do, with any copies around it."""
    channels = form.x_per_group, form.y_per_group
    patches = form.taps > 1 and all(axis.window == axis.stride for axis in form.axes)
    if min(channels) < 64 and (form.groups > 1 or (form.taps > 1 and not patches)):
        return float("inf")
    pass_us = form.nbytes / target.bandwidth_gbps / 1e3
    # They cannot be counted on to gain from what a stride skips.
    time_us = max(floor_us(form, target) - LAUNCH_US, pass_us)
    strided = prod(form.along("stride")) > 1
    planes = form.layout == "channels_first" and form.taps == 1 and not strided
    pixels = prod(form.along("y"))
    planar_gemm = has_warpgroups(form, target) and form.dtype != "float32"
    if planar_gemm and planes and pixels % 2 == 0 and min(channels) >= 64:
        return floor_us(form, target)  # planar_gemm's own ground.
    if patches and min(channels) < 64:
        # A copy makes patches a matrix.
        return LAUNCH_US + time_us + 2 * pass_us + 4
    if form.taps > 1:
        # Their tiles are 64, 128 or 192 channels wide, and the narrowest are slow.
        grains = [(count, 64 if count <= 192 else 128) for count in channels]
        waste = prod(grain * ceil_div(count, grain) / count for count, grain in grains)
        waste *= 1.7 if min(channels) <= 64 else 1.15
        if form.result == "w" and form.dtype == "float32":
            waste *= 1.8  # Hopper's instruction cannot transpose TF32.
        arithmetic_us = form.flops / target.tensor_tflops / 1e6 * form.views()["w"].item_bytes / 2
        time_us = max(1.2 * time_us, arithmetic_us * waste)
        time_us += 12 if form.result == "w" else 2
    elif form.result == "w":
        time_us = (1.3 if planes else 1.1) * time_us + 4
    elif min(channels) < 32:
        time_us *= 1.2  # Their tiles are mostly empty.
    if strided and form.result == "x":
        time_us *= 1.5 if form.x_per_group >= 128 or form.taps > 1 else 2.5
    aligned = planes and pixels % 8 == 0
    if (form.layout == "channels_first" and not aligned) or any(count % 8 for count in channels):
        time_us += 2 * pass_us + 4
    if form.bias and (form.result == "w" or form.layout == "channels_first"):
        time_us += pass_us
    # Their kernels take longer to start than ours, which tells on the shortest layers.
    return LAUNCH_US + time_us + 1.5


def _cycles(plan: Schedule, work: Work, rates: Rates) -> float:
    """Until each of an SM's blocks has done the work once."""
    tensor = work.mmas * rates.mma + work.group_mmas * rates.group_mma
    loads = work.gathers + work.copies * rates.copy_instructions
    reading = max(work.l2_bytes * rates.l2_byte, work.reads * rates.read)
    busy = _longest(
        rates.overlap,
        tensor,
        work.pipe * rates.pipe + work.lookups * rates.lookup + work.narrow * rates.narrow,
        (work.instructions + loads) * rates.instruction,
        reading + work.writes * rates.write + work.ragged * rates.ragged,
    )
    # One block by itself. Each quarter of an SM has its own tensor core.
    tensor *= 4 * ceil_div(plan.workers, 4) / plan.workers
    own = tensor / ceil_div(plan.workers, 4) + work.batches * rates.restart
    working = max(tensor, own, work.batches * rates.batch)
    working += work.written_bytes * rates.drain_byte + work.staged * rates.staged
    issuing = work.instructions * max(rates.alone / plan.workers, rates.instruction)
    working = _longest(rates.overlap, working, issuing)
    exposed = 1 if plan.depth == 1 else rates.exposed_2 if plan.depth == 2 else rates.exposed_3
    loading = loads * max(rates.alone / (plan.loaders or plan.workers), rates.instruction)
    loading += rates.trip * (work.trips + exposed * work.items)
    loading += exposed * work.l2_bytes * rates.exposed_byte
    loading += work.relieved_bytes * rates.drain_byte
    alone = _longest(rates.overlap, working, loading) if plan.loaders else working + loading
    return _longest(rates.overlap, plan.resident * busy, alone + work.barriers * rates.barrier)


def _longest(power: float, *times: float) -> float:
    """A maximum that still counts the others a little, since nothing overlaps perfectly."""
    return float(sum([time**power for time in times]) ** (1 / power))
