import random

import numpy as np
import pytest

from convkernels.form import Form
from convkernels.problem import Problem
from convkernels.steps.sums import bias_gradient, sum_partials
from tests.steps.memory import filled, random_view, run_steps, seen


@pytest.mark.parametrize("seed", range(20))
def test_partials_sum_into_any_view(device, seed):
    rng = random.Random(seed)
    leading = rng.choice([[1], [3], [130], [5, 8]])
    shape = rng.choices([1, 3, 4, 8, 18], k=rng.randint(1, 3))
    partials = random_view(rng, "partials", "float32", [*leading, *shape])
    result = random_view(rng, "result", rng.choice(["float32", "float16"]), shape)
    buffers = {"partials": filled(partials, 1), "result": filled(result, 2)}
    after = run_steps(device, lambda program: sum_partials(program, partials, result), buffers)
    expected = seen(buffers["partials"], partials).sum(axis=tuple(range(len(leading))))
    seen(buffers["result"], result)[...] = expected
    np.testing.assert_array_equal(after["result"], buffers["result"])


@pytest.mark.parametrize("workspace", [False, True])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 24, 12_000), (9, 3, 20_001), (40, 600, 25)])
def test_bias_gradient_sums_each_channel(device, shape, layout, workspace):
    fields = {"dtype": "bfloat16", "bias_dtype": "float32", "bias": True, "op": "backward_filter"}
    form = Form.of(Problem(input=shape, filter=[shape[1], shape[1], 1], layout=layout, **fields))
    views = form.views()
    buffers = {role: filled(views[role], 1) for role in ("y", "grad_bias")}

    def steps(program):
        bias_gradient(program, form, views, workspace=workspace)
        assert workspace or program.workspace_bytes == 0

    expected = seen(buffers["y"], views["y"]).astype(float).sum(axis=(0, 2, 3, 4))
    np.testing.assert_array_equal(
        run_steps(device, steps, buffers)["grad_bias"][: shape[1]], expected
    )
