"""Client against a real service."""

import numpy as np
import pytest

from convtune import Client, InvalidProblem, Problem, Refusal, ServiceError
from convtune.workloads import expand
from tests.servers import server  # noqa: F401


@pytest.fixture
def client(server):  # noqa: F811
    with Client(server.url, timeout_s=240) as client:
        yield client


def test_tune_wait_and_ask(client):
    workload = expand({"name": "net", "layers": [{"input": "2x3x10x6", "filter": "5x3x3x2"}]})
    seen = []
    job = client.wait(client.tune(workload, effort="fast"), on_progress=seen.append)
    assert (job.status, job.done) == ("done", 3)
    assert seen[-1] == job == client.job(job.id)

    answers = client.best_many(workload)
    assert answers == [client.best(problem) for problem in workload.problems]
    assert {answer.source for answer in answers} == {"measured"}
    forward = workload.problems[0]
    assert client.results(forward.key).results[0].algorithm == answers[0].algorithm
    assert client.best(forward, workspace_limit=0, require=["reproducible"]).workspace_bytes == 0
    assert forward in [tuned.problem for tuned in client.problems()]
    assert client.best_many([]) == []


def test_listings(client):
    [device] = client.devices()
    assert {worker.device for worker in client.workers()} == {device.id}
    assert "naive" in [family.name for family in client.algorithms()]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
def test_run_takes_strided_arrays_of_any_real_dtype(client, dtype):
    problem = Problem.parse({"input": "1x2x5", "filter": "3x2x1", "layout": "nwc", "dtype": dtype})
    data, weights = np.arange(10.0).reshape(1, 2, 5), np.arange(6).reshape(3, 1, 2)
    result = client.run(problem, {"input": data.transpose(0, 2, 1), "filter": weights})
    assert result.tensors["output"].dtype.name == dtype
    expected = np.einsum("ncw,kc->nwk", data, weights[:, 0])
    np.testing.assert_allclose(result.tensors["output"].astype(float), expected, atol=1e-4)


def test_run_scales_and_refuses_what_does_not_fit_int8(client):
    key = "fwd.i8.nchw.i1x1x2.f1x1x1"
    tensors = {"input": [[[4, 8]]], "filter": [[[3]]]}
    scaled = client.run(key, tensors, scales={"input": 0.5, "output": 2})
    assert scaled.tensors["output"].tolist() == [[[3, 6]]]
    for value in (128, 0.5):
        with pytest.raises(InvalidProblem, match=r"tensors\.filter: holds values that int8 cannot"):
            client.run(key, tensors | {"filter": [[[value]]]})


@pytest.mark.parametrize(
    ("weights", "fault"),
    [
        ([[[True]]], "is not a rectangular array of numbers"),
        (np.ones((1, 1, 1), complex), "has dtype complex128"),
        (np.ones((1, 1, 1), "datetime64[s]"), "has dtype datetime64[s]"),
        (np.ones((1, 1)), "has shape [1, 1]"),
    ],
)
def test_run_names_a_wrong_tensor_as_the_service_does(client, weights, fault):
    with pytest.raises(InvalidProblem) as raised:
        client.run("fwd.f32.nchw.i1x1x2.f1x1x1", {"input": [[[4, 8]]], "filter": weights})
    assert str(raised.value) == f"tensors.filter: {fault}; expected float32 [1, 1, 1]"


def test_errors_become_exceptions(client):
    key = "fwd.f32.nchw.i1x1x23.f1x1x2"
    with pytest.raises(InvalidProblem) as invalid:
        client.tune({"problems": [{"input": "1x1x4", "filter": "1x1x2", "strides": 2}]})
    assert (invalid.value.field, invalid.value.cause) == ("problems[0].strides", "unknown field")
    with pytest.raises(InvalidProblem, match=r"^device: "):
        client.best(key, device="abacus")
    with pytest.raises(InvalidProblem, match="workspace: unknown field"):
        client.best(key, workspace=0)
    with pytest.raises(Refusal) as refused:
        client.best(key, require="naive", exclude="naive")
    [outcome] = client.best_many([key], require="naive", exclude="naive")
    assert outcome.code == refused.value.code == "attribute_mismatch"
    with pytest.raises(ServiceError) as missing:
        client.job("../workers")
    assert missing.value.status == 404
