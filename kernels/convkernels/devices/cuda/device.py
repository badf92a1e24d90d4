"""An NVIDIA GPU as a device."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import cupy
from cupy.cuda import driver, runtime

from convkernels.arrays import Array
from convkernels.devices.base import Buffer, Device, Timing
from convkernels.devices.cuda.compile_pool import CompilePool
from convkernels.devices.cuda.compiler import compile_kernel
from convkernels.devices.cuda.identity import identify
from convkernels.devices.cuda.launch import launcher
from convkernels.devices.cuda.stopwatch import Stopwatch
from convkernels.errors import DeviceError, DeviceLost, TooLarge
from convkernels.plan import Step
from convkernels.program import Frame, Kernel, Launch

_DEFAULT_SHARED_BYTES = 48 * 1024
_LOADED_KERNELS = 4096
_IDLE_SHARE_OF_MEMORY = 1 / 8


class CudaDevice(Device):
    """Opening one makes it the thread's current device, which it has to be whenever it is used."""

    def __init__(self, index: int = 0) -> None:
        try:
            cupy.cuda.Device(index).use()
            self.target = identify(index)
        except (RuntimeError, OSError) as error:
            raise DeviceError(
                f"GPU {index} cannot be used ({error}): check nvidia-smi, and that convtune's "
                "cuda12 or cuda13 extra is installed and matches the driver"
            ) from error
        self._memory = cupy.cuda.MemoryPool()
        self._compilers = CompilePool(self.target.architecture)
        self._function = lru_cache(_LOADED_KERNELS)(self._load_function)

    def allocate(self, nbytes: int) -> Buffer:
        try:
            pointer = self._memory.malloc(nbytes)
        except cupy.cuda.memory.OutOfMemoryError:
            raise TooLarge(nbytes, runtime.memGetInfo()[0]) from None
        return Buffer(pointer.ptr, nbytes, pointer)

    def trim(self) -> None:
        if self._memory.free_bytes() > _IDLE_SHARE_OF_MEMORY * self.target.memory_bytes:
            self._memory.free_all_blocks()

    def write(self, address: int, values: Array) -> None:
        with _faults():
            runtime.memcpy(address, values.ctypes.data, values.nbytes, runtime.memcpyHostToDevice)

    def read(self, address: int, into: Array) -> None:
        with _faults():
            runtime.memcpy(into.ctypes.data, address, into.nbytes, runtime.memcpyDeviceToHost)

    def set_bytes(self, address: int, value: int, nbytes: int) -> None:
        with _faults():
            runtime.memsetAsync(address, value, nbytes, 0)

    def synchronize(self) -> None:
        with _faults():
            runtime.deviceSynchronize()

    def time(self, run: Callable[[], object]) -> Timing:
        return self._stopwatch.time(run)

    def compile_ahead(self, kernels: Iterable[Kernel], *, urgent: bool = True) -> None:
        self._compilers.submit(kernels, urgent)

    def work_ahead[T](self, work: Callable[[], T]) -> Future[T]:
        return self._compilers.call(work)

    def bind(self, launch: Launch, frame: Frame) -> Step:
        function = self._function(launch.kernel)
        if launch.shared_bytes:
            static = driver.funcGetAttribute(
                driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.ptr
            )
            # Plans share the function, so it gets the whole allowance and not this launch's.
            if static + launch.shared_bytes > _DEFAULT_SHARED_BYTES:
                limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(function.ptr, limit, self.target.shared_bytes - static)
        run = launcher(launch, frame, function.ptr, self.target.architecture)
        vars(run)["function"] = function  # Its module is unloaded with the last reference.
        return run

    def _load_function(self, kernel: Kernel) -> Any:
        self._compilers.wait(kernel)
        module = cupy.cuda.Module()
        module.load(compile_kernel(kernel, self.target.architecture).read_bytes())
        return module.get_function(kernel.name)

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self)


@contextmanager
def _faults() -> Iterator[None]:
    """These calls are sound in themselves, so an error is that of a kernel before them."""
    try:
        yield
    except runtime.CUDARuntimeError as error:
        raise DeviceLost(str(error)) from None
