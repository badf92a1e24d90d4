"""A GPU to lower and compile for, where there is none."""

from convkernels.algorithms.versions import family_versions
from convkernels.target import Target

H100 = Target(
    kind="cuda",
    name="H100",
    sm_count=132,
    architecture=90,
    memory_bytes=80 * 2**30,
    shared_bytes=227 * 1024,
    bandwidth_gbps=3000,
    fma_tflops=60,
    tensor_tflops=800,
    versions={**family_versions("cuda"), "cublas": "13", "cufft": "12"},
)
