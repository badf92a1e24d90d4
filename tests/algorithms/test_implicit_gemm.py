import json
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from convkernels.algorithms.catalog import describe, lower
from convkernels.algorithms.implicit_gemm.filter import FilterKnobs
from convkernels.algorithms.implicit_gemm.geometry import Reach
from convkernels.algorithms.implicit_gemm.pixels import PixelKnobs
from convkernels.devices.cuda.compiler import run_nvrtc
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form
from convkernels.measure.verify import check
from convkernels.variant import Variant
from convtune.workloads import Defaults, expand
from tests.algorithms.implicit_gemm_cases import family_of, random_case
from tests.problems import form_of, random_problem
from tests.targets import H100

TROUBLESOME = Path(__file__).parents[1] / "cases" / "troublesome.json"
AMPERE = H100.model_copy(update={"architecture": 80, "sm_count": 108, "shared_bytes": 99 * 1024})
OPS = ("fwd", "dgrad", "wgrad")
# Large enough that blocks walk over several tiles, and no size fits a tile.
AWKWARD = [
    "bf16.nhwc.i37x120x19x23.f120x24x3x3.p1.g5.bias",
    "f16.nchw.i9x72x45x46.f72x4x3x3.s2.p1.g18",
    "bf16.nhwc.i7x3x131x134.f40x3x7x7.s2.p3.flip",
    "bf16.nchw.i3x48x21x19x44.f64x48x3x3x3.p1",
    "f16.nhwc.i3x64x21x19x43.f64x64x3x3x3.p1.bias.residual.relu",
    "bf16.nchw.i67x200x14x14.f328x200x1x1.bias",
    "bf16.nchw.i5x96x1237.f96x48x65.p32.g2",
    "bf16.nhwc.i3x40x9x17x33.f40x21x2x3x4.s2.op1.transposed.bias",
    "f32.nhwc.i11x38x41x29.f3x38x3x3.d2.p2.math-tf32",
    "bf16.nhwc.i15x18x41x56.f36x18x5x3.d2x1.p3x1.bias",
    "f16.nchw.i7x40x9x20x24.f24x40x3x1x1.p1x0x0.bias",
    "f32.nhwc.i3x56x21x19x43.f72x56x3x3x3.p1.bias.math-tf32",
    "f32.nchw.i9x96x45x46.f104x96x3x3.p1.math-tf32",
]


def offers(form, target=H100):
    family = family_of(form)
    family.check(form, target)
    return list(family.offers(form, target))


def own_kernel(program):
    (kernel,) = (kernel for kernel in program.kernels if kernel.name.startswith("implicit_gemm"))
    return kernel


@pytest.mark.parametrize("backward", [False, True])
def test_a_reach_has_exactly_the_terms_of_its_axis(backward):
    rng = random.Random(0)
    for _ in range(500):
        axis = Axis(*(rng.randint(1, most) for most in (20, 9, 5, 4, 4)), rng.randint(-3, 6))
        terms = {
            (x, y, tap)
            for y in range(axis.y)
            for tap in range(axis.window)
            if 0 <= (x := y * axis.stride + tap * axis.dilation - axis.pad) < axis.x
        }
        reach, found = Reach.of(axis, backward), set()
        for position in range(reach.positions):
            for tap, (offset, phase) in enumerate(zip(reach.offsets, reach.lands, strict=True)):
                read = reach.origin + reach.skip * (position * reach.step + offset)
                written = position * reach.phases + phase
                x, y = (written, read) if backward else (read, written)
                if 0 <= x < axis.x and 0 <= y < axis.y:
                    found.add((x, y, tap))
        assert found == terms, axis


@pytest.mark.parametrize("target", [H100, AMPERE], ids=["hopper", "ampere"])
def test_every_offer_and_refinement_lowers(target):
    troublesome = expand(json.loads(TROUBLESOME.read_text()), Defaults(compute="tf32")).problems
    drawn = [random_problem(random.Random(seed), dtype="bfloat16") for seed in range(100)]
    served = 0
    for problem in [*troublesome, *drawn]:
        form = Form.of(problem)
        try:
            found = offers(form, target)
        except Unavailable:
            continue
        served += bool(found)
        assert len(found) <= 16 and sum(offer.promising for offer in found) <= 4
        variants = [offer.variant for offer in found]
        refined = family_of(form).refine(form, target, variants[0]) if found else []
        for variant in (*variants, *refined):
            assert (
                "reproducible" in describe(form, variant, lower(form, variant, target)).attributes
            )
    assert served > 100


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("fwd.f32.nhwc.i8x24x14x14.f24x24x3x3", "permits tf32"),
        ("wgrad.bf16.nhwc.i8x24x14x14.f24x1x3x3.g24", "depthwise"),
        ("fwd.bf16.nhwc.i8x512x14x14.f512x512x3x3", "wide"),
        ("dgrad.bf16.nhwc.i8x3x224x224.f64x3x16x16.s16", "phases"),
    ],
)
def test_declines_with_the_reason(key, reason):
    with pytest.raises(Unavailable, match=reason):
        offers(form_of(key))


