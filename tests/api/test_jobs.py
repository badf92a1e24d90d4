import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.staging import stage
from tests.servers import wait_for


def test_a_problem_is_tuned_once(server):
    problem = {"input": [2, 3, 9, 11], "filter": [5, 3, 3, 3], "padding": "same"}
    assert server.get("/best", **problem)["source"] == "heuristic"
    job = server.tune(problem, op="all")
    assert (job["total"], job["done"], job["failed"]) == (3, 3, 0)
    assert server.get(f"/jobs/{job['id']}") == job
    answer, results = server.get("/best", **problem), server.get("/results", **problem)["results"]
    assert answer["source"] == "measured"
    assert answer["time_us"] == results[0]["time_us"] > 0
    again = server.http.post("/tune", json=problem)
    assert (again.status_code, again.json()["status"]) == (200, "done")
    assert server.get("/results", **problem)["results"] == results


def test_any_layout_tunes_both(server):
    problem = {"input": [2, 3, 9, 12], "filter": [5, 3, 3, 3]}
    assert server.tune(problem, layout="any", effort="fast")["total"] == 2
    times = [server.get("/best", **problem, layout=one)["time_us"] for one in ("nchw", "nhwc")]
    assert server.get("/best", **problem, layout="any")["time_us"] == min(times)


def test_workers_and_devices_show_no_secrets(server):
    [worker], [device] = server.get("/workers")["workers"], server.get("/devices")["devices"]
    assert set(worker) == {"id", "host", "device", "versions", "alive", "last_seen", "task"}
    assert (worker["device"], worker["versions"]) == (device["id"], device["versions"])
    metrics = server.http.get("/metrics").text
    assert f'convtune_workers{{device="{device["id"]}"}} 1.0' in metrics
    assert 'convtune_requests_total{method="GET",route="/workers",status="200"}' in metrics


def test_a_job_without_a_worker_says_so_and_can_be_cancelled(staged):
    http = staged.server.http
    response = http.post("/tune?wait=0.05", json=staged.problem().model_dump())
    assert (response.status_code, response.json()["status"]) == (202, "queued")
    assert "no live worker" in response.json()["detail"]
    assert http.delete(response.headers["location"]).json()["status"] == "cancelled"
    assert http.get(response.headers["location"], params={"wait": 60}).json()["done"] == 0
    assert http.get("/jobs/other").status_code == http.delete("/jobs/other").status_code == 404


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_it_was_saved_and_posted(staged, encoding):
    layer = {"input": [1, 2, 7], "filter": [2, 2, 3], "count": 3, "needs_input_grad": True}
    text = json.dumps({"name": "réseau", "layers": [layer]}, ensure_ascii=False, indent=1)
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    content = text.replace("\n", "\r\n").encode(encoding)
    job = staged.server.http.post("/tune", content=content, headers=as_curl).json()
    assert (job["name"], job["total"]) == ("réseau", 3)


GOOD = '{"input": [1, 1, 8], "filter": [1, 1, 3]}'


@pytest.mark.parametrize(
    ("query", "body", "field"),
    [
        ("", "", "body"),
        ("", "[" * 100_000, "body"),
        ("", '{"name": "\\ud800"}', "body"),
        ("", '{"input": [1, 1, 8], "filter": [1, 1, 3], "strides": 2}', "strides"),
        ("", f'{{"problems": [{GOOD}, {{"input": [1, 1, 8]}}]}}', "problems[1].filter"),
        ("", f'{{"problems": [{GOOD}, "fwd.f32.nchw.i4096x4096x4096.f1x4096x3"]}}', "input"),
        ("efort=fast", GOOD, "efort"),
        ("op=sideways", GOOD, "op"),
        ("wait=-1", GOOD, "wait"),
        ("versions=numpy:0.1", GOOD, "versions"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_changes_nothing(staged, query, body, field):
    before = staged.server.get("/jobs")
    response = staged.server.http.post(f"/tune?{query}", content=body)
    assert (response.status_code, response.json()["field"]) == (422, field)
    assert staged.server.get("/jobs") == before


def test_a_server_that_stops_answers_those_who_wait(tmp_path):
    with stage(tmp_path) as staged, ThreadPoolExecutor() as pool:
        body = staged.problem().model_dump()
        waiting = pool.submit(staged.server.http.post, "/tune?wait=600", json=body)
        [job] = wait_for(lambda: staged.server.get("/jobs")["jobs"])
        staged.server.process.terminate()
        assert (waiting.result().status_code, waiting.result().json()) == (202, job)


def test_limits(tmp_path):
    limits = {"max_body_bytes": 2000, "max_problems": 4, "max_queued_tasks": 5, "max_runs": 1}
    limits |= {"max_import_bytes": 2000, "max_tensor_bytes": 10**6, "max_run_s": 1e-5}
    with stage(tmp_path, **limits) as staged:
        http = staged.server.http

        def tune(count):
            return http.post("/tune", json={"problems": keys(count)})

        def keys(count):
            return [staged.problem().key for _ in range(count)]

        for path in ("/tune", "/best", "/run", "/import"):
            assert http.post(path, content=b" " * 2001).status_code == 413
            assert http.post(path, content=iter([b" " * 1000] * 3)).status_code == 413
        assert tune(5).json()["field"] == "problems"
        assert tune(4).status_code == 202
        full = tune(2)
        assert (full.status_code, full.json()["code"]) == (429, "queue_full")
        assert int(full.headers["retry-after"]) > 0

        def run(padding):
            problem = {"input": [1, 1, 1], "filter": [1, 1, 1], "padding": padding}
            tensors = {"input": [[[1]]], "filter": [[[1]]]}
            return http.post("/run", json={"problem": problem, "tensors": tensors})

        assert run(10**6).status_code == 413
        assert run(10**5).json()["code"] == "too_slow"
        idle = run(0)
        assert (idle.status_code, idle.json()["code"]) == (503, "no_worker")
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as held:
            held.sendall(b"POST /run HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n")
            held.sendall(b"Expect: 100-continue\r\n\r\n")
            assert held.recv(12) == b"HTTP/1.1 100"
            assert run(0).json()["code"] == "busy"
