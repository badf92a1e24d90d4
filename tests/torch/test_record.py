import json
import subprocess
import sys

import pytest
import torch

from convtune import InvalidProblem
from convtune.torch import record
from convtune.workloads import Defaults
from convtune.workloads.files import load
from tests.torch.models import image, network, single, step, twins


def test_a_recorded_step_is_a_workload_that_the_service_takes(cpu_server, tmp_path):
    path, (model, _, example, report) = tmp_path / "net.json", twins(network, cpu_server.url)
    with record(path, model):
        step(model, example)
    workload = load(str(path), Defaults())
    assert workload.name == "net"
    assert [(entry.name, entry.problem.key) for entry in workload.entries] == [
        (line.module, line.key) for line in report.lines
    ]
    assert cpu_server.tune(json.loads(path.read_text()), effort="fast")["total"] == 11


def test_counts_dtype_layout_and_ops_are_those_of_the_run(tmp_path):
    path, model = tmp_path / "net.json", single().requires_grad_(False)
    with record(path), torch.autocast("cpu", torch.bfloat16):
        for _ in range(3):
            model(image(layout="last").requires_grad_())
    entries = load(str(path), Defaults()).entries
    assert [(entry.problem.key, entry.count) for entry in entries] == [
        (f"{op}.bf16.nhwc.i2x4x12x12.f8x4x3x3.s2.p1.bias", 3) for op in ("fwd", "dgrad")
    ]


def test_a_run_without_convolutions_writes_nothing(tmp_path):
    with pytest.raises(InvalidProblem, match="no convolution"), record(tmp_path / "net.json"):
        torch.ones(1)
    assert not list(tmp_path.iterdir())


def test_a_job_imports_none_of_the_service():
    code = "import sys, convtune.torch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"fastapi", "sqlalchemy", "dbos", "cupy", "torch._dynamo"} & set(loaded)
