import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from convkernels.devices import gpu_count
from tests.fleet.cluster import Cluster, children, finished, has_ended, key, problem, submit
from tests.servers import environment, serve, wait_for

HEAVY_MODULES = """
import sys, convtune.serve, convtune.api, convtune.worker.process
print([name for name in ("cupy", "cudnn", "torch") if name in sys.modules])
"""
PLANTED = """
import json
import os
from tests.planted import PROBLEM, STATUSES
print(json.dumps([PROBLEM.key, STATUSES]))
"""


def python(*arguments, **settings):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment(**settings), capture_output=True, text=True)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_planted_faults_are_recorded_and_never_chosen(tmp_path, kind):
    planted, statuses = json.loads(python("-c", PLANTED).stdout)
    with serve(tmp_path, plugins="tests.planted", worker_device=kind, patience_s=10) as server:
        [worker] = server.get("/workers")["workers"]
        server.tune([planted])
        results = server.get("/results", key=planted)["results"]
        found = {r["algorithm"]["name"]: r for r in results if not r["algorithm"]["inner"]}
        assert {name: found[name]["status"] for name in statuses} == statuses
        assert all(found[name]["reason"] for name in statuses)
        best = server.get("/best", key=planted)
        assert best["source"] == "measured"
        assert not any(name in json.dumps(best["algorithm"]) for name in statuses)
        assert [w["id"] for w in server.get("/workers")["workers"]] == [worker["id"]]


def test_a_restart_keeps_answers_and_unfinished_jobs(tmp_path):
    with Cluster(tmp_path, f"sqlite:///{tmp_path / 'a.db'}", keep_jobs_s=1e6) as cluster:
        front = cluster.front()
        old = front.tune(problem(1))
        answer = front.get("/best", key=key(1))
        hold = cluster.script("hold", 2)
        job = submit(front, 2, 3)
        for starts, stop in enumerate((signal.SIGINT, signal.SIGKILL), 1):
            wait_for(lambda: len(cluster.tunings(2)) == starts)  # noqa: B023
            [worker] = children(front.process.pid)
            [child] = children(worker)
            front.process.send_signal(stop)
            assert front.process.wait() == (0 if stop == signal.SIGINT else -stop)
            wait_for(lambda: has_ended(worker) and has_ended(child))  # noqa: B023
            assert cluster.store.fleet.workers() == []
            front = cluster.front()
        hold.unlink()
        assert finished(front, job)["status"] == "done"
        assert front.get(f"/jobs/{old['id']}") == old
        assert submit(front, 1)["status"] == "done"
        assert front.get("/best", key=key(1)) == answer
        assert len(cluster.tunings(1)) == 1
        assert "Traceback" not in cluster.logs()


def test_ctrl_c_is_not_taken_for_a_death(tmp_path):
    with serve(tmp_path, worker_device="cpu") as server:
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait() == 0
        events = [json.loads(line)["event"] for line in server.log.read_text().splitlines()]
    assert "worker stopped" in events
    assert "worker died" not in events


def test_a_plugins_warning_is_the_only_one_and_keeps_the_log_json(tmp_path):
    with serve(tmp_path, worker_device="cpu", plugins="tests.fleet.warning") as server:
        lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    warned = [line["event"] for line in lines if line["logger"] == "py.warnings"]
    assert warned
    assert all("this plugin is old" in event for event in warned)


def test_finished_jobs_are_pruned_and_results_stay(tmp_path):
    with Cluster(tmp_path, f"sqlite:///{tmp_path / 'a.db'}", keep_jobs_s=1) as cluster:
        front = cluster.front()
        job = submit(front, 1)
        wait_for(lambda: front.http.get(f"/jobs/{job['id']}").status_code == 404)
        assert front.get("/best", key=key(1))["source"] == "measured"


def refusal(tmp_path, command, **settings):
    ended = python("-m", "convtune", command, database=tmp_path / "a.db", **settings)
    assert ended.returncode != 0
    assert "Traceback" not in ended.stderr
    return " ".join(ended.stderr.split())


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for command, setting in [("serve", "port"), ("worker", "worker_port")]:
            message = refusal(tmp_path, command, worker_device="cpu", **{setting: port})
            assert f"port {port}: Address already in use" in message


def test_a_missing_plugin_is_named(tmp_path):
    assert "cannot import no.such" in refusal(tmp_path, "worker", plugins="no.such")


@pytest.mark.skipif(gpu_count() > 0, reason="needs a machine without a GPU")
def test_asking_for_a_gpu_never_falls_back_to_the_cpu(tmp_path):
    assert "no GPU is visible" in refusal(tmp_path, "worker", worker_device="cuda")


def test_only_the_child_imports_the_gpu_libraries():
    assert python("-c", HEAVY_MODULES).stdout == "[]\n"


def test_several_workers_share_a_device(tmp_path):
    with Cluster(tmp_path, f"sqlite:///{tmp_path / 'a.db'}", workers_per_device=2) as cluster:
        front = cluster.front()
        hold = cluster.script("hold", 1)
        held = submit(front, 1)
        wait_for(lambda: cluster.tunings(1))
        front.tune(problem(2))
        hold.unlink()
        assert finished(front, held)["status"] == "done"
        assert len({pid for _, pid in cluster.tunings(1, 2)}) == 2


def test_a_family_that_crashes_while_listing_costs_only_itself(tmp_path):
    with serve(tmp_path, plugins="tests.fleet.crashing", worker_device="cpu") as server:
        server.tune(problem(1))
        results = server.get("/results", key=key(1))["results"]
        failed = [r["algorithm"]["name"] for r in results if r["status"] == "failed"]
        assert failed == ["crashes_when_listed"]
        assert server.get("/best", key=key(1))["source"] == "measured"
