"""The reference, reached through the canonical form, against PyTorch on the caller's problem."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from convkernels.form import Form, roles
from convkernels.measure.reference import logical, reference
from convkernels.problem import Problem
from convkernels.program import Scales
from tests.problems import random_problem

ACTIVATIONS = {"identity": lambda v: v, "h_swish": functional.hardswish}


def linear_part(problem, data, weights):
    if problem.kind == "inner_product":
        return data.flatten(1) @ weights.flatten(1).T
    if problem.mode == "convolution":
        weights = weights.flip(list(range(2, weights.ndim)))
    options = {"stride": problem.stride, "dilation": problem.dilation, "groups": problem.groups}
    if problem.transposed:
        whole = getattr(functional, f"conv_transpose{problem.rank}d")(data, weights, **options)
        sides = zip(problem.pads, problem.output_padding, strict=True)
        return padded(whole, [(-before, extra - after) for (before, after), extra in sides])
    convolve = getattr(functional, f"conv{problem.rank}d")
    return convolve(padded(data, problem.pads), weights, **options)


def padded(tensor, pads):
    """Grows before it crops, since a crop may take more than the tensor has."""
    sides = [side for pair in reversed(pads) for side in pair]
    grown = functional.pad(tensor, [max(side, 0) for side in sides])
    return functional.pad(grown, [min(side, 0) for side in sides])


def by_pytorch(problem, given, scales):
    data = given.get("input", torch.zeros(problem.input).double()).requires_grad_()
    weights = given.get("filter", torch.zeros(problem.filter).double()).requires_grad_()
    bias_shape = problem.output if problem.bias == "full" else problem.output[1:2]
    bias = given.get("bias", torch.zeros(bias_shape).double()).requires_grad_()
    spread = bias if problem.bias == "full" else bias.view(-1, *[1] * (len(problem.output) - 2))
    output = scales.product * linear_part(problem, data, weights) + spread
    if problem.op == "forward":
        output = output + scales.residual * given.get("residual", 0)
        activate = ACTIVATIONS.get(problem.activation) or getattr(functional, problem.activation)
        return {"output": activate(output) / scales.output}
    output.backward(given["grad_output"])
    return {"grad_input": data.grad, "grad_filter": weights.grad, "grad_bias": bias.grad}


def stored(problem, tensor):
    values = tensor.detach().numpy()
    if values.ndim <= 2 or problem.layout == "channels_first":
        return values
    if problem.layout == "channels_last":
        return np.moveaxis(values, 1, -1)
    return np.moveaxis(values.reshape(len(values), -1, 4, *values.shape[2:]), 2, -1)


def as_form_sees(problem, name, tensor):
    """Reads a tensor's stored bytes through the form's view, by moving their indices."""
    form, role, flat = Form.of(problem), roles(problem)[name], stored(problem, tensor).ravel()
    view = form.views()[role]
    indices = np.tensordot(view.strides, np.indices(view.shape), 1)
    if indices.ndim == 6:
        indices = np.moveaxis(indices, 5, 2).reshape(len(indices), -1, *indices.shape[2:5])
    return flat[indices]


@pytest.mark.parametrize("seed", range(8))
def test_the_reference_agrees_with_pytorch(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(50):
        problem = random_problem(rng)
        scales = Scales(0.3, 0.7, 1.9) if problem.dtype == "int8" else Scales(residual=0.7)
        given = {name: torch.randn(t.shape).double() for name, t in problem.inputs.items()}
        for name, tensor in given.items():
            assert stored(problem, tensor).shape == problem.stored_shape(name)
        inputs = {roles(problem)[n]: as_form_sees(problem, n, t) for n, t in given.items()}
        ours, theirs = (
            reference(Form.of(problem), inputs, scales),
            by_pytorch(problem, given, scales),
        )
        for name in problem.outputs:
            expected = as_form_sees(problem, name, theirs[name])
            found = ours[roles(problem)[name]]
            np.testing.assert_allclose(found, expected, 1e-10, 1e-10, err_msg=problem.key)


def test_logical_undoes_the_layout():
    problem = Problem.from_key("fwd.i8.nchw4.i2x8x3x2.f4x8x1x1")
    tensor = torch.arange(96, dtype=torch.int8).view(2, 8, 3, 2)
    found = logical(Form.of(problem), "x", stored(problem, tensor))
    np.testing.assert_array_equal(found[:, :, 0], tensor)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("fwd.f32.nchw.i2x4x9.f6x4x3", "fwd.f32.nchw.i2x4x1x9.f6x4x1x3"),
        ("fwd.f32.nchw.i2x4x9.f6x4x3", "fwd.f32.nchw.i2x4x9x1.f6x4x3x1"),
        ("fwd.bf16.nchw.i2x4x9.f6x4x1", {"dilation": 3, "mode": "convolution", "compute": "tf32"}),
        ("dgrad.f32.nchw.i2x4x9.f6x4x3", {"bias": True, "activation": "relu", "residual": True}),
        ("dgrad.f32.nchw.i2x4x9.f6x4x3", {"op": "fwd", "input": [2, 6, 7], "transposed": True}),
    ],
)
def test_problems_that_compute_the_same_share_a_form(one, other):
    """The test above shows that a form computes its problem, so equal forms give equal results."""
    first = Problem.from_key(one)
    second = Problem.from_key(other) if isinstance(other, str) else first.replace(**other)
    assert first.key != second.key
    assert Form.of(first).key == Form.of(second).key