@pytest.mark.parametrize(
    ("key", "promising"),
    [
        ("wgrad.bf16.nhwc.i64x40x56x56.f40x40x3x3.p1", True),
        ("dgrad.f16.nchw.i32x96x30x30.f96x12x3x3.p1.g8", True),
        ("fwd.bf16.nhwc.i64x48x56x56.f192x48x1x1", False),
        ("fwd.bf16.nhwc.i64x128x28x28.f256x128x3x3.s2.p1", False),
        ("fwd.bf16.nhwc.i32x144x24x24.f144x144x3x3.p1", True),
        ("fwd.bf16.nhwc.i2x112x32x40x40.f112x112x3x3x3.p1", True),
        ("wgrad.bf16.nhwc.i8x256x96x96.f256x256x3x3.p1", True),
        ("wgrad.bf16.nhwc.i4x24x96x96x96.f48x24x1x1x1.s2", True),
        ("wgrad.f32.nhwc.i8x96x12x40x40.f96x96x3x3x3.p1.math-tf32", True),
    ],
)
def test_promises_only_where_the_libraries_leave_room(key, promising):
    assert offers(form_of(key))[0].promising == promising


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_hoppers_instructions_are_refused_elsewhere(op, dtype):
    form = form_of(f"{op}.{dtype}.nhwc.i8x64x16x56x56.f64x64x3x3x3.p1.math-tf32")
    variant = next(offer.variant for offer in offers(form) if offer.variant["warpgroups"])
    with pytest.raises(Unavailable, match="Hopper"):
        lower(form, variant, H100.model_copy(update={"architecture": 100}))


@pytest.mark.parametrize("op", OPS)
def test_a_tile_never_takes_a_row_of_samples_twice(op):
    form = form_of(f"{op}.bf16.nchw.i5x24x20.f24x24x1")
    variant = offers(form)[0].variant
    with pytest.raises(Unavailable, match="one row"):
        lower(form, variant.of(variant.name, **variant.parameters | {"tile_n": 2}), H100)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("role", ["x", "y"])
def test_offsets_widen_with_the_batch_stride(op, role):
    form = form_of(f"{op}.bf16.nhwc.i3x24x14x14.f24x24x3x3.p1")
    variant, views = offers(form)[0].variant, form.views()
    assert not own_kernel(lower(form, variant, H100, views)).constants["WIDE"]
    views[role] = replace(views[role], strides=(2**30, *views[role].strides[1:]))
    assert own_kernel(lower(form, variant, H100, views)).constants["WIDE"]


@pytest.mark.parametrize(
    ("shape", "spreads"),
    [
        ("i2x16x9x9.f8x16x1x1", False),
        ("i2x16x9x9.f8x16x3x3.p1", True),
        ("i2x16x9x9.f16x4x1x1.g4", True),
    ],
)
def test_declares_where_it_multiplies_by_padding(shape, spreads):
    for op in OPS:
        form = form_of(f"{op}.bf16.nhwc.{shape}")
        declared = family_of(form).attributes(form, offers(form)[0].variant)
        assert ("spreads_nonfinite" in declared) == spreads


@pytest.mark.parametrize(("padding", "launches"), [(0, 2), (1, 2), (2, 3)])
def test_the_bias_gradient_needs_a_tap_that_sees_all_of_y(padding, launches):
    # With two rows of padding y is higher than x, whose rows the tiles walk over.
    form = form_of(f"wgrad.bf16.nhwc.i8x32x30x32.f32x32x3x3.p{padding}.bias")
    knobs = FilterKnobs(tile_h=4, tile_w=16, warp_rows=4, columns=4, octets=4, rows=2, blocks=1)
    variant = Variant.of("implicit_gemm_filter", **vars(knobs.but(slide=1)))
    assert len(lower(form, variant, H100).steps) == launches


def test_a_channels_last_data_gradient_copies_its_weights_as_they_lie():
    form = form_of("dgrad.bf16.nhwc.i8x40x28x28.f24x40x3x3.p1")
    knobs = PixelKnobs(tile_h=4, tile_w=16, warp_rows=4, columns=5, units=3)
    (launch,) = lower(form, Variant.of("implicit_gemm", **vars(knobs)), H100).steps
    assert launch.kernel.constants["COPY_WEIGHTS"] and launch.kernel.constants["TURNED"]


