"""Kernel launches whose arguments are packed once, so that a call only patches its pointers."""

from array import array
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from cupy.cuda import driver

from convkernels.program import Frame, Launch, Runner, Scales
from convkernels.view import View

Start = Callable[[int, int, int], None]
"""Takes the last three arguments of cuLaunchKernel: the stream, a `void**`, and a zero."""


def launcher(launch: Launch, function: int, architecture: int) -> Runner:
    if architecture >= 90 and _awaits_earlier_kernels(launch.kernel.source):
        return with_arguments(launch, _early_start(launch, function))
    shape = (*_xyz(launch.grid), *_xyz(launch.block), launch.shared_bytes)
    return with_arguments(launch, partial(driver.launchKernel, function, *shape))


def with_arguments(launch: Launch, start: Start) -> Runner:
    """Integers and pointers get eight bytes each.

    They are in arrays because a write to one costs a fraction of a write through ctypes.
    """
    slots, last_scales = array("q", [0] * len(launch.arguments)), Scales()
    scales, table = array("d", last_scales), array("Q")
    structs, views = [], []
    for index, argument in enumerate(launch.arguments):
        table.append(slots.buffer_info()[0] + 8 * index)
        if isinstance(argument, View):
            views.append((index, argument.buffer, argument.offset_bytes))
        elif isinstance(argument, bytes):
            structs.append(array("B", argument))
            table[index] = structs[-1].buffer_info()[0]
        elif argument == "scales":
            table[index] = scales.buffer_info()[0]
        else:
            slots[index] = ((argument or 0) + 2**63) % 2**64 - 2**63
    address = table.buffer_info()[0]

    def run(frame: Frame) -> None:
        nonlocal last_scales
        pointers = frame.pointers
        for index, buffer, offset in views:
            slots[index] = pointers[buffer] + offset
        if frame.scales is not last_scales:
            scales[0], scales[1], scales[2] = last_scales = frame.scales
        start(frame.stream, address, 0)

    vars(run)["memory"] = table, structs  # It holds only their addresses.
    return run


def _early_start(launch: Launch, function: int) -> Start:
    """See include/early.cuh. CuPy has no launch that takes attributes."""
    from cuda.bindings import driver as cuda

    early = cuda.CUlaunchAttribute()
    early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = _xyz(launch.grid)
    config.blockDimX, config.blockDimY, config.blockDimZ = _xyz(launch.block)
    config.sharedMemBytes, config.attrs, config.numAttrs = launch.shared_bytes, [early], 1
    enqueue = partial(cuda.cuLaunchKernelEx, config, cuda.CUfunction(function))
    last_stream = 0

    def start(stream: int, arguments: int, extra: int) -> None:
        nonlocal last_stream
        if stream != last_stream:
            config.hStream = last_stream = stream
        (status,) = enqueue(arguments, extra)
        if status:
            raise driver.CUDADriverError(int(status))

    return start


@cache
def _awaits_earlier_kernels(source: Path) -> bool:
    return "await_earlier_kernels();" in source.read_text(encoding="utf-8")


def _xyz(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3]
