"""The CUDA side: programs are written and compiled without a GPU, and verified with one."""

import json
import random
from pathlib import Path

import pytest

from convkernels.algorithms.catalog import lower
from convkernels.algorithms.registry import FAMILIES
from convkernels.devices.cuda.compiler import run_nvrtc
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.variant import Variant
from convtune.workloads import Defaults, expand
from tests.arrays.cases import CASES, PLANAR_CASES, SEQUENCE_CASES, applicable
from tests.arrays.compare import assert_matches, relaid, run_variant
from tests.problems import form_of
from tests.targets import H100

ON_HOPPER = PLANAR_CASES | SEQUENCE_CASES
ON_GPU = {text.replace("naive", "direct"): fixed for text, fixed in CASES.items()} | ON_HOPPER
GEMM = "gemm[kernel=0,pack=0,split=1]"


def kernels_of(key, text):
    return lower(form_of(key), Variant.parse(text), H100).kernels


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile(architecture):
    kernels = {
        *kernels_of(
            "fwd.i8.nchw.i2x8x9x9.f8x8x3x3.p1.bias.relu", "im2col[kernel=0,pack=1,split=1]"
        ),
        *kernels_of("dgrad.f16.nhwc.i2x8x9x9.f8x8x3x3.s2.d2", "im2col[kernel=0,pack=0,split=1]"),
        *kernels_of("wgrad.bf16.nchw.i8x64x64x64.f64x64x1x1.bias", GEMM),
        *kernels_of("fwd.f32.nchw.i2x4x500.f4x4x64", "fft[spans=4]"),
    }
    realigned = kernels_of("fwd.bf16.nchw.i200x3x58x56.f64x3x3x3.bias", "channels_last(direct)")
    kernels |= {kernel for kernel in realigned if kernel.name != "direct_data"}
    assert {kernel.name for kernel in kernels} == {"copy", "finish", "sums", "fold", "correlate"}
    for kernel in kernels:
        _, log = run_nvrtc(kernel, architecture, "--ptxas-options=-v")
        assert "0 bytes stack frame, 0 bytes spill" in log, kernel


@pytest.mark.parametrize("op", ["fwd", "dgrad", "wgrad"])
def test_a_pointwise_layer_is_one_library_call(op):
    bias = ".bias" * (op == "fwd")
    form = form_of(f"{op}.bf16.nhwc.i8x64x14x14.f256x64x1x1{bias}")
    program = lower(form, Variant.parse(GEMM), H100)
    assert (len(program.steps), program.kernels, program.components) == (1, set(), {"cublas"})


@pytest.mark.parametrize("shapes", ["i5x616.f1x616", "i1x616.f8x616"])
def test_a_bias_is_kept_from_the_vector_kernels_that_round_twice(shapes):
    (kernel,) = kernels_of(f"fwd.bf16.nchw.{shapes}.ip.bias", GEMM)
    assert (kernel.name, kernel.constants["Source"]) == ("finish", "float32")


@pytest.mark.parametrize(("pixels", "width"), [(3136, 8), (196, 4), (49, 1)])
def test_a_transposition_takes_the_widest_vectors_that_fit(pixels, width):
    form = form_of(f"fwd.bf16.nchw.i512x64x{pixels}.f64x64x1")
    steps = lower(form, Variant.parse("channels_last(direct)"), H100).steps
    there, _, back = (step.kernel.constants for step in steps)
    assert (there["LOAD_WIDTHS"], there["STORE_WIDTHS"]) == ((width,), (8,))
    assert (back["LOAD_WIDTHS"], back["REALIGNED"]) == ((8,), (width < 8,))


def test_split_leaves_no_piece_of_a_giant_layer_too_large(monkeypatch):
    cases = json.loads((Path(__file__).parents[1] / "cases" / "troublesome.json").read_text())
    forms = [Form.of(problem) for problem in expand(cases, Defaults()).problems]
    giants = [form for form in forms if max(v.size for v in form.views().values()) >= 2**31]
    assert giants
    for form in giants:
        spans = []
        monkeypatch.setattr(
            FAMILIES["direct"],
            "lower",
            lambda program, form, views, variant, spans=spans: spans.extend(
                view.span for view in views.values()
            ),
        )
        offer = next(FAMILIES["split"].offers(form, H100))
        program = lower(form, offer.variant.around(Variant.of("direct")), H100)
        assert max(spans) < 2**31
        assert program.workspace_bytes < form.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("text", ON_GPU)
def test_variant_matches_the_reference_on_any_strides(cuda, text):
    variant, rng = Variant.parse(text), random.Random(0)
    if text in ON_HOPPER and cuda.target.architecture != 90:
        pytest.skip("needs a Hopper GPU")
    for problem, form in applicable(cuda, variant, ON_GPU[text], seed=0, count=4):
        assert_matches(form, *run_variant(cuda, form, variant), note=problem.key, tf32=True)
        try:
            outcome = run_variant(cuda, form, variant, views=relaid(form, rng))
        except Unavailable:
            continue
        assert_matches(form, *outcome, note=problem.key, tf32=True)
