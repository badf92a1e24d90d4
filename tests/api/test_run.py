import json
import random
import socket

import numpy as np
import pytest
import safetensors.torch
import torch

from convkernels.arrays import NUMPY_DTYPES
from convkernels.form import Form, roles
from convkernels.measure.reference import logical, reference
from convkernels.problem import Problem
from convkernels.variant import Variant
from convtune.schemas import ALGORITHM_HEADER, SAFETENSORS, TIME_HEADER
from convtune.tensor_files import pack, unpack
from convtune.tensors import as_lists
from tests.problems import random_problem
from tests.servers import serve, wait_for

PAIRS = {"input": [1, 1, 4], "filter": [1, 1, 2]}
TENSORS = {"input": [[[1, 2, 3, 4]]], "filter": [[[1, 10]]]}


def run(server, problem=PAIRS, tensors=TENSORS, query=None, **rest):
    body = {"problem": problem, "tensors": tensors, **rest}
    return server.http.post("/run", content=json.dumps(body), params=query)


def run_bytes(server, problem, content, **query):
    query = {"key": Problem.parse(problem).key, **query}
    return server.http.post(
        "/run", content=content, params=query, headers={"Content-Type": SAFETENSORS}
    )


def arrays(dtype="float32", **changes):
    return {name: np.array(value, dtype) for name, value in (TENSORS | changes).items()}


def test_an_untuned_problem_runs_on_the_guess(server):
    result = run(server).json()
    assert result["tensors"] == {"output": [[[21, 32, 43]]]}
    assert result["algorithm"] == server.get("/best", **PAIRS)["algorithm"]
    assert result["time_us"] > 0


