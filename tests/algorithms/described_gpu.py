"""cuDNN making plans for an H100 that is only described to it. They cannot be run."""

import ctypes
import json
import re
import subprocess
from functools import partial
from pathlib import Path

from cuda.pathfinder import load_nvidia_dynamic_lib

from convkernels.algorithms.cudnn import family, library, plans
from tests.targets import H100

_STUB_LIBRARY_ERROR = 34
_PROPERTIES = {
    "deviceName": H100.name,
    "deviceVer": 10 * H100.architecture,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "totalGlobalMem": H100.memory_bytes,
    "l2CacheSize": 50 * 2**20,
    "memoryBusWidth": 5120,
    "memClockRateKHz": 2_619_000,
    "smClockRateKHz": 1_980_000,
    "multiProcessorCount": H100.sm_count,
    "smCountOrigin": 0,
    "warpSize": 32,
    "regsPerBlock": 2**16,
    "maxRegistersPerSM": 2**16,
    "maxSharedMemoryPerBlock": 48 * 1024,
    "maxSharedMemoryPerBlockOptin": H100.shared_bytes,
    "oversizedSharedMemoryPerBlock": 0,
    "reservedSharedMemoryPerBlock": 1024,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxBlockSize": [1024, 1024, 64],
}


def describe_to_cudnn(folder):
    """Call it in a process of its own, which from then on has no usable driver."""
    module = library.frontend()
    _load_absent_driver(folder)
    properties = module.create_device_properties(json.dumps(_PROPERTIES))
    module.backend_graph = partial(module.backend_graph, device_property=properties)
    module.create_handle = lambda: None
    handle = library.Handle()
    plans.current_handle = family.current_handle = lambda: handle


def _load_absent_driver(folder):
    """cuDNN's engines do not load without the driver's symbols. Each of these reports an error."""
    parts = Path(load_nvidia_dynamic_lib("cudnn").abs_path).parent.glob("libcudnn*")
    needed = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *parts], text=True)
    names = set(re.findall(r"\bcu[A-Z]\w+", needed))
    source = "".join(f"int {name}() {{ return {_STUB_LIBRARY_ERROR}; }}" for name in names)
    driver = folder / "libcuda.so.1"
    build = ["cc", "-shared", f"-Wl,-soname,{driver.name}", "-xc", "-", "-o", driver]
    subprocess.run(build, input=source, text=True, check=True)
    ctypes.CDLL(str(driver))
