"""convtune.runtime, with PyTorch as the reference and as a source of DLPack arrays."""

from importlib import import_module

import numpy as np
import pytest
import torch
from torch.nn import functional

from convkernels.errors import Unavailable
from convtune import Client, InvalidProblem
from convtune.runtime import Executable, Scales, local_device

KEY = "fwd.f32.nhwc.i2x4x9x8.f8x4x3x3.p1.bias.residual.relu"


@pytest.fixture
def answer(url, place):
    target = local_device(place).target
    with Client(url) as client:
        client.wait(client.tune(KEY, effort="fast"))
        return client.best(KEY, device=target.id, versions=target.versions)


@pytest.fixture
def tensors(answer, place):
    """In the layout's own axis order."""
    problem = answer.problem
    return {name: torch.randn(problem.stored_shape(name), device=place) for name in problem.inputs}


def logical(tensor):
    return tensor.movedim(-1, 1) if tensor.dim() > 1 else tensor


def expected(tensors, residual_scale=1):
    input, filter, bias, residual = (logical(tensor.double()) for tensor in tensors.values())
    output = functional.conv2d(input, filter, bias, padding=1) + residual_scale * residual
    return output.relu().movedim(1, -1).float()


def test_native_arrays_get_a_new_output(answer, tensors, place):
    library = import_module("cupy" if place == "cuda" else "numpy")
    arrays = {name: library.from_dlpack(tensor) for name, tensor in tensors.items()}
    output = Executable(answer)(**arrays, scales=Scales(residual=0.5))["output"]
    assert isinstance(output, library.ndarray)
    torch.testing.assert_close(torch.from_dlpack(output), expected(tensors, 0.5), atol=1e-4, rtol=0)


def test_dlpack_arrays_in_logical_order_with_own_output_and_workspace(answer, tensors, place):
    run, output = Executable(answer), torch.empty_like(tensors["residual"])
    workspace = torch.empty(run.workspace_bytes + 1, dtype=torch.uint8, device=place)
    given = {name: logical(tensor) for name, tensor in tensors.items()}
    assert run(**given, output=output, workspace=workspace)["output"] is output
    torch.testing.assert_close(output, expected(tensors), atol=1e-4, rtol=0)


def test_a_wrong_array_is_named(answer, tensors):
    run, input = Executable(answer), tensors["input"]
    shifted = input.new_empty(input.numel() + 1)[1:].view_as(input)
    for change, message in [
        ({"input": input.half()}, "input: must be float32"),
        ({"input": logical(input).contiguous()}, r"input: must be a contiguous \[2, 9, 8, 4\]"),
        ({"input": shifted}, "input: must be aligned"),
        ({"input": np.asarray(input.cpu()).tolist()}, "input: cannot be read"),
        ({"weight": input}, "weight: is not one of"),
        ({"output": tensors["residual"]}, "output: overlaps residual"),
    ]:
        with pytest.raises(InvalidProblem, match=message):
            run(**tensors | change)
    with pytest.raises(InvalidProblem, match="is missing"):
        run(input=input)


def test_an_answer_for_other_versions_is_refused(answer):
    with pytest.raises(Unavailable, match="needs cudnn 1 "):
        Executable(answer.model_copy(update={"requires": {"cudnn": "1"}}))
