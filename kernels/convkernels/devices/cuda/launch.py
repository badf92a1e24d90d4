"""Kernel launches whose arguments are packed once, so that a call only patches its pointers."""

from array import array
from functools import cache, partial
from pathlib import Path

from cupy.cuda import driver

from convkernels.program import Frame, Launch, Runner, Scales
from convkernels.view import View


class Arguments:
    """The `void**` that cuLaunchKernel takes. Integers and pointers get eight bytes each.

    They are arrays because a write to one costs a fraction of a write through ctypes.
    """

    def __init__(self, launch: Launch) -> None:
        self._slots = array("q", [0] * len(launch.arguments))
        self._last_scales = Scales()
        self._scales = array("d", self._last_scales)
        self._structs = []
        self._views = []
        self._table = array("Q")
        for index, argument in enumerate(launch.arguments):
            self._table.append(self._slots.buffer_info()[0] + 8 * index)
            if isinstance(argument, View):
                self._views.append((index, argument.buffer, argument.offset_bytes))
            elif isinstance(argument, bytes):
                self._structs.append(array("B", argument))
                self._table[index] = self._structs[-1].buffer_info()[0]
            elif argument == "scales":
                self._table[index] = self._scales.buffer_info()[0]
            else:
                self._slots[index] = ((argument or 0) + 2**63) % 2**64 - 2**63
        self._address = self._table.buffer_info()[0]

    def fill(self, frame: Frame) -> int:
        slots, pointers = self._slots, frame.pointers
        for index, buffer, offset in self._views:
            slots[index] = pointers[buffer] + offset
        if frame.scales is not self._last_scales:
            self._scales[0], self._scales[1], self._scales[2] = self._last_scales = frame.scales
        return self._address


def launcher(launch: Launch, function: int, architecture: int) -> Runner:
    if architecture >= 90 and _awaits_earlier_kernels(launch.kernel.source):
        return _early_launcher(launch, function)
    fill = Arguments(launch).fill
    shape = (*_xyz(launch.grid), *_xyz(launch.block), launch.shared_bytes)
    start = partial(driver.launchKernel, function, *shape)

    def run(frame: Frame) -> None:
        start(frame.stream, fill(frame), 0)

    return run


def _early_launcher(launch: Launch, function: int) -> Runner:
    """See include/early.cuh. CuPy has no launch that takes attributes."""
    from cuda.bindings import driver as cuda

    early = cuda.CUlaunchAttribute()
    early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = _xyz(launch.grid)
    config.blockDimX, config.blockDimY, config.blockDimZ = _xyz(launch.block)
    config.sharedMemBytes, config.attrs, config.numAttrs = launch.shared_bytes, [early], 1
    fill = Arguments(launch).fill
    start = partial(cuda.cuLaunchKernelEx, config, cuda.CUfunction(function))
    stream = 0

    def run(frame: Frame) -> None:
        nonlocal stream
        if frame.stream != stream:
            config.hStream = stream = frame.stream
        (status,) = start(fill(frame), 0)
        if status:
            raise driver.CUDADriverError(int(status))

    return run


@cache
def _awaits_earlier_kernels(source: Path) -> bool:
    return "await_earlier_kernels();" in source.read_text(encoding="utf-8")


def _xyz(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3]
