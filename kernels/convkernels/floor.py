"""The least time that the hardware allows for a form, and the families that layers fall into."""

from math import prod

from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.target import Target

LAUNCH_US = 4.0
_SECTOR_BYTES = 32


def floor_us(form: Form, target: Target) -> float:
    """A launch, plus the longer of moving each tensor once and doing the arithmetic."""
    memory_us = (form.nbytes - _skipped_bytes(form)) / target.bandwidth_gbps / 1e3
    return LAUNCH_US + max(memory_us, form.flops / _tflops(form, target) / 1e6)


def _skipped_bytes(form: Form) -> float:
    """What a stride passes over need not be read, unless it shares a sector with what is."""
    if "x" not in form.factors or (form.bias and form.bias_operand == "x"):
        return 0
    x = form.views()["x"]
    shares = (
        min(1, axis.y * axis.window / axis.x)
        for axis, stride in zip(form.axes, x.strides[2:], strict=False)
        if stride * x.item_bytes >= _SECTOR_BYTES
    )
    return x.nbytes * (1 - prod(shares))


def _tflops(form: Form, target: Target) -> float:
    depthwise = form.groups > 1 and form.x_per_group == 1
    if target.kind == "cpu" or depthwise or (form.dtype, form.compute) == ("float32", "float32"):
        return target.fma_tflops
    return target.tensor_tflops * {"float32": 0.5, "int8": 2.0}.get(form.dtype, 1.0)


def layer_family(problem: Problem) -> str:
    """The first family that fits, as benchmarks group layers."""
    rules = {
        "inner product": problem.kind == "inner_product",
        f"depthwise {problem.rank}D": problem.groups > 1 and problem.filter[1] == 1,
        "grouped": problem.groups > 1,
        "transposed": problem.transposed,
        "few input channels": problem.input[1] <= 4,
        "few output channels": problem.output[1] <= 8,
        "dense 1D": problem.rank == 1,
        "pointwise": all(size == 1 for size in problem.filter[2:]),
    }
    return next((name for name, fits in rules.items() if fits), f"dense {problem.rank}D")
