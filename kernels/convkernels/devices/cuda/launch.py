"""Kernel launches whose arguments are packed once, so that a call only patches its pointers."""

import ctypes
from collections.abc import Callable

from convkernels.program import Frame, Launch, Runner
from convkernels.view import View


class Arguments:
    """The `void**` that cuLaunchKernel takes. Integers and pointers get eight bytes each."""

    def __init__(self, launch: Launch) -> None:
        self._slots = (ctypes.c_int64 * len(launch.arguments))()
        self._scales = (ctypes.c_double * 3)()
        self._scaled = "scales" in launch.arguments
        self._structs = []
        self._views = []
        self._table = (ctypes.c_void_p * len(launch.arguments))()
        for index, argument in enumerate(launch.arguments):
            self._table[index] = ctypes.addressof(self._slots) + 8 * index
            if isinstance(argument, View):
                self._views.append((index, argument.buffer, argument.offset_bytes))
            elif isinstance(argument, bytes):
                self._structs.append(ctypes.create_string_buffer(argument))
                self._table[index] = ctypes.addressof(self._structs[-1])
            elif argument == "scales":
                self._table[index] = ctypes.addressof(self._scales)
            else:
                self._slots[index] = argument or 0
        self._address = ctypes.addressof(self._table)

    def fill(self, frame: Frame) -> int:
        slots, pointers = self._slots, frame.pointers
        for index, buffer, offset in self._views:
            slots[index] = pointers[buffer] + offset
        if self._scaled:
            self._scales[:] = list(frame.scales)
        return self._address


def launcher(launch: Launch, function: int, launch_kernel: Callable[..., None]) -> Runner:
    """`launch_kernel` has the signature of cuLaunchKernel."""
    fill = Arguments(launch).fill
    shape = (*(*launch.grid, 1, 1)[:3], *(*launch.block, 1, 1)[:3], launch.shared_bytes)

    def run(frame: Frame) -> None:
        launch_kernel(function, *shape, frame.stream, fill(frame), 0)

    return run
