"""Compiling needs no GPU."""

from functools import partial
from operator import truediv
from pathlib import Path

import pytest

import convkernels
from convkernels.algorithms.catalog import lower, menu
from convkernels.algorithms.registry import FAMILIES
from convkernels.devices.cuda.compile_pool import CompilePool
from convkernels.devices.cuda.compiler import CompileError, cache_path, compile_kernel
from convkernels.form import Form
from convkernels.measure.survey import survey
from convkernels.problem import Problem
from convkernels.program import Kernel
from convkernels.vocabulary import ITEM_BYTES
from tests.targets import H100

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


def test_a_survey_from_the_pool_spares_the_cost_models(monkeypatch):
    form = Form.of(Problem.from_key("wgrad.bf16.nchw.i8x32x28x28.f32x1x7x7.p3.g32"))
    pool = CompilePool(90)
    with pytest.raises(RuntimeError, match="division by zero"):
        pool.call(partial(truediv, 1, 0)).result()
    assert pool.call(partial(print, "stray output", flush=True)).result() is None
    found = pool.call(partial(survey, form, H100, "fast")).result()
    expected = menu(form, H100, on_device=False, fast=True)
    assert lower(form, expected.offers[0].variant, H100).kernels <= set(found.kernels)
    monkeypatch.setattr(FAMILIES["depthwise"], "offers", None)
    assert menu(form, H100, on_device=False, fast=True, listings=found.listings) == expected


def test_text_cannot_reach_the_source():
    with pytest.raises(ValueError, match="not a dtype"):
        compile_kernel(Kernel(PROBES[0].source, "sums", {"T": "int; #error"}), 90)
