"""Shapes that are known to be slow, wrong or memory-hungry elsewhere. Takes minutes."""

import json
from pathlib import Path

import pytest

from convkernels.variant import Variant
from convtune.workloads import Defaults, expand
from tests.servers import serve

pytestmark = pytest.mark.gpu
CASES = json.loads((Path(__file__).parents[1] / "cases/troublesome.json").read_text())
LAYERS = expand(CASES, Defaults.parse({})).layers


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("troublesome")) as running:
        yield running


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.problems[0].key)
def test_each_op_is_tuned_or_refused_for_its_memory(server, layer, record_property):
    [worker] = server.get("/workers")["workers"]
    keys, query = [problem.key for problem in layer.problems], {"effort": "fast", "wait": 240}
    response = server.http.post("/tune", json={"problems": keys}, params=query)
    if response.status_code == 422:
        assert "GiB of device memory" in response.json()["detail"]
        return
    assert response.json()["status"] == "done", response.text
    for key in keys:
        answer, results = server.get("/best", key=key), server.get("/results", key=key)["results"]
        assert answer["source"] == "measured"
        faulty = [r for r in results if r["status"] in ("wrong", "failed", "timeout")]
        record_property(key, [str(Variant(**answer["algorithm"])), answer["time_us"], faulty])
        assert all("cudnn" in json.dumps(r["algorithm"]) for r in faulty), faulty
        plain = server.get("/best", key=key, require="reproducible", workspace_limit=0)
        assert plain["source"] == "measured"
    assert [(w["id"], w["alive"]) for w in server.get("/workers")["workers"]] == [
        (worker["id"], True)
    ]
