"""ONNX's own operator cases, through /run, with every algorithm that the device offers."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from convkernels.variant import Variant

FOLDER = os.environ.get("CONVTUNE_CONFORMANCE_DIR")
FILES = sorted(Path(FOLDER, "onnx").glob("*.json")) if FOLDER else []
INEXPRESSIBLE = {
    "test_qlinearconv": "its output has a zero point, and its filter less the zero point is -255",
}

pytestmark = pytest.mark.skipif(not FOLDER, reason="CONVTUNE_CONFORMANCE_DIR is not set")


def translate(case):
    """The problem and its tensors. An input's zero point is subtracted beforehand."""
    given = {tensor["name"].lower(): np.array(tensor["data"]) for tensor in case["inputs"]}
    x = given["x"] - given.get("x_zero_point", 0)
    w = given["w"] - np.reshape(given.get("w_zero_point", 0), [-1] + [1] * (x.ndim - 1))
    attributes, rank = case["attributes"], x.ndim - 2
    size, window = np.array(x.shape[2:]), np.array(w.shape[2:])
    stride, dilation = (np.array(attributes.get(n, [1] * rank)) for n in ("strides", "dilations"))
    extra = np.array(attributes.get("output_padding", [0] * rank))
    span, transposed = (window - 1) * dilation + 1, case["op"] == "ConvTranspose"
    pads = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank))
    automatic = attributes.get("auto_pad", "NOTSET")
    if automatic.startswith("SAME") or "output_shape" in attributes:
        if transposed:
            total = (size - 1) * stride + span + extra
            total -= attributes.get("output_shape", size * stride)
        else:
            total = np.maximum((size - 1) // stride * stride + span - size, 0)
        before = total // 2 if automatic == "SAME_UPPER" else total - total // 2
        pads = np.array([before, total - before])
    problem = {
        "input": x.shape,
        "filter": w.shape,
        "stride": stride.tolist(),
        "dilation": dilation.tolist(),
        "padding": pads.T.tolist(),
        "groups": attributes.get("group", 1),
        "transposed": transposed,
        "output_padding": extra.tolist(),
        "bias": "b" in given,
    }
    if case["op"] == "ConvInteger":
        problem |= {"dtype": "int8", "output_dtype": "int32"}
    return problem, {"input": x, "filter": w} | ({"bias": given["b"]} if "b" in given else {})


@pytest.fixture(scope="module", params=["channels_last", "channels_first"])
def layout(request, server):
    """Queues every case at once, so that a GPU worker can compile ahead."""
    cases = [json.loads(path.read_text()) for path in FILES if path.stem not in INEXPRESSIBLE]
    body = {"problems": [translate(case)[0] for case in cases]}
    server.http.post("/tune", json=body, params={"layout": request.param}).raise_for_status()
    return request.param


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_onnx_case(server, path, layout):
    if path.stem in INEXPRESSIBLE:
        pytest.skip(INEXPRESSIBLE[path.stem])
    case = json.loads(path.read_text())
    problem, tensors = translate(case)
    problem["layout"] = layout

    def stored(array):
        return np.moveaxis(array, 1, -1) if layout == "channels_last" and array.ndim > 1 else array

    server.tune(problem)
    [answer] = server.http.post("/best", json=problem).json()["answers"]
    results = server.get("/results", key=answer["key"])["results"]
    offered = [result for result in results if result["status"] != "unavailable"]
    assert offered
    body = {"problem": problem, "tensors": {n: stored(a).tolist() for n, a in tensors.items()}}
    wanted, faults = stored(np.array(case["outputs"][0]["data"])), {}
    for result in offered:
        name = str(Variant(**result["algorithm"]))
        answer = server.http.post("/run", json=body | {"algorithm": result["algorithm"]}).json()
        if answer.get("algorithm") != result["algorithm"]:
            faults[name] = result["reason"] or answer
            continue
        found = np.array(answer["tensors"]["output"])
        assert found.shape == wanted.shape
        if not np.allclose(found, wanted, case["rtol"], case["atol"]):
            faults[name] = f"off by {np.abs(found - wanted).max():.2g}"
    assert not faults
