"""The steps of a whole pass on a GPU, which can be listed without one."""

import pytest

from convkernels.algorithms.catalog import menu
from convkernels.form import Form
from convkernels.problem import Problem
from convtune.torch.passes import lower_pass
from tests.targets import H100


@pytest.mark.parametrize(
    ("family", "key", "kernels"),
    [
        ("depthwise", "fwd.bf16.nhwc.i64x96x56x56.f96x1x7x7.p3.g96.bias", "copy depthwise_apply"),
        (
            "depthwise",
            "wgrad.bf16.nhwc.i64x96x56x56.f96x1x7x7.p3.g96.bias",
            "depthwise_gradient sums sums",
        ),
        (
            "implicit_gemm_filter",
            "wgrad.bf16.nhwc.i32x24x28x28.f24x24x3x3.p1.bias",
            "implicit_gemm_filter sum_walkers copy",
        ),
    ],
)
def test_parameters_are_cast_in_at_most_one_launch(family, key, kernels):
    problem = Problem.from_key(key)
    variant = menu(Form.of(problem), H100, only=family).offers[0].variant
    whole = lower_pass(problem, {problem.op: variant}, H100, casts=True)
    assert " ".join(launch.kernel.name for launch in whole.program.launches) == kernels
    parameters = whole.given[1:] if problem.op == "forward" else whole.made
    assert [view.dtype for view in parameters] == ["float32"] * 2
