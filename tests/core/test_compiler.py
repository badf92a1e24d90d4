"""Compiling needs no GPU."""

from pathlib import Path

import pytest

import convkernels
from convkernels.devices.cuda.compile_pool import CompilePool
from convkernels.devices.cuda.compiler import CompileError, cache_path, compile_kernel
from convkernels.program import Kernel
from convkernels.vocabulary import ITEM_BYTES

PACKAGE = Path(convkernels.__file__).parent
PROBES = [Kernel(PACKAGE / "measure/probes.cu", "sums", {"T": dtype}) for dtype in ITEM_BYTES]
KERNELS = [*PROBES, Kernel(PACKAGE / "devices/cuda/stopwatch.cu", "hold")]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_pool_fills_the_cache_and_outlives_a_bad_kernel(architecture):
    bad = Kernel(PROBES[0].source, "sums")
    pool = CompilePool(architecture)
    pool.submit([bad, *KERNELS], urgent=False)
    for kernel in reversed([bad, *KERNELS]):
        pool.wait(kernel)
    assert all(cache_path(k, architecture).read_bytes().startswith(b"\x7fELF") for k in KERNELS)
    with pytest.raises(CompileError, match=r"probes\.cu\(\d+\).*undefined"):
        compile_kernel(bad, architecture)


def test_text_cannot_reach_the_source():
    with pytest.raises(ValueError, match="not a dtype"):
        compile_kernel(Kernel(PROBES[0].source, "sums", {"T": "int; #error"}), 90)
