"""Two front ends and a node, shared by the tests. Each test has batch sizes of its own."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from convtune.worker.protocol import ORDER_HEADER
from tests.databases import PASSWORD
from tests.fleet.cluster import Cluster, children, finished, has_ended, key, run, submit
from tests.servers import wait_for

TOKEN = "a-token-of-the-fleet"
SCRIPTED = "scripted[n=0]"


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def cluster(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    database = f"sqlite:///{folder / 'fleet.db'}"
    if request.param == "postgresql":
        database = request.getfixturevalue("postgres").create()
    with Cluster(folder, database, token=TOKEN, max_run_s=5, log_level="debug") as cluster:
        node = cluster.node(worker_host="127.0.0.2")
        cluster.fronts = [cluster.front("--no-worker") for _ in range(2)]
        cluster.worker = cluster.worker_of(node)
        yield cluster


@pytest.fixture
def front(cluster):
    return cluster.fronts[0]


def test_64_identical_requests_tune_once(cluster, front):
    with ThreadPoolExecutor(64) as threads:
        jobs = list(threads.map(lambda n: submit(cluster.fronts[n % 2], 1), range(64)))
    assert {finished(front, job)["status"] for job in jobs} == {"done"}
    assert len(cluster.tunings(1)) == 1


def test_an_urgent_request_overtakes_10000_problems(cluster, front):
    hold = cluster.script("hold", 1000)
    large = submit(front, *range(1000, 11_000))
    wait_for(lambda: cluster.tunings(1000))
    plain, urgent = submit(cluster.fronts[1], 2), submit(front, 3, priority=1)
    hold.unlink()
    assert [finished(front, job)["status"] for job in (plain, urgent)] == ["done", "done"]
    assert [batch for batch, _ in cluster.tunings(2, 3, 1000, 1001)][:3] == [1000, 3, 2]
    cancelled = cluster.fronts[1].http.delete(f"/jobs/{large['id']}").json()
    assert cancelled["status"] == "cancelled"
    assert finished(front, submit(front, 4, priority=1000))["status"] == "done"
    assert len(cluster.tunings(*range(1000, 11_000))) <= cancelled["done"] + 5  # those under way


def test_a_run_does_not_wait_for_a_tuning_and_a_cancel_ends_it(cluster, front):
    cluster.script("endless", 5)
    job = submit(front, 5)
    wait_for(lambda: cluster.tunings(5))
    with ThreadPoolExecutor(4) as threads:
        for batch, response in enumerate(threads.map(lambda n: run(front, n), range(6, 10)), 6):
            assert response.json()["tensors"] == {"output": [[[210, 320]]] * batch}
    assert front.get(f"/jobs/{job['id']}")["status"] == "running"
    assert front.get("/workers")["workers"][0]["task"] == key(5)
    assert len(cluster.tunings(5)) == 1
    front.http.delete(f"/jobs/{job['id']}")
    assert finished(front, submit(front, 6))["status"] == "done"


def test_a_run_that_crashes_or_stalls_costs_only_itself(cluster, front):
    endless = cluster.script("endless", 12)
    job = submit(front, 12)
    wait_for(lambda: cluster.tunings(12))
    for fault, batch, detail in [("crash", 10, "exit code 7"), ("stall", 11, "within 5 s")]:
        cluster.script(fault, batch)
        assert detail in run(front, batch, algorithm=SCRIPTED).json()["detail"]
        assert run(front, 1, algorithm=SCRIPTED).json()["tensors"] == {"output": [[[210, 320]]]}
    endless.unlink()
    run(front, 10, algorithm=SCRIPTED)
    assert finished(front, job)["status"] == "done"
    assert {result["status"] for result in front.get("/results", key=key(12))["results"]} == {"ok"}
    assert not has_ended(cluster.worker.pid)


def test_a_child_killed_from_outside_gets_nothing_blamed(cluster, front):
    endless = cluster.script("endless", 13)
    job = submit(front, 13)
    wait_for(lambda: cluster.tunings(13))
    assert run(front, 1).is_success  # By now it is among its candidates.
    endless.unlink()
    os.kill(*children(cluster.worker.pid), signal.SIGKILL)
    assert finished(front, job)["status"] == "done"
    assert {result["status"] for result in front.get("/results", key=key(13))["results"]} == {"ok"}


def test_the_private_endpoint_checks_its_caller_and_its_input(cluster):
    order = {"key": key(1), "algorithm": {"name": "naive"}, "inputs": ["filter", "input"]}

    def post(secret, content=bytes(20), **changes):
        headers = {"Authorization": b"Bearer " + secret.encode()}
        headers[ORDER_HEADER] = json.dumps(order | changes)
        url = f"{cluster.worker.url}/run"
        return httpx.post(url, headers=headers, content=content, timeout=200, trust_env=False)

    secret = cluster.worker.secret
    assert [post(wrong).status_code for wrong in ("x", TOKEN, secret[:-1], "é")] == [401] * 4
    assert post(secret).content == bytes(8)
    assert post(secret, bytes(19)).json()["detail"] == "the inputs must hold 20 bytes, not 19"
    assert post(secret, bytes(21)).json()["code"] == "bad_tensors"
    assert post(secret, inputs=["input", "input"]).json()["code"] == "bad_tensors"
    assert post(secret, key=key(2**30)).json()["code"] == "too_large"
    assert post(secret, algorithm={"name": "unheard_of"}).json()["code"] == "unavailable"


def test_versions_are_routed_and_sigterm_drains(cluster, front):
    node = cluster.node(upgraded=1, drain_s=200)
    new = cluster.worker_of(node)
    versions = cluster.store.fleet.platforms()[0].target.versions
    hold = cluster.script("hold", 20)
    held = submit(front, 20, versions=f"upgraded:{versions['upgraded']}")
    bound = submit(front, 21, versions=f"upgraded:{versions['upgraded']}")
    free = submit(front, 22)
    wait_for(lambda: cluster.tunings(20))
    node.terminate()
    wait_for(lambda: "worker draining" in cluster.logs())
    hold.unlink()
    assert node.wait() == 0
    assert front.get(f"/jobs/{held['id']}")["status"] == "done"
    assert finished(front, free)["status"] == "done"
    assert cluster.tunings(20, 21, 22) == [(20, new.pid), (22, cluster.worker.pid)]
    assert "no live worker" in front.get(f"/jobs/{bound['id']}")["detail"]
    assert [worker["id"] for worker in front.get("/workers")["workers"]] == [cluster.worker.id]


def test_logs_are_json_and_hold_no_secret(cluster, front):
    assert finished(front, submit(front, 30))["status"] == "done"
    wait_for(lambda: key(30) in cluster.logs())
    lines = [json.loads(line) for line in cluster.logs().splitlines()]
    [done] = [line for line in lines if line.get("problem") == key(30)]
    assert (done["event"], done["worker"]) == ("task done", cluster.worker.id)
    assert not any(s in cluster.logs() for s in (TOKEN, PASSWORD, cluster.worker.secret))
