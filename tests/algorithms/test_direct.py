import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from convkernels.algorithms.catalog import describe, lower
from convkernels.devices.cuda.compiler import run_nvrtc
from convkernels.form import Form
from convkernels.measure.verify import check
from convkernels.variant import Variant
from convtune.workloads import Defaults, expand
from tests.problems import form_of, random_problem
from tests.targets import H100

DIRECT = Variant.of("direct")
TROUBLESOME = Path(__file__).parents[1] / "cases" / "troublesome.json"
AWKWARD = [
    # Cropping leaves a tile's first row without terms, but not its later rows.
    "dgrad.f32.nhwc.i1x16x33.f20x4x5.s7.d5.p-1:3.g4.flip",
    "dgrad.f32.nchw.i2x3x25.f3x1x3.d2.p-1:-2.g3",
    "fwd.f16.nchw.i3x6x9x11.f6x5x4x3.s4x2.d6x2.p5x1.op3x0.g2.transposed.fullbias.residual.elu",
    "fwd.bf16.nhwc.i2x1100x5x6.f9x1100x3x3.p1.bias.silu",
    "fwd.i8.nchw4.i2x8x5x6.f8x12x3x2.s2.transposed.bias.tanh.out-i32",
    "wgrad.bf16.nhwc.i3x34x5x7x6.f38x17x2x3x3.s2.p4.g2.flip.bias",
    "wgrad.f32.nchw.i3x2x100003.f1x2x2.fullbias",
    # Squares of 8, 16, 32 and 64 channels, the last ones ragged.
    "wgrad.f32.nchw.i3x23x70x41.f30x23x3x3.p1",
    "wgrad.bf16.nhwc.i3x80x50x41.f112x40x2x3.s2.p3.g2",
    "wgrad.f16.nchw.i3x85x30x41.f125x85x3x3.d2.flip",
    "wgrad.f32.nhwc.i3x250x20x21.f180x250x3x3.p2",
]
GIANT = [f"{op}.f16.nchw.i2x8x12000x12000.f8x8x3x3.p1" for op in ("fwd", "dgrad", "wgrad")]


def test_takes_every_problem_without_workspace():
    troublesome = expand(json.loads(TROUBLESOME.read_text()), Defaults()).problems
    for problem in [*troublesome, *(random_problem(random.Random(seed)) for seed in range(500))]:
        form = Form.of(problem)
        description = describe(form, DIRECT, lower(form, DIRECT, H100))
        assert description.workspace_bytes == 0, problem.key
        assert description.attributes == {"naive", "reproducible"}, problem.key


@pytest.mark.parametrize("op", ["fwd", "dgrad", "wgrad"])
def test_indices_widen_with_the_strides_and_not_only_the_sizes(op):
    form = form_of(f"{op}.f32.nchw.i2x4x9.f4x4x3")
    views = form.views()
    (near,) = lower(form, DIRECT, H100, views).kernels
    views["x"] = replace(views["x"], strides=(2**31, *views["x"].strides[1:]))
    (far,) = lower(form, DIRECT, H100, views).kernels
    assert (near.constants["WIDE"], far.constants["WIDE"]) == (False, True)


@pytest.mark.parametrize("op", ["fwd", "dgrad", "wgrad"])
def test_shapes_share_a_kernel(op):
    shapes = ["i8x64x56x56.f64x64x3x3.p1", "i3x96x19x40x31.f48x48x1x5x2.s2.d3.g2.flip"]
    first, second = (lower(form_of(f"{op}.bf16.nhwc.{s}"), DIRECT, H100).kernels for s in shapes)
    assert first == second


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("key", AWKWARD + GIANT)
def test_compiles(key, architecture):
    for kernel in lower(form_of(key), DIRECT, H100).kernels:
        cubin, _ = run_nvrtc(kernel, architecture)
        assert kernel.name.encode() in cubin


@pytest.mark.gpu
@pytest.mark.parametrize(
    "key", [*AWKWARD, *GIANT, *(random_problem(random.Random(seed)).key for seed in range(40))]
)
def test_matches_the_reference_and_keeps_its_promises(cuda, key):
    verdict = check(cuda, form_of(key), DIRECT)
    assert (verdict.status, verdict.attributes) == ("ok", {"naive", "reproducible"}), verdict.reason
