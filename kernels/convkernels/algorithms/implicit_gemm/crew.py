"""A block's threads, their registers and the stages between them, as pipeline.cuh runs them."""

from convkernels.algorithms.implicit_gemm.cost import Schedule, Work
from convkernels.algorithms.implicit_gemm.geometry import UNIT_BYTES
from convkernels.algorithms.implicit_gemm.layer import Knobs
from convkernels.algorithms.implicit_gemm.patch import Movers
from convkernels.errors import Unavailable
from convkernels.program import Constant
from convkernels.steps.division import ceil_div
from convkernels.target import Target

_REGISTERS_PER_SM, _THREADS_PER_SM, _RESERVED_SHARED_BYTES = 2**16, 1536, 1024
# For addresses, counters and whatever else the compiler keeps.
_SPARE_REGISTERS = 36


def sum_registers(columns: int, warpgroups: bool) -> int:
    """For one row tile. A warpgroup's start at a multiple of eight."""
    return 4 * (columns + columns % 2 * warpgroups)


def movers_of(workers: int, knobs: Knobs, share: float = 1) -> Movers:
    """The threads that fill the stages, with a `share` of their registers for one patch."""
    return Movers(32 * (knobs.loaders or workers), int(share * (96 if knobs.loaders == 4 else 48)))


class Crew:
    def __init__(
        self, target: Target, workers: int, knobs: Knobs, copies: bool, relief: bool = False
    ) -> None:
        """`workers` counts warps. `copies`: whether anything arrives by cp.async."""
        self.target, self.warpgroups, self.relief = target, bool(knobs.warpgroups), relief
        loaders, depth = knobs.loaders, knobs.depth
        self.workers, self.loaders = 32 * workers, 32 * loaders
        self.threads, self.movers = self.workers + self.loaders, self.loaders or self.workers
        if self.threads > 1024:
            raise Unavailable("the block is larger than CUDA allows")
        if loaders and depth == 1:
            raise Unavailable("loaders need a stage of their own to fill")
        if relief and not loaders:
            raise Unavailable("has no loaders to store the results")
        # Registers hold only one item ahead.
        self.depth = depth if copies else min(depth, 2)
        self.stages = self.depth if copies or loaders else 1
        self._shares = 0, 0

    def most_resident(self, working: int, held: int, at_once: bool, shared_units: int) -> int:
        """How many such blocks fit on an SM.

        A thread needs `working` registers to multiply and `held` to load; both if `at_once`.
        """
        both = at_once and not self.loaders
        needed = _SPARE_REGISTERS + (working + held if both else max(working, held))
        reserved = _RESERVED_SHARED_BYTES
        blocks = min(
            _THREADS_PER_SM // self.threads,
            (self.target.shared_bytes + reserved) // (shared_units * UNIT_BYTES + reserved),
        )
        while blocks and self._registers_each(blocks) < needed:
            if blocks == 1 and self._share_out(working, held):
                break
            blocks -= 1
        if not blocks:
            raise Unavailable("needs more registers or shared memory than an SM has")
        return blocks

    def schedule(self, teams: int, tiles: int, resident: int, fill: int) -> Schedule:
        """As few walkers as finish in the fewest rounds, with up to `fill` blocks for each SM."""
        rounds = ceil_div(tiles, max(1, self.target.sm_count * fill // teams))
        walkers = ceil_div(tiles, rounds)
        resident = min(resident, ceil_div(teams * walkers, self.target.sm_count))
        warps = self.workers // 32, self.loaders // 32
        return Schedule(teams, tiles, walkers, resident, *warps, self.depth)

    def work(self) -> Work:
        """Of going round the loop once."""
        return Work(instructions=self.workers * 30 / 32, items=1, barriers=1 + (self.stages == 1))

    def constants(self, schedule: Schedule) -> dict[str, Constant]:
        return {
            "WORKERS": self.workers,
            "LOADERS": self.loaders,
            "WORKER_REGISTERS": self._shares[0],
            "LOADER_REGISTERS": self._shares[1],
            "RESIDENT_BLOCKS": schedule.resident,
            "WARPGROUPS": self.warpgroups,
            "RELIEF": self.relief,
            "STAGES": self.stages,
            "AHEAD": self.depth > 1,
        }

    def _registers_each(self, blocks: int) -> int:
        # Each quarter of an SM has its own registers, handed out eight a thread at a time.
        warps = ceil_div(blocks * self.threads // 32, 4)
        return min(255, _REGISTERS_PER_SM // 4 // (32 * warps) // 8 * 8)

    def _share_out(self, working: int, held: int) -> bool:
        """Have the loaders give registers to the workers, if that is possible and enough."""
        if not (self.warpgroups and self.loaders and self.threads > 256):
            return False
        each, loader = self._registers_each(1), ceil_div(held + _SPARE_REGISTERS + 8, 8) * 8
        worker = min(248, (each * self.threads - loader * self.loaders) // self.workers // 8 * 8)
        if loader < each and worker >= working + _SPARE_REGISTERS:
            self._shares = worker, loader
        return any(self._shares)
