"""What a GPU is, how fast it can be, and which libraries it has."""

import cupy
from cupy.cuda import runtime

from convkernels.algorithms.cudnn import library as cudnn
from convkernels.algorithms.versions import family_versions
from convkernels.errors import DeviceError
from convkernels.target import Target

# FLOPs an SM does in a clock: float32 FMA, and dense 16-bit products with float32 sums.
_FLOPS_A_CLOCK = {80: (128, 2048), 90: (256, 4096), 100: (256, 8192), 103: (256, 8192)}
_OTHER_FLOPS_A_CLOCK = 256, 1024
# The share of the rate at the top clock that a power limit and real loops leave.
_SUSTAINED_FMA, _SUSTAINED_TENSOR = 0.9, 0.75
_COPY_BYTES = 2**30


def identify(index: int) -> Target:
    """Describes the current device, whose number is `index`."""
    properties = runtime.getDeviceProperties(index)
    name = properties["name"].decode()
    architecture = 10 * properties["major"] + properties["minor"]
    if architecture < 80:
        raise DeviceError(f"{name} is too old: convtune needs compute capability 8.0 or later")
    sm_count = properties["multiProcessorCount"]
    teraclocks = sm_count * runtime.deviceGetAttribute(runtime.cudaDevAttrClockRate, index) / 1e9
    fma, tensor = _FLOPS_A_CLOCK.get(architecture, _OTHER_FLOPS_A_CLOCK)
    return Target(
        kind="cuda",
        name=name,
        sm_count=sm_count,
        architecture=architecture,
        memory_bytes=properties["totalGlobalMem"],
        shared_bytes=properties["sharedMemPerBlockOptin"],
        l2_bytes=properties["l2CacheSize"],
        bandwidth_gbps=_bandwidth_gbps(),
        fma_tflops=round(_SUSTAINED_FMA * fma * teraclocks, 1),
        tensor_tflops=round(_SUSTAINED_TENSOR * tensor * teraclocks, 1),
        versions={**_library_versions(), **family_versions("cuda")},
    )


def _bandwidth_gbps() -> float:
    """Two digits, so that cost models give the same offers from one start to the next."""
    nbytes = min(_COPY_BYTES, runtime.memGetInfo()[0] // 2**23 * 2**20)
    memory = cupy.cuda.Memory(2 * nbytes)
    events = [cupy.cuda.Event() for _ in range(9)]
    for event in events:
        copy = runtime.memcpyDeviceToDevice
        runtime.memcpyAsync(memory.ptr, memory.ptr + nbytes, nbytes, copy, 0)
        event.record(cupy.cuda.Stream.null)
    events[-1].synchronize()
    fastest_ms = min(map(cupy.cuda.get_elapsed_time, events, events[1:]))
    return float(f"{2 * nbytes / fastest_ms / 1e6:.2g}")


def _library_versions() -> dict[str, str]:
    from nvmath.bindings import cublasLt, cufft

    return {
        **cudnn.versions(),
        "cublas": str(cublasLt.get_version()),
        "cufft": str(cufft.get_version()),
    }