@pytest.mark.parametrize("target", [H100, AMPERE], ids=["hopper", "ampere"])
@pytest.mark.parametrize("relief", [0, 1])
def test_loaders_and_workers_share_no_named_barrier(target, relief):
    # compute-sanitizer cannot follow one. ptxas counts barrier 0 as well.
    form = form_of("fwd.bf16.nhwc.i8x24x28x28.f24x24x3x3.p1")
    knobs = PixelKnobs(tile_h=4, tile_w=16, warp_rows=4, columns=3, units=3, depth=2, loaders=4)
    variant = Variant.of("implicit_gemm", **vars(knobs.but(relief=relief)))
    kernel = own_kernel(lower(form, variant, target))
    assert "used 1 barriers" in run_nvrtc(kernel, target.architecture, "--ptxas-options=-v")[1]


@pytest.mark.parametrize("target", [H100, AMPERE], ids=["hopper", "ampere"])
@pytest.mark.parametrize("seed", range(8))
def test_compiles(target, seed):
    _, form, variant = random_case(seed, target)
    for kernel in lower(form, variant, target).kernels:
        assert run_nvrtc(kernel, target.architecture)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("op", ["fwd", "wgrad"])
def test_rounding_to_tf32_stays_in_registers(op):
    form = form_of(f"{op}.f32.nchw.i64x3x200x200.f48x3x7x7.s2.p3.math-tf32")
    kernel = own_kernel(lower(form, offers(form)[0].variant, H100))
    assert " 0 bytes stack frame" in run_nvrtc(kernel, 90, "--ptxas-options=-v")[1]


@pytest.mark.parametrize("op", OPS)
def test_registers_that_change_hands_exist(op):
    # A warpgroup that asks for more registers than the block was launched with waits for ever.
    form = form_of(f"{op}.bf16.nhwc.i8x64x16x56x56.f64x64x3x3x3.p1")
    kernels = (own_kernel(lower(form, offer.variant, H100)) for offer in offers(form))
    kernel = next(kernel for kernel in kernels if kernel.constants["WORKER_REGISTERS"])
    _, log = run_nvrtc(kernel, 90, "--ptxas-options=-v")
    workers, loaders = kernel.constants["WORKERS"], kernel.constants["LOADERS"]
    wanted = workers * kernel.constants["WORKER_REGISTERS"]
    wanted += loaders * kernel.constants["LOADER_REGISTERS"]
    assert wanted <= (workers + loaders) * int(re.search(r"Used (\d+) registers", log)[1])
    assert "Performance Loss" not in log


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_any_tiling_is_right(cuda, seed):
    problem, form, variant = random_case(seed, cuda.target)
    verdict = check(cuda, form, variant)
    assert verdict.status == "ok", (problem.key, str(variant), verdict.reason)
    assert verdict.attributes == family_of(form).attributes(form, variant)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(36))
def test_any_tiling_of_warpgroups_is_right_in_tf32(hopper, seed):
    problem, form, variant = random_case(seed, hopper.target, "float32", warpgroups=1)
    verdict = check(hopper, form, variant)
    assert verdict.status == "ok", (problem.key, str(variant), verdict.reason)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_warpgroups_round_both_factors_to_tf32(hopper, op):
    form = form_of(f"{op}.f32.nhwc.i8x64x16x56x56.f64x64x3x3x3.p1.math-tf32")
    variant = next(offer.variant for offer in offers(form) if offer.variant["warpgroups"])
    plan, views = hopper.build(form, variant), form.views()

    def result(value):
        inputs = {role: np.full(views[role].size, value, np.float32) for role in form.inputs}
        return hopper.execute(form, plan, inputs)[0][form.result]

    np.testing.assert_array_equal(result(1 + 3 * 2**-12), result(1 + 2**-10))


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layer", AWKWARD)
def test_the_leading_offer_is_right(cuda, op, layer):
    form = form_of(f"{op}.{layer}")
    verdict = check(cuda, form, offers(form, cuda.target)[0].variant)
    assert verdict.status == "ok", verdict.reason


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_reaches_past_two_billion_elements(cuda, op):
    form = form_of(f"{op}.f16.nhwc.i2x8x12000x12000.f8x8x3x3.p1")
    if cuda.target.memory_bytes < 4 * form.nbytes:
        pytest.skip("needs 40 GB of device memory")
    verdict = check(cuda, form, offers(form, cuda.target)[0].variant)
    assert verdict.status == "ok", verdict.reason
