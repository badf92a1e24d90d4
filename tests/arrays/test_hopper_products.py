"""planar_gemm and sequence_gemm: planned and compiled without a GPU, and verified with one."""

import random
from itertools import product

import pytest

from convkernels.algorithms.catalog import describe, lower, menu
from convkernels.algorithms.products.sequence_pixels import PixelTiles
from convkernels.devices.cuda.compiler import run_nvrtc
from convkernels.errors import Unavailable
from convkernels.form import Form
from convkernels.measure.verify import check
from convkernels.variant import Variant
from tests.problems import form_of, random_problem
from tests.targets import H100

OPS = ["fwd", "dgrad", "wgrad"]
# Long enough for several steps, tiles and pieces; rows of 16, 8, 4 and 2 bytes' alignment.
LAYERS = {
    "bf16.nchw.i5x200x328.f136x200x1": "planar_gemm[columns=256,rows=128]",
    "f16.nchw.i7x72x14x14.f330x72x1x1.bias": "planar_gemm[columns=128,rows=128]",
    "bf16.nchw.i3x130x250.f67x130x1.fullbias.residual.silu": "planar_gemm[columns=192,rows=192]",
    "bf16.nchw.i9x67x7x7.f130x67x1x1": "planar_gemm[columns=128,rows=256]",
    "bf16.nchw.i2x40x999.f72x40x2.s2.p1": "planar_gemm[columns=256,rows=128]",
    "bf16.nchw.i2x131x270.f67x131x1.bias": "planar_gemm[columns=256,rows=128]",
    "f16.nchw.i40x67x1002.f130x67x1.bias.silu": "planar_gemm[columns=128,rows=256]",
    "bf16.nchw.i2x40x999.f72x40x3.s2.p1.bias.relu": "sequence_gemm[columns=128,taps=3]",
    "bf16.nchw.i6x128x3001.f300x128x3.p1": "sequence_gemm[columns=256,taps=3]",
    "f16.nchw.i3x33x431.f70x33x5.d70.p280:0.flip": "sequence_gemm[columns=48,taps=1]",
    "bf16.nchw.i3x40x151.f40x19x8.s4.p2.transposed.bias": "sequence_gemm[columns=32,taps=4]",
    "bf16.nchw.i33x328x500.f440x328x1.bias": "planar_gemm[columns=128,rows=256]",
    "f16.nchw.i3x456x250.f296x456x1": "planar_gemm[columns=192,rows=192]",
}


def main_launch(key, text, target=H100):
    steps = lower(form_of(key), Variant.parse(text), target).steps
    (step,) = (step for step in steps if step.kernel.name.startswith(("planar", "sequence")))
    return step


def sequences(seed, count, **fixed):
    rng = random.Random(seed)
    fields = {"kind": "convolution", "rank": 1, "groups": 1, "layout": "channels_first"}
    plain = {"dtype": "bfloat16", "output_dtype": "bfloat16", "residual": False, "bias": False}
    forms = (Form.of(random_problem(rng, **fields, **plain, **fixed)) for _ in range(count))
    return [form for form in forms if form.layout == "channels_first"]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layer", [list(LAYERS)[i] for i in (1, 5, 6, 7, 8, 11)])
def test_kernels_compile_without_spills_or_stalls(op, layer):
    _, log = run_nvrtc(main_launch(f"{op}.{layer}", LAYERS[layer]).kernel, 90, "--ptxas-options=-v")
    assert "0 bytes stack frame, 0 bytes spill" in log
    assert "serialized" not in log


@pytest.mark.parametrize(
    ("op", "index", "constant", "value"),
    [
        ("wgrad", 5, "CLUSTER", 2),
        ("fwd", 6, "DEFERS", True),
        ("fwd", 8, "CLUSTER", 2),
        ("fwd", 9, "RAGGED", True),
        ("dgrad", 10, "TAP_GROUPS", 2),
    ],
)
def test_the_layers_reach_the_rarer_paths(op, index, constant, value):
    layer = list(LAYERS)[index]
    assert main_launch(f"{op}.{layer}", LAYERS[layer]).kernel.constants[constant] == value


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("sm_count", [1, 15, 132])
def test_the_blocks_of_a_cluster_have_equally_many_tiles(op, sm_count):
    target = H100.model_copy(update={"sm_count": sm_count})
    for layer, text in LAYERS.items():
        launch = main_launch(f"{op}.{layer}", text, target)
        constants, (blocks,) = launch.kernel.constants, launch.grid
        assert 0 < blocks <= sm_count
        assert (
            blocks % constants["CLUSTER"] == constants.get("TILES", 0) % constants["CLUSTER"] == 0
        )


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("layer", "family"),
    [
        ("i4x384x8001.f384x384x3.s2", "sequence_gemm"),
        ("i4x256x4096.f256x256x3.d512.p1024:0", "sequence_gemm"),
        ("i4x256x3000.f256x128x10.s5.p3.transposed", "sequence_gemm"),
        ("i8x768x750.f768x768x1", "planar_gemm"),
    ],
)
def test_a_wide_sequence_has_one_promising_product(op, layer, family):
    form = form_of(f"{op}.bf16.nchw.{layer}")
    menus = (menu(form, H100, only=name) for name in ("planar_gemm", "sequence_gemm"))
    (variant,) = (offer.variant for each in menus for offer in each.offers if offer.promising)
    assert variant.name == family
    assert lower(form, variant, H100).workspace_bytes < 8 * form.nbytes


def test_each_tap_reads_and_adds_where_the_definition_says():
    checked = 0
    for form, group in product(sequences(0, 300), (1, 2, 3)):
        if form.result == "w":
            continue
        try:
            constants = PixelTiles(form, H100, 16, group).constants()
        except Unavailable:
            continue
        axis, pixel = form.axes[2], 5
        for tap in range(axis.window):
            offset = constants["OFFSETS"][constants["FRAGMENT_OF_SLICE"][tap % group]]
            start = constants["START"] + tap // group * constants["GROUP_STEP"]
            read = pixel * constants["STRIDE"] + start + offset
            written = pixel * constants["PHASES"] + constants["PHASE_OF_SLICE"][tap % group]
            x, y = (read, written) if form.result == "y" else (written, read)
            assert x == y * axis.stride + tap * axis.dilation - axis.pad, form.key
            checked += 1
    assert checked > 300


def test_a_data_gradient_that_multiplies_by_absent_windows_says_so():
    seen = set()
    for form in sequences(1, 300, op="backward_data", transposed=False):
        axis = form.axes[2]
        landings = product(range(axis.x), range(axis.window))
        starts = (x + axis.pad - tap * axis.dilation for x, tap in landings)
        absent = any(s % axis.stride == 0 and not 0 <= s // axis.stride < axis.y for s in starts)
        offers = menu(form, H100, only="sequence_gemm").offers
        program = lower(form, offers[0].variant, H100)
        declared = "spreads_nonfinite" in describe(form, offers[0].variant, program).attributes
        assert declared or not absent, form.key
        seen.add(declared)
    assert seen == {False, True}


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layer", LAYERS)
def test_variant_passes_verification(hopper, op, layer):
    verdict = check(hopper, form_of(f"{op}.{layer}"), Variant.parse(LAYERS[layer]))
    assert verdict.status == "ok", verdict.reason
