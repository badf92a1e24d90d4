import pytest

from convkernels.floor import LAUNCH_US, floor_us
from convkernels.form import Form
from convkernels.problem import Problem
from tests.targets import H100


@pytest.mark.parametrize(
    ("key", "share_of_x"),
    [
        ("fwd.bf16.nhwc.i8x16x64x64.f8x16x1x1", 1),
        ("fwd.bf16.nhwc.i8x16x64x64.f8x16x3x3.s2.p1", 1),
        ("fwd.bf16.nhwc.i8x16x64x64.f8x16x1x1.s2", 1 / 4),
        ("wgrad.bf16.nhwc.i8x16x64x64.f8x16x2x1.s4", 1 / 8),
        ("wgrad.bf16.nchw.i8x16x64x64.f8x16x1x1.s2", 1 / 2),
        ("dgrad.bf16.nhwc.i8x16x64x64.f8x16x1x1.s2", 1),
        ("wgrad.bf16.nhwc.i8x8x32x32.f8x16x1x1.s2.op1.transposed.bias", 1),
    ],
)
def test_the_floor_leaves_out_only_what_need_not_move(key, share_of_x):
    form = Form.of(Problem.from_key(key))
    nbytes = form.nbytes - (1 - share_of_x) * form.views()["x"].nbytes
    assert floor_us(form, H100) == pytest.approx(LAUNCH_US + nbytes / 3e6)
