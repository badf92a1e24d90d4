"""The CPU as a device, through NumPy."""

import ctypes
import os
from collections.abc import Callable
from functools import cached_property
from time import perf_counter

import numpy as np

from convkernels.algorithms.versions import family_versions
from convkernels.arrays import Array
from convkernels.devices.base import Buffer, Device, Timing
from convkernels.errors import TooLarge
from convkernels.target import Target


class CpuDevice(Device):
    @cached_property
    def target(self) -> Target:  # type: ignore[override]
        source, matrix = np.ones(2**22, np.float32), np.ones((256, 256), np.float32)
        copy = source.copy()
        copy_us = min(self.time(lambda: np.copyto(copy, source)).device_us for _ in range(3))
        product_us = min(self.time(lambda: matrix @ matrix).device_us for _ in range(3))
        tflops = round(2 * len(matrix) ** 3 / product_us / 1e6, 4)
        return Target(
            kind="cpu",
            name="cpu",
            memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            bandwidth_gbps=round(2 * source.nbytes / copy_us / 1e3, 2),
            fma_tflops=tflops,
            tensor_tflops=tflops,
            versions={"numpy": np.__version__, **family_versions("cpu")},
        )

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes > self.target.memory_bytes // 2:
            raise TooLarge(nbytes, self.target.memory_bytes // 2)
        memory = np.empty(nbytes + 256, np.uint8)
        return Buffer(memory.ctypes.data + -memory.ctypes.data % 256, nbytes, memory)

    def write(self, address: int, values: Array) -> None:
        ctypes.memmove(address, values.ctypes.data, values.nbytes)

    def read(self, address: int, into: Array) -> None:
        ctypes.memmove(into.ctypes.data, address, into.nbytes)

    def set_bytes(self, address: int, value: int, nbytes: int) -> None:
        ctypes.memset(address, value, nbytes)

    def time(self, run: Callable[[], object]) -> Timing:
        start = perf_counter()
        run()
        elapsed_us = (perf_counter() - start) * 1e6
        return Timing(elapsed_us, elapsed_us)
