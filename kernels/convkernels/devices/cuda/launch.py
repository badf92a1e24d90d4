"""Kernel launches whose arguments are packed once."""

from array import array
from functools import cache, partial
from pathlib import Path

from cupy.cuda import driver

from convkernels.plan import Step
from convkernels.program import Argument, Frame, Launch
from convkernels.view import View


def launcher(launch: Launch, frame: Frame, function: int, architecture: int) -> Step:
    constants: list[array[int]] = []

    def place(argument: Argument) -> int:
        if isinstance(argument, View):
            slot = frame.slots[argument.buffer, argument.offset_bytes]
            return frame.addresses.buffer_info()[0] + slot * frame.addresses.itemsize
        if isinstance(argument, str):
            return frame.scales.buffer_info()[0]
        if isinstance(argument, bytes):
            constants.append(array("B", argument))
        else:  # Eight bytes serve an integer of any width.
            constants.append(array("Q", [(argument or 0) % 2**64]))
        return constants[-1].buffer_info()[0]

    table = array("Q", map(place, launch.arguments))
    is_early = architecture >= 90 and _awaits_earlier_kernels(launch.kernel.source)
    step = (_early if is_early else _plain)(launch, frame, function, table.buffer_info()[0])
    vars(step)["memory"] = table, constants  # It holds only their addresses.
    return step


def _plain(launch: Launch, frame: Frame, function: int, arguments: int) -> Step:
    shape = (*_xyz(launch.grid), *_xyz(launch.block), launch.shared_bytes)
    enqueue = partial(driver.launchKernel, function, *shape)

    def step() -> None:
        enqueue(frame.stream, arguments, 0)

    return step


def _early(launch: Launch, frame: Frame, function: int, arguments: int) -> Step:
    """See include/early.cuh. CuPy has no launch that takes attributes."""
    from cuda.bindings import driver as cuda

    early = cuda.CUlaunchAttribute()
    early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = _xyz(launch.grid)
    config.blockDimX, config.blockDimY, config.blockDimZ = _xyz(launch.block)
    config.sharedMemBytes, config.attrs, config.numAttrs = launch.shared_bytes, [early], 1
    enqueue = partial(cuda.cuLaunchKernelEx, config, cuda.CUfunction(function), arguments, 0)
    last_stream = 0

    def step() -> None:
        nonlocal last_stream
        if frame.stream != last_stream:
            config.hStream = last_stream = frame.stream
        (status,) = enqueue()
        if status:
            raise driver.CUDADriverError(int(status))

    return step


@cache
def _awaits_earlier_kernels(source: Path) -> bool:
    return "await_earlier_kernels();" in source.read_text(encoding="utf-8")


def _xyz(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3]
