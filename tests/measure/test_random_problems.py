"""Every variant on offer, on random problems over all fields, against the whole reference.

CONVTUNE_RANDOM_PROBLEMS sets how many a GPU gets; pytest-xdist shares them out.
"""

import os
import random

import numpy as np
import pytest

from convkernels.arrays import NUMPY_DTYPES, rounded
from convkernels.devices.base import Timing
from convkernels.form import Form
from convkernels.measure.reference import logical, reference
from convkernels.measure.trials import random_trial
from convkernels.measure.tuner import Tuner, finish
from tests.problems import random_problem

_ON_GPU = int(os.environ.get("CONVTUNE_RANDOM_PROBLEMS", "40"))
_NO_TIME = Timing(1000, 1)
CASES = [("cpu", seed) for seed in range(60)] + [
    pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(_ON_GPU)
]


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_every_variant_is_right(request, monkeypatch, kind, seed):
    device = request.getfixturevalue(kind)
    problem = random_problem(random.Random(seed))
    form = Form.of(problem)
    # Which variant is fastest does not matter here, so the GPU can be shared.
    monkeypatch.setattr("convkernels.measure.search.contenders", lambda racing: [])
    monkeypatch.setattr("convkernels.measure.search._REFINING_ROUNDS", 0)
    monkeypatch.setattr(device, "time", lambda run: (run(), _NO_TIME)[1])
    results = finish(Tuner(device).tune(form, "full"))

    # A library's plan may be wrong, and is then recorded as such. Our own code may not.
    ours = [r for r in results if "cudnn" not in r.requires]
    faulty = [f"{r.algorithm}: {r.reason}" for r in ours if r.status not in ("ok", "unavailable")]
    assert not faulty, problem.key
    passed = [result for result in results if result.status == "ok"]
    assert any("reproducible" in r.attributes and r.workspace_bytes == 0 for r in passed)
    for result in results:
        request.node.user_properties.append((result.status, f"{result.algorithm} {result.reason}"))

    # The verifier's own evaluation is held to account too: other inputs, compared on the host.
    trial, rng, views = random_trial(form), np.random.default_rng(seed), form.views()
    inputs = {
        role: rounded(rng.uniform(-1, 1, views[role].size) * pattern.amplitude, views[role].dtype)
        for role, pattern in trial.patterns.items()
    }
    whole = {role: logical(form, role, values) for role, values in inputs.items()}
    expected = reference(form, whole, trial.scales)
    for result in {r.algorithm.name: r for r in passed}.values():
        plan = device.build(form, result.algorithm)
        outputs, _ = device.execute(form, plan, inputs, trial.scales)
        for role, values in outputs.items():
            assert values.dtype == NUMPY_DTYPES[views[role].dtype]
            wanted = expected[role].clip(-128, 127) if values.dtype == np.int8 else expected[role]
            found, message = logical(form, role, values), f"{problem.key} {result.algorithm}"
            np.testing.assert_allclose(found, wanted, *trial.tolerances[role], err_msg=message)
