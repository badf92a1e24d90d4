"""The main job at full size: tune two networks, restart, ask again, and run the winners."""

import numpy as np
import pytest
import torch

from convkernels.arrays import NUMPY_DTYPES
from convkernels.floor import layer_family
from convkernels.form import Form
from convkernels.program import Scales
from convtune import Client
from convtune.workloads import Defaults, expand, network
from tests.core.test_reference import by_pytorch
from tests.servers import serve

pytestmark = pytest.mark.gpu
DEFAULTS = Defaults.parse({"dtype": "bfloat16", "layout": "channels_last"})


def channels_last(tensor):
    return tensor.movedim(1, -1) if tensor.ndim > 1 else tensor


def test_two_networks(tmp_path):
    workloads = [expand(network(name), DEFAULTS) for name in ("resnet50", "convnext_tiny")]
    problems = [problem for workload in workloads for problem in workload.problems]
    with serve(tmp_path) as server, Client(server.url) as client:
        jobs = [client.tune(workload, effort="fast") for workload in workloads]
        assert [client.wait(job).status for job in jobs] == ["done", "done"]
        answers = client.best_many(problems)
    assert {answer.source for answer in answers} == {"measured"}

    with serve(tmp_path, "--no-worker") as server, Client(server.url) as client:
        assert client.best_many(problems) == answers

    # Of each kind of layer, op and winning family, the problem with the fewest bytes to send.
    pairs = sorted(zip(problems, answers, strict=True), key=lambda p: -Form.of(p[0]).nbytes)
    sample = {(layer_family(p), p.op, a.algorithm.name): (p, a) for p, a in pairs}
    with serve(tmp_path) as server, Client(server.url) as client, torch.device("cuda"):
        assert client.tune(problems, effort="fast").status == "done"
        for problem, answer in sample.values():
            given = {name: torch.randn(t.shape).bfloat16() for name, t in problem.inputs.items()}
            bits = {n: channels_last(t).contiguous().view(torch.int16) for n, t in given.items()}
            sent = {n: t.cpu().numpy().view(NUMPY_DTYPES["bfloat16"]) for n, t in bits.items()}
            result = client.run(problem, sent)
            assert result.algorithm == answer.algorithm
            exact = by_pytorch(problem, {name: t.double() for name, t in given.items()}, Scales())
            for name, values in result.tensors.items():
                found = torch.tensor(values.view(np.int16)).view(torch.bfloat16).double()
                wanted = channels_last(exact[name].detach())
                rms = wanted.square().mean().sqrt().item()
                torch.testing.assert_close(found, wanted, rtol=2**-7, atol=2**-6 * rms)