@pytest.mark.parametrize("seed", range(24))
def test_json_and_safetensors_match_the_reference(server, seed):
    problem, rng = random_problem(random.Random(seed)), np.random.default_rng(seed)
    inputs = {
        name: rng.integers(-2, 3, problem.stored_shape(name)).astype(NUMPY_DTYPES[tensor.dtype])
        for name, tensor in problem.inputs.items()
    }
    form, role = Form.of(problem), roles(problem)
    wanted = reference(form, {role[n]: logical(form, role[n], a) for n, a in inputs.items()})
    response = run_bytes(server, problem.model_dump(), pack(inputs))
    assert response.status_code == 200, response.text
    outputs = unpack(response.content)
    assert run(server, problem.key, as_lists(inputs)).json()["tensors"].keys() == outputs.keys()
    for name, tensor in problem.outputs.items():
        array = outputs[name]
        assert (array.shape, array.dtype.name) == (problem.stored_shape(name), tensor.dtype)
        found = logical(form, role[name], array).astype(np.float64)
        expected = wanted[role[name]]
        if array.dtype.kind == "i":
            expected = np.clip(expected, np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
        atol = 0.501 if array.dtype.kind == "i" else 1e-4
        np.testing.assert_allclose(found, expected, rtol=2**-7, atol=atol)


def test_pytorch_reads_and_writes_the_bodies(server, tmp_path):
    problem = {"op": "backward_filter", "input": [2, 3, 9], "filter": [5, 3, 3], "bias": True}
    problem |= {"dtype": "bfloat16", "bias_dtype": "float32", "layout": "channels_last"}
    generator = torch.Generator().manual_seed(0)
    data, gradient = (
        torch.randint(-2, 3, shape, generator=generator).float() for shape in ((2, 3, 9), (2, 5, 7))
    )
    named = {"input": data, "grad_output": gradient}
    body = safetensors.torch.save({k: v.mT.bfloat16().contiguous() for k, v in named.items()})
    response = run_bytes(server, problem, (body[i : i + 7] for i in range(0, len(body), 7)))
    (tmp_path / "out").write_bytes(response.content)
    outputs = safetensors.torch.load_file(tmp_path / "out")
    wanted = torch.nn.grad.conv1d_weight(data, (5, 3, 3), gradient)
    assert torch.equal(outputs["grad_filter"], wanted.mT.bfloat16())
    assert torch.equal(outputs["grad_bias"], gradient.sum((0, 2)))
    assert Variant.parse(response.headers[ALGORITHM_HEADER])
    assert float(response.headers[TIME_HEADER]) > 0


def test_a_json_body_is_told_to_hold_its_problem(server):
    body = {"tensors": TENSORS}
    response = server.http.post("/run", json=body, params=PAIRS)
    assert response.status_code == 422
    assert "belongs under `problem`" in response.json()["detail"]


def test_int8_takes_scales(server):
    problem = PAIRS | {"dtype": "int8", "residual": True}
    tensors = TENSORS | {"residual": [[[1, 0, 100]]]}
    scales = {"input": 0.5, "filter_scale": 2, "residual": 4, "output": 2}
    # 12.5 rounds to even, and 221.5 saturates.
    wanted = [[[12, 16, 127]]]
    assert run(server, problem, tensors, scales=scales).json()["tensors"]["output"] == wanted
    listed = ",".join(f"{name}:{value}" for name, value in scales.items())
    response = run_bytes(server, problem, pack(arrays("int8", **tensors)), scales=listed)
    assert unpack(response.content)["output"].tolist() == wanted


def test_inf_and_nan_travel_as_strict_json(server):
    tensors = {"input": [[["Infinity", 0, 0, float("nan")]]], "filter": [[[1, 1]]]}
    response = run(server, tensors=tensors, query={"exclude": "spreads_nonfinite"})
    assert response.json()["tensors"]["output"] == [[["Infinity", 0, "NaN"]]]


def test_a_named_algorithm_obeys_constraints_and_bans(server):
    problem = {"input": [1, 2, 13], "filter": [2, 2, 3]}
    tensors = {"input": np.ones((1, 2, 13)).tolist(), "filter": np.ones((2, 2, 3)).tolist()}
    server.tune(problem)
    results = server.get("/results", **problem)["results"]
    hungry = next(r for r in results if r["status"] == "ok" and r["workspace_bytes"])
    named, least = hungry["algorithm"], hungry["workspace_bytes"]

    def attempt(**query):
        return run(server, problem, tensors, query, algorithm=named).json()

    assert attempt(workspace_limit=least)["algorithm"] == named
    assert attempt(workspace_limit=least - 1)["minimum_workspace_bytes"] == least
    ban = server.http.post("/bans", json={"algorithm": named}).json()
    banned = attempt()
    server.http.delete(f"/bans/{ban['id']}")
    assert banned["code"] == "no_algorithm"


@pytest.mark.parametrize(
    ("changes", "field", "cause"),
    [
        ({"tensors": {"input": TENSORS["input"]}}, "tensors.filter", "float32 [1, 1, 2]"),
        ({"tensors": TENSORS | {"bias": [1]}}, "tensors.bias", "input (float32 [1, 1, 4])"),
        ({"tensors": TENSORS | {"input": [1, 2, 3, 4]}}, "tensors.input", "float32 [1, 1, 4]"),
        ({"tensors": TENSORS | {"input": [[[1, 2], [3]]]}}, "tensors.input", "rectangular"),
        ({"tensors": TENSORS | {"filter": [[[1, None]]]}}, "tensors.filter", "numbers"),
        ({"tensors": TENSORS | {"filter": [[[1, "x"]]]}}, "tensors.filter", "numbers"),
        ({"tensors": TENSORS | {"filter": [[[1, 10**400]]]}}, "tensors.filter", "numbers"),
        ({"problem": PAIRS | {"layout": "nhwc"}}, "tensors.input", "own axis order"),
        (
            {"problem": PAIRS | {"dtype": "int8"}, "tensors": TENSORS | {"filter": [[[1, 128]]]}},
            "tensors.filter",
            "int8 cannot",
        ),
        ({"problem": PAIRS | {"strides": 2}}, "problem.strides", "unknown"),
        ({"scales": {"input": 2}}, "scales.input", "int8"),
        ({"scales": {"residual": 2}}, "scales.residual", "residual"),
        ({"problem": PAIRS | {"dtype": "int8"}, "scales": {"output": 0}}, "scales.output", "zero"),
        ({"algorithm": '{"a":' * 3000}, "algorithm", "recursion"),
        ({"algorithm": {"name": "quickest"}}, "algorithm", "is not one of"),
        ({"algorithm": {"name": "naive", "parameters": {"a": "1;"}}}, "algorithm.parameters.a", ""),
    ],
)
def test_bad_json_names_the_tensor_and_what_is_expected(server, changes, field, cause):
    response = run(server, **changes)
    assert (response.status_code, response.json()["field"]) == (422, field)
    assert cause in response.json()["detail"]


@pytest.mark.parametrize(
    ("content", "field", "cause"),
    [
        (pack(arrays("float16")), "tensors.filter", "F16; expected float32 [1, 1, 2]"),
        (pack(arrays(input=[1, 2, 3, 4])), "tensors.input", "[4]; expected float32 [1, 1, 4]"),
        (pack(arrays(extra=[1])), "tensors.extra", "expected"),
        (pack(arrays()).replace(b"[0,8]", b"[1,9]"), "tensors.filter", "offsets"),
        (pack(arrays())[:-1], "body", "holds 23 bytes"),
        (pack(arrays()) + b"\0", "body", "holds more"),
        (pack(arrays())[:20], "body", "not safetensors"),
        (b"\x93NUMPY\x01\x00v\x00", "body", "not safetensors"),
        (b"\x02" + bytes(7) + b"[]", "body", "not safetensors"),
    ],
    ids=range(9),
)
def test_bad_safetensors(server, content, field, cause):
    response = run_bytes(server, PAIRS, content)
    assert (response.status_code, response.json()["field"]) == (422, field)
    assert cause in response.json()["detail"]
    assert run_bytes(server, PAIRS, pack(arrays())).status_code == 200


@pytest.mark.parametrize("change", [-1, 1])
def test_a_long_body_of_the_wrong_length(server, change):
    problem = {"input": [1, 1, 2**21], "filter": [1, 1, 1], "stride": 2}
    content = pack(
        {"input": np.arange(2**21, dtype="f4")[None, None], "filter": np.ones([1] * 3, "f4")}
    )
    response = run_bytes(server, problem, (content + b"\0")[: len(content) + change])
    assert (response.status_code, response.json()["field"]) == (422, "body")
    output = unpack(run_bytes(server, problem, content).content)["output"]
    assert np.array_equal(output[0, 0], np.arange(0, 2**21, 2))


def test_a_caller_that_stalls_holds_its_place_only_for_a_while(tmp_path):
    wide = Problem.parse(PAIRS | {"padding": 2**22})
    content = pack(arrays())
    head = (
        f"POST /run?key={wide.key} HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {len(content)}\r\n\r\n"
    ).encode()
    with serve(tmp_path, max_runs=1, max_silence_s=2) as server:
        address = ("127.0.0.1", server.http.base_url.port)
        with socket.create_connection(address) as half_sent:
            half_sent.sendall(head + content[:-1])
            assert half_sent.recv(12) == b"HTTP/1.1 408"
        wait_for(lambda: run(server).is_success)
        with socket.create_connection(address) as unread:
            unread.sendall(head + content)
            assert unread.recv(12) == b"HTTP/1.1 200"
            wait_for(lambda: run(server).is_success)
