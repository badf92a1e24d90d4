import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest

from convkernels.algorithms.catalog import describe, lower
from convkernels.algorithms.depthwise.banks import wavefronts
from convkernels.algorithms.depthwise.bias import Share
from convkernels.algorithms.depthwise.sweep import Sweep
from convkernels.algorithms.registry import FAMILIES
from convkernels.devices.cuda.compiler import run_nvrtc
from convkernels.errors import Unavailable
from convkernels.form import Axis, Form
from convkernels.measure.verify import check
from convkernels.view import View
from tests.algorithms.depthwise_cases import (
    any_layer,
    bias_gradient_form,
    depthwise_form,
    wild_variant,
)
from tests.problems import form_of
from tests.targets import H100

NAMES = ["depthwise", "depthwise_banded"]
OPS = ["fwd", "dgrad", "wgrad"]
SMALL_GPU = H100.model_copy(update={"architecture": 86, "sm_count": 28, "shared_bytes": 99 * 1024})
EXTREME = [
    "bf16.nhwc.i1x255x129x129.f255x1x3x3.d36.p36.g255",
    "f32.nchw.i2x4x50000.f4x1x4099.p4098:0.g4",
    "f16.nhwc.i2x6x3000.f6x1x5.s7.d100.g6",
    "f32.nhwc.i2x10x40x40.f10x1x31x31.s2.p15.g10",
    "bf16.nchw.i1x2x20x20x20.f2x1x21x21x21.p10.g2",
    "f32.nhwc.i3x5x1x1.f5x1x7x7.p3.g5",
    "f16.nchw.i2x3x64x64.f3x1x32x32.s16.p8.g3.transposed",
    "bf16.nhwc.i2x3x33x33.f192x1x3x3.g3",
    "bf16.nchw.i3x7x100000.f14x1x7.s300.g7",
    "f32.nhwc.i1x24x9x9.f1536x1x11x11.p5.g24",
    "bf16.nchw.i2x5x9x9.f5x1x2x2.s5.p-3:2.g5.op4.transposed.bias",
    "f32.nhwc.i3x4x70x1.f8x1x70x1.g4.fullbias",
    "bf16.nhwc.i1x2x6x7.f4000x1x5x5.s2.p2.g2",
    "f32.nchw.i1x2x70100.f2x1x70000.g2",
]
GIANT = "i3x16x7000x7000.f16x1x3x5.p1.g16"


def offers(name, form, target=H100):
    return list(FAMILIES[name].offers(form, target))


def random_axis(rng, longest=40, widest=6):
    sizes = rng.randint(1, longest), rng.randint(1, longest), rng.randint(1, widest)
    return Axis(*sizes, rng.randint(1, 4), rng.randint(1, 3), rng.randint(-3, widest))


