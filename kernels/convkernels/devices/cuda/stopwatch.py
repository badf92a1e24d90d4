"""Times GPU work between CUDA events, with a cold L2 and with its launches queued ahead."""

import ctypes
from collections.abc import Callable
from math import inf
from pathlib import Path
from time import perf_counter

import cupy

from convkernels.devices.base import Device, Timing
from convkernels.program import Frame, Kernel, Launch

_SOURCE = Path(__file__).with_name("stopwatch.cu")
_HOLD_LIMIT_NS = 20_000_000
# The eviction is the same work each time, so when it is this slow the GPU is busy or throttled.
_DISTURBED, _TRIES = 2.0, 3


class Stopwatch:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._zeros = device.allocate(2 * device.target.l2_bytes)
        device.set_bytes(self._zeros.address, 0, self._zeros.nbytes)
        arguments = self._zeros.address, self._zeros.nbytes // 16
        grid = (8 * device.target.sm_count,)
        evict = Launch(Kernel(_SOURCE, "evict"), grid, (256,), arguments)
        self._pinned = cupy.cuda.PinnedMemory(8, cupy.cuda.runtime.hostAllocMapped)
        self._released = ctypes.c_int64.from_address(self._pinned.ptr)
        hold = Launch(Kernel(_SOURCE, "hold"), (1,), (1,), (self._pinned.ptr, _HOLD_LIMIT_NS))
        self._evict, self._hold = device.bind(evict, Frame()), device.bind(hold, Frame())
        self._events = [cupy.cuda.Event() for _ in range(3)]
        self._calm_eviction_ms = inf

    def time(self, run: Callable[[], object]) -> Timing:
        stream, (before, start, end) = cupy.cuda.Stream.null, self._events
        timings = []
        for _ in range(_TRIES):
            self._released.value = 0
            try:
                self._hold()
                before.record(stream)
                self._evict()
                start.record(stream)
                called = perf_counter()
                run()
                host_us = (perf_counter() - called) * 1e6
                end.record(stream)
                queued_ahead = not before.done
            finally:
                self._released.value = 1
            self._device.synchronize()
            timings.append(Timing(cupy.cuda.get_elapsed_time(start, end) * 1e3, host_us))
            eviction_ms = cupy.cuda.get_elapsed_time(before, start)
            self._calm_eviction_ms = min(self._calm_eviction_ms, eviction_ms)
            long_run = timings[-1].device_us * 1e3 > _HOLD_LIMIT_NS
            if long_run or (queued_ahead and eviction_ms < _DISTURBED * self._calm_eviction_ms):
                return timings[-1]
        return min(timings)
