"""Devices: memory, plans and timing. Importing this package does not import CuPy."""

import ctypes
from pathlib import Path
from typing import Literal

from convkernels.devices.base import Device
from convkernels.devices.cpu import CpuDevice
from convkernels.errors import DeviceError


def gpu_count() -> int:
    """The visible GPUs, asked of the driver alone. Raises DeviceError if the driver is unusable."""
    no_device = 100
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        if any(Path("/dev").glob("nvidia[0-9]*")):
            raise DeviceError(
                "a GPU is present but libcuda.so.1 is not: install the NVIDIA driver, "
                "or in a container the NVIDIA Container Toolkit"
            ) from None
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, no_device):
        raise DeviceError(f"the NVIDIA driver fails with error {status}: check nvidia-smi")
    return count.value


def open_device(kind: Literal["cpu", "cuda"], index: int = 0) -> Device:
    """Raises DeviceError, naming the fix, if the device cannot be used."""
    if kind == "cpu":
        return CpuDevice()
    try:
        from convkernels.devices.cuda.device import CudaDevice
    except ImportError as error:
        raise DeviceError(
            f"the CUDA libraries are missing ({error}): install convtune with the cuda13 extra, "
            "or cuda12 for a driver older than 580"
        ) from error
    return CudaDevice(index)