@pytest.mark.parametrize("result", ["x", "y"])
def test_a_box_of_the_source_holds_every_term_of_its_positions(result):
    rng = random.Random(0)
    for _ in range(500):
        axis = random_axis(rng)
        _, _, window, stride, dilation, _ = axis
        sweep, periods = Sweep.of(axis, result, rng.randint(1, 6), window), rng.randint(1, 3)
        terms = [
            (y * stride + tap * dilation - axis.pad, y)
            for y in range(axis.y)
            for tap in range(window)
        ]
        terms = [(x, y) if result == "x" else (y, x) for x, y in terms if 0 <= x < axis.x]
        size, extent = periods * sweep.period, sweep.source_extent(periods)
        for position, source in terms:
            first = (position // size * size * sweep.up + sweep.offset) // sweep.down
            start = max(0, min(first, sweep.source - extent))
            assert start <= source < start + extent, (axis, sweep, periods)


def test_the_boxes_shares_hold_each_position_of_x_once():
    rng, held = random.Random(0), Counter()
    for _ in range(500):
        sweep = Sweep.of(random_axis(rng), "w", rng.randint(1, 6), rng.randint(1, 6))
        periods = rng.randint(1, min(3, sweep.periods))
        share, extent = Share.of_source(sweep, periods), sweep.source_extent(periods)
        starts = [box * share.step for box in range(-(-sweep.periods // periods))]
        ends = [*starts[1:], starts[-1] + share.longest]
        owned = [range(a, min(b, sweep.source)) for a, b in zip(starts, ends, strict=True)]
        assert [x for part in owned for x in part] == list(range(sweep.source)), sweep
        assert max(map(len, owned)) <= share.longest
        held[share.held] += 1
        for start, part in zip(starts, owned, strict=True) if share.held else ():
            corner = max(0, min(start + sweep.offset, sweep.source - extent))
            assert set(part) <= set(range(corner, corner + extent)), (sweep, periods)
    assert min(held[True], held[False]) > 50


@pytest.mark.parametrize("result", ["x", "y"])
def test_a_tile_visits_every_chunk_that_meets_the_source(result):
    rng, spared = random.Random(0), 0
    for _ in range(500):
        axis = random_axis(rng, longest=8, widest=20)
        sweep = Sweep.of(axis, result, rng.randint(1, 4), rng.randint(1, 4))
        spared += sweep.visits < sweep.chunks
        for origin in range(sweep.size):
            fine = [
                ((origin + i * sweep.spacing) * sweep.up + tap * axis.dilation + sweep.offset, tap)
                for i in range(sweep.tile)
                for tap in range(axis.window)
            ]
            met = [
                tap // sweep.unroll for at, tap in fine if 0 <= at / sweep.down <= sweep.source - 1
            ]
            assert not met or max(met) - min(met) < sweep.visits, sweep
    assert spared > 50


def test_a_strided_data_gradient_keeps_only_the_taps_that_land():
    sweep = Sweep.of(Axis(x=64, y=32, window=5, stride=2, pad=2), "x", tile=8, unroll=5)
    assert len(sweep.terms()) == 8 * 5 // 2


@pytest.mark.parametrize(
    ("step", "access_bytes", "cycles"),
    [
        (0, 4, 1),
        (2, 2, 1),
        (4, 4, 1),
        (16, 2, 4),
        (128, 4, 32),
        (16, 16, 4),
        (32, 16, 8),
        (48, 16, 4),
    ],
)
def test_counts_bank_conflicts(step, access_bytes, cycles):
    assert wavefronts([lane * step for lane in range(32)], access_bytes) == cycles


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("target", [H100, SMALL_GPU], ids=["h100", "small"])
def test_every_offer_can_be_lowered(name, target):
    for seed in range(12):
        form = depthwise_form(random.Random(seed), name)
        found = offers(name, form, target)
        assert len({offer.variant for offer in found}) == len(found) > 0, form.key
        assert sum(offer.promising for offer in found) <= 5
        for offer in found:
            assert lower(form, offer.variant, target).steps


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", EXTREME)
def test_takes_extreme_shapes(op, shape):
    form = form_of(f"{op}.{shape}")
    first = offers("depthwise", form)[0]
    assert first.promising
    assert lower(form, first.variant, H100).steps


def test_a_filter_gradient_has_a_reproducible_offer_without_workspace():
    form = form_of("wgrad.bf16.nhwc.i32x48x40x40.f48x1x3x3.p1.g48.bias")
    programs = {
        offer.variant: lower(form, offer.variant, H100) for offer in offers("depthwise", form)
    }
    variant, program = min(programs.items(), key=lambda pair: pair[1].workspace_bytes)
    assert (program.workspace_bytes, len(program.steps)) == (0, 1)
    assert "reproducible" in describe(form, variant, program).attributes


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(6))
def test_only_one_kernel_reads_the_operand_of_a_bias_gradient(name, seed):
    rng = random.Random(seed)
    form = bias_gradient_form(rng, name)
    first, *rest = lower(form, wild_variant(rng, name, form, H100), H100).steps
    assert {step.arguments[0].buffer for step in rest} <= {"workspace"}
    written = [a for step in (first, *rest) for a in step.arguments if isinstance(a, View)]
    assert "grad_bias" in {view.buffer for view in written}
    assert first.kernel.name.encode() in run_nvrtc(first.kernel, 90)[0]


@pytest.mark.parametrize("seed", range(40))
def test_has_a_promising_offer_for_any_depthwise_layer(seed):
    form = Form.of(any_layer(random.Random(seed)))
    first = offers("depthwise", form)[0]
    assert first.promising
    assert lower(form, first.variant, H100).steps


@pytest.mark.parametrize(
    "key",
    [
        "fwd.bf16.nchw.i32x512x800.f512x1x87.d2.p86.g512",
        "wgrad.f16.nchw.i32x128x56x56.f128x1x7x7.d3.p9.g128",
        "fwd.f16.nchw.i16x64x96x96.f64x1x13x13.s2.p6.g64",
        "dgrad.bf16.nhwc.i32x249x28x28.f249x1x5x49.p2x24.g249",
        "wgrad.bf16.nhwc.i16x3x300x300.f3x1x15x15.p7.g3",
    ],
)
def test_bands_are_promising_with_dilation_stride_and_odd_channels(key):
    assert offers("depthwise_banded", form_of(key))[0].promising


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("op", OPS)
def test_neighbours_of_a_leader_differ_from_it_and_can_be_lowered(name, op):
    form = form_of(f"{op}.f16.nchw.i24x80x60x44.f80x1x5x7.p2x3.g80")
    leader = offers(name, form)[0].variant
    neighbours = list(FAMILIES[name].refine(form, H100, leader))
    assert neighbours
    assert leader not in neighbours
    for variant in neighbours:
        assert lower(form, variant, H100).steps


def test_a_large_result_with_pixels_of_odd_size_leaves_in_whole_sectors():
    form = form_of("fwd.bf16.nhwc.i8x250x200x200.f250x1x3x3.p1.g250")
    variant = offers("depthwise", form)[0].variant
    assert (variant["buffered"], variant["channels"]) == (1, 250)


def test_a_band_of_a_large_window_keeps_its_sums_in_registers():
    form = form_of("fwd.bf16.nchw.i8x64x56x56.f64x1x31x31.p15.g64")
    kernel = lower(form, offers("depthwise_banded", form)[0].variant, H100).steps[0].kernel
    assert " 0 bytes spill stores" in run_nvrtc(kernel, 90, "--ptxas-options=-v")[1]


def test_a_large_window_leaves_one_register_tile_promising():
    form = form_of("fwd.bf16.nchw.i16x64x48x48.f64x1x17x17.p8.g64")
    register, banded = (sum(offer.promising for offer in offers(name, form)) for name in NAMES)
    assert (register, banded) == (1, 3)


@pytest.mark.parametrize(
    ("name", "key", "reason"),
    [
        ("depthwise", "fwd.f32.nchw.i2x8x9x9.f8x2x3x3.g4", "only depthwise"),
        ("depthwise", "fwd.f32.nchw.i2x1x9x9.f64x1x3x3", "only depthwise"),
        ("depthwise_banded", "fwd.f16.nchw.i2x8x9x9.f8x1x3x3.g8", "small a window"),
        ("depthwise_banded", "dgrad.f16.nchw.i2x8x19x19.f8x1x7x7.s2.g8", "stride"),
        ("depthwise_banded", "fwd.f16.nchw.i2x8x50x50.f8x1x7x7.d5.g8", "at most 4"),
    ],
)
def test_declines_with_a_reason(name, key, reason):
    with pytest.raises(Unavailable, match=reason):
        FAMILIES[name].check(form_of(key), H100)


@pytest.mark.parametrize("op", OPS)
def test_takes_a_spaced_batch_and_widens_its_offsets_for_it(op):
    form = form_of(f"{op}.bf16.nchw.i2x4x16x16.f4x1x3x3.p1.g4")
    variant, views = offers("depthwise", form)[0].variant, form.views()
    near = lower(form, variant, H100, views).steps[0].kernel
    views["x"] = replace(views["x"], strides=(2**31, *views["x"].strides[1:]))
    far = lower(form, variant, H100, views).steps[0].kernel
    assert (near.constants["WIDE_OFFSETS"], far.constants["WIDE_OFFSETS"]) == (False, True)


def test_declines_vectors_of_channels_on_a_misaligned_tensor():
    form = form_of("fwd.bf16.nhwc.i8x64x28x28.f64x1x3x3.p1.g64")
    variant = next(o.variant for o in offers("depthwise", form) if o.variant["vector"] > 1)
    views = form.views()
    views["x"] = replace(views["x"], offset_bytes=2)
    with pytest.raises(Unavailable, match="aligned"):
        lower(form, variant, H100, views)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(12))
def test_compiles(name, seed):
    rng = random.Random(seed)
    form = depthwise_form(rng, name)
    kernel = lower(form, wild_variant(rng, name, form, H100), H100).steps[0].kernel
    for architecture in (80, 90):
        cubin, _ = run_nvrtc(kernel, architecture)
        assert kernel.name.encode() in cubin


@pytest.mark.parametrize(
    "shape",
    [
        "bf16.nhwc.i5x1x4x3x7.f3x1x1x1x1.s3x2x3",
        "f16.nhwc.i2x8x17x16.f24x1x2x1.s2x3.d3x1.p1x0.g8",
        "f32.nhwc.i5x1x11x16.f4x1x1x3.s5x2.d3.p0x2",
        "bf16.nhwc.i3x8x18x19x16.f24x1x1x5x3.s3x6x5.d2.p1x0x2.g8",
    ],
)
def test_compiles_a_data_gradient_with_a_multiplier_and_a_strided_axis_of_one_tap(shape):
    form = form_of(f"dgrad.{shape}")
    kernel = lower(form, offers("depthwise", form)[0].variant, H100).steps[0].kernel
    cubin, _ = run_nvrtc(kernel, 90)
    assert kernel.name.encode() in cubin


def assert_keeps_its_promises(cuda, form, variant):
    declared = describe(form, variant, lower(form, variant, cuda.target)).attributes
    verdict = check(cuda, form, variant)
    assert (verdict.status, verdict.attributes) == ("ok", declared), (
        form.key,
        str(variant),
        verdict.reason,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("draw", "seed"),
    [*product([depthwise_form], range(30)), *product([bias_gradient_form], range(12))],
)
def test_matches_the_reference_at_awkward_sizes(cuda, name, draw, seed):
    rng = random.Random(seed)
    form = draw(rng, name)
    assert_keeps_its_promises(cuda, form, offers(name, form, cuda.target)[0].variant)
    assert_keeps_its_promises(cuda, form, wild_variant(rng, name, form, cuda.target))


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", EXTREME)
def test_matches_the_reference_on_extreme_shapes(cuda, op, shape):
    form = form_of(f"{op}.{shape}")
    assert_keeps_its_promises(cuda, form, offers("depthwise", form, cuda.target)[0].variant)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("start", ["fwd.f16.nhwc", "dgrad.f16.nchw", "wgrad.bf16.nchw"])
def test_matches_the_reference_beyond_32_bit_offsets(cuda, name, start):
    form = form_of(f"{start}.{GIANT}")
    assert_keeps_its_promises(cuda, form, offers(name, form, cuda.target)[0].variant)
